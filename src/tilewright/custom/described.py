"""The arguments that the tables of a job file describe, and what is expected of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.custom.arguments import Argument, scalar
from tilewright.custom.declaration import Parameter
from tilewright.custom.expectation import is_inexact
from tilewright.custom.source import SourceKernel
from tilewright.errors import InputError
from tilewright.runtime.host import require_memory
from tilewright.runtime.kernel import Array
from tilewright.tuning.formulas import formula

_NUMPY = "abs cos cumsum exp log max maximum min minimum reshape sin sort sqrt sum tanh transpose where"
_FUNCTIONS = {name: getattr(np, name) for name in _NUMPY.split()}
# The arguments, their copies in a worker, and what is expected in float64.
_COPIES = 6


class Described(NamedTuple):
    name: str
    table: Mapping[str, Any]
    is_pointer: bool | None
    dtype: np.dtype[Any] | None
    """None only for an array in a file, which has its own."""


def described_by(tables: Sequence[Mapping[str, Any]], kernel: SourceKernel) -> list[Described]:
    """What a table leaves out comes from the entry's declaration."""
    declared = kernel._parameters or ()
    own_names = [each.name for each in declared]
    if declared and len(declared) != len(tables):
        raise InputError(f"it has {len(tables)} arguments, and {kernel.entry} takes {', '.join(own_names)}")
    found: dict[str, Described] = {}
    for place, table in enumerate(tables):
        own = declared[place] if declared else Parameter(f"arg{place}", None, False, None)
        if (name := str(table.get("name", own.name))) in found:
            raise InputError("two arguments have one name")
        if name != own.name and name in own_names:
            raise InputError(f"{name} is out of place; {kernel.entry} takes {', '.join(own_names)}")
        sources = [key for key in ("value", "shape", "file") if key in table]
        if len(sources) != 1 or ("fill" in table and "shape" not in table):
            raise InputError(f"{name} needs one of: a value, a shape with an optional fill, or a file")
        dtype = _dtype(table["dtype"], name) if "dtype" in table else None if "file" in table else own.dtype
        if dtype is None and "file" not in table:
            cause = f", since the source has no plain declaration of {kernel.entry}" * (not declared)
            raise InputError(f'{name} needs a dtype, such as "float32"{cause}')
        found[name] = Described(name, table, own.is_pointer, dtype)
    return list(found.values())


def arguments_of(described: Sequence[Described], beside: Callable[[object], Path]) -> dict[str, Argument]:
    numbers = {
        name: scalar(table["value"], name, Parameter(name, is_pointer, False, dtype))
        for name, table, is_pointer, dtype in described
        if "value" in table
    }
    sizes, args = {name: number.item() for name, number in numbers.items()}, dict[str, Argument]()
    for name, table, _, dtype in described:
        if "file" in table:
            args[name] = _loaded(beside(table["file"]))
            if dtype is not None and args[name].dtype != dtype:
                raise InputError(f"{table['file']} holds {args[name].dtype}, and {name} is {table['dtype']}")
        else:
            assert dtype is not None
            args[name] = numbers[name] if "value" in table else _filled(table, dtype, sizes, len(args))
    return args


def expected_of(
    described: Sequence[Described], args: Mapping[str, Argument], beside: Callable[[object], Path]
) -> dict[int, Array] | None:
    expected = {
        place: _loaded(beside(given)) if str(given).lower().endswith(".npy") else _evaluated(given, args)
        for place, each in enumerate(described)
        if (given := each.table.get("expected")) is not None
    }
    for place, values in expected.items():
        if (dtype := list(args.values())[place].dtype).kind == "u" and values.dtype.kind in "iu":
            expected[place] = values.astype(dtype)
    return expected or None


def _dtype(given: object, name: str) -> np.dtype[Any]:
    text = str(given).strip().lower()
    try:
        # NumPy's own float and int are 64 bits wide, and C's are not.
        dtype = np.dtype({"float": "float32", "int": "int32"}.get(text, text))
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "biu" and not is_inexact(dtype):
        raise InputError(f'{name} has the unknown dtype {given!r}; use such as "float32" or "int32"')
    return dtype


def _filled(table: Mapping[str, Any], dtype: np.dtype[Any], sizes: Mapping[str, Any], seed: int) -> Array:
    given, fill = table["shape"], table.get("fill", "random")
    shape = [
        formula(each, "a shape", sizes)(sizes) if isinstance(each, str) else each
        for each in (given if isinstance(given, list) else [given])
    ]
    if len(shape) > 32 or not all(isinstance(each, int | float) and each % 1 == 0 <= each for each in shape):
        raise InputError(f"a shape must be whole numbers, 0 or more, and {given!r} is {shape}")
    shape = list(map(int, shape))
    require_memory(_COPIES * math.prod(shape) * dtype.itemsize, f"an array of shape {shape}")
    fill = {"zeros": 0, "ones": 1}.get(fill.lower(), fill.lower()) if isinstance(fill, str) else fill
    if fill == "random":
        rng = np.random.default_rng(seed)
        if dtype.kind == "c":
            return np.asarray(rng.uniform(-1, 1, shape) + 1j * rng.uniform(-1, 1, shape)).astype(dtype)
        drawn = (
            rng.uniform(-1, 1, shape)
            if is_inexact(dtype)
            else rng.integers(0, 2 if dtype.kind == "b" else 100, shape)
        )
        return np.asarray(drawn).astype(dtype)
    if not isinstance(fill, int | float):
        raise InputError(f'fill must be a number, "zeros", "ones" or "random", not {fill!r}')
    return np.full(
        shape, fill if is_inexact(dtype) else scalar(fill, "fill", Parameter("", False, False, dtype)), dtype
    )


def _loaded(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            return np.ascontiguousarray(np.lib.format.read_array(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"cannot read {path} as a .npy file: {getattr(error, 'strerror', error)}") from error


def _evaluated(given: object, args: Mapping[str, Argument]) -> Array:
    if isinstance(given, int | float):
        return np.asarray(given)
    expression = formula(given, "expected", args, _FUNCTIONS)
    return np.asarray(expression({name: _widened(args[name]) for name in expression.names}))


def _widened(arg: Argument) -> Argument:
    """So that the kernel's rounding alone counts. What wraps round in C still does."""
    if is_inexact(arg.dtype):
        return arg.astype(np.complex128 if arg.dtype.kind == "c" else np.float64)
    return arg.astype(np.int64) if arg.dtype.name in ("int8", "int16", "int32", "uint8", "uint16") else arg
