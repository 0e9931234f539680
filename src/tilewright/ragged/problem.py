"""What a plan computes, as plain arrays, and the checks that its arguments make sense together."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.ragged.foreign import FLOAT32, FLOAT64, FLOATS, on_host
from tilewright.ragged.items import Items, firsts, unrolled

FACTORS = "alpha", "beta", "gamma"
Factor = float | Array
"""For every output, or one for each."""


@dataclass(frozen=True, eq=False)
class Problem:
    """`a` and `x` have an item for each term, output after output; `y` and `y_in` one for each output."""

    a: Items
    x: Items
    y: Items
    y_in: Items | None
    """None where it is `y`, or never read."""
    counts: Array
    factors: tuple[Factor, ...]
    dtypes: tuple[np.dtype[Any], ...]
    """Of A, X and Y."""

    @property
    def real(self) -> np.dtype[Any]:
        """The type of the sums."""
        return sum_type(self.dtypes[0])

    @cached_property
    def first_terms(self) -> Array:
        return firsts(self.counts)

    def by_output(self, values: Array) -> Array:
        """The sum of a whole number over each output's terms."""
        running = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
        sums: Array = running[self.first_terms + self.counts] - running[self.first_terms]
        return sums

    @cached_property
    def lengths(self) -> Array:
        """The products in each element of an output."""
        return self.by_output(self.a.widths)

    @cached_property
    def first_matrices(self) -> Array:
        """Where each output's first matrix starts, or -1."""
        return np.where(self.counts > 0, np.append(self.a.starts, -1)[self.first_terms], -1)

    def factor_table(self) -> Array:
        """alpha, beta and gamma of each output."""
        return np.stack([np.broadcast_to(factor, len(self.y)) for factor in self.factors], 1)

    @property
    def flops(self) -> int:
        return 2 * int(self.a.sizes.sum())

    @cached_property
    def matrix_bytes(self) -> int:
        return _distinct_elements(self.a) * self.dtypes[0].itemsize

    @cached_property
    def nbytes(self) -> int:
        """The least that must be moved: each matrix and vector once, however many terms have it."""
        passes = 1 + (np.asarray(self.factors[1]) != 0)
        of_y = int((self.y.heights * passes).sum()) * self.dtypes[2].itemsize
        return self.matrix_bytes + _distinct_elements(self.x) * self.dtypes[1].itemsize + of_y

    def restricted(self, outputs: Array) -> "Problem":
        owners, numbers = unrolled(self.counts[outputs])
        terms = self.first_terms[outputs][owners] + numbers
        return replace(
            self,
            a=self.a[terms],
            x=self.x[terms],
            y=self.y[outputs],
            y_in=None if self.y_in is None else self.y_in[outputs],
            counts=self.counts[outputs],
            factors=tuple(each if isinstance(each, float) else each[outputs] for each in self.factors),
        )


def sum_type(of_a: np.dtype[Any]) -> np.dtype[Any]:
    return FLOAT64 if of_a == FLOAT64 else FLOAT32


def _distinct_elements(items: Items) -> int:
    sizes = np.where(items.steps != 0, items.shapes, 1).prod(1) * (items.sizes > 0)
    table = np.column_stack([items.starts, sizes, items.steps])
    table = table[np.lexsort(table.T)]
    return int(table[np.diff(table, axis=0, prepend=-1).any(1), 1].sum())


def require_dtypes(dtypes: dict[str, np.dtype[Any]]) -> None:
    for name, dtype in dtypes.items():
        if dtype not in FLOATS.values():
            raise InputError(f"{name} holds {dtype}, and a plan needs floats; make it with dtype='float32'")
        if (dtype == FLOAT64) != (dtypes["A"] == FLOAT64):
            raise InputError(
                f"A is {dtypes['A']} and {name} is {dtype}; float64 mixes with no other type, "
                "so make them with one dtype="
            )
    if dtypes["Y_in"] != dtypes["Y"]:
        raise InputError(f"Y is {dtypes['Y']} and Y_in is {dtypes['Y_in']}; make them with one dtype=")


def checked_factor(value: Any, name: str, outputs: int, real: np.dtype[Any]) -> Factor:
    """Rounded to the type of the sums."""
    numbers = on_host(float(value) if type(value) is int and abs(value) < 1e308 else value, name)
    if numbers.ndim and numbers.shape not in ((outputs,), (outputs, 1)):
        raise InputError(
            f"{name} must be a number, or one for each of {outputs} outputs, and has shape {numbers.shape}"
        )
    with np.errstate(over="ignore"):
        rounded = numbers.astype(real).astype(np.float64)
    if (odd := np.flatnonzero(~np.isfinite(rounded))).size:
        whose = f" of output {odd[0]}" if numbers.ndim else ""
        raise InputError(f"{name}{whose} is {numbers.ravel()[odd[0]]}, which is not a finite {real}")
    return rounded.ravel() if numbers.ndim else float(rounded)


def require_vectors(y: Items, y_in: Items) -> None:
    if (wide := np.flatnonzero(y.widths != 1)).size:
        raise InputError(
            f"output {wide[0]} has shape {y.shape(wide[0])}; an output is a vector or one column"
        )
    if len(y_in) != len(y):
        raise InputError(f"Y has {len(y)} items, and Y_in {len(y_in)}")
    if (unlike := np.flatnonzero((y_in.shapes != y.shapes).any(1))).size:
        i = unlike[0]
        raise InputError(f"output {i} has shape {y.shape(i)}, and Y_in[{i}] has {y_in.shape(i)}")


def require_counts(given: Array, name: str, counts: Array, theirs: str) -> None:
    if len(given) != len(counts):
        raise InputError(f"{name} has indices for {len(given)} outputs, and there are {len(counts)}")
    if (unlike := np.flatnonzero(given != counts)).size:
        i = unlike[0]
        raise InputError(f"output {i} has {given[i]} terms in {name}, and {counts[i]} in {theirs}")


def refusal(counts: Array, term: int, cause: str) -> InputError:
    output = np.searchsorted(np.cumsum(counts), term, "right")
    return InputError(f"output {output}, term {term - firsts(counts)[output]}: {cause}")


def require_in_range(flat: Array, counts: Array, name: str, count: int) -> None:
    if (outside := np.flatnonzero((flat < 0) | (flat >= count))).size:
        cause = f"index {flat[outside[0]]} in {name}_js is out of range, since {name} has {count} items"
        raise refusal(counts, outside[0], cause)


def require_shapes(problem: Problem, a_js: Array, x_js: Array) -> None:
    a, x, heights = problem.a, problem.x, np.repeat(problem.y.heights, problem.counts)
    if (unlike := np.flatnonzero((a.heights != heights) | (a.widths != x.heights) | (x.widths != 1))).size:
        t = unlike[0]
        of_a, of_x = f"A[{a_js[t]}] has shape {a.shape(t)}", f"X[{x_js[t]}] has shape {x.shape(t)}"
        if x.widths[t] != 1:
            cause = f"{of_x}, and must be a vector or one column"
        elif a.heights[t] != heights[t]:
            cause = f"{of_a}, and the output has length {heights[t]}"
        else:
            cause = f"{of_a}, and {of_x}"
        hint = "; a vector in A stands for one column" if a.ranks[t] == 1 else ""
        raise refusal(problem.counts, t, cause + hint)
