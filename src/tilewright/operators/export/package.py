"""What a family says about an operator that is to be exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.program import Array, Launch
from tilewright.runtime.device import DeviceInfo


@dataclass(frozen=True, eq=False)
class Routine:
    """Launches that run in turn, each with the same arguments after its own."""

    design: str
    signature: str
    """Of those arguments, as in `Kernel`."""
    launches: Sequence[Launch]


@dataclass(frozen=True, eq=False)
class Call:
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
    dtype: np.dtype[Any]
    calls: Sequence[Call]
    expected: Array
    bound: Array
    places: Array | None = None
    """Where each element of the output is in `expected` and `bound`, if not in its own place; -1 for gaps."""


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
