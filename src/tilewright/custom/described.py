"""The arguments that the tables of a job file describe, and what is expected of them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.custom.arguments import HostArgument, scalar
from tilewright.custom.array_formulas import evaluated
from tilewright.custom.declaration import Parameter
from tilewright.custom.expectation import is_inexact
from tilewright.custom.source import SourceKernel
from tilewright.runtime.files import reading
from tilewright.runtime.host import require_memory
from tilewright.runtime.npy import read_npy
from tilewright.tuning.space.formulas import formula

MAX_ARGUMENTS = 256
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 1 << 48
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
    if len(tables) > MAX_ARGUMENTS:
        raise InputError(f"it has {len(tables):,} arguments, and the limit is {MAX_ARGUMENTS}")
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
            cause = f", since the source has no plain declaration of {kernel.entry}"
            raise InputError(f'{name} needs a dtype, such as "float32"{"" if declared else cause}')
        found[name] = Described(name, table, own.is_pointer, dtype)
    return list(found.values())


def arguments_of(described: Sequence[Described], beside: Callable[[object], Path]) -> dict[str, HostArgument]:
    numbers = {
        name: scalar(table["value"], name, Parameter(name, is_pointer, False, dtype))
        for name, table, is_pointer, dtype in described
        if "value" in table
    }
    sizes, args = {name: number.item() for name, number in numbers.items()}, dict[str, HostArgument]()
    shapes = {each.name: _shape(each.table["shape"], sizes) for each in described if "shape" in each.table}
    nbytes = sum(
        math.prod(shapes[name]) * dtype.itemsize
        for name, _, _, dtype in described
        if name in shapes and dtype is not None
    )
    require_memory(_COPIES * nbytes, f"tuning with arrays of the shapes {[*shapes.values()]!r:.200}")
    for name, table, _, dtype in described:
        if "file" in table:
            args[name] = _loaded(beside(table["file"]))
            if dtype is not None and args[name].dtype != dtype:
                raise InputError(f"{table['file']} holds {args[name].dtype}, and {name} is {table['dtype']}")
        elif "value" in table:
            args[name] = numbers[name]
        else:
            assert dtype is not None
            args[name] = _filled(table.get("fill", "random"), shapes[name], dtype, len(args))
    return args


def expected_of(
    described: Sequence[Described], args: Mapping[str, HostArgument], beside: Callable[[object], Path]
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


def _shape(given: object, sizes: Mapping[str, Any]) -> list[int]:
    listed: list[Any] = given if isinstance(given, list) else [given]
    if len(listed) > MAX_DIMENSIONS:
        raise InputError(f"a shape may have {MAX_DIMENSIONS} sizes, and one has {len(listed):,}")
    shape = [formula(each, "a shape", sizes)(sizes) if isinstance(each, str) else each for each in listed]
    if not all(isinstance(each, int | float) and each % 1 == 0 <= each for each in shape):
        raise InputError(f"a shape must be whole numbers, 0 or more, and {given!r:.80} is {shape!r:.80}")
    if math.prod(max(int(each), 1) for each in shape) > MAX_ELEMENTS:
        raise InputError(f"the shape {given!r:.80} is too large: its sizes may multiply to {MAX_ELEMENTS:,}")
    return list(map(int, shape))


def _filled(fill: object, shape: Sequence[int], dtype: np.dtype[Any], seed: int) -> Array:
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
    if not is_inexact(dtype):
        return np.full(shape, scalar(fill, "fill", Parameter("", False, False, dtype)), dtype)
    with np.errstate(over="ignore"):
        value = np.array(float(fill)).astype(dtype)
    if math.isfinite(fill) and not np.isfinite(value):
        raise InputError(f"fill is {dtype}, which cannot hold {fill}")
    return np.full(shape, value, dtype)


def _loaded(path: Path) -> Array:
    with reading(path) as file:
        try:
            array = read_npy(file, file.seek(0, os.SEEK_END) - file.seek(0))
        except ValueError as error:
            raise InputError(f"cannot read {path} as a .npy file: {error}") from error
    return np.ascontiguousarray(array, array.dtype.newbyteorder("="))


def _evaluated(given: object, args: Mapping[str, HostArgument]) -> Array:
    return np.asarray(given) if isinstance(given, int | float) else evaluated(given, "expected", args)
