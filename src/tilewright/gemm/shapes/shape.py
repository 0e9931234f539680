"""One row of a list of shapes, and the product that it asks for together with the command's options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tilewright.core.errors import InputError, prefixed_errors
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.operand import MAX_SIZE, Operand, default_dtypes, whole_number
from tilewright.gemm.problem import MAX_GROUPS, Problem, Sizes
from tilewright.gemm.shapes.columns import is_transpose_pair, parse_dtype, parse_layout, parse_transpose
from tilewright.gemm.shapes.table import parse_count
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.space.user import UserSpace
from tilewright.gemm.spelling import operand_named, parse_operands

_NO_EPILOGUE = "0|0.0|n|no|false|none|default|identity|linear|cublaslt_epilogue_default"

Value = TypeVar("Value")


class Cell(NamedTuple):
    column: str
    text: str


class Options(NamedTuple):
    """What the command line asks of every shape."""

    operands: Sequence[str | None] = (None, None, None)
    spaces: Sequence[UserSpace] = ()
    kernels: str | None = None
    group_count: int | None = None


@dataclass(frozen=True)
class Shape:
    line: int
    cells: Mapping[str, Cell]
    """The cells that are not empty, keyed by their meaning in `columns.py`."""
    separator: str

    @property
    def sizes(self) -> Sizes:
        m, n, k = (self._count(meaning) for meaning in "mnk")
        return m, n, k

    @property
    def batch(self) -> int:
        return self._count("batch", MAX_GROUPS)

    @property
    def has_transposes(self) -> bool:
        return any(meaning.startswith("transpose") for meaning in self.cells)

    def selection(self, options: Options) -> Selection:
        """A batch is a list of equal products, which the kind grouped_matmul runs in one launch."""
        kinds = Selection(None, *options).kinds
        operands = self._operands(options, scaled=kinds == {Kind.SCALED})
        groups, batch = options.group_count, self.batch
        count = self._count("groups", MAX_GROUPS)
        with self._cell("groups") as text:
            if text and kinds & {Kind.SLICED, Kind.LISTED}:
                groups = _agreed(count, groups, "--group_count")
            elif count > 1:
                raise InputError("groups need --kernels=slice_m or --kernels=08_grouped_matmul")
        if batch == 1:
            return Selection(None, operands, options.spaces, options.kernels, groups)
        with self._cell("batch"):
            if kinds == {Kind.BATCHED}:
                return Selection(
                    None, operands, options.spaces, options.kernels, _agreed(batch, groups, "--group_count")
                )
            if kinds & {Kind.SLICED, Kind.GELU, Kind.SCALED} and Kind.LISTED not in kinds:
                raise InputError(
                    "a batch runs only as grouped_matmul or batched_matmul, and --kernels selects another"
                )
            listed = (self.sizes,) * batch
            return Selection(
                "grouped_matmul", operands, options.spaces, options.kernels, groups, None, listed
            )

    def check_against(self, problem: Problem) -> None:
        """Refuses a cell that asks for more than `problem` computes."""
        for meaning, only in ("alpha", 1), ("beta", 0):
            with self._cell(meaning) as text:
                if text and not re.fullmatch(rf"{only}([.,]0*)?([eE][-+]?0+)?", text):
                    raise InputError(f"only {meaning} = {only} can run")
        with self._cell("epilogue") as text:
            is_gelu = Kind.of(problem) is Kind.GELU and "gelu" in str(self.cells.get("epilogue")).lower()
            if text and not is_gelu and not re.fullmatch(_NO_EPILOGUE, text.lower()):
                raise InputError("the only epilogue is a bias and GELU, which --kernels=gelu gives every row")
        with self._cell("accumulator") as text:
            if text and parse_dtype(text) != (sums := "int32" if problem.integer else "fp32"):
                raise InputError(f"this product is summed in {sums}")
        for name, operand, shape in zip("abc", problem.operands, problem.shapes, strict=True):
            with self._cell(f"ld_{name}") as text:
                if text and self._count(f"ld_{name}") != (length := shape[operand.by_row]):
                    raise InputError(
                        f"{name.upper()} is {operand} with no gaps, so its leading dimension is {length}; "
                        "a list from BLAS needs a column `order` that says `column`"
                    )
            with self._cell(f"stride_{name}") as text:
                size = shape[0] * shape[1]
                if text and problem.grouped and parse_count(text, "it", self.separator) != size:
                    raise InputError(f"each product has its own {name.upper()}, so the stride is {size}")

    @contextmanager
    def _cell(self, meaning: str) -> Iterator[str]:
        """Gives the cell's text, or "", and names its column in any error."""
        cell = self.cells.get(meaning, Cell(meaning, ""))
        with prefixed_errors(f"its column {cell.column!r} has {cell.text!r:.60}: "):
            yield cell.text

    def _count(self, meaning: str, most: int = MAX_SIZE) -> int:
        column, text = self.cells.get(meaning, Cell(meaning, "" if meaning in "mnk" else "1"))
        name = meaning if meaning in "mnk" else column
        return whole_number(parse_count(text, name, self.separator), name, most=most)

    def _operands(self, options: Options, scaled: bool) -> list[str | None]:
        """Each is `dtype:layout`, or None where neither the row nor an option says anything of it."""
        dtypes, layouts = zip(*map(self._stated, "abc", parse_operands(options.operands)), strict=True)
        if self.has_transposes:
            # As in CBLAS, all three matrices have one order, unless they are given their own.
            order = layouts[2] if layouts[2] in ("row", "column") else "row"
            layouts = tuple(self._transposed(*each, order) for each in zip("abc", layouts, strict=True))
        a, b, c = dtypes
        return [
            f"{dtype or usual}:{layout or 'row'}" if dtype or layout else None
            for dtype, layout, usual in zip(dtypes, layouts, default_dtypes(a, b, c, scaled), strict=True)
        ]

    def _stated(self, name: str, given: Operand | None) -> tuple[str | None, str | None]:
        """A matrix's dtype and layout, before any transpose. Its own columns go before those for all."""
        dtype, _, layout = (part or None for part in str(given or "").partition(":"))
        source = f"--{name.upper()} or another column"
        with self._cell(f"operand_{name}") as text:
            if text:
                own_dtype, _, own_layout = text.partition(":")
                dtype = _agreed(parse_dtype(own_dtype), dtype, source)
                layout = _agreed(parse_layout(own_layout), layout, source) if own_layout else layout
        is_own = f"dtype_{name}" in self.cells or f"operand_{name}" in self.cells or name == "c"
        with self._cell(f"dtype_{name}" if is_own else "dtype") as text:
            dtype = _agreed(parse_dtype(text), dtype, source) if text else dtype
        with self._cell(f"layout_{name}" if f"layout_{name}" in self.cells else "layout") as text:
            layout = _agreed(parse_layout(text), layout, source) if text else layout
        return dtype, layout

    def _transposed(self, name: str, layout: str | None, order: str) -> str:
        flags = set()
        with self._cell("transposes") as text:
            if text and not is_transpose_pair(text):
                raise InputError("it must be NN, NT, TN or TT")
            if text and name != "c":
                flags.add(parse_transpose(re.findall("[nt]", text.lower())["ab".index(name)]))
        with self._cell(f"transpose_{name}") as text:
            if text:
                flags.add(parse_transpose(text))
            if len(flags) > 1:
                raise InputError("another column says otherwise")
        operand = operand_named("fp16", layout or order)
        return str(operand.transposed if True in flags else operand).partition(":")[2]


def _agreed(own: Value, other: Value | None, source: str) -> Value:
    if other not in (None, own):
        raise InputError(f"{source} gives {other}; leave one of them out")
    return own
