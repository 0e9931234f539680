"""From a saved file to a preconditioner or a solver."""

from typing import Any

from tilewright.linalg.chosen import Solver
from tilewright.linalg.methods import METHODS
from tilewright.linalg.persistent import LOOPS
from tilewright.linalg.preconditioner import KINDS, MAX_LEVELS, Preconditioner, Recipe
from tilewright.linalg.preconditioners import checked_order
from tilewright.linalg.solving import Limits
from tilewright.operators.saving import Saved
from tilewright.sparse.intake import DTYPES, from_arrays
from tilewright.sparse.operator import SparseOperator


def restore(saved: Saved, device: Any, threads: int | None, limits: bool) -> Preconditioner | Solver:
    """A pickle has the sparse operator itself among its facts, and a file has its matrix."""
    facts = saved.facts
    op = facts["operator"] if isinstance(facts.get("operator"), SparseOperator) else None
    if saved.family == "preconditioner":
        with saved.parsing():
            source, *transfers = _listed(saved, facts) if op is None else (op, *_listed(saved, facts))
            recipe = _recipe(facts, source.shape, transfers)
        return Preconditioner(source, recipe, saved.open_device(device, threads), op and facts["dtype"])
    with saved.parsing():
        method, tolerances = METHODS[facts["method"]].name, Limits(facts["rtol"], facts["atol"], 0)
        if op is None:
            part = Saved("sparse", facts["matrix"], saved.arrays, saved.path, int(facts["matrix_version"]))
    op = op or part.restore(device, threads, limits)
    with saved.parsing():
        own, loop = facts.get("preconditioner"), facts.get("loop")
        if loop not in (None, *LOOPS):
            raise ValueError("it names no known loop")
        recipe = _recipe(own or {"kind": "jacobi", "order": 1}, op.shape, _listed(saved, own) if own else [])
    preconditioner = Preconditioner(op, recipe, op._device) if own else None
    return Solver(op, method, preconditioner, tolerances.rtol, tolerances.atol, loop)


def _listed(saved: Saved, facts: Any) -> list[Any]:
    """The matrices that `saved_recipe` stored end to end."""
    if len(facts["shapes"]) > 2 * MAX_LEVELS:
        raise ValueError("it has too many levels")
    found, first_row, first_entry = [], 0, 0
    for rows, columns in facts["shapes"]:
        indptr = saved.arrays["listed_indptr"][first_row : first_row + rows + 1]
        entries = slice(first_entry, first_entry + int(indptr[-1]))
        values = saved.arrays["listed_data"][entries]
        if values.dtype not in DTYPES or columns > len(saved.arrays["listed_indptr"]):
            raise ValueError("a matrix has a type or a shape that it cannot have")
        matrix = from_arrays((rows, columns), indptr, saved.arrays["listed_indices"][entries], values).owned()
        found.append(matrix.as_scipy())
        first_row, first_entry = first_row + rows + 1, entries.stop
    return found


def _recipe(facts: Any, shape: tuple[int, ...], transfers: list[Any]) -> Recipe:
    pairs, size = list(zip(transfers[::2], transfers[1::2], strict=True)), shape[0]
    is_sound = facts["kind"] in KINDS and shape == (size, size) and (facts["kind"] == "amg" or not pairs)
    for restriction, prolongation in pairs:
        is_sound &= restriction.shape[1] == size and prolongation.shape == restriction.shape[::-1]
        size = restriction.shape[0]
    is_mixed = facts.get("mixed_precision", False)
    is_sound &= is_mixed is False or (is_mixed is True and facts["kind"] == "amg")
    if not is_sound or (facts["kind"] == "jacobi" and facts["order"] != 1):
        raise ValueError("its parts do not fit together")
    return Recipe(facts["kind"], checked_order(facts["order"], "its order"), pairs, is_mixed)
