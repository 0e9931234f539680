"""The sizes that users give: one product's, a range of m, or those of each product in a list."""

from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import InputError
from tilewright.gemm.operand import two_sizes, whole_number
from tilewright.gemm.problem import MAX_GROUPS, Problem, Sizes

_BUCKET_ENDS = 1, 4, *(1 << power for power in range(4, 31))


class Asked(NamedTuple):
    buckets: list[Sizes]
    """The sizes to tune, by rising m."""
    least: int | None = None
    """The smallest m of a range."""
    listed: tuple[Sizes, ...] = ()

    def require_served(self, problem: Problem) -> None:
        if self.least is not None and not problem.m_may_shrink:
            raise InputError(
                "a range of m needs A and C in the layout row, and a kind other than batched_matmul "
                "and grouped_matmul, which takes any sizes"
            )


def ranged_sizes(m: Any, n: Any, k: Any) -> Asked:
    if not isinstance(m, range | tuple | list):
        return Asked([(m, n, k)])
    ends = (m[0], m[-1]) if isinstance(m, range) and m else m
    least, most = two_sizes(ends, "a range of m, as its first and last,", least=0)
    if least > most or not most:
        raise InputError(f"a range of m must rise to 1 or more, and this runs from {least} to {most}")
    return Asked(
        [(end, n, k) for end in (*(end for end in _BUCKET_ENDS if least <= end < most), most)], least
    )


def listed_sizes(m: Any, n: Any, k: Any) -> Asked:
    """A size that is not a list is every product's."""
    given = {"m": m, "n": n, "k": k}
    lists = {
        name: each
        for name, each in given.items()
        if isinstance(each, tuple | list) or (isinstance(each, np.ndarray) and each.ndim)
    }
    if not lists:
        return Asked([(m, n, k)])
    count, *others = set(map(len, lists.values()))
    if others or not 1 <= count <= MAX_GROUPS:
        lengths = ", ".join(f"{name} has {len(each):,}" for name, each in lists.items())
        raise InputError(f"lists of sizes must have one length, from 1 to {MAX_GROUPS:,}; {lengths}")
    ms, ns, ks = (
        [whole_number(size, f"each {name}", least=0) for size in lists.get(name, [each] * count)]
        for name, each in given.items()
    )
    listed = tuple(zip(ms, ns, ks, strict=True))
    if not any(map(all, listed)):
        raise InputError("every product in the list is empty, so there is nothing to tune")
    return Asked([(max(ms), max(ns), max(ks))], listed=listed)
