"""From a design's graph to stages of steps. Planning copies entries only for `blocks` and `split`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.graph.design import CODED_FORMS, Design, Fork, Graph, Leaf, Then
from tilewright.sparse.graph.operators import Bands, Block, Blocks, ByColumn, Panels, Sort, Split, Values
from tilewright.sparse.intake import transposed
from tilewright.sparse.packing import by_column, sliced, triangle
from tilewright.sparse.packing import part as operators
from tilewright.sparse.packing.part import Mode, Part
from tilewright.sparse.packing.steps import (
    PackingContext,
    Stages,
    Vectors,
    combine,
    with_atomic_sums,
)
from tilewright.sparse.problem import Matrix
from tilewright.tuning.task import Pruned

T = TypeVar("T")
ONE_VECTOR = Vectors()
MAX_CODES = 255
_CACHED_PARTS = 4
_NEEDS = {
    "single": "one value",
    "dictionary": f"at most {MAX_CODES} distinct values",
    "float32": "float64 values that are exact in float32",
    "symmetric": "exactly symmetric entries",
}


@dataclass(frozen=True, eq=False)
class PackingPlan:
    stages: Stages
    context: PackingContext


class Planner:
    """Plans designs for one matrix. Similar designs begin alike, so the last few parts are cached."""

    def __init__(self, matrix: Matrix, threads: int, max_padding: float = float("inf")) -> None:
        self.matrix, self.max_padding = matrix, max_padding
        self.stores_nans = False
        """Whether parts that store their values get NaNs instead."""
        self.whole = operators.whole(matrix, threads)
        self._cache: dict[Hashable, Any] = {}

    @cached_property
    def dictionary(self) -> Array | None:
        """The padding value and then the distinct values, if they are real, finite and fit one-byte codes."""
        if self.matrix.dtype.kind == "c":
            return None
        listed = np.full(1 + MAX_CODES, -0.0, self.matrix.dtype)
        count = self.whole.run("list_values", self.matrix.nnz, listed)
        return listed[: 1 + max(count, 1)] if count <= MAX_CODES else None

    @cached_property
    def _fits_floats(self) -> bool:
        return self.matrix.dtype == np.float64 and bool(self.whole.run("fit_floats", self.matrix.nnz))

    @cached_property
    def _is_symmetric(self) -> bool:
        return triangle.is_symmetric(self.whole)

    @cached_property
    def _mirrored(self) -> Part:
        """The transpose, of a matrix with a symmetric pattern."""
        return (
            self.whole if self._is_symmetric else replace(self.whole, values=transposed(self.matrix).values)
        )

    def can_store(self, form: str) -> bool:
        """Whether `values(form)` loses nothing. It may take a pass over the matrix, the first time."""
        match form:
            case "float32":
                return self._fits_floats
            case "symmetric":
                return self._is_symmetric
            case "dictionary" | "single":
                return self.dictionary is not None and (form == "dictionary" or len(self.dictionary) == 2)
        return True

    def plan(self, design: Design, device: DeviceInfo, vectors: Vectors = ONE_VECTOR) -> PackingPlan:
        """Raises `Pruned` if the design does not suit the matrix."""
        forms = design.value_forms
        if "symmetric" in forms and design.takes_any_values:
            if not self._is_symmetric and not triangle.is_symmetric(self.whole, in_values=False):
                raise Pruned("values(symmetric) needs a real matrix with a symmetric pattern")
        elif "float32" in forms and design.takes_any_values:
            if self.matrix.dtype != np.float64:
                raise Pruned("values(float32) needs a float64 matrix")
        elif unfit := [form for form in forms if not self.can_store(form)]:
            raise Pruned(f"values({max(unfit)}) needs a matrix with {_NEEDS[max(unfit)]}, real and finite")
        if "symmetric" in forms and vectors != ONE_VECTOR:
            raise Pruned("values(symmetric) is for one vector at a time")
        matrix, dictionary = self.matrix, self.dictionary if forms & set(CODED_FORMS) else None
        context = PackingContext(
            device,
            design.execution,
            matrix.rows,
            matrix.columns,
            matrix.dtype,
            vectors,
            self.max_padding,
            dictionary,
            "float32" in forms and self._fits_floats,
        )
        stages = self._stages(context, design.graph, self.whole, ())
        return PackingPlan([stage for stage in stages if stage], context)

    def _cached(self, route: Hashable, make: Callable[[], T]) -> T:
        made: T = self._cache.pop(route, None) or make()
        self._cache[route] = made
        if len(self._cache) > _CACHED_PARTS:
            del self._cache[next(iter(self._cache))]
        return made

    def _stages(
        self, context: PackingContext, graph: Graph, part: Part, route: tuple[Hashable, ...]
    ) -> Stages:
        if not part.segments:
            return []
        if isinstance(graph, Leaf):
            pack = by_column.stages if isinstance(graph.unit, ByColumn) else sliced.stages
            if self.stores_nans and graph.values.form not in CODED_FORMS:
                part = replace(part, values=np.full_like(part.values, np.nan))
            if graph.values.form == "symmetric":
                return triangle.as_diagonals(context, part, self._mirrored, graph)
            return pack(context, part, graph)
        route = (*route, graph.operator)
        match graph:
            case Then(Sort() as how, rest):
                ordered = self._cached(route, lambda: operators.sort(part, how))
                return self._stages(context, rest, ordered, route)
            case Then(Blocks(side), Leaf(block=Block(count=units), values=Values("symmetric"))):
                return triangle.as_blocks(context, part, side, units)
            case Then(Blocks(side), Leaf(values=Values("symmetric"))):
                return triangle.as_linked_blocks(context, part, self._mirrored, side)
            case Then(Blocks() as shape, rest):
                blocked = self._cached(route, lambda: operators.blocks(part, shape, self.max_padding))
                return self._stages(context, rest, blocked, route)
            case Then(Panels() as panels, rest):
                return self._panels(context, panels, rest, part, route)
            case Fork(Bands(longest), first, second):
                short, long = self._cached(
                    route, lambda: (part.select(part.lengths <= longest), part.select(part.lengths > longest))
                )
                # Long rows first: they take more steps to finish, so they should start early.
                both = (
                    self._stages(context, second, long, (*route, 1)),
                    self._stages(context, first, short, (*route, 0)),
                )
                return [[*a, *b] for a, b in zip_longest(*both, fillvalue=())]
            case Fork(Split() as split, first, second):
                regular, others = self._cached(route, lambda: operators.split(part, split, context.rows))
                earlier = self._stages(context, first, regular, (*route, 0))
                return earlier + self._stages(context, second, others, (*route, 1))
        raise AssertionError(graph)

    def _panels(
        self, context: PackingContext, how: Panels, rest: Graph, part: Part, route: tuple[Hashable, ...]
    ) -> Stages:
        stacked = self._cached(route, lambda: operators.panels(part, how, self.max_padding))
        if how.atomic:
            before, _ = with_atomic_sums(context, part)
            stacked = replace(stacked.select(stacked.lengths > 0), mode=Mode.ATOMIC)
            return before + self._stages(context, rest, stacked, route)
        size = part.segments * part.height
        first = context.new_partials(stacked.segments * part.height)
        targets = np.arange(first, first + stacked.segments * part.height, part.height, dtype=np.int32)
        inner = self._stages(context, rest, replace(stacked, targets=targets, mode=Mode.SET), (*route, first))
        firsts = targets[: part.segments] - context.rows
        return [*inner, combine(context, part, firsts, stacked.segments // part.segments, size)]
