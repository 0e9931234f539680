"""`tilewright solve`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.spmv import DTYPE_HELP, Dtype
from tilewright.core.errors import InputError


def solve(
    matrix: Annotated[
        str,
        typer.Argument(
            metavar="MATRIX", help="A matrix file, or a generated matrix as gallery:NAME[:SCALE]."
        ),
    ],
    rhs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The right-hand side b: text, .npy or .mtx. Default: A times a random vector.",
        ),
    ] = None,
    rtol: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="Stop when |b - Ax| / |b| is at most X. Default: 1e-8, or 1e-5 in single precision.",
        ),
    ] = None,
    maxiter: Annotated[
        int | None, typer.Option(metavar="N", help="Iteration limit. Default: 10 times the number of rows.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the solution x: .npy, .mtx or text."),
    ] = None,
    device: options.Device = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(case_sensitive=False, metavar="TYPE", help=f"{DTYPE_HELP} Default: the file's own."),
    ] = None,
    budget: Annotated[float, options.budget_option("choosing a solver")] = 10.0,
    threads: options.Threads = None,
    trials: options.Trials = None,
    seed: options.Seed = 0,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE.twk", help="Save the solver, which tilewright.load reads in Python."),
    ] = None,
    export: options.Export = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Solve a sparse linear system Ax = b.

    Chooses an iterative method and a preconditioner by timing them, solves the system, and compares the time
    with SciPy's, or on an NVIDIA GPU with CuPy's.

    \b
    Examples:
      tilewright solve gallery:stencil7
      tilewright solve stiffness.mtx --rhs loads.txt --output x.txt
    """
    import numpy as np

    from tilewright.cli.batch.matrices import Matrices
    from tilewright.cli.batch.outputs import export_files, in_new_folders, terminal_width
    from tilewright.cli.batch.progress import showing_progress
    from tilewright.cli.batch.solves import solve_with_progress, timed_record
    from tilewright.linalg.choosing import solver as choose
    from tilewright.linalg.solving import Limits, checked_count
    from tilewright.linalg.system import square_size
    from tilewright.operators.export import check as check_export
    from tilewright.report.html import write_solve_page
    from tilewright.report.outcome import labelled
    from tilewright.report.solving import lines
    from tilewright.runtime.files import check_outputs
    from tilewright.runtime.registry import open_device
    from tilewright.sparse.files.vectors import read_vector, require_writable_kind, write_vector
    from tilewright.sparse.intake import as_matrix
    from tilewright.tuning.settings import Settings

    # Whatever can be refused is refused before a file is read.
    Settings(budget, trials, seed), Limits(rtol or 0.0, 0.0, checked_count(maxiter, "--maxiter", 0))
    info, matrices = open_device(device, threads).info, Matrices(matrix)
    if matrices.folder:
        raise InputError(f"{matrix} is a folder; name one matrix in it")
    if output:
        require_writable_kind(output)
    exported = []
    if export:
        check_export(export, "solver", info)
        exported = in_new_folders(export_files(export, "solver"))
    names = "the inputs, --output, --save, --export and --report"
    check_outputs([Path(matrix), rhs], [output, save, report, *exported], names)
    source = matrices.read(matrix, solvable=True)
    size = square_size(source, matrix)
    source = source.astype(as_matrix(source, dtype and dtype.value).dtype)
    b = read_vector(rhs, size) if rhs else source @ np.random.default_rng(seed).standard_normal(size)
    with np.errstate(all="ignore"):
        given, b = (
            b,
            b.astype(np.result_type(source.dtype, np.complex64 if b.dtype.kind == "c" else np.float32)),
        )
        largest, limits = abs(given).max(initial=0), np.finfo(b.dtype)
    if (
        0 < largest < math.inf
        and not limits.smallest_normal / limits.eps <= largest <= limits.max
        and b.dtype != given.dtype
    ):
        raise InputError(
            f"b's largest element is {largest:.3g}, which {b.dtype} cannot hold; use --dtype float64"
        )

    with showing_progress(f"Choosing a solver for {matrix} on {info}", budget) as progress:
        solver = choose(
            source,
            info.name,
            budget=budget,
            rtol=rtol,
            b=b,
            trials=trials,
            seed=seed,
            threads=threads,
            progress=progress,
        )
    if save:
        solver.save(save)
    if export:
        solver.export(export)
    solution, residuals = solve_with_progress(solver, b, maxiter)
    if output and solution.converged:
        write_vector(output, solution.x)
    record = timed_record(matrix, solver, solution, b)
    if report:
        write_solve_page(report, record, residuals)
    print(json.dumps(record) if as_json else labelled(lines(record).items(), width=terminal_width()))
    if not solution.converged:
        raise typer.Exit(1)
