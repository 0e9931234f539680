"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="cpu, cuda[:N] or opencl[:N]. Default: CUDA if available, else the CPU."
    ),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="CPU threads to use. Default: one per core.")]
Trials = Annotated[
    int | None,
    typer.Option(metavar="N", help="Try at most N candidates for each problem. Default: no limit."),
]
Calls = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="How many calls you expect to make. Tuning takes no longer than they can repay.",
    ),
]
Seed = Annotated[int, typer.Option(metavar="N", help="Random seed for the search.")]
Strategy = Annotated[
    str, typer.Option(metavar="NAME", help="Search strategy: auto, model, local, random or exhaustive.")
]
Save = Annotated[
    Path | None,
    typer.Option(metavar="FILE.twk", help="Save the tuned operator, which tilewright.load reads in Python."),
]
Devices = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="Run trials on several local devices, such as cuda:0,cuda:1, or all."),
]
Cluster = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help="Run on a Dask cluster: the scheduler's address, or its scheduler file."
    ),
]
Report = Annotated[Path | None, typer.Option("--report", metavar="FILE.html", help="Write an HTML report.")]
T4 = Annotated[
    Path | None,
    typer.Option(
        "--t4", metavar="FILE.json", help="Write every trial in T4, the Open Autotuning Results Schema."
    ),
]
Export = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Write the result as C or CUDA source that runs without Python."),
]


def budget_option(purpose: str) -> Any:
    return typer.Option(
        metavar="SECONDS", help=f"Time for {purpose}. 0 skips the search and uses a heuristic."
    )


def device_list(text: str | None) -> list[str] | str | None:
    return text if text is None or text.strip().lower() == "all" else text.replace(",", " ").split()
