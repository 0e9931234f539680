"""The public preconditioners."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import DeviceMissingError, InputError
from tilewright.linalg.launches import on_threads
from tilewright.linalg.matrices import inverse_of, is_hermitian, require_finite
from tilewright.linalg.preconditioner import MAX_LEVELS, MAX_ORDER, Preconditioner, Recipe
from tilewright.linalg.system import square_size
from tilewright.runtime.device import Device
from tilewright.runtime.registry import open_device
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.operator import SparseOperator

_COARSEST_ROWS = 300


def jacobi(A: Any, device: Any = None) -> Preconditioner:
    """Divides by the diagonal. Our solvers do that within their own kernels.

    Args:
        A: A tuned operator, whose new values it then follows, or a sparse matrix.
        device: By default the operator's, or as for `tilewright.sparse.tune`. A solver moves it to its own.

    Returns:
        An operator, which also serves as `M` in SciPy's and CuPy's solvers.

    Example:
        x, info = tw.linalg.cg(op, b, M=tw.linalg.jacobi(op))
    """
    return Preconditioner(_source(A), Recipe("jacobi"), _device(A, device))


def block_jacobi(A: Any, size: int = 4, device: Any = None) -> Preconditioner:
    """Multiplies by the inverses of the square blocks along the diagonal.

    Args:
        A, device: As for `jacobi`.
        size: The rows of a block, up to 64: best the unknowns of one node. The last block may be smaller.

    Returns:
        An operator.

    Example:
        M = tw.linalg.block_jacobi(op, size=3)
    """
    return Preconditioner(_source(A), Recipe("block_jacobi", checked_order(size, "size")), _device(A, device))


def chebyshev(A: Any, degree: int = 4, device: Any = None) -> Preconditioner:
    """A polynomial in the matrix scaled by its diagonal. It trades a solver's sums for more products.

    Args:
        A, device: As for `jacobi`.
        degree: The steps of Chebyshev's iteration, up to 64. Each but the first takes a product.

    Returns:
        An operator.

    Example:
        M = tw.linalg.chebyshev(op, degree=4)
    """
    return Preconditioner(
        _source(A), Recipe("chebyshev", checked_order(degree, "degree")), _device(A, device)
    )


def amg(
    A: Any, degree: int = 2, device: Any = None, *, mixed_precision: bool = False, **options: Any
) -> Preconditioner:
    """One V-cycle of algebraic multigrid, all in our kernels. PyAMG finds the coarse levels.

    Args:
        A: As for `jacobi`; or a PyAMG hierarchy, whose smoothers and coarse solver are replaced by ours.
        degree: The steps of Chebyshev smoothing before and after each coarse correction.
        device: As for `jacobi`.
        mixed_precision: Whether the cycle runs in single precision, which is faster. The solve keeps its own
            precision, and takes more iterations only if the condition number passes about 1e7.
        options: For `pyamg.smoothed_aggregation_solver`, such as the near null space `B`.

    Returns:
        An operator.

    Example:
        x, info = tw.linalg.cg(op, b, rtol=1e-8, M=tw.linalg.amg(op))
    """
    order = checked_order(degree, "degree")
    if hasattr(A, "levels"):
        if options:
            raise InputError(f"a hierarchy is set up already, and takes no options such as {min(options)}")
        source, hierarchy = _source(A.levels[0].A), A
    else:
        source = _source(A)
        hierarchy = _hierarchy(source.tocsr(), options) if source.shape[0] else None
    levels = list(hierarchy.levels) if hierarchy else []
    # A level that is small enough is solved outright, and needs none below it.
    while len(levels) > 2 and levels[-2].A.shape[0] <= _COARSEST_ROWS:
        levels.pop()
    if len(levels) > MAX_LEVELS:
        raise InputError(f"the hierarchy has {len(levels)} levels, and the limit is {MAX_LEVELS}")
    listed = [each for fine, coarser in pairwise(levels) for each in (fine.R, fine.P, coarser.A)]
    own = on_threads(lambda each: _own_csr(each, source.dtype), listed)
    transfers, coarse = list(zip(own[::3], own[1::3], strict=True)), own[2::3]
    if not transfers and 0 < source.shape[0] <= _COARSEST_ROWS:
        # So that a matrix too small to coarsen is solved outright.
        transfers = [(_own_csr(sp.eye_array(source.shape[0]), source.dtype),) * 2]
    recipe = Recipe("amg", order, transfers, bool(mixed_precision))
    return Preconditioner(source, recipe, _device(A, device), coarse=coarse)


def checked_order(order: Any, name: str) -> int:
    if not isinstance(order, Integral) or not 1 <= int(order) <= MAX_ORDER:
        raise InputError(f"{name} must be a whole number from 1 to {MAX_ORDER}, not {order!r}")
    return int(order)


def _source(matrix: Any) -> Any:
    square_size(matrix, "A")
    return matrix if isinstance(matrix, SparseOperator) else _own_csr(matrix)


def _own_csr(given: Any, dtype: Any = None) -> Any:
    return as_matrix(given, dtype).owned().as_scipy()


def _device(matrix: Any, name: Any) -> Device:
    return matrix._device if name is None and isinstance(matrix, SparseOperator) else open_device(name)


def _hierarchy(csr: Any, options: dict[str, Any]) -> Any:
    try:
        import pyamg
    except ImportError:
        raise DeviceMissingError(
            "amg needs PyAMG for its set-up; install Tilewright with its extra [amg]"
        ) from None
    # Our own errors for what PyAMG would stumble on.
    inverse_of(csr.diagonal(), "amg")
    require_finite(csr.data)
    symmetry = "hermitian" if is_hermitian(csr) else "nonsymmetric"
    defaults = {"symmetry": symmetry, "max_coarse": _COARSEST_ROWS, "presmoother": None, "postsmoother": None}
    try:
        with _seeded():
            return pyamg.smoothed_aggregation_solver(csr.copy(), **(defaults | options))
    except (TypeError, ValueError, np.linalg.LinAlgError) as error:
        raise InputError(f"PyAMG could not set up a hierarchy: {error}") from error


@contextmanager
def _seeded() -> Iterator[None]:
    """PyAMG draws from NumPy's global generator, which is the user's."""
    before = np.random.get_state()
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(before)
