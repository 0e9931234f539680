"""What is to be computed: the sizes and operands of a product, its scheduler and its epilogue."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from tilewright.core.dtypes import BY_SHORT_NAME, DTYPES
from tilewright.core.errors import InputError
from tilewright.gemm.epilogues.epilogue import GELU, IDENTITY, SCALED, Epilogue, Extra
from tilewright.gemm.operand import BYTES, EXTREMES, FLOATS, Operand, Operands, Shape, Storage, whole_number
from tilewright.gemm.weights import WeightFormat
from tilewright.runtime.cache import digest

MAX_GROUPS = 65535
DEFAULT_GROUPS = 128
TYPE_CODES = {name: dtype.kernel_code for name, dtype in DTYPES.items()}

Sizes = tuple[int, int, int]


class Scheduler(IntEnum):
    """Which products a call has. As in `kernels/arguments.h`."""

    SINGLE = 0
    SLICED = 1
    LISTED = 2
    BATCHED = 3


class KernelArguments(NamedTuple):
    """The arguments of every program. `kernels/arguments.h` says what they are."""

    a: Any
    b: Any
    c: Any
    table: Any
    codes: int
    count: int  # type: ignore[assignment]
    extras: tuple[Any, ...] = ()

    @property
    def flat(self) -> tuple[Any, ...]:
        return *self[:-1], *self.extras


@dataclass(frozen=True)
class Problem:
    """C (m x n) from A (m x k) and B (k x n), summed in float32 or int32. Each lies in one piece."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand
    scheduler: Scheduler = Scheduler.SINGLE
    groups: int = 1
    """The matrices in a sliced product's B, or the products in a list or a batch."""
    listed: tuple[Sizes, ...] = ()
    """The sizes of a list's products, if they are not even slices of k. Then m, n and k are their largest."""
    epilogue: Epilogue | None = None
    weights: WeightFormat | None = None
    """How B is stored, if it is quantized. `b` is then the matrix that it stands for."""
    activations: str = ""
    """The dtype in which a call gives A, if the program quantizes it. `a` is then what it becomes."""
    is_transposed: bool = False

    @classmethod
    def of(cls, sizes: Sizes, given: Operands, **rest: Any) -> "Problem":
        """From the operands as a call gives them."""
        a, b, c = given
        if a.group or c.group or (b.group and a.dtype not in FLOATS):
            raise InputError("only B can be quantized weights, and A must then be fp16, bf16 or fp32")
        if b.group:
            return cls(*sizes, a, Operand(a.dtype, "column"), c, weights=WeightFormat.of(b, a.dtype), **rest)
        if a.dtype in FLOATS and b.dtype in ("int8", "fp8"):
            return cls(*sizes, replace(a, dtype=b.dtype), b, c, activations=a.dtype, **rest)
        return cls(*sizes, a, b, c, **rest)

    def __post_init__(self) -> None:
        for name in "mnk":
            object.__setattr__(self, name, whole_number(getattr(self, name), name))
        if not self.is_transposed and (reason := self._wrong_types() or self._wrong_arrangement()):
            raise InputError(reason)

    def _wrong_types(self) -> str | None:
        a, b, c = (operand.dtype for operand in self.operands)
        if a in BYTES and b in BYTES:
            is_right = c in FLOATS if self.whole_epilogue else c == "int32"
            is_right &= self.epilogue != GELU
        elif a == "fp8":
            is_right = b == a and c in FLOATS and self.epilogue != GELU
        else:
            is_right = self.epilogue != SCALED and a == b and a in FLOATS and c in (a, "fp32")
        if is_right:
            return None
        a, b, c = (operand.dtype for operand in self.given)
        return (
            f"cannot multiply {a} by {b} into {c}{' in this kind' * bool(self.epilogue or self.grouped)}; "
            "A and B must have "
            "one dtype of fp16, bf16 and fp32, and C that or fp32, in any kind but quant_matmul; or each "
            "be int8 or u8, with C int32 in the basic, optimized and grouped kinds, and fp16, bf16 or "
            "fp32 in quant_matmul or with an epilogue; or both be fp8. A float A also goes with a B of int8, "
            "fp8 or quantized weights"
        )

    def _wrong_arrangement(self) -> str | None:
        is_blocked = any(operand.blocked for operand in self.operands)
        if self.scheduler == Scheduler.LISTED and is_blocked:
            return (
                "grouped_matmul takes each product's sizes from its matrices, which blocks would hide; "
                "use the layouts row and column"
            )
        if self.scheduler == Scheduler.LISTED and (
            self.extras or self.gated or self.weights or self.activations
        ):
            return "grouped_matmul has no extras, gated pairs or quantizing; use grouped_matmul_slice_m"
        if self.scheduler == Scheduler.BATCHED and (is_blocked or self.activations):
            return "batched_matmul needs the layouts row and column, and does not quantize A"
        if (self.gated or self.weights) and self.c.layout != "row":
            return "with gated pairs or quantized weights, C must have the layout row"
        if self.activations and self.a.layout != "row":
            return "an A that is to be quantized must have the layout row"
        if self.gated and self.n % 2:
            return f"gated columns come in pairs, and n is {self.n:,}"
        if not self.grouped and any(extra.axes == "gn" for extra in self.extras):
            return "an extra with the axes gn needs grouped_matmul_slice_m or batched_matmul"
        if self.grouped and self.needs_wide_sums:
            return f"int32 sums may overflow, so with groups k may be at most {self.max_int32_terms:,}"
        return None

    def __str__(self) -> str:
        sizes = f" (sizes {digest(self.listed)[:12]})" if self.listed else ""
        groups = {
            Scheduler.SLICED: f", rows in {self.groups} groups",
            Scheduler.LISTED: f", a list of {self.groups}{sizes}",
            Scheduler.BATCHED: f", a batch of {self.groups}",
        }.get(self.scheduler, "")
        own = f", {'gated ' * self.gated}epilogue {digest(repr(self.epilogue))[:12]}"
        epilogue = {None: "", GELU: ", GELU", SCALED: ", scaled"}.get(self.epilogue, own)
        return (
            "{} x {} x {}, {} by {} into {}".format(self.m, self.n, self.k, *self.given) + groups + epilogue
        )

    def __hash__(self) -> int:
        """Without a list's sizes or an epilogue's steps, which may be many."""
        return hash((self.m, self.n, self.k, self.a, self.b, self.c, self.scheduler, self.groups))

    @property
    def operands(self) -> Operands:
        """As they are multiplied."""
        return self.a, self.b, self.c

    @property
    def given(self) -> Operands:
        """As a call gives them, and descriptions name them."""
        a = replace(self.a, dtype=self.activations) if self.activations else self.a
        return a, self.weights.operand if self.weights else self.b, self.c

    @property
    def grouped(self) -> bool:
        return self.scheduler != Scheduler.SINGLE

    @property
    def batch(self) -> int:
        """The matrices in A and in C."""
        return self.groups if self.scheduler == Scheduler.BATCHED else 1

    @property
    def integer(self) -> bool:
        return self.a.dtype in BYTES

    @property
    def is_8_bit(self) -> bool:
        return self.a.itemsize == 1

    @property
    def extras(self) -> tuple[Extra, ...]:
        return self.epilogue.extras if self.epilogue else ()

    @property
    def gated(self) -> bool:
        return bool(self.epilogue and self.epilogue.gated)

    @cached_property
    def whole_epilogue(self) -> Epilogue | None:
        """What the kernels apply: the scales of quantized activations, and then `epilogue`."""
        return (self.epilogue or IDENTITY).with_row_scales() if self.activations else self.epilogue

    @property
    def call_codes(self) -> str:
        """The `struct` codes of `KernelArguments`."""
        return "PPPPii" + "P" * len(self.extras)

    def may_repack(self, a: bool, b: bool) -> bool:
        return not (a and self.activations) and not (b and self.weights)

    def shape_of(self, extra: Extra, m: Any) -> tuple[Any, ...]:
        front = (self.groups,) if self.scheduler == Scheduler.BATCHED else ()
        shapes = {
            "m": (*front, m),
            "n": (self.n,),
            "mn": (*front, m, self.shapes[2][1]),
            "gn": (self.groups, self.n),
        }
        return shapes[extra.axes]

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
        return self.integer and self.c.dtype in FLOATS and self.k > self.max_int32_terms

    def min_splits(self, step: int) -> int:
        """The fewest parts into which k may be split, if each is a whole number of steps of this length."""
        if not self.needs_wide_sums:
            return 1
        return math.ceil(math.ceil(self.k / step) / max(self.max_int32_terms // step, 1))

    @property
    def m_may_shrink(self) -> bool:
        """Whether its programs serve any smaller m too."""
        return (
            self.scheduler in (Scheduler.SINGLE, Scheduler.SLICED) and self.a.layout == self.c.layout == "row"
        )

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        a, b, (m, n) = shapes_of((self.m, self.n, self.k))
        pair = 1 + self.gated
        return a, b, (m // pair, n) if self.is_transposed else (m, n // pair)

    @cached_property
    def storages(self) -> tuple[Storage, ...]:
        """Of A, one matrix of B, and C."""
        return tuple(map(Operand.storage, self.operands, self.shapes))

    @cached_property
    def products(self) -> tuple[Sizes, ...]:
        """The sizes of each in a list, and otherwise of the one. Any may be 0."""
        count = self.groups if self.scheduler == Scheduler.LISTED else 1
        return self.listed or tuple(
            (self.m, self.n, self.k * (i + 1) // count - self.k * i // count) for i in range(count)
        )

    @cached_property
    def line_multiples(self) -> tuple[int, ...]:
        """For A, B and C, a number that divides the length of every line, or every piece of one."""
        if self.scheduler != Scheduler.LISTED:
            return tuple(storage.piece for storage in self.storages)
        by_operand = zip(self.operands, zip(*map(shapes_of, set(self.products)), strict=True), strict=True)
        return tuple(math.gcd(*(shape[operand.by_row] for shape in shapes)) for operand, shapes in by_operand)

    @cached_property
    def nbytes(self) -> tuple[int, ...]:
        if self.scheduler == Scheduler.LISTED:
            sizes = [
                sum(map(math.prod, shapes)) for shapes in zip(*map(shapes_of, self.products), strict=True)
            ]
        else:
            counts = (self.groups, self.batch) if self.is_transposed else (self.batch, self.groups)
            sizes = [
                each.size * count for each, count in zip(self.storages, (*counts, self.batch), strict=True)
            ]
        nbytes = [size * operand.itemsize for size, operand in zip(sizes, self.operands, strict=True)]
        if self.activations:
            nbytes[self.is_transposed] *= BY_SHORT_NAME[self.activations].itemsize
        if self.weights:
            n = self.m if self.is_transposed else self.n
            nbytes[not self.is_transposed] = self.groups * math.prod(self.weights.shape((self.k, n)))
        return tuple(nbytes)

    @cached_property
    def flops(self) -> int:
        return 2 * self.batch * sum(map(math.prod, self.products))

    @cached_property
    def transposed(self) -> "Problem":
        """The same product on the same memory, as C' = B' A'. The caller's rows are now its columns."""
        a, b, c = (operand.transposed for operand in self.operands)
        listed = tuple((n, m, k) for m, n, k in self.listed)
        return replace(
            self, m=self.n, n=self.m, a=b, b=a, c=c, listed=listed, is_transposed=not self.is_transposed
        )


def shapes_of(sizes: Sizes) -> tuple[Shape, Shape, Shape]:
    """Of A, B and C."""
    m, n, k = sizes
    return (m, k), (k, n), (m, n)
