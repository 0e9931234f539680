"""The export of any operator: a C function with the parameters of its signature, for one shape of call."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilewright.core.dtypes import DTYPES
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer, Launch, Passed
from tilewright.core.signature import Access, ArrayParameter, Parameter, ScalarParameter
from tilewright.operators.binding import MAX_ALIGNMENT, Binding
from tilewright.operators.dispatch import Argument
from tilewright.operators.export.package import Example, ExampleCall, Package, Routine
from tilewright.runtime.arrays import to_host
from tilewright.runtime.device import Device

# The example's results may differ from the operator's by this many roundings of the largest element, which
# allows for another compiler or processor, and for atomic sums.
_ROUNDINGS = 64
_MAX_SHARE_OF_LARGEST = 2**-6


class _CParameter(NamedTuple):
    name: str
    type: str
    description: str
    nbytes: int | None = None
    """None for a number."""
    alignment: int = 1
    is_output: bool = False
    value: Any = None
    """A number's value in the example."""
    is_fixed: bool = False


def package_of(operator: Any, args: Sequence[Any] | None) -> Package:
    """The example expects what the operator itself makes of its arguments."""
    signature, device = operator._signature, operator._device
    given = signature.in_order(
        operator._noun, tuple(made_up(signature.parameters) if args is None else args), {}
    )
    copies = [
        np.array(to_host(value, each.name))
        if isinstance(each, ArrayParameter) and value is not None
        else value
        for each, value in zip(signature.parameters, given, strict=True)
    ]
    if signature.result is not None and copies[signature.result] is None:
        copies[signature.result] = np.zeros_like(operator._bind(copies).arguments[signature.result])
    binding: Binding = operator._bind(copies)
    key, runs, depends_on, monitor = operator._specialize(binding.shape._replace(alignment=MAX_ALIGNMENT))
    before = _as_stored(signature.parameters, copies)
    operator._call(tuple(copies))
    after = _as_stored(signature.parameters, copies)

    parameters = [
        _in_c(position, each, copies[position], binding.values[position], position in depends_on, device)
        for position, each in enumerate(signature.parameters)
    ]
    inputs = {
        parameters[position].name: array
        for position, array in before.items()
        if not parameters[position].is_output
    }
    if monitor:
        about = f"{monitor.words} zeros. If the first is not 0 after a call, an index was out of bounds"
        parameters.append(_CParameter("checks", "int64_t *", about, 8 * monitor.words, 8))
        inputs["checks"] = np.zeros(monitor.words, np.int64)

    def spelled(source: Any) -> str:
        if isinstance(source, Argument):
            return parameters[source.position].name
        return "checks" if monitor and source is monitor else repr(source)

    launches = [_with_host_data(launch, device) for launch in operator._build(key).launches] if runs else []
    codes = launches[0].kernel.codes[len(launches[0].args) :] if launches else ""
    if any(isinstance(arg, Passed) for launch in launches for arg in launch.args):
        codes = "P" * len(runs[0])
    facts = {
        "c_parameters": parameters,
        "runs": [list(map(spelled, run)) for run in runs if launches],
        "may_overlap": signature.interleaved or bool(signature.aliases),
    }
    outputs = {parameters[at].name: (before[at], after[at]) for at in before if parameters[at].is_output}
    title = f"a kernel of {', '.join(each.name for each in parameters)}"
    routines = [Routine("The operator's launches.", codes, launches)] if launches else []
    return Package(title, device.info, "signature", facts, routines, _example(inputs, outputs))


def made_up(parameters: Sequence[Parameter]) -> list[Any]:
    """Floats from 0.5 to 1.5, where most functions are defined.

    Integers are not made up, since they may be indices or divisors.
    """
    rng, found = np.random.default_rng(0), list[Any]()
    for each in parameters:
        is_float = each.dtype.name in DTYPES and each.dtype.numpy.kind not in "biu"
        if isinstance(each, ScalarParameter):
            found.append(1.0 if each.default is None and is_float else each.default)
        elif each.shape is None or any(isinstance(extent, str) for extent in each.shape):
            found.append(None)
        elif is_float:
            found.append(
                np.asarray(rng.uniform(0.5, 1.5, tuple(map(int, each.shape)))).astype(each.dtype.numpy)
            )
        else:
            found.append(
                np.zeros(tuple(map(int, each.shape)), each.dtype.numpy)
                if each.access is Access.WRITE
                else None
            )
        if found[-1] is None:
            raise InputError(f"{each.name} has a size or a value that only a call can give; pass args=[...]")
    return found


