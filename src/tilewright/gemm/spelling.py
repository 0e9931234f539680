"""Kinds, operands and cases as text, in msTuner's spellings. Nothing else parses or prints them.

A description names one case:

    tilewright_gemm_06_optimized_matmul_fp16xRowMajor_fp16xzN_fp32xRowMajor
        _128x256x64_128x256x32_swizzle3x0_padding_a_only_wgmma_stages4

That is the kind; A, B and C; the L1 and L0 tiles; the swizzle; what is repacked; the engine; and its options.
Saved operators hold descriptions, and the trial store holds configurations, so neither may change.
"""

import re
from collections.abc import Sequence

from tilewright.core.errors import InputError
from tilewright.gemm.engines.case import NO_REPACKING, Case, Kind, Repacks, Tile, Variant
from tilewright.gemm.operand import DTYPES, QUANTIZED_LAYOUTS, WEIGHT_GROUPS, Operand, two_sizes
from tilewright.tuning.space import Config

KIND_NAMES = {
    Kind.BASIC: "00_basic_matmul",
    Kind.OPTIMIZED: "06_optimized_matmul",
    Kind.SLICED: "02_grouped_matmul_slice_m",
    Kind.LISTED: "08_grouped_matmul",
    Kind.SCALED: "12_quant_matmul",
    Kind.GELU: "27_matmul_gelu",
    Kind.BATCHED: "01_batched_matmul",
}
LAYOUT_NAMES = {
    "row": "RowMajor",
    "column": "ColumnMajor",
    "zN": "zN",
    "nZ": "nZ",
    "zZ": "zZ",
    "nN": "nN",
    "padding_row_major": "PaddingRowMajor",
    "padding_column_major": "PaddingColumnMajor",
}
_PADDING_NAMES = {
    (True, True): "padding_ab",
    (True, False): "padding_a_only",
    (False, True): "padding_b_only",
    NO_REPACKING: "without_padding",
}
DEFAULT_BLOCK = 64, 64
MAX_BLOCK = 1 << 12

_DTYPE_ALIASES = {"half": "fp16", "float": "fp32", **{dtype.name: name for name, dtype in DTYPES.items()}}
_LAYOUT_ALIASES = {"col": "column", **{name.lower(): layout for layout, name in LAYOUT_NAMES.items()}}
_WITH_BLOCK = re.compile(r"(.*?)[:_ ]*([0-9]{1,9})[xX]([0-9]{1,9})")
_NUMBER = "([0-9]{1,9})"
_OPERAND = f"_({'|'.join(DTYPES)}|int4)x([A-Za-z]+(?:[0-9]+(?:x[0-9]+)?)?)"
_QUANTIZED = re.compile(rf"({'|'.join(QUANTIZED_LAYOUTS)})[:_ ]*([0-9]{{0,9}})")
_DESCRIPTION = re.compile(
    rf"tilewright_gemm_({'|'.join(KIND_NAMES.values())}){_OPERAND * 3}"
    rf"_{_NUMBER}x{_NUMBER}x{_NUMBER}_\8x\9x{_NUMBER}_swizzle{_NUMBER}x([01])"
    rf"(?:_({'|'.join(_PADDING_NAMES.values())}))?(?:_([a-z]+))?((?:_[a-z]+[0-9]{{1,9}})*)"
)


def kind_named(text: object) -> Kind:
    """The name may leave out the kind's number."""
    typed = str(text).strip().lower()
    for kind, name in KIND_NAMES.items():
        if typed in (name, name[3:]):
            return kind
    raise InputError(f"unknown kind {text!r}; use one of {', '.join(sorted(KIND_NAMES.values()))}")


def dtype_named(text: object) -> str:
    name = str(text).strip().lower()
    if (name := _DTYPE_ALIASES.get(name, name)) not in DTYPES:
        raise InputError(f"unknown dtype {text!r}; use one of {', '.join(DTYPES)}")
    return name


def layout_named(text: object) -> str:
    typed = str(text).strip()
    if typed in ("NZ", "ZN", "Nz", "Zn"):
        raise InputError(
            f"the layout {typed!r} could be zN or nZ; write the order inside a block first, and small"
        )
    name = typed.lower().replace("_", "")
    if (name := _LAYOUT_ALIASES.get(name, name)) not in LAYOUT_NAMES:
        raise InputError(f"unknown layout {text!r}; use one of {', '.join(LAYOUT_NAMES)}")
    return name


