"""From the arguments of `plan_gemv` to a problem, with the memory that it is about."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.ragged import problem as checks
from tilewright.ragged.array import RaggedArray
from tilewright.ragged.foreign import FLOAT32, FLOAT64
from tilewright.ragged.indices import flattened
from tilewright.ragged.items import Items
from tilewright.ragged.memory import Memory, chosen_device, is_named
from tilewright.ragged.overlap import Footprint
from tilewright.ragged.problem import FACTORS, Problem
from tilewright.runtime.device import Device
from tilewright.runtime.registry import open_device

ARRAY_NAMES = "A", "X", "Y", "Y_in"
_WAY_OUT = "a plan cannot read what it writes, so write elsewhere or use two plans"


@dataclass(frozen=True, eq=False)
class Operands:
    problem: Problem
    arrays: dict[str, RaggedArray]
    memories: dict[str, Memory]
    items: dict[str, Items]
    """All of each array's, from the start of its buffer."""
    indices: tuple[Array, Array]
    footprint: Footprint


def gathered(arrays: dict[str, Any], a_js: Any, x_js: Any, factors: tuple[Any, ...]) -> Operands:
    """`arrays` has A, X, Y and Y_in."""
    for name, array in arrays.items():
        if not isinstance(array, RaggedArray):
            raise InputError(f"{name} must be a RaggedArray, and is a {type(array).__name__}")
        if array.device != arrays["A"].device:
            raise InputError(f"A is on {arrays['A'].device} and {name} is on {array.device}; use one device")
    memories = {name: array._memory for name, array in arrays.items()}
    items = {name: array._items.shifted(memories[name].origin) for name, array in arrays.items()}
    y, y_in = items["Y"], items["Y_in"]
    # An array of no items has no type of its own.
    dtypes = {name: array.dtype for name, array in arrays.items()}
    dtypes = {name: dtype if len(items[name]) else dtypes["Y"] for name, dtype in dtypes.items()}
    checks.require_dtypes(dtypes if len(y) else dict.fromkeys(dtypes, FLOAT32))
    checks.require_vectors(y, y_in)
    if not memories["Y"].writable:
        raise InputError("Y is read-only; make it over a buffer that can be written")
    real = checks.sum_type(dtypes["A"])
    numbers = tuple(checks.checked_factor(*pair, len(y), real) for pair in zip(factors, FACTORS, strict=True))

    of_a, of_x = flattened(a_js, "A_js"), flattened(x_js, "X_js")
    if len(of_a.counts) != len(y):
        raise InputError(f"A_js has indices for {len(of_a.counts)} outputs, and Y has {len(y)}")
    checks.require_counts(of_x.counts, "X_js", of_a.counts, "A_js")
    for name, indices in (("A", of_a), ("X", of_x)):
        checks.require_in_range(indices.flat, indices.counts, name, len(items[name]))
    own = _is_own(y, memories["Y"], y_in, memories["Y_in"]) | (np.asarray(numbers[1]) == 0)
    kinds = dtypes["A"], dtypes["X"], dtypes["Y"]
    a, x = items["A"][of_a.flat], items["X"][of_x.flat]
    problem = Problem(a, x, y, None if own.all() else y_in, of_a.counts, numbers, kinds)
    checks.require_shapes(problem, of_a.flat, of_x.flat)

    footprint = Footprint(y, memories["Y"])
    for name, indices in (("A", of_a), ("X", of_x)):
        used, terms = np.unique(indices.flat, return_inverse=True)
        under = footprint.outputs_under(items[name][used], memories[name])[terms]
        if (clashes := np.flatnonzero(under >= 0)).size:
            t = clashes[0]
            cause = f"{name}[{indices.flat[t]}] overlaps output {under[t]}; {_WAY_OUT}"
            raise checks.refusal(indices.counts, t, cause)
    others = np.flatnonzero(~own)
    under = footprint.outputs_under(y_in[others], memories["Y_in"])
    if (clashes := np.flatnonzero(under >= 0)).size:
        raise InputError(
            f"Y_in[{others[clashes[0]]}] overlaps output {under[clashes[0]]}; "
            "it must be exactly its own output, or apart from all"
        )
    return Operands(problem, arrays, memories, items, (of_a.flat, of_x.flat), footprint)


def _is_own(y: Items, of_y: Memory, y_in: Items, of_y_in: Memory) -> Array:
    """Which outputs are their own Y_in."""
    (space, address), (other_space, other_address) = of_y.address, of_y_in.address
    same_starts = (y.starts - y_in.starts) * of_y.dtype.itemsize == other_address - address
    own: Array = (space == other_space) & same_starts & (y.steps == y_in.steps).all(1)
    return own


def device_of(operands: Operands, name: Any, threads: int | None, queue: Any) -> Device:
    """That of the arrays, with the caller's threads or queue."""
    home = operands.memories["Y"].device
    if name is not None and not is_named(name, home):
        raise InputError(f"the arrays are on {home.info.name}, and the device is {name}; make them there")
    device = home if threads is None and home.info.kind != "cpu" else open_device(home.info.name, threads)
    if queue is not None:
        device = chosen_device(None, queue)
        if device.info.name != home.info.name:
            raise InputError(
                f"the arrays are on {home.info.name}, and the queue is on {device.info.name}; "
                "make them with the same queue="
            )
    if device.info.kind == "opencl":
        for array, memory in operands.memories.items():
            if memory.device.stream.context != device.stream.context:
                raise InputError(
                    f"{array} is of another OpenCL context than the plan; make all with one queue="
                )
    if operands.problem.real == FLOAT64 and not device.info.float64:
        raise InputError(f"{device.info} has no float64; use float32")
    return device
