"""Verifies a problem's kernels. The reference runs on their own device, and its results stay there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.program import Array, Buffer, Launch
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS, LIMITS
from tilewright.runtime.device import Device
from tilewright.te.auto.problem import Problem
from tilewright.tuning.verify import Output, Verifier


@dataclass(frozen=True, eq=False)
class _Expectation(Output):
    fetch: Callable[[], object] = tuple
    """Fills `expected` and `bound`, which until then take no memory."""

    def compare(self, actual: Array) -> float:
        self.fetch()
        return super().compare(actual)


class ExpressionVerifier(Verifier):
    """`launches` are those of `reference`, for `host`: this device, or the CPU if that has no float64."""

    def __init__(
        self,
        device: Device,
        problem: Problem,
        inputs: Mapping[ir.Buffer, Array],
        reference: Problem,
        launches: Sequence[Launch],
        host: Device,
    ) -> None:
        self._host, self._unread = host, list[tuple[Buffer, Array]]()
        tables = [np.empty(problem.shape(each.buffer), each.dtype) for each in reference.outputs]
        arguments: dict[ir.Buffer, Array | Output] = dict(inputs)
        for output, expected, bound in zip(problem.outputs, tables[::2], tables[1::2], strict=True):
            dtype, poison = np.dtype(output.dtype), _poison(output.dtype)
            arguments[output.buffer] = _Expectation(dtype, poison, expected, bound, fetch=self._fetch)
        super().__init__(device, [tuple(arguments[each.buffer] for each in problem.tensors)])
        given = [inputs[each.buffer] for each in problem.tensors if each.buffer in inputs]
        held = [self._inputs[id(each)].buffer if host is device else host.upload(each) for each in given]
        made = [
            host.upload(each) if host.reads_host_memory and each.ndim else host.allocate(each.nbytes)
            for each in tables
        ]
        host.prepare(launches)(host.stream, *(each.handle for each in (*held, *made)))
        host.synchronize()
        self._unread = [
            (buffer, table) for buffer, table in zip(made, tables, strict=True) if buffer.owner is not table
        ]
        if host is device:
            self._tables |= {
                (id(table), table.dtype.name): buffer for buffer, table in zip(made, tables, strict=True)
            }
        else:
            self._fetch()

    def _fetch(self) -> None:
        while self._unread:
            self._host.read(*self._unread.pop())


def _poison(dtype: str) -> Any:
    """What an output holds before a kernel runs."""
    return np.nan if dtype in FLOATS else LIMITS[dtype][1] * 2 // 3 or 1
