"""The generated matrices that the commands take as `gallery:NAME[:SCALE]`."""

from typing import Any

import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.sparse import gallery

PREFIX = "gallery:"
_DEFAULT_SCALE = 0.1
# The smallest eigenvalue of a solvable matrix, as a share of the mean of its diagonal.
_SHIFT = 1e-4


def generate(argument: str, solvable: bool = False) -> Any:
    """No iterative solver converges on the gallery's random values. `solvable` replaces them."""
    name, _, scale = argument.removeprefix(PREFIX).partition(":")
    try:
        size = float(scale) if scale else _DEFAULT_SCALE
    except ValueError:
        raise InputError(f"the scale in {argument} must be a number, such as 0.5") from None
    matrix = gallery.generate(name.lower(), size)
    rows, columns = matrix.shape
    return _shifted_laplacian(matrix) if solvable and rows == columns else matrix


def _shifted_laplacian(matrix: Any) -> Any:
    """The Laplacian of the matrix's graph, with |A| + |A|^T as weights, made positive definite by a shift."""
    weights = abs(matrix) + abs(matrix).T
    degrees = weights.sum(axis=1)
    return sp.csr_array(sp.diags_array(degrees + _SHIFT * degrees.mean()) - weights)
