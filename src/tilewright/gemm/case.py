"""One way to compute a product, and the description that names it."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.core.errors import InputError
from tilewright.gemm.operand import DTYPES, Operand, Operands
from tilewright.gemm.problem import Form
from tilewright.tuning.space import Config

BASIC, OPTIMIZED = "00_basic_matmul", "06_optimized_matmul"
FORMS = {
    BASIC: Form.PLAIN,
    OPTIMIZED: Form.PLAIN,
    "02_grouped_matmul_slice_m": Form.SLICED,
    "08_grouped_matmul": Form.LISTED,
    "12_quant_matmul": Form.SCALED,
    "27_matmul_gelu": Form.GELU,
}
_PADDINGS = "padding_ab", "padding_a_only", "padding_b_only"
KINDS: dict[str, tuple[str, ...]] = {
    **{kind: ("",) if form == Form.LISTED else ("", *_PADDINGS) for kind, form in FORMS.items()},
    BASIC: ("",),
    OPTIMIZED: (*_PADDINGS, "without_padding"),
}
"""Each with its choices of what to repack."""
MAX_TILE = 1 << 16
"""The longest side of a tile, and the widest band of a swizzle."""

_NUMBER = "([0-9]{1,9})"
_OPERAND = f"_({'|'.join(DTYPES)})x([A-Za-z]+(?:[0-9]+x[0-9]+)?)"
_DESCRIPTION = re.compile(
    rf"tilewright_gemm_({'|'.join(KINDS)}){_OPERAND * 3}_{_NUMBER}x{_NUMBER}x{_NUMBER}_\8x\9x{_NUMBER}"
    rf"_swizzle{_NUMBER}x([01])(?:_({'|'.join(KINDS[OPTIMIZED])}))?(?:_([a-z]+))?((?:_[a-z]+[0-9]{{1,9}})*)"
)


def kind_named(text: object) -> str:
    """With or without its number."""
    name = str(text).strip().lower()
    for kind in KINDS:
        if name in (kind, kind[3:]):
            return kind
    raise InputError(f"unknown kind {text!r}; use one of {', '.join(sorted(KINDS))}")


class Tile(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class Variant(NamedTuple):
    """What a case is before it has a tiling."""

    kind: str
    operands: Operands
    padding: str = ""

    @property
    def repacks(self) -> tuple[bool, bool]:
        """Whether A is, and whether B is."""
        both = self.padding == "padding_ab"
        return both or self.padding == "padding_a_only", both or self.padding == "padding_b_only"


@dataclass(frozen=True)
class Case:
    variant: Variant
    l1: Tile
    """What is staged in shared memory or a cache block. Its m x n is a tile of the output."""
    l0_k: int
    """The step over the L1 tile's k. It need not divide it."""
    swizzle: tuple[int, int]
    """The band's width in tiles, and 0 for bands of rows or 1 for bands of columns."""
    engine: str = ""
    """The kernel, where a device has several."""
    options: tuple[tuple[str, int], ...] = ()
    """The engine's further parameters, less those that have their default values."""

    @property
    def l0(self) -> Tile:
        return Tile(self.l1.m, self.l1.n, self.l0_k)

    @property
    def description(self) -> str:
        kind, operands, padding = self.variant
        words = [
            f"tilewright_gemm_{kind}",
            *(operand.spelling for operand in operands),
            f"{self.l1}_{self.l0}_swizzle{self.swizzle[0]}x{self.swizzle[1]}",
            padding,
            self.engine,
            *(f"{name}{value}" for name, value in self.options),
        ]
        return "_".join(filter(None, words))

    @classmethod
    def parse(cls, description: str) -> "Case | None":
        """None unless it is a whole description, to the letter."""
        if not (match := _DESCRIPTION.fullmatch(description)):
            return None
        kind, *fields, padding, engine, rest = match.groups("")
        try:
            a, b, c = (Operand.of(fields[i], fields[i + 1]) for i in (0, 2, 4))
        except InputError:
            return None
        m, n, k, l0_k, band, direction = map(int, fields[6:])
        options = tuple((name, int(value)) for name, value in re.findall("([a-z]+)([0-9]+)", rest))
        case = cls(Variant(kind, (a, b, c), padding), Tile(m, n, k), l0_k, (band, direction), engine, options)
        return case if padding in KINDS[kind] and case.description == description else None

    @property
    def config(self) -> Config:
        """As the search and the store hold it. The operands are the problem's."""
        names = "kind", "padding", "engine", "l1_m", "l1_n", "l1_k", "l0_k", "band", "direction"
        values = self.variant.kind, self.variant.padding, self.engine, *self.l1, self.l0_k, *self.swizzle
        return dict(zip(names, values, strict=True)) | dict(self.options)

    @property
    def transposed(self) -> "Case":
        """For `Problem.transposed`: the same tiles, in the same order."""
        m, n, k = self.l1
        return replace(self, l1=Tile(n, m, k), swizzle=(self.swizzle[0], 1 - self.swizzle[1]))
