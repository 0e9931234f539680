"""A problem as a GPU's main kernel sees it: Z = X Y, perhaps transposed, after any repacking."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.gemm.engines.engine import parts, rounded_up
from tilewright.gemm.operand import Operand, Storage
from tilewright.gemm.problem import Form, Problem, Sizes


class Side(NamedTuple):
    """An input. `matrix_t` in gpu.h says what its layout's parts are."""

    argument: str
    operand: Operand
    storage: Storage
    matrices: int
    along_k: bool
    unit: int
    multiple: int
    """So many elements of a line can be read at once: they are aligned, and none of them is padding."""

    @property
    def repacked_bytes(self) -> int:
        size = self.matrices * self.storage.size * self.operand.itemsize
        return size if self.argument.startswith("packed") else 0

    def vector(self, nbytes: int) -> int:
        """The elements in the widest load of up to so many bytes."""
        return math.gcd(self.multiple, nbytes // self.operand.itemsize)

    def layout(self, name: str) -> dict[str, int]:
        return {
            f"{name}_ALONG_K": int(self.along_k),
            f"{name}_UNIT": self.unit,
            f"{name}_GROUP": self.storage.group * self.operand.blocked,
            f"{name}_PIECES_FIRST": int(self.operand.pieces_first),
        }


@dataclass(frozen=True)
class View:
    problem: Problem
    """Transposed if `swapped`."""
    swapped: bool
    x: Side
    y: Side

    @property
    def repacked_bytes(self) -> int:
        return self.x.repacked_bytes + self.y.repacked_bytes

    @cached_property
    def z_multiple(self) -> int:
        """So many elements of a line of Z are aligned, and in one group."""
        problem = self.problem
        if problem.form == Form.SLICED and problem.c.by_row == self.swapped:
            return 1
        return problem.storages[2].length if problem.c.blocked else problem.line_multiples[2]

    @cached_property
    def typical(self) -> Sizes:
        """The sizes of one of the larger groups."""
        problem = self.problem
        if problem.form == Form.LISTED:
            return problem.m, problem.n, max(1, *(k for *_, k in problem.products))
        m, n = (problem.n, problem.m) if self.swapped else (problem.m, problem.n)
        m = min(m, 3 * parts(m, problem.groups))
        return (n, m, problem.k) if self.swapped else (m, n, problem.k)

    @cached_property
    def unreadable(self) -> str | None:
        """Why Hopper's copy engine cannot feed wgmma."""
        sides = self.x, self.y
        if self.problem.integer and not all(side.along_k for side in sides):
            return "wgmma needs 8-bit A and B whose lines run along k"
        if self.problem.form == Form.SLICED and (
            sides[self.swapped].operand.blocked or not sides[self.swapped].along_k
        ):
            return "the copy engine needs a sliced A by rows"
        for side in sides:
            storage = side.storage
            if side.operand.blocked and (
                storage.piece * side.operand.itemsize % 32
                or storage.group % 8
                or self.problem.k % (storage.piece if side.along_k else storage.group)
            ):
                return "the copy engine needs blocks that divide k, of 8 lines by 32 bytes or multiples"
            if side.multiple * side.operand.itemsize % 16:
                return "the copy engine needs lines of A and B that are multiples of 16 bytes"
        return None

    def tiles(self, m: int, n: int) -> int:
        """How many of that size cover Z. Of a sliced product, how many are likely to."""
        problem = self.problem
        if problem.form == Form.LISTED:
            return self._listed(m, n, 1)[0]
        rows, columns = parts(problem.m, m), parts(problem.n, n)
        if problem.form != Form.SLICED:
            return rows * columns
        size, side, across = (problem.n, n, rows) if self.swapped else (problem.m, m, columns)
        used = min(size, problem.groups)
        return max(used, parts(size, side) + used // 2) * across

    def steps(self, m: int, n: int, k: int) -> int:
        """Of that depth, in the average tile."""
        if self.problem.form != Form.LISTED:
            return parts(self.problem.k, k)
        tiles, steps = self._listed(m, n, k)
        return parts(steps, tiles)

    def _listed(self, *tile: int) -> tuple[int, int]:
        sizes, counts = self._distinct
        rows, columns, steps = (-(-sizes // tile)).T
        tiles = counts * rows * columns
        return int(tiles.sum()), int((tiles * np.maximum(steps, 1.0)).sum())

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(np.array(self.problem.products), axis=0, return_counts=True)


@lru_cache(256)
def view_of(problem: Problem, repacks: tuple[bool, bool], swapped: bool) -> View:
    a, b = (_side(problem, place, repacked) for place, repacked in enumerate(repacks))
    return View(problem.transposed, True, b, a) if swapped else View(problem, False, a, b)


def _side(problem: Problem, place: int, repacked: bool) -> Side:
    operand, storage, name = problem.operands[place], problem.storages[place], "ab"[place]
    along_k, sliced = operand.by_row != place, problem.form == Form.SLICED
    matrices = problem.groups if sliced and place else 1
    if not repacked:
        multiple = problem.line_multiples[place]
        if along_k and operand.blocked:
            multiple = math.gcd(multiple, problem.k)
        if sliced and not place and not along_k:
            multiple = 1
        return Side(
            name, operand, storage, matrices, along_k, storage.piece if operand.blocked else 1, multiple
        )
    lines, length = storage[:2]
    if not along_k and (problem.integer or (sliced and not place)):
        along_k, lines, length = True, length, lines
    # Lines start on cache lines, unless that would make them much longer.
    unit = (128 if length * operand.itemsize >= 512 else 16) // operand.itemsize
    plain = Operand(operand.dtype, "row")
    storage = plain.storage((lines, rounded_up(length, unit)))
    return Side(f"packed_{name}", plain, storage, matrices, along_k, unit, unit)