def _as_stored(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> dict[int, Array]:
    """A flat copy of each array, in the order in which the kernels have its elements."""
    return {
        position: (array.mT if each.transposed else array).flatten()
        for position, (each, array) in enumerate(zip(parameters, arguments, strict=True))
        if isinstance(each, ArrayParameter) and array is not None
    }


def _in_c(
    position: int, parameter: Parameter, given: Any, value: Any, is_fixed: bool, device: Device
) -> _CParameter:
    # A prefix keeps a name from being a keyword, a macro or one of the export's own.
    name = f"arg{position}_{re.sub(r'[^A-Za-z0-9]+', '_', parameter.name)}"[:48].rstrip("_")
    dtype = parameter.dtype
    c_type = f"{dtype.name}_t" if dtype.numpy.kind in "iu" else dtype.c_name
    if isinstance(parameter, ScalarParameter):
        if dtype.numpy.kind == "c":
            raise InputError(f"cannot export an operator that takes the complex number {parameter.name}")
        c_type = {"_Bool": "int", "_Float16": "float"}.get(c_type, c_type)
        about = f"must be {value}" if is_fixed else "a number"
        return _CParameter(name, f"{c_type} ", about, value=value, is_fixed=is_fixed)
    is_written = parameter.access is not Access.READ
    element = "void" if "_" in c_type.removesuffix("_t") else c_type
    pointer = f"{element} *" if is_written else f"const {element} *"
    if given is None:
        return _CParameter(name, pointer, "NULL", 0)
    alignment = max(parameter.alignment, given.dtype.alignment if device.reads_host_memory else MAX_ALIGNMENT)
    kind = dtype.name if dtype.name in DTYPES else f"elements of {dtype.itemsize} bytes"
    layout = "by columns" if parameter.transposed else "by rows"
    about = f"{' x '.join(map(str, given.shape)) or 1} {kind}, {layout}, at a multiple of {alignment} bytes"
    return _CParameter(name, pointer, about, given.nbytes, alignment, parameter.is_output)


def _with_host_data(launch: Launch, device: Device) -> Launch:
    """With a copy of any data that only the device has."""

    def on_host(buffer: Buffer) -> Array:
        device.synchronize()
        device.read(buffer, contents := np.empty(buffer.nbytes, np.uint8))
        return contents

    return replace(
        launch, args=tuple(on_host(arg) if isinstance(arg, Buffer) else arg for arg in launch.args)
    )


def _example(inputs: dict[str, Array], outputs: dict[str, tuple[Array, Array]]) -> Example:
    """Each output has what it held before the call and after it."""
    parts, initial, expected, bounds = [], [], [], []
    for name, (before, after) in outputs.items():
        # Complex numbers are compared as pairs of reals, and other types that C lacks as bytes.
        dtype = np.finfo(after.dtype).dtype if after.dtype.kind == "c" else after.dtype
        dtype = dtype if dtype.name in DTYPES else np.dtype(np.uint8)
        padded = [np.pad(each.view(np.uint8), (0, -each.nbytes % 256)) for each in (before, after)]
        with np.errstate(invalid="ignore"):
            values = padded[1].view(dtype).astype(np.float64)
        share = 0.0
        if dtype.kind not in "biu":
            share = min(_ROUNDINGS * float(ml_dtypes.finfo(dtype).eps), _MAX_SHARE_OF_LARGEST)  # type: ignore[no-untyped-call]
        parts.append((name, dtype, values.size))
        initial.append(padded[0])
        expected.append(values)
        bounds.append(np.full(values.size, share * np.abs(values[np.isfinite(values)]).max(initial=0)))
    if not parts:
        raise InputError("cannot export an operator that has no output")
    call = ExampleCall((), sum(size for _, _, size in parts), initial=np.concatenate(initial))
    return Example(
        inputs, parts, [call], np.concatenate(expected), np.concatenate(bounds), is_own_result=True
    )
