"""A problem as a GPU's main kernel sees it: Z = X Y, perhaps transposed, after any repacking."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.core.integers import ceil_div, round_up
from tilewright.gemm.operand import Operand, Storage
from tilewright.gemm.problem import Problem, Scheduler, Sizes


class Side(NamedTuple):
    """One input of the kernel. `matrix_t` in gpu.h explains the fields of its layout."""

    argument: str
    operand: Operand
    storage: Storage
    matrices: int
    along_k: bool
    unit: int
    multiple: int
    """How many elements of a line can be read at once: they are aligned, and none is padding."""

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
            f"{name}_GROUP": self.storage.group if self.operand.blocked else 0,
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
    def weight_share(self) -> float:
        """The bytes of B as a share of those that it stands for."""
        return self.problem.weights.bits / (8 * self.problem.a.itemsize) if self.problem.weights else 1

    @property
    def repacked_bytes(self) -> int:
        return self.x.repacked_bytes + self.y.repacked_bytes

    @cached_property
    def z_multiple(self) -> int:
        """How many elements of a line of Z can be written at once: they are aligned, and in one group."""
        problem = self.problem
        if problem.scheduler == Scheduler.SLICED and problem.c.by_row == self.swapped:
            return 1
        return problem.storages[2].length if problem.c.blocked else problem.line_multiples[2]

    @cached_property
    def typical(self) -> Sizes:
        """The sizes of the product or, if it is grouped, of one of the larger groups."""
        problem = self.problem
        if problem.scheduler == Scheduler.LISTED:
            return problem.m, problem.n, max(1, *(k for *_, k in problem.products))
        m, n = (problem.n, problem.m) if self.swapped else (problem.m, problem.n)
        m = min(m, 3 * ceil_div(m * problem.batch, problem.groups))
        return (n, m, problem.k) if self.swapped else (m, n, problem.k)

    @cached_property
    def tma_prune_reason(self) -> str | None:
        """Why TMA cannot load these operands for wgmma, or None if it can."""
        sides = self.x, self.y
        if self.problem.is_8_bit and not all(side.along_k for side in sides):
            return "wgmma needs 8-bit A and B whose lines run along k"
        a = self.y if self.swapped else self.x
        if self.problem.scheduler == Scheduler.SLICED and (a.operand.blocked or not a.along_k):
            return "TMA needs a sliced A by rows"
        for side in sides:
            storage = side.storage
            if side.operand.blocked and (
                storage.piece * side.operand.itemsize % 32
                or storage.group % 8
                or self.problem.k % (storage.piece if side.along_k else storage.group)
            ):
                return "TMA needs blocks that divide k, of 8 lines by 32 bytes or multiples"
            if side.multiple * side.operand.itemsize % 16:
                return "TMA needs lines of A and B that are multiples of 16 bytes"
        return None

    def tiles(self, m: int, n: int) -> int:
        """How many m x n tiles cover Z. For a sliced product this is an estimate."""
        problem = self.problem
        if problem.scheduler == Scheduler.LISTED:
            return self._listed(m, n, 1)[0]
        rows, columns = ceil_div(problem.m, m), ceil_div(problem.n, n)
        if problem.scheduler != Scheduler.SLICED:
            return problem.batch * rows * columns
        size, side, across = (problem.n, n, rows) if self.swapped else (problem.m, m, columns)
        used = min(size, problem.groups)
        return max(used, ceil_div(size, side) + used // 2) * across

    def steps(self, m: int, n: int, k: int) -> int:
        """The steps of depth k that the average m x n tile takes."""
        if self.problem.scheduler != Scheduler.LISTED:
            return ceil_div(self.problem.k, k)
        tiles, steps = self._listed(m, n, k)
        return ceil_div(steps, tiles)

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
    a, b = (_side(problem, index, repacked) for index, repacked in enumerate(repacks))
    return View(problem.transposed, True, b, a) if swapped else View(problem, False, a, b)


def _side(problem: Problem, index: int, repacked: bool) -> Side:
    """Of A if `index` is 0, and of B if it is 1."""
    operand, storage, name = problem.operands[index], problem.storages[index], "ab"[index]
    along_k, sliced = operand.by_row != index, problem.scheduler == Scheduler.SLICED
    matrices = problem.groups if sliced and index else problem.batch
    if index and problem.weights:
        return Side(name, operand, storage, matrices, True, 1, 16)
    if not repacked and (index or not problem.activations):
        multiple = problem.line_multiples[index]
        if along_k and operand.blocked:
            multiple = math.gcd(multiple, problem.k)
        if sliced and not index and not along_k:
            multiple = 1
        unit = storage.piece if operand.blocked else 1
        return Side(name, operand, storage, matrices, along_k, unit, multiple)
    lines, length = storage[:2]
    if not along_k and (problem.is_8_bit or (sliced and not index)):
        along_k, lines, length = True, length, lines
    # Lines start on cache lines, unless that would make them much longer.
    unit = (128 if length * operand.itemsize >= 512 else 16) // operand.itemsize
    plain = Operand(operand.dtype, "row")
    storage = plain.storage((lines, round_up(length, unit)))
    return Side(f"packed_{name}", plain, storage, matrices, along_k, unit, unit)
