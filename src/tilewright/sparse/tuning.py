"""`tilewright.sparse.tune`."""

from dataclasses import replace
from typing import Any

from tilewright.runtime.registry import open_device
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.space import design_of
from tilewright.sparse.task import SpmvTask
from tilewright.tuning.search import search
from tilewright.tuning.settings import Progress, Settings


def tune(
    A: Any,
    device: Any = None,
    *,
    budget: float = 10.0,
    trials: int | None = None,
    seed: int = 0,
    dtype: Any = None,
    threads: int | None = None,
    strategy: str = "local",
    progress: Progress | None = None,
) -> SparseOperator:
    """Finds the fastest verified kernel for `A @ x` and returns it as an operator.

    Args:
        A: A SciPy, PyTorch or CuPy sparse matrix. It is never changed, and the operator keeps a copy.
        device: `cpu`, `cuda[:N]` or `opencl[:N]`. By default CUDA where present, else the CPU.
        budget: Wall seconds for the whole call. 0 picks by heuristic, with no search.
        trials: The most candidates to run, counting those already stored for this problem.
        seed: For the order of the search and the test vector.
        dtype: float32 or float64. By default float32 for a float32 matrix, else float64.
        threads: On the CPU, the most threads to use. By default one a core.
        strategy: `local`, `random` or `exhaustive`.
        progress: Called with the search so far after every trial.

    Ctrl-C ends the search and returns the best so far.
    """
    settings = Settings(budget, trials, seed, strategy, progress)
    matrix = as_matrix(A, dtype)
    target = open_device(device, threads)
    result = search(SpmvTask(matrix, target.info, seed), target, settings)
    design = design_of(result.best.config) if result.best else None
    # Copied only now that the worker's copy is gone.
    operator = SparseOperator(matrix.owned(), design, target, seed)
    operator.tuning = replace(result, seconds=settings.elapsed)
    return operator