def parse_operand(text: object, name: str, block: object = None) -> Operand:
    if not isinstance(text, str) or ":" not in text:
        raise InputError(f"{name} must be dtype:layout, such as fp16:row, not {text!r}")
    dtype, layout = text.split(":", 1)
    return operand_named("int4" if dtype.strip().lower() == "int4" else dtype_named(dtype), layout, block)


def parse_operands(texts: Sequence[str | None], block: object = None) -> list[Operand | None]:
    pairs = zip(texts, "ABC", strict=True)
    return [None if text is None else parse_operand(text, name, block) for text, name in pairs]


def operand_named(dtype: str, layout: object, block: object = None) -> Operand:
    """The layout may end in a block's size, such as `:32x64`, which overrides `block`."""
    quantized = _QUANTIZED.fullmatch(str(layout).strip().lower())
    if quantized or dtype == "int4":
        return _weights_named(dtype, quantized)
    match = _WITH_BLOCK.fullmatch(str(layout).strip())
    name = layout_named(match[1] if match else layout)
    if name.startswith("padding"):
        sizes = (int(match[2]), int(match[3])) if match else DEFAULT_BLOCK if block is None else block
        return Operand(dtype, name, two_sizes(sizes, "a block", most=MAX_BLOCK))
    if match:
        raise InputError(f"the layout {name} takes no block; the two padding layouts do")
    return Operand(dtype, name)


def _weights_named(dtype: str, layout: re.Match[str] | None) -> Operand:
    """A larger group lies as one of 128 does, with its scale repeated."""
    group = int(layout[2] or WEIGHT_GROUPS[-1]) if layout else 0
    group = WEIGHT_GROUPS[-1] if group and group % WEIGHT_GROUPS[-1] == 0 else group
    if not layout or dtype not in ("int4", "int8") or group not in WEIGHT_GROUPS:
        raise InputError(
            "quantized weights are int4 or int8, symmetric or asymmetric, in groups of 32, 64 or a "
            "multiple of 128, such as int4:symmetric:128"
        )
    return Operand(dtype, layout[1], group=group)


def paddings(kind: Kind) -> dict[str, Repacks]:
    """The kind's choices of what to repack, by name."""
    return {_padding_name(kind, repacks): repacks for repacks in kind.repack_choices}


def _padding_name(kind: Kind, repacks: Repacks) -> str:
    """Only the optimized kind says that it repacks nothing."""
    return _PADDING_NAMES[repacks] if any(repacks) or kind is Kind.OPTIMIZED else ""


def _operand_name(operand: Operand) -> str:
    if operand.group:
        return f"{operand.dtype}x{operand.layout.title()}{operand.group}"
    return f"{operand.dtype}x{LAYOUT_NAMES[operand.layout]}" + "x".join(map(str, operand.block or ()))


def description_of(case: Case) -> str:
    kind, operands, repacks = case.variant
    words = [
        f"tilewright_gemm_{KIND_NAMES[kind]}",
        *map(_operand_name, operands),
        f"{case.l1}_{case.l0}_swizzle{case.swizzle[0]}x{case.swizzle[1]}",
        _padding_name(kind, repacks),
        case.engine,
        *(f"{name}{value}" for name, value in case.options),
    ]
    return "_".join(filter(None, words))


def parse_description(description: str) -> Case | None:
    """None unless it is a whole description, to the letter."""
    if not (match := _DESCRIPTION.fullmatch(description)):
        return None
    kind_name, *fields, padding, engine, rest = match.groups("")
    kind = kind_named(kind_name)
    try:
        a, b, c = (operand_named(fields[i], fields[i + 1]) for i in (0, 2, 4))
        variant = Variant(kind, (a, b, c), paddings(kind)[padding])
    except (InputError, KeyError):
        return None
    m, n, k, l0_k, band, direction = map(int, fields[6:])
    options = tuple((name, int(value)) for name, value in re.findall("([a-z]+)([0-9]+)", rest))
    case = Case(variant, Tile(m, n, k), l0_k, (band, direction), engine, options)
    return case if description_of(case) == description else None


def config_of(case: Case) -> Config:
    """The case as the search and the store hold it. Its operands are part of the problem instead."""
    kind, _, repacks = case.variant
    names = "kind", "padding", "engine", "l1_m", "l1_n", "l1_k", "l0_k", "band", "direction"
    values = KIND_NAMES[kind], _padding_name(kind, repacks), case.engine, *case.l1, case.l0_k, *case.swizzle
    return dict(zip(names, values, strict=True)) | dict(case.options)
