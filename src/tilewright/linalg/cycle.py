"""A multigrid V-cycle as launches. With one level, it is just that level's smoother.

The smoother is a Chebyshev polynomial in the matrix scaled by its diagonal, which needs only a bound on the
largest eigenvalue. It is the same before and after the coarse correction, so the cycle is symmetric if the
matrix is. On a GPU, a step that keeps nothing of the last one is made by the product's own kernels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.core.program import Array, Launch, Scratch
from tilewright.linalg.launches import Vectors
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.program import with_smoothing

# Past this degree, a step for each root of a polynomial would magnify rounding errors.
_MAX_FACTORED_DEGREE = 3


class SmoothingStep(NamedTuple):
    """The change to the solution is `kept` times the last one, plus `gain` times the scaled residual."""

    kept: float
    gain: float


def smoothing_steps(degree: int, is_multigrid: bool) -> list[SmoothingStep]:
    """For eigenvalues up to 1.

    Multigrid of a low degree takes the polynomial of the first kind, one root a step, which needs no vector
    for the last change. Anything else takes the fourth kind.
    """
    if not is_multigrid or degree > _MAX_FACTORED_DEGREE:
        return [
            SmoothingStep((2 * k - 1) / (2 * k + 3) if k else 0.0, (8 * k + 4) / (2 * k + 3))
            for k in range(degree)
        ]
    # The lower end that is best for a V-cycle, as fitted by Phillips and Fischer (arXiv:2210.03179).
    lowest = 1.69 / (degree**1.68 + 2.11 * degree + 1.98)
    cosines = (math.cos(math.pi * (k + 0.5) / degree) for k in range(degree))
    return [SmoothingStep(0.0, 2 / (1 + lowest + (1 - lowest) * each)) for each in cosines]


def product_launches(
    launches: Sequence[Launch], dtype: Any, x: Any, y: Any, alpha: float = 1, beta: float = 0, *more: Any
) -> list[Launch]:
    """A sparse operator's launches, with all their arguments."""
    factors = (alpha, 0.0, beta, 0.0) if dtype.kind == "c" else (alpha, beta)
    return [replace(each, args=(*each.args, x, y, *factors, *more)) for each in launches]


@dataclass(frozen=True, eq=False)
class Level:
    matrix: SparseOperator | None
    """None if the smoother needs no product."""
    inverse: Array
    """Of the diagonal, over the bound on the eigenvalues."""
    restriction: SparseOperator | None = None
    prolongation: SparseOperator | None = None


@dataclass(frozen=True, eq=False)
class Cycle:
    levels: Sequence[Level]
    degree: int
    dtype: Any
    """Of a call's b and result. The levels may be in a narrower one."""
    coarse_inverse: SparseOperator | None = None
    """It solves below the last level, if that has a restriction."""

    def launches(
        self, device: DeviceInfo, launches_of: Callable[[SparseOperator], Sequence[Launch]]
    ) -> list[Launch]:
        """A call adds b and the result. `launches_of` gives those of an operator's product."""
        known: dict[int, Sequence[Launch]] = {}

        def known_launches(op: Any) -> Sequence[Launch]:
            if id(op) not in known:
                known[id(op)] = launches_of(op)
            return known[id(op)]

        return list(self._level(0, (), device, known_launches))

    def fused(self, device: DeviceInfo) -> list[tuple[SparseOperator, Any]]:
        """The matrices whose products make their level's steps too, each with the dtype of its b."""
        return [
            (level.matrix, self._outer_dtype(depth))
            for depth, level in enumerate(self.levels)
            if level.matrix is not None and self._is_fused(level, device)
        ]

    def _outer_dtype(self, depth: int) -> Any:
        """Of a level's b and result."""
        return self.levels[depth].inverse.dtype if depth else self.dtype

    @property
    def _steps(self) -> list[SmoothingStep]:
        return smoothing_steps(self.degree, self.levels[0].restriction is not None)

    def _is_fused(self, level: Level, device: DeviceInfo) -> bool:
        can_fuse = level.matrix is not None and level.matrix.design.writes_rows_once
        return can_fuse and device.kind != "cpu" and not self._steps[-1].kept

    def _level(
        self,
        depth: int,
        ends: tuple[Scratch, ...],
        device: DeviceInfo,
        launches_of: Callable[[Any], Sequence[Launch]],
    ) -> Iterator[Launch]:
        """`ends` are b and the result, or nothing where they are the call's."""

        def product(op: Any, x: Scratch, y: Scratch, alpha: float = 1, beta: float = 0) -> list[Launch]:
            return product_launches(launches_of(op), op.dtype, x, y, alpha, beta)

        if depth == len(self.levels):
            yield from product(self.coarse_inverse, ends[0], ends[1])
            return
        level, steps = self.levels[depth], self._steps
        vectors, is_last = Vectors(len(level.inverse), level.inverse.dtype, device), level.restriction is None
        q, e = (Scratch(vectors.nbytes if level.matrix is not None else 0) for _ in range(2))
        change = Scratch(vectors.nbytes) if steps[-1].kept else q
        outer, is_fused = self._outer_dtype(depth), self._is_fused(level, device)

        def in_product(gain: float, is_result: bool = False) -> list[Launch]:
            """A step fused into the product, from e to q or to the result. A gain of 0 gives the residual."""
            launches = with_smoothing(launches_of(level.matrix), outer)
            return product_launches(
                launches, vectors.dtype, e, q, gain, 0, level.inverse, int(is_result), *ends
            )

        def smooth(from_zero: bool, ends_level: bool) -> Iterator[Launch]:
            nonlocal e, q
            for k, step in enumerate(steps):
                is_final, has_product = k == self.degree - 1, k or not from_zero
                if has_product and is_fused:
                    yield from in_product(step.gain, is_final and ends_level)
                    e, q = q, e
                    continue
                if has_product:
                    yield from product(level.matrix, e, q)
                yield vectors.elementwise(
                    "smooth",
                    (level.inverse, q, change, e, *step, *ends),
                    outer,
                    FROM_ZERO=not has_product,
                    CONTINUES=bool(step.kept),
                    IS_CONTINUED=not is_final and bool(steps[k + 1].kept),
                    ENDS=is_final and ends_level,
                    KEEPS_B=is_final and not ends_level and not is_fused,
                )

        yield from smooth(True, is_last)
        if level.restriction is not None:
            coarse_b, coarse_e = (
                Scratch(level.restriction.shape[0] * vectors.dtype.itemsize) for _ in range(2)
            )
            yield from in_product(0) if is_fused else product(level.matrix, e, q, -1, 1)
            yield from product(level.restriction, q, coarse_b)
            yield from self._level(depth + 1, (coarse_b, coarse_e), device, launches_of)
            yield from product(level.prolongation, coarse_e, e, 1, 1)
            yield from smooth(False, True)
