"""What solvers and preconditioners need to know about a matrix, worked out on the host from SciPy's CSR."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.integers import ceil_div
from tilewright.core.program import Array
from tilewright.runtime.host import require_memory

_ROUNDINGS = 100
_ARNOLDI_STEPS, _ARNOLDI_MARGIN = 15, 1.1
# Gershgorin's bound for a matrix with a dominant diagonal, which is seldom far from the truth.
_DOMINANT = 2.01


def is_hermitian(csr: Any) -> bool:
    """Each row is, but for rounding."""
    gap, size = _row_sizes(csr - csr.conj().T, np.float64), _row_sizes(csr, np.float64)
    return not np.any(gap > _ROUNDINGS * np.finfo(csr.dtype).eps * size)


def _row_sizes(csr: Any, dtype: Any = None) -> Array:
    """The sum of each row's magnitudes, by default in the matrix's own precision."""
    sizes = sp.csr_array((abs(csr.data), csr.indices, csr.indptr), csr.shape)
    return np.asarray(sizes @ np.ones(csr.shape[1], dtype or sizes.dtype))


def adjoint_of(csr: Any) -> Any:
    """The conjugate transpose, in CSR."""
    return sp.csr_array(csr.conj().T)


def inverse_of(diagonal: Array, name: str) -> Array:
    """`name` is the preconditioner's, for the message."""
    with np.errstate(all="ignore"):
        inverse: Array = 1 / diagonal
    if len(bad := np.flatnonzero(~np.isfinite(inverse) | ~np.isfinite(diagonal))):
        raise InputError(
            f"{name} divides by the diagonal, which is {diagonal[bad[0]]} in row {bad[0]:,} and unusable in "
            f"{len(bad):,} of {len(diagonal):,} rows; reorder the rows, or solve with no preconditioner"
        )
    return inverse


def require_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise InputError("the matrix has a NaN or an infinity, so no preconditioner can be made from it")


def inverse_blocks(csr: Any, size: int) -> Array:
    """As `elements.h` lays them out. A last block that is too short is filled up from the identity."""
    rows, count = csr.shape[0], ceil_div(csr.shape[0], size)
    blocks = np.zeros((count * size, size), np.result_type(csr.dtype, np.float64))
    blocks[np.arange(rows, count * size), np.arange(rows, count * size) % size] = 1
    row, column = (coo := csr.tocoo()).coords
    inside = row // size == column // size
    blocks[row[inside], column[inside] % size] = coo.data[inside]
    blocks = blocks.reshape(count, size, size)
    with np.errstate(all="ignore"):
        is_usable = np.isfinite(np.linalg.slogdet(blocks).logabsdet)
        inverse = np.linalg.inv(blocks if is_usable.all() else blocks[:0]).astype(csr.dtype)
    if not is_usable.all() or not (is_usable := np.isfinite(inverse).all(axis=(1, 2))).all():
        raise InputError(
            f"block_jacobi inverts the diagonal's blocks, and that from row {is_usable.argmin() * size:,} "
            "is singular or not finite; choose another size, or solve with no preconditioner"
        )
    return np.ascontiguousarray(inverse.reshape(-1, size)[:rows].T)


def spectral_bound(csr: Any, inverse: Array) -> float:
    """For the eigenvalues of the matrix with its rows scaled by `inverse`.

    It is Gershgorin's bound or, if that is lower, Arnoldi's estimate with a margin.
    """
    bound = float((_row_sizes(csr) * abs(inverse)).max(initial=1))
    if not np.isfinite(bound):
        raise InputError(f"the sums of the matrix's rows overflow {csr.dtype}; scale the matrix down")
    if bound <= _DOMINANT:
        return bound
    # Scaled on both sides, a symmetric matrix stays so.
    right, steps = np.sqrt(abs(inverse)), min(_ARNOLDI_STEPS, len(inverse))
    left, dtype = inverse / right, inverse.dtype
    basis, small = np.zeros((steps + 1, len(inverse)), dtype), np.zeros((steps + 1, steps), dtype)
    basis[0] = np.random.default_rng(0).standard_normal(len(inverse))
    basis[0] /= np.linalg.norm(basis[0])
    for k in range(steps):
        vector = left * (csr @ (right * basis[k]))
        small[: k + 1, k] = (basis[: k + 1] @ vector.conj()).conj()
        vector -= small[: k + 1, k] @ basis[: k + 1]
        small[k + 1, k] = length = np.linalg.norm(vector)
        if length <= np.sqrt(np.finfo(dtype).eps):
            break
        basis[k + 1] = vector / length
    return min(bound, _ARNOLDI_MARGIN * max(1.0, float(abs(np.linalg.eigvals(small[:-1])).max())))


def galerkin(restriction: Any, csr: Any, prolongation: Any) -> Any:
    """The matrix of the next coarser level."""
    return sp.csr_array(_product(restriction, _product(csr, prolongation)))


def _product(left: Any, right: Any) -> Any:
    entries = min(
        int(np.diff(right.indptr)[left.indices].sum(dtype=np.int64)), left.shape[0] * right.shape[1]
    )
    require_memory(entries * (4 + right.dtype.itemsize), "a coarse level of the multigrid hierarchy")
    return left @ right
