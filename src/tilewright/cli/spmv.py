"""`tilewright spmv`."""

import os
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError


class Dtype(StrEnum):
    float32 = "float32"
    float64 = "float64"
    complex64 = "complex64"
    complex128 = "complex128"


def spmv(
    matrix: Annotated[
        str,
        typer.Argument(
            help="A matrix file, a folder of them, or gallery:NAME[:SCALE], such as gallery:elasticity."
        ),
    ],
    device: Annotated[
        str | None,
        typer.Option(help="cpu, cuda[:N] or opencl[:N]. Default: CUDA where present, else the CPU."),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(case_sensitive=False, help="Default: the file's own, or else float64."),
    ] = None,
    budget: Annotated[float, typer.Option(help="Seconds for tuning; 0 picks by heuristic.")] = 10.0,
    threads: Annotated[int | None, typer.Option(help="CPU threads. Default: one a core.")] = None,
    trials: Annotated[int | None, typer.Option(help="The most candidates to run.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the search.")] = 0,
    strategy: Annotated[str, typer.Option(help="auto, model, local, random or exhaustive.")] = "auto",
    design: Annotated[str | None, typer.Option(help="A graph of operators to build, with no search.")] = None,
    deterministic: Annotated[
        bool | None,
        typer.Option("--deterministic/--atomics", help="Refuse atomic sums, or let the search try them."),
    ] = None,
    max_padding: Annotated[float, typer.Option(help="The most entries to store for each real one.")] = 4.0,
    no_limits: Annotated[
        bool,
        typer.Option("--no-limits", help="Read a matrix that is far larger than its file, if you trust it."),
    ] = False,
    save: Annotated[Path | None, typer.Option(help="Write the operator here, for tilewright.load.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write every trial here, as a training set in CSV.")
    ] = None,
    export: options.Export = None,
    t4: options.T4 = None,
    report: options.Report = None,
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Tune the product of a sparse matrix and a vector, and compare it with the vendor library."""
    from tilewright.cli import farm
    from tilewright.cli.matrix_folder import scan
    from tilewright.cli.spmv_run import Outputs, Run
    from tilewright.sparse.tuning import checked_options
    from tilewright.tuning.cluster.target import targeting
    from tilewright.tuning.measurement.pool import primary_device
    from tilewright.tuning.settings import Settings

    # Whatever can be refused is refused before a file is read.
    settings = Settings(budget, trials, seed, strategy, devices=options.device_list(devices))
    folder = matrix if os.path.isdir(os.path.expanduser(matrix)) else None
    matrices, left_out = scan(folder) if folder else ([matrix], [])
    outputs = Outputs(folder, save, export, output, t4, report, as_json)
    with targeting(cluster, primary_device(device, settings.devices), threads) as (connection, info, is_here):
        checked_options(info, design, deterministic, max_padding)
        if not is_here and (save or export or output or design):
            raise InputError(f"--save, --export, --output and --design need {info.identity} on this machine")
        outputs.check(matrices, left_out, cluster, info)
        settings = replace(settings, cluster=connection)
        run = Run(
            info, settings, dtype and dtype.value, threads, design, deterministic, max_padding, not no_limits
        )
        if connection and design is None and (folder or not is_here):
            outcomes = farm.search_all(
                connection, info, [(partial(run.task, each), settings) for each in matrices]
            )
            if not is_here:
                return farm.show(outcomes, as_json, report, t4)
        return run.all(matrices, left_out, outputs)
