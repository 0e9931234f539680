"""`tilewright.sparse.tune`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.operators.tuning import tune_operator
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.sparse.graph.design import Design
from tilewright.sparse.graph.operators import Cpu, Gpu
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import as_matrix, as_scipy, is_sparse
from tilewright.sparse.learned import LearnedOperator, needs_gradient, require_learnable
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.spmm.searching import Request, search_blocks
from tilewright.sparse.task import MAX_PADDING, SpmvTask
from tilewright.sparse.updating import order_of
from tilewright.tuning.measurement.pool import primary_device
from tilewright.tuning.settings import Progress, Settings
from tilewright.tuning.task import Pruned


def tune(
    A: Any,
    device: Any = None,
    *,
    budget: float = 10.0,
    columns: int | None = None,
    operations: str | Sequence[str] = "product",
    calls: int | None = None,
    trials: int | None = None,
    seed: int = 0,
    dtype: Any = None,
    threads: int | None = None,
    strategy: str = "auto",
    progress: Progress | None = None,
    design: Design | str | None = None,
    deterministic: bool | None = None,
    max_padding: float = MAX_PADDING,
    devices: Any = None,
    cluster: Any = None,
) -> SparseOperator:
    """Finds the fastest verified kernel for `A @ x` and returns it as an operator.

    Args:
        A: A SciPy, PyTorch or CuPy sparse matrix. It is never changed, and the operator keeps a copy.
        device: `cpu`, `cuda[:N]` or `opencl[:N]`. By default CUDA where present, else the CPU.
        budget: Wall seconds for the whole call. 0 picks by heuristic, with no search.
        columns: Search for products with blocks of so many vectors, and not with one.
        operations: With `columns`, which of `product`, `transpose` and `sddmm` share the budget.
        calls: How often it will be called. The search spends no more than that can repay, or nothing.
        trials: The most candidates to run, counting those already stored for this problem.
        seed: For the order of the search and the test vector.
        dtype: float32, float64, complex64 or complex128. By default the matrix's own, or else float64.
            With `columns`, float16 or bfloat16 is that of the blocks, and the matrix is float32.
        threads: On the CPU, the most threads to use. By default one a core.
        strategy: `model`, `local`, `random` or `exhaustive`. By default the one that suits the family.
        progress: Called with the search so far after every trial.
        design: A graph of operators, as text or as another operator's `design`. Nothing is then searched.
        deterministic: True refuses a design with atomic sums, and False lets the search try those too.
        max_padding: The most entries that a part may store for each real one.
        devices: Local devices of one model to share the trials among, or `all`.
        cluster: A Dask scheduler's address, or a `Client`, whose workers compile and time the candidates.

    Ctrl-C ends the search and returns the best so far.

    Returns:
        An operator that stands in for the matrix. It is a SciPy `LinearOperator` too.

    Example:
        op = tw.sparse.tune(A, budget=10)
        y = op @ x
    """
    settings = Settings(budget, trials, seed, strategy, progress, devices, cluster, calls)
    target = open_device(primary_device(device, devices), threads)
    given = checked_options(target.info, design, deterministic, max_padding)
    request = Request.checked(columns, operations, dtype)
    dtype = np.float32 if request and request.half else dtype
    is_learned = is_sparse(A) and needs_gradient(A)
    source = as_scipy(A.detach() if is_learned else A)
    task = task_for(source, target.info, seed, dtype, deterministic, max_padding)
    order = order_of(source, task.matrix)
    del source
    if is_learned:
        require_learnable(A, order, target.info)

    def make(design: Design | None) -> SparseOperator:
        """With no design, the operator takes the first of the priors that it can pack."""
        try:
            # The matrix is copied only now that the worker's copy is gone.
            return SparseOperator(task.owning(), design, target, order)
        except Pruned as reason:
            message = f"the design does not suit this matrix on {target.info.name}: {reason}"
            raise InputError(message) from None

    if request is None:
        made = tune_operator(
            task,
            target.info,
            settings if given is None and not is_learned else replace(settings, trials=0),
            lambda config: make(task.design(config)),
            fallback=lambda: make(given),
            verify=False,
            make_early=True,
        )
    else:
        made = make(given)
        made.tuning, made._block_summary = search_blocks(
            made._library, task, request, settings, made._summary()
        )
    made._library.use_store(settings.allows_search and (given is None or request is not None))
    return LearnedOperator(made, A) if is_learned else made  # type: ignore[return-value]


def task_for(
    source: Any, device: DeviceInfo, seed: int, dtype: Any, deterministic: bool | None, max_padding: float
) -> SpmvTask:
    atomics = deterministic is not None and not deterministic
    return SpmvTask(as_matrix(source, dtype), device, seed, float(min(max_padding, 1e300)), atomics)


def checked_options(device: DeviceInfo, design: Any, deterministic: Any, max_padding: Any) -> Design | None:
    """Refuses bad options before any work is done. Returns the parsed design, if one is given."""
    if not isinstance(deterministic, bool | np.bool_ | None):
        raise InputError(f"deterministic must be True, False or None, not {deterministic!r}")
    if not isinstance(max_padding, int | float | np.integer | np.floating) or not max_padding >= 1:
        raise InputError(f"max_padding must be a number, 1 or more, not {max_padding!r}")
    if isinstance(design, str):
        design = parse(design, Cpu() if device.kind == "cpu" else Gpu())
    if design is None:
        return None
    if not isinstance(design, Design):
        raise InputError(f"design must be text or an operator's design, not {type(design).__name__}")
    if deterministic and not design.deterministic:
        raise InputError(
            "the design adds atomically, in any order, so it is not deterministic; use sum(pass)"
        )
    return design
