"""What a program takes: its arrays and scalars, by name. Calling, binding and export all follow from this.

For example, y = 2 x on vectors of any length is

    Signature((ArrayParameter("x", float32, ("n",)), ArrayParameter("y", float32, ("n",), Access.WRITE)))
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any

from tilewright.core.dtypes import DType
from tilewright.core.errors import InputError

Shape = tuple[int, ...]
Sizes = dict[str, int | None]
"""What one call makes of a signature's symbols. None is for an optional axis that it leaves out."""
_MISSING = object()


class Access(Enum):
    READ = "read"
    WRITE = "write"
    UPDATE = "read and write"
    MUTABLE = "an input that the kernel is allowed to change"


@dataclass(frozen=True)
class ArrayParameter:
    """An array, which kernels get as the address of contiguous memory."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    """A string is a symbol, which has one value throughout a call. None takes any shape."""
    access: Access = Access.READ
    _: KW_ONLY
    optional: bool = False
    """If a call leaves it out, an output is allocated, and an input is a null pointer."""
    transposed: bool = False
    """Whether its last two axes change places in memory, as those of a matrix by columns do."""
    alignment: int = 1
    """What the kernels ask of its address, besides that of an element."""
    other_dtypes: tuple[DType, ...] = ()
    packed_by: str = ""
    """For an array in a blocked layout, the call that makes one. It may then be flat too."""

    @property
    def is_output(self) -> bool:
        return self.access is Access.WRITE or self.access is Access.UPDATE

    def clashes_with(self, other: "ArrayParameter") -> bool:
        """Whether it matters if the two overlap. Two inputs may, unless only one may be changed."""
        return self.is_output or other.is_output or self.access is not other.access


@dataclass(frozen=True)
class ScalarParameter:
    """A number. Kernels get a complex one as its real and imaginary parts."""

    name: str
    dtype: DType
    default: complex | None = None


Parameter = ArrayParameter | ScalarParameter


@dataclass(frozen=True)
class Signature:
    """A call returns the first optional output, if there is one."""

    parameters: tuple[Parameter, ...]
    _: KW_ONLY
    limits: Mapping[str, range] = field(default_factory=dict)
    """The values that symbols may have."""
    optional_axis: str = ""
    """A symbol that ends shapes, and that a call may leave out of all of them."""
    aliases: frozenset[tuple[int, int]] = frozenset()
    """Pairs of positions, the lower first, at which the kernels are right to get one array twice."""
    interleaved: bool = False
    """Whether the arrays may share memory, since their owner has shown that no element is shared."""

    result: int | None = field(init=False)
    """The position of the array that a call returns."""
    _positions: Mapping[str, int] = field(init=False, repr=False)
    _defaults: tuple[Any, ...] = field(init=False, repr=False)
    _required: int = field(init=False, repr=False)
    """So many parameters come before those that all have a default."""

    def __post_init__(self) -> None:
        """Works out once what every call needs."""
        result, defaults = None, list[Any]()
        for position, each in enumerate(self.parameters):
            if isinstance(each, ScalarParameter):
                defaults.append(_MISSING if each.default is None else each.default)
                continue
            defaults.append(None if each.optional else _MISSING)
            if result is None and each.optional and each.is_output:
                result = position
        required = max(
            (position + 1 for position, each in enumerate(defaults) if each is _MISSING), default=0
        )
        positions = {each.name: position for position, each in enumerate(self.parameters)}
        vars(self).update(result=result, _positions=positions, _defaults=tuple(defaults), _required=required)

    def in_order(self, owner: str, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """A value for each parameter, from arguments by position and by name."""
        count = len(args)
        values, fits = args + self._defaults[count:], count <= len(self._defaults)
        if named:
            listed = list(values)
            for name in named:
                if (position := self._positions.get(name, -1)) >= count:
                    listed[position] = named[name]
                else:
                    fits = False
            values = tuple(listed)
        if not fits or (count < self._required and any(each is _MISSING for each in values)):
            names = ", ".join(self._positions)
            given = ", ".join([str(count), *(f"{name}=" for name in named)])
            raise InputError(
                f"{owner} takes {len(self.parameters)} arguments ({names}), and was given {given}"
            )
        return values

    def match(self, parameter: ArrayParameter, shape: Shape, sizes: Sizes, owner: str) -> None:
        """Checks an array's shape, and adds to `sizes` the symbols that it is the first to give."""
        declared = parameter.shape
        if declared is None or declared == shape:
            return
        if declared and declared[-1] == self.optional_axis and len(shape) < len(declared):
            sizes.setdefault(self.optional_axis, None)
        symbols = [each for each in declared if isinstance(each, int) or sizes.get(each, 0) is not None]
        fits = len(symbols) == len(shape)
        for symbol, extent in zip(symbols, shape, strict=True) if fits else ():
            if isinstance(symbol, str) and extent in self.limits.get(symbol, [extent]):
                symbol = sizes.setdefault(symbol, extent) or 0
            fits &= symbol == extent
        if not fits and not (parameter.packed_by and shape == (math.prod(shape_in(declared, sizes)),)):
            needed = self._needed(symbols, sizes)
            remedy = f"; {parameter.packed_by} gives that" if parameter.packed_by else ""
            raise InputError(f"{parameter.name} has shape {shape}, and {owner} needs {needed}{remedy}")

    def _needed(self, symbols: Sequence[int | str], sizes: Sizes) -> str:
        text = _shape_text(symbols)
        names = [each for each in symbols if isinstance(each, str)]
        if names and all(name in sizes for name in names):
            return f"{text}, which is {shape_in(symbols, sizes)} in this call"
        for name in names:
            if limit := self.limits.get(name):
                text += f" with {name} from {limit[0]:,} to {limit[-1]:,}"
        return text


def shape_in(declared: Sequence[int | str], sizes: Sizes) -> Shape:
    """A declared shape in one call."""
    extents = (sizes[each] if isinstance(each, str) else each for each in declared)
    return tuple(each for each in extents if each is not None)


def _shape_text(symbols: Sequence[int | str]) -> str:
    return f"({symbols[0]},)" if len(symbols) == 1 else f"({', '.join(map(str, symbols))})"
