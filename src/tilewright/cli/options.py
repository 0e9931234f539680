"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda[:N] or opencl[:N]. Default: CUDA where present, else the CPU.")
]
Threads = Annotated[int | None, typer.Option(help="CPU threads. Default: one a core.")]
Trials = Annotated[int | None, typer.Option(help="The most candidates to run for each problem.")]
Calls = Annotated[
    int | None, typer.Option(help="How often it will be called; the search spends only what that can repay.")
]
Seed = Annotated[int, typer.Option(help="Seed of the search.")]
Strategy = Annotated[str, typer.Option(help="auto, model, local, random or exhaustive.")]
Save = Annotated[Path | None, typer.Option(help="Write the operator here, for tilewright.load.")]
Devices = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="Share the trials among these, as cuda:0,cuda:1, or among all."),
]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler's address or file; its workers do the work."),
]
Report = Annotated[
    Path | None, typer.Option("--report", metavar="FILE.html", help="Write a self-contained report here.")
]
T4 = Annotated[Path | None, typer.Option("--t4", metavar="FILE.json", help="Write every trial here, as T4.")]
Export = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Write the operator here as C or CUDA that needs no Python."),
]


def device_list(text: str | None) -> list[str] | str | None:
    return text if text is None or text.strip().lower() == "all" else text.replace(",", " ").split()
