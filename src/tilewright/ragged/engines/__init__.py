"""Chooses the engine for a device and for what the caller has pinned."""

from collections.abc import Sequence
from numbers import Integral

from tilewright.core.errors import InputError
from tilewright.core.integers import floor_pow2
from tilewright.ragged.engines.engine import Engine
from tilewright.ragged.engines.simt import SimtEngine
from tilewright.ragged.engines.vector import VectorEngine
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import Geometry
from tilewright.ragged.space.design import DESIGNS, Design, Pins
from tilewright.runtime.device import DeviceInfo

_ENGINES: dict[str, type[Engine]] = {"simt": SimtEngine, "vector": VectorEngine}


def engine_for(
    problem: Problem, geometries: Sequence[Geometry], device: DeviceInfo, design: object, size: object
) -> tuple[Engine, Design | None]:
    """The engine, and the design if the caller gave a whole one."""
    text = None if design is None else str(design).strip().lower()
    pins = Pins(text if text in DESIGNS else None, _checked_size(size, device))
    if (pins.size or 1) > 1 and pins.name in ("thread", "scale"):
        raise InputError(
            f"the design {pins.name} has no groups; leave out group_size, or use the design group"
        )
    if device.kind == "cpu":
        offered = ["vector"]
    else:
        offered = ["vector", "simt"] if device.emulating_vector_bytes else ["simt"]
    # An OpenCL device that is a CPU prefers vectors, but a pinned design or size refers to work-groups.
    name, whole = offered[0] if pins == Pins() else offered[-1], None
    if text in _ENGINES:
        name = str(text)
    elif text is not None and not pins.name:
        whole = Design.parse(text)
        name = whole.engine
    if name not in offered:
        raise InputError(f"{device} has no {name} engine; use {offered[0]}")
    engine = _ENGINES[name](problem, geometries, device, pins)
    if whole is None:
        return engine, None
    if pins.size:
        raise InputError("a whole design has its own sizes of group; leave out group_size")
    if len(whole.tilings) == 1:
        whole = Design(name, whole.threads, whole.tilings * len(geometries))
    if len(whole.tilings) != len(geometries):
        raise InputError(
            f"the design is for {len(whole.tilings)} classes, and the plan has {len(geometries)}"
        )
    return engine, whole


def _checked_size(size: object, device: DeviceInfo) -> int | None:
    most = 1024 if device.kind == "cpu" else min(device.block_threads, 1024)
    if size is None:
        return None
    if not isinstance(size, Integral) or int(size) != floor_pow2(int(size)) or int(size) > most:
        raise InputError(f"group_size must be a power of two up to {most} on {device.name}, not {size!r}")
    return int(size)
