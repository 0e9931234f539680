"""Compares a product with the small table of expected values from `reference.py`, in `kernels/judge.c`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilewright.core.program import Array, Launch
from tilewright.gemm.engines.engine import KERNELS
from tilewright.gemm.operand import Operand, Shape
from tilewright.gemm.packing import unpack
from tilewright.gemm.problem import TYPE_CODES
from tilewright.runtime import host
from tilewright.runtime.cpu import CpuDevice
from tilewright.runtime.device import Executable
from tilewright.runtime.sources import read_kernel
from tilewright.tuning.verify import Output, WrongResult
from tilewright.tuning.verify.on_device import Pooling

_ELEMENTS_A_THREAD = 1 << 18


def limits(dtype: np.dtype[Any]) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


class Lines(NamedTuple):
    """For each line of an output: its first element, its length, and where its expectations start."""

    starts: Array
    lengths: Array
    pooled: Array


@dataclass(frozen=True, eq=False)
class PooledOutput(Output):
    """Element j of line i must be within `bound` of `expected`, at `lines.pooled[i] + places[j]` of each."""

    lines: Lines = field(kw_only=True)
    places: Array = field(kw_only=True)
    elements: int = field(kw_only=True)
    blocks: tuple[Operand, Shape] | None = field(kw_only=True, default=None)
    """A blocked output's layout and shape. Its lines are its rows once unpacked, and its padding is zeros."""

    @property
    def size(self) -> int:
        return self.elements

    @property
    def pooling(self) -> Pooling:
        return Pooling(*self.lines, self.places)

    @property
    def is_plain(self) -> bool:
        return self.blocks is None

    @cached_property
    def _judge(self) -> Executable:
        narrow = self.dtype.itemsize == 2
        with np.errstate(invalid="ignore"):
            values = np.arange(narrow << 16, dtype=np.uint16).view(self.dtype).astype(np.float32)
        members = min(host.default_threads(), 1 + self.size // _ELEMENTS_A_THREAD)
        largest = 0.0 if self.dtype.kind == "i" else float(limits(self.dtype).max)
        lines = (np.ascontiguousarray(each, np.int64) for each in self.lines)
        tables: tuple[Array, ...] = (values, *lines, self.places.astype(np.int32), self.expected, self.bound)
        macros = {"TYPE": TYPE_CODES[self.dtype.name]}
        kernel = read_kernel(KERNELS / "judge.c", "judge", "iqd" + "P" * 9, macros)
        return CpuDevice().prepare([Launch(kernel, (members, self.lines.starts.size, largest, *tables))])

    def compare(self, actual: Array) -> float:
        if self.blocks:
            operand, shape = self.blocks
            packed, actual = actual, unpack(actual.ravel(), operand.layout, shape, operand.block)
            bits = f"u{actual.itemsize}"
            if np.count_nonzero(packed.view(bits)) != np.count_nonzero(actual.view(bits)):
                raise WrongResult("its padding is not zeros")
        worst = np.zeros(self.lines.starts.size + 1)
        self._judge(None, actual.ctypes.data, worst.ctypes.data)
        if worst[line := int(worst.argmax())] <= 1:
            return float(worst[line])
        start, length, pooled = (int(each[line]) for each in self.lines)
        got = actual.ravel()[start : start + length].astype(np.float64)
        want, bound = (table[pooled + self.places[:length]] for table in (self.expected, self.bound))
        place = int(np.argmax(~(np.abs(got - want) <= bound)))
        raise WrongResult.at(start + place, got[place], want[place], bound[place])
