"""From a design's graph to stages of steps. Planning copies no entry that it need not."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.device import DeviceInfo
from tilewright.sparse.graph.design import Design, Fork, Graph, Leaf, Then
from tilewright.sparse.graph.operators import Bands, Blocks, ByColumn, Panels, Sort, Split
from tilewright.sparse.packing import by_column, native, sliced
from tilewright.sparse.packing import part as operators
from tilewright.sparse.packing.part import Mode, Part
from tilewright.sparse.packing.steps import VALUE_FORMS, Context, Stages, Vectors, combine, going_atomic
from tilewright.sparse.problem import Matrix
from tilewright.tuning.task import Pruned

T = TypeVar("T")
ONE_VECTOR = Vectors()
MAX_CODES = 255
_REMEMBERED = 4


@dataclass(frozen=True, eq=False)
class PackingPlan:
    stages: Stages
    context: Context


class Planner:
    """Plans designs for one matrix. Neighbouring designs start alike, so the last few parts are kept."""

    def __init__(self, matrix: Matrix, threads: int, max_padding: float = float("inf")) -> None:
        self.matrix, self.max_padding = matrix, max_padding
        self.whole = operators.whole(matrix, threads)
        self._made: dict[Hashable, Any] = {}

    @cached_property
    def dictionary(self) -> Array | None:
        """Padding and then the distinct values, if they are real, finite and few enough for a byte."""
        if self.matrix.dtype.kind == "c":
            return None
        listed = np.full(1 + MAX_CODES, -0.0, self.matrix.dtype)
        count = native.call("list_values", self.whole, self.matrix.nnz, listed)
        return listed[: 1 + max(count, 1)] if count <= MAX_CODES else None

    @property
    def value_forms(self) -> list[str]:
        """The ways to store these values with no loss, the smallest last."""
        if self.dictionary is None:
            return ["plain"]
        return list(VALUE_FORMS[: 3 if len(self.dictionary) == 2 else 2])

    def plan(self, design: Design, device: DeviceInfo, vectors: Vectors = ONE_VECTOR) -> PackingPlan:
        """Raises `Pruned` if the design does not suit the matrix."""
        if (forms := design.value_forms - {"plain"}) and (unfit := forms - set(self.value_forms)):
            need = "one value" if "single" in unfit else f"at most {MAX_CODES} distinct values"
            raise Pruned(f"values({max(unfit)}) needs a matrix with {need}, real and finite")
        matrix, dictionary = self.matrix, self.dictionary if forms else None
        context = Context(
            device,
            design.execution,
            matrix.rows,
            matrix.columns,
            matrix.dtype,
            vectors,
            self.max_padding,
            dictionary,
        )
        stages = self._stages(context, design.graph, self.whole, ())
        return PackingPlan([stage for stage in stages if stage], context)

    def _remembered(self, route: Hashable, make: Callable[[], T]) -> T:
        made: T = self._made.pop(route, None) or make()
        self._made[route] = made
        if len(self._made) > _REMEMBERED:
            del self._made[next(iter(self._made))]
        return made

    def _stages(self, context: Context, graph: Graph, part: Part, route: tuple[Hashable, ...]) -> Stages:
        if not part.segments:
            return []
        if isinstance(graph, Leaf):
            pack = by_column.stages if isinstance(graph.unit, ByColumn) else sliced.stages
            return pack(context, part, graph)
        route = (*route, graph.operator)
        match graph:
            case Then(Sort() as how, rest):
                return self._stages(
                    context, rest, self._remembered(route, lambda: operators.sort(part, how)), route
                )
            case Then(Blocks() as shape, rest):
                blocked = self._remembered(route, lambda: operators.blocks(part, shape, self.max_padding))
                return self._stages(context, rest, blocked, route)
            case Then(Panels() as panels, rest):
                return self._panels(context, panels, rest, part, route)
            case Fork(Bands(longest), first, second):
                short, long = self._remembered(
                    route, lambda: (part.taking(part.lengths <= longest), part.taking(part.lengths > longest))
                )
                # Long rows first: they take more steps to finish, so they should start early.
                both = (
                    self._stages(context, second, long, (*route, 1)),
                    self._stages(context, first, short, (*route, 0)),
                )
                return [[*a, *b] for a, b in zip_longest(*both, fillvalue=())]
            case Fork(Split() as split, first, second):
                regular, others = self._remembered(route, lambda: operators.split(part, split, context.rows))
                return self._stages(context, first, regular, (*route, 0)) + self._stages(
                    context, second, others, (*route, 1)
                )
        raise AssertionError(graph)

    def _panels(
        self, context: Context, how: Panels, rest: Graph, part: Part, route: tuple[Hashable, ...]
    ) -> Stages:
        stacked = self._remembered(route, lambda: operators.panels(part, how, self.max_padding))
        if how.atomic:
            before, _ = going_atomic(context, part)
            stacked = replace(stacked.taking(stacked.lengths > 0), mode=Mode.ATOMIC)
            return before + self._stages(context, rest, stacked, route)
        size = part.segments * part.height
        first = context.new_partials(stacked.segments * part.height)
        targets = np.arange(first, first + stacked.segments * part.height, part.height, dtype=np.int32)
        inner = self._stages(context, rest, replace(stacked, targets=targets, mode=Mode.SET), (*route, first))
        firsts = targets[: part.segments] - context.rows
        return [*inner, combine(context, part, firsts, stacked.segments // part.segments, size)]
