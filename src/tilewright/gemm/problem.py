"""What is to be computed: a form of product, its sizes, and its operands."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from tilewright.core.dtypes import DTYPES
from tilewright.core.errors import InputError
from tilewright.gemm.operand import BYTES, EXTREMES, FLOATS, Operand, Operands, Shape, Storage, whole_number
from tilewright.runtime.cache import digest

MAX_GROUPS = 65535
DEFAULT_GROUPS = 128
TYPE_CODES = {name: dtype.kernel_code for name, dtype in DTYPES.items()}
CALL_SIGNATURE = "PPPPPii"

Sizes = tuple[int, int, int]


class Form(IntEnum):
    """As in `kernels/forms.h`, which says what each computes."""

    PLAIN = 0
    GELU = 1
    SCALED = 2
    SLICED = 3
    LISTED = 4


class KernelArguments(NamedTuple):
    """The arguments of every program. `kernels/forms.h` says what they are."""

    a: Any
    b: Any
    c: Any
    first: Any
    second: Any
    codes: int
    count: int  # type: ignore[assignment]


def _makes_sense(form: Form, a: str, b: str, c: str) -> bool:
    if a in BYTES and b in BYTES:
        return c in FLOATS if form == Form.SCALED else c == "int32" and form != Form.GELU
    return form != Form.SCALED and a == b and a in FLOATS and c in (a, "fp32")


@dataclass(frozen=True)
class Problem:
    """C (m x n) from A (m x k) and B (k x n), summed in float32 or int32. Each lies in one piece."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand
    form: Form = Form.PLAIN
    groups: int = 1
    """The matrices in a sliced product's B, or the products in a list."""
    listed: tuple[Sizes, ...] = ()
    """The sizes of a list's products, if they are not even slices of k. Then m, n and k are their largest."""

    def __post_init__(self) -> None:
        for name in "mnk":
            object.__setattr__(self, name, whole_number(getattr(self, name), name))
        a, b, c = (operand.dtype for operand in self.operands)
        if not _makes_sense(self.form, a, b, c):
            raise InputError(
                f"cannot multiply {a} by {b} into {c}{' in this kind' * bool(self.form)}; A and B must have "
                "one dtype of fp16, bf16 and fp32, and C that or fp32, in any kind but quant_matmul; or each "
                "be int8 or u8, with C int32 in the basic, optimized and grouped kinds, and fp16, bf16 or "
                "fp32 in quant_matmul"
            )
        if self.form == Form.LISTED and any(operand.blocked for operand in self.operands):
            raise InputError(
                "grouped_matmul takes each product's sizes from its matrices, which blocks would hide; "
                "use the layouts row and column"
            )

    def __str__(self) -> str:
        sizes = f" (sizes {digest(self.listed)[:12]})" if self.listed else ""
        form = {
            Form.GELU: ", GELU",
            Form.SCALED: ", scaled",
            Form.SLICED: f", rows in {self.groups} groups",
            Form.LISTED: f", a list of {self.groups}{sizes}",
        }.get(self.form, "")
        return f"{self.m} x {self.n} x {self.k}, {self.a} by {self.b} into {self.c}{form}"

    def __hash__(self) -> int:
        """Without a list's sizes, which may be many."""
        return hash((self.m, self.n, self.k, self.a, self.b, self.c, self.form, self.groups))

    @property
    def operands(self) -> Operands:
        return self.a, self.b, self.c

    @property
    def grouped(self) -> bool:
        return self.form in (Form.SLICED, Form.LISTED)

    @property
    def integer(self) -> bool:
        return self.a.dtype in BYTES

    @property
    def max_int32_terms(self) -> int:
        """How many products of an element of A and one of B always fit an int32 sum. For 8-bit inputs."""
        return (2**31 - 1) // abs(EXTREMES[self.a.dtype] * EXTREMES[self.b.dtype])

    @property
    def needs_wide_sums(self) -> bool:
        """Whether C is a float, and the integer sum behind it could overflow int32.

        The engines then split k into parts of at most `max_int32_terms`, and add the parts in int64.
        An int32 C needs no such care: a sum that wraps on the way is still exact if its total fits.
        """
        return self.form == Form.SCALED and self.k > self.max_int32_terms

    def min_splits(self, step: int) -> int:
        """The fewest parts into which k may be split, if each is a whole number of steps of this length."""
        if not self.needs_wide_sums:
            return 1
        return math.ceil(math.ceil(self.k / step) / max(self.max_int32_terms // step, 1))

    @property
    def m_may_shrink(self) -> bool:
        """Whether its programs serve any smaller m too."""
        return self.form != Form.LISTED and self.a.layout == self.c.layout == "row"

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        return shapes_of((self.m, self.n, self.k))

    @cached_property
    def storages(self) -> tuple[Storage, ...]:
        """Of A, one matrix of B, and C."""
        return tuple(map(Operand.storage, self.operands, self.shapes))

    @cached_property
    def products(self) -> tuple[Sizes, ...]:
        """The sizes of each in a list, and otherwise of the one. Any may be 0."""
        count = self.groups if self.form == Form.LISTED else 1
        return self.listed or tuple(
            (self.m, self.n, self.k * (i + 1) // count - self.k * i // count) for i in range(count)
        )

    @cached_property
    def line_multiples(self) -> tuple[int, ...]:
        """For A, B and C, a number that divides the length of every line, or every piece of one."""
        if self.form != Form.LISTED:
            return tuple(storage.piece for storage in self.storages)
        by_operand = zip(self.operands, zip(*map(shapes_of, set(self.products)), strict=True), strict=True)
        return tuple(math.gcd(*(shape[operand.by_row] for shape in shapes)) for operand, shapes in by_operand)

    @cached_property
    def nbytes(self) -> tuple[int, ...]:
        if self.form == Form.LISTED:
            sizes = [
                sum(map(math.prod, shapes)) for shapes in zip(*map(shapes_of, self.products), strict=True)
            ]
        else:
            sizes = [self.storages[0].size, self.storages[1].size * self.groups, self.storages[2].size]
        return tuple(size * operand.itemsize for size, operand in zip(sizes, self.operands, strict=True))

    @cached_property
    def flops(self) -> int:
        return 2 * sum(map(math.prod, self.products))

    @cached_property
    def transposed(self) -> "Problem":
        """The same product on the same memory, as C' = B' A'. The form's rows are now its columns."""
        a, b, c = (operand.transposed for operand in self.operands)
        listed = tuple((n, m, k) for m, n, k in self.listed)
        return replace(self, m=self.n, n=self.m, a=b, b=a, c=c, listed=listed)


def shapes_of(sizes: Sizes) -> tuple[Shape, Shape, Shape]:
    """Of A, B and C."""
    m, n, k = sizes
    return (m, k), (k, n), (m, n)
