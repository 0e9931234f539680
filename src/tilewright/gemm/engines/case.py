"""One way to compute a product. `gemm/spelling.py` turns it into a description, and back."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tilewright.core.errors import InputError
from tilewright.gemm.epilogues.epilogue import GELU, SCALED, Epilogue
from tilewright.gemm.operand import Operands
from tilewright.gemm.problem import Problem, Scheduler, Sizes

MAX_TILE = 1 << 16
"""The longest side of a tile, and the widest band of a swizzle."""

Repacks = tuple[bool, bool]
"""Whether A, and whether B, is copied into a padded layout before the product."""
NO_REPACKING = False, False


class Kind(Enum):
    """A scheduler, and perhaps an epilogue. OPTIMIZED is BASIC, except that it may repack."""

    BASIC = auto()
    OPTIMIZED = auto()
    SLICED = auto()
    LISTED = auto()
    SCALED = auto()
    GELU = auto()
    BATCHED = auto()

    @property
    def base(self) -> "Kind":
        """The first of the kinds that compute what it does."""
        return Kind.BASIC if self is Kind.OPTIMIZED else self

    @property
    def scheduler(self) -> Scheduler:
        return Scheduler.__members__.get(self.name, Scheduler.SINGLE)

    @property
    def epilogue(self) -> Epilogue | None:
        return {Kind.GELU: GELU, Kind.SCALED: SCALED}.get(self)

    @classmethod
    def of(cls, problem: Problem) -> "Kind":
        own = (problem.scheduler, problem.epilogue if problem.epilogue in (GELU, SCALED) else None)
        return next(kind for kind in cls if (kind.scheduler, kind.epilogue) == own)

    def problem(
        self,
        sizes: Sizes,
        given: Operands,
        groups: int = 1,
        listed: tuple[Sizes, ...] = (),
        epilogue: Epilogue | None = None,
    ) -> Problem:
        if epilogue and self.epilogue:
            raise InputError("quant_matmul and matmul_gelu have epilogues of their own; leave out kind")
        rest = {"groups": groups, "listed": listed, "epilogue": epilogue or self.epilogue}
        return Problem.of(sizes, given, scheduler=self.scheduler, **rest)

    @property
    def repack_choices(self) -> list[Repacks]:
        """In the order in which their cases are listed."""
        if self in (Kind.BASIC, Kind.LISTED, Kind.BATCHED):
            return [NO_REPACKING]
        some = [(True, True), (True, False), (False, True)]
        return [*some, NO_REPACKING] if self is Kind.OPTIMIZED else [NO_REPACKING, *some]


class Tile(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class Variant(NamedTuple):
    """The part of a case that does not depend on its tiling."""

    kind: Kind
    operands: Operands
    repacks: Repacks = NO_REPACKING

    @property
    def is_basic(self) -> bool:
        """Whether it is the variant that reads both operands where they lie. Each problem has exactly one."""
        return not any(self.repacks) and self.kind is not Kind.OPTIMIZED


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
    """The engine's further parameters, except those that have their default values."""

    @property
    def l0(self) -> Tile:
        return Tile(self.l1.m, self.l1.n, self.l0_k)

    @property
    def transposed(self) -> "Case":
        """For `Problem.transposed`: the same tiles, in the same order."""
        m, n, k = self.l1
        swizzle = self.swizzle[0], 1 - self.swizzle[1]
        return Case(self.variant, Tile(n, m, k), self.l0_k, swizzle, self.engine, self.options)
