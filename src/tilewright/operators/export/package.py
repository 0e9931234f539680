"""What a family says about an operator that is to be exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.core.program import Array, Launch
from tilewright.runtime.device import DeviceInfo


@dataclass(frozen=True, eq=False)
class Routine:
    """Launches that run in turn, each with the same arguments after its own."""

    design: str
    codes: str
    """Of those arguments, as in `Kernel`."""
    launches: Sequence[Launch]


@dataclass(frozen=True, eq=False)
class ExampleCall:
    """After it, the output's first `elements` must be `scale` times those expected."""

    numbers: tuple[float, ...]
    """Its arguments that are not arrays."""
    elements: int
    scale: float = 1.0
    initial: Array | None = None
    """What the output holds before it; by default poison."""


@dataclass(frozen=True, eq=False)
class Example:
    """Calls on one set of inputs. The first writes all of the output, and is timed."""

    inputs: Mapping[str, Array]
    outputs: Sequence[tuple[str, np.dtype[Any], int]]
    """Each one's name, type and count of elements. The example has them end to end, as one output."""
    calls: Sequence[ExampleCall]
    expected: Array
    bound: Array
    places: Array | None = None
    """Where each element of the output is in `expected` and `bound`, if not in its own place; -1 for gaps."""
    is_own_result: bool = False
    """Whether it expects what the operator gave in Python, and not an independent result in float64."""

    @property
    def offsets(self) -> dict[str, int]:
        """Where each output starts, in bytes."""
        starts = accumulate((dtype.itemsize * size for _, dtype, size in self.outputs), initial=0)
        return {name: start for (name, _, _), start in zip(self.outputs, starts, strict=False)}

    @property
    def output_bytes(self) -> int:
        return sum(dtype.itemsize * size for _, dtype, size in self.outputs)


@dataclass(frozen=True, eq=False)
class Package:
    title: str
    device: DeviceInfo
    style: str
    """The template that declares the operator's call, and makes it from the routines."""
    facts: Mapping[str, Any]
    """What that template needs."""
    routines: Sequence[Routine]
    example: Example
    spare_bytes: int = 0
    """Scratch for the call itself, ahead of the launches'."""
