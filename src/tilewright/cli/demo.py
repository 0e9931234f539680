"""`tilewright demo`."""

import json
from typing import Annotated

import typer

from tilewright.cli import options

_MATRIX = "gallery:elasticity"
# Of the budget. The rest goes to choosing the solver.
_PRODUCT_SHARE = 0.7


def demo(
    device: options.Device = None,
    budget: Annotated[float, options.budget_option("all the tuning")] = 6.0,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Start here: see what tuning gains on this machine.

    Generates a finite-element matrix, then times a sparse product and a whole solve beside SciPy, or on
    an NVIDIA GPU beside cuSPARSE and CuPy. It needs no files.
    """
    import numpy as np

    from tilewright.baselines.checking import Reference
    from tilewright.baselines.spmv import compare, outcome
    from tilewright.cli.batch.generated import generate
    from tilewright.cli.batch.outputs import terminal_width
    from tilewright.cli.batch.progress import showing_progress
    from tilewright.cli.batch.solves import solve_with_progress, timed_record
    from tilewright.linalg.choosing import solver as choose_solver
    from tilewright.report import demo as texts
    from tilewright.runtime.registry import open_device
    from tilewright.sparse.tuning import tune
    from tilewright.tuning.settings import Settings

    product_budget = _PRODUCT_SHARE * Settings(budget).budget
    info, width = open_device(device, threads).info, terminal_width()
    matrix = generate(_MATRIX, solvable=True)
    x = np.random.default_rng(0).standard_normal(matrix.shape[1])
    b = matrix @ x

    with showing_progress(f"Tuning the product on {info}", product_budget) as progress:
        op = tune(matrix, info.name, budget=product_budget, threads=threads, progress=progress)
    assert op.tuning is not None
    Reference(matrix, x).check("the tuned kernel", op @ x)
    product = outcome(op, _MATRIX, compare(op)).record

    solver_budget = 0.0 if op.tuning.interrupted else (1 - _PRODUCT_SHARE) * budget
    with showing_progress("Choosing a solver", solver_budget) as progress:
        solver = choose_solver(op, budget=solver_budget, b=b, progress=progress)
    solution, _ = solve_with_progress(solver, b)
    solve = timed_record(_MATRIX, solver, solution, b, earlier_set_up_seconds=op.tuning.seconds)

    if as_json:
        print(json.dumps({"product": product, "solve": solve}))
    else:
        parts = texts.product_text(product, width), texts.solve_text(solve, width), texts.next_steps(width)
        print(*parts, sep="\n\n")
    if not solution.converged:
        raise typer.Exit(1)
