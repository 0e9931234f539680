"""`tilewright spmv`."""

from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError

DTYPE_HELP = "float32, float64, complex64 or complex128."


class Dtype(StrEnum):
    float32 = "float32"
    float64 = "float64"
    complex64 = "complex64"
    complex128 = "complex128"


def spmv(
    context: typer.Context,
    matrix: Annotated[
        str,
        typer.Argument(
            metavar="MATRIX",
            help="A matrix file, a folder of them, or a generated matrix as gallery:NAME[:SCALE].",
        ),
    ],
    device: options.Device = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            case_sensitive=False,
            metavar="TYPE",
            help=f"{DTYPE_HELP} Default: the file's own, or else float64.",
        ),
    ] = None,
    budget: Annotated[float, options.budget_option("tuning each matrix")] = 10.0,
    threads: options.Threads = None,
    calls: options.Calls = None,
    trials: options.Trials = None,
    seed: options.Seed = 0,
    strategy: options.Strategy = "auto",
    design: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Skip the search and build this design, as an earlier run printed it."
        ),
    ] = None,
    deterministic: Annotated[
        bool | None,
        typer.Option(
            "--deterministic/--atomics",
            help="--atomics lets the search try atomic sums, whose results can vary in the last bits. "
            "By default it does not; --deterministic also rejects a --design that uses them.",
        ),
    ] = None,
    max_padding: Annotated[
        float,
        typer.Option(metavar="RATIO", help="Limit on stored entries, padding included, per real entry."),
    ] = 4.0,
    no_limits: Annotated[
        bool,
        typer.Option(
            "--no-limits", help="Allow a matrix far larger than its file. Only for files you trust."
        ),
    ] = False,
    base: Annotated[
        int | None,
        typer.Option(
            min=0, max=1, metavar="0|1", help="Whether an edge list numbers its nodes from 0 or from 1."
        ),
    ] = None,
    save: options.Save = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Write every trial as CSV, with the matrix's features."),
    ] = None,
    export: options.Export = None,
    t4: options.T4 = None,
    report: options.Report = None,
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Tune a sparse matrix-vector product.

    Searches for the fastest storage format and kernel for this matrix, checks the result, and compares its
    time with SciPy's, or on an NVIDIA GPU with cuSPARSE's.

    \b
    Examples:
      tilewright spmv gallery:elasticity
      tilewright spmv web.mtx.gz --save web.twk --report web.html
    """
    from tilewright.baselines.spmv import compare, outcome
    from tilewright.cli.batch.matrices import Matrices
    from tilewright.cli.batch.outputs import Outputs, terminal_width
    from tilewright.cli.batch.progress import showing_progress
    from tilewright.cli.batch.runner import Job, run
    from tilewright.report.outcome import Outcome, Record
    from tilewright.report.trials import write_csv
    from tilewright.sparse.tuning import checked_options, task_for
    from tilewright.sparse.tuning import tune as tune_matrix
    from tilewright.tuning.cluster.target import targeting
    from tilewright.tuning.measurement.pool import primary_device
    from tilewright.tuning.settings import Settings
    from tilewright.tuning.task import Task

    # Whatever can be refused is refused before a file is read.
    settings = Settings(budget, trials, seed, strategy, devices=options.device_list(devices), calls=calls)
    matrices = Matrices(matrix, limits=not no_limits, base=base)
    outputs = Outputs(as_json, t4, report, output, save, export)
    target = context.with_resource(targeting(cluster, primary_device(device, settings.devices), threads))
    connection, info, is_local = target
    checked_options(info, design, deterministic, max_padding)
    if not is_local and (save or export or output or design):
        raise InputError(f"--save, --export, --output and --design need {info.identity} on this machine")
    matrices.check(outputs, cluster, info)
    settings = replace(settings, cluster=connection)
    dtype_name = dtype and dtype.value

    def task(name: str) -> Task:
        return task_for(matrices.read(name), info, seed, dtype_name, deterministic, max_padding)

    def tune(name: str) -> Outcome:
        source = matrices.read(name)
        with showing_progress(f"Tuning {name} on {info}", budget) as progress:
            op = tune_matrix(
                source,
                info.name,
                budget=budget,
                calls=calls,
                trials=trials,
                seed=seed,
                dtype=dtype_name,
                threads=threads,
                strategy=strategy,
                progress=progress,
                design=design,
                deterministic=deterministic,
                max_padding=max_padding,
                devices=settings.devices,
                cluster=connection,
            )
        del source
        own = matrices.outputs_of(name, outputs)
        if own.save:
            if matrices.folder:
                own.save.parent.mkdir(parents=True, exist_ok=True)
            op.save(own.save)
        if own.export:
            op.export(own.export)
        if own.csv and op.tuning:
            write_csv(own.csv, op.tuning)
        return outcome(op, name, compare(op), given=design is not None, width=terminal_width())

    def as_document(records: list[Record]) -> Record:
        document = {"results": records} if matrices.folder else records[0]
        return {**document, "left_out": matrices.left_out}

    jobs = [Job(name, partial(tune, name), (partial(task, name), settings)) for name in matrices.names]
    run(jobs, outputs, as_document, None if design else target, "matrices" if matrices.folder else None)
