"""A design: a tree of operators on the matrix, with a leaf for each part. Constructors validate it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilewright.sparse.graph.operators import (
    SUMS,
    WARP,
    Bands,
    Block,
    Blocks,
    ByColumn,
    Cpu,
    Gpu,
    Indices,
    Interleave,
    Operator,
    Pad,
    Panels,
    Sort,
    Split,
    Stage,
    Thread,
    Values,
    Warp,
    refusal,
)

CPU_LANES = 4
MAX_PARTS = 8
CODED_FORMS = ("dictionary", "single")
"""The forms of `values(...)` that keep the values in a table, apart from the entries."""
READ_ONLY_FORMS = frozenset({"float32", "symmetric"})
"""The forms that turn plain at the CPU's first update. A GPU stores the plain values beside them."""


@dataclass(frozen=True)
class Leaf:
    """How one part is stored, divided and summed. With no `sums` it takes the fewest that will do."""

    unit: Warp | Thread | ByColumn
    block: Block | None = None
    stage: Stage | None = None
    pad: Pad | None = None
    interleave: Interleave = Interleave(1)  # noqa: RUF009
    indices: Indices = Indices(16)  # noqa: RUF009
    values: Values = Values("plain")  # noqa: RUF009
    sums: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        sums = {"thread", *(self.sums or self._fewest_sums())}
        object.__setattr__(self, "sums", tuple(level for level in SUMS if level in sums))
        if reason := next(self._errors(), None):
            raise refusal(reason)

    @property
    def segmented(self) -> bool:
        return isinstance(self.unit, Thread) and bool(self.unit.nonzeros)

    @property
    def cuts_rows(self) -> bool:
        """Whether its threads or warps may each get only some of a row."""
        return self.segmented or (not isinstance(self.unit, ByColumn) and bool(self.unit.chunk))

    @property
    def spans_blocks(self) -> bool:
        return "pass" in self.sums or "atomic" in self.sums

    def _fewest_sums(self) -> Iterator[str]:
        if isinstance(self.unit, Warp):
            yield "warp"
        if self.segmented:
            yield "segmented"
        if isinstance(self.unit, ByColumn) or (self.block and self.cuts_rows):
            yield "shared"
        if self.block.chunk if self.block else self.cuts_rows:
            yield "pass"

    def _errors(self) -> Iterator[str]:
        unit, block, sums = self.unit, self.block, self.sums
        if isinstance(unit, Warp) != ("warp" in sums):
            yield (
                f"{unit} spreads a row over lanes, so it needs sum(warp)"
                if isinstance(unit, Warp)
                else f"sum(warp) has nothing to add, as {unit} spreads no row over a warp"
            )
        if self.segmented != ("segmented" in sums):
            yield (
                "thread(nonzeros=) and sum(segmented) need each other: its threads start and end inside rows"
            )
        if "pass" in sums and "atomic" in sums:
            yield "sum takes pass or atomic, not both: they are two ways to add across blocks"
        if isinstance(unit, ByColumn):
            if not (block and (block.count or block.nonzeros)) or sums != ("thread", "shared"):
                yield "by_column needs block(count=) or block(nonzeros=), and sum(shared) alone"
            if self.stage or self.pad or self.indices != Indices(16):
                yield "by_column has a format of its own, which takes no stage, pad or indices"
            return
        if "shared" in sums and not (block and self.cuts_rows):
            yield "sum(shared) adds the chunks of a row within a block, so it needs block(...) and a chunk="
        if self.cuts_rows and "shared" not in sums and not self.spans_blocks:
            yield f"{unit} cuts rows, and nothing adds the pieces; add shared, pass or atomic to sum(...)"
        if block and block.chunk and not self.spans_blocks:
            yield f"{block} spreads a row over blocks, so it needs sum(pass) or sum(atomic)"
        cut_by_block = block and (block.chunk or block.nonzeros)
        if self.spans_blocks and not cut_by_block and (not self.cuts_rows or "shared" in sums):
            yield f"sum({sums[-1]}) has nothing to add, as no row leaves its block"
        if self.stage and not block:
            yield "stage copies x once for each block, so it needs block(...) to say what a block takes"
        if self.stage and self.indices.form in ("diagonals", "hot"):
            yield f"stage cannot go with {self.indices}, which reach past the staged columns"
        if self.segmented and (self.pad or self.indices.form in ("deltas", "diagonals")):
            yield f"{unit} takes no pad, deltas or diagonals: a thread crosses rows"
        if isinstance(unit, Thread) and unit.nonzeros % self.interleave.ways:
            yield f"{unit} must be a multiple of {self.interleave}"

    def __str__(self) -> str:
        plain = Leaf(Thread(rows=1))
        storage = [
            getattr(self, name)
            for name in ("interleave", "indices", "values")
            if getattr(self, name) != getattr(plain, name)
        ]
        steps = [self.stage, self.pad, self.block, self.unit, *storage, f"sum({', '.join(self.sums)})"]
        return " > ".join(str(step) for step in steps if step)


@dataclass(frozen=True)
class Then:
    operator: Blocks | Sort | Panels
    rest: "Graph"

    def __str__(self) -> str:
        return f"{self.operator} > {self.rest}"


@dataclass(frozen=True)
class Fork:
    operator: Bands | Split
    first: "Graph"
    second: "Graph"

    def __str__(self) -> str:
        first, second = (str(branch).replace("\n", "\n    ") for branch in (self.first, self.second))
        return f"{self.operator} {{\n    {first}\n}} {{\n    {second}\n}}"


Graph = Leaf | Then | Fork
Route = tuple[tuple[Operator, int], ...]
"""The operators on the way to a part, each with the branch taken."""


def parts(graph: Graph, route: Route = ()) -> Iterator[tuple[Route, Leaf]]:
    match graph:
        case Leaf():
            yield route, graph
        case Then(operator, rest):
            yield from parts(rest, (*route, (operator, 0)))
        case Fork(operator, first, second):
            yield from parts(first, (*route, (operator, 0)))
            yield from parts(second, (*route, (operator, 1)))


def with_leaves(graph: Graph, change: Callable[[Leaf], Leaf]) -> Graph:
    match graph:
        case Leaf():
            return change(graph)
        case Then(operator, rest):
            return Then(operator, with_leaves(rest, change))
        case Fork(operator, first, second):
            return Fork(operator, with_leaves(first, change), with_leaves(second, change))


@dataclass(frozen=True)
class Design:
    """Its text, `str(design)`, is what `design=` takes."""

    execution: Gpu | Cpu
    graph: Graph

    def __post_init__(self) -> None:
        found = list(parts(self.graph))
        if len(found) > MAX_PARTS:
            raise refusal(f"it has {len(found)} parts, and the limit is {MAX_PARTS}")
        for route, leaf in found:
            for reason in (*_route_errors(route, leaf), *self._device_errors(leaf)):
                raise refusal(reason)

    def _device_errors(self, leaf: Leaf) -> Iterator[str]:
        on_gpu = isinstance(self.execution, Gpu)
        if on_gpu and leaf.interleave.ways > 4:
            yield f"{leaf.interleave} is for the CPU; a GPU takes up to 4"
        if on_gpu and leaf.values.form == "symmetric" and leaf.block:
            yield "values(symmetric) takes block(...) only on the CPU"
        if (
            not on_gpu
            and leaf.values.form == "symmetric"
            and leaf.indices.form != "diagonals"
            and not leaf.block
        ):
            yield "values(symmetric) needs indices(diagonals), or on the CPU blocks with block(count=)"
        lanes = (WARP if on_gpu else CPU_LANES) * leaf.interleave.ways
        if isinstance(leaf.unit, Warp) and leaf.unit.rows > lanes:
            yield f"{leaf.unit} has more rows than its {lanes} lanes; raise interleave"

    @property
    def deterministic(self) -> bool:
        return not any(
            "atomic" in leaf.sums
            or any(getattr(step, "atomic", False) for step in (leaf.unit, *(step for step, _ in route)))
            for route, leaf in parts(self.graph)
        )

    @property
    def writes_rows_once(self) -> bool:
        """Whether no part adds to what another has left in y."""
        routes = (route for route, _ in parts(self.graph))
        return self.deterministic and not any(
            isinstance(step, Split) for route in routes for step, _ in route
        )

    @property
    def value_forms(self) -> set[str]:
        return {leaf.values.form for _, leaf in parts(self.graph)}

    @property
    def takes_any_values(self) -> bool:
        """Whether each entry has a place for a value of its own."""
        return self.value_forms <= {"plain", *(READ_ONLY_FORMS if isinstance(self.execution, Gpu) else ())}

    def with_values(self, form: str) -> "Design":
        return replace(self, graph=with_leaves(self.graph, lambda leaf: replace(leaf, values=Values(form))))

    @property
    def line(self) -> str:
        """Its text on one line."""
        return " ".join(str(self).split())

    def __str__(self) -> str:
        return f"{self.execution} > {self.graph}"

    def __repr__(self) -> str:
        return f"<tilewright sparse design: {self.line}>"


def _is_triangle(before: list[Operator], leaf: Leaf) -> bool:
    bare = Leaf(Thread(rows=1), values=leaf.values)
    match before:
        case []:
            return leaf == replace(bare, interleave=leaf.interleave, indices=Indices("diagonals"))
        case [Blocks(rows, columns)] if rows == columns and (not leaf.block or leaf.block.count):
            return leaf == replace(bare, block=leaf.block)
    return False


def _route_errors(route: Route, leaf: Leaf) -> Iterator[str]:
    panels: Panels | None = None
    hot = False
    for depth, (operator, branch) in enumerate(route):
        if isinstance(operator, Blocks):
            if depth:
                yield "blocks must come first, while the rows are whole and in their own order"
            if operator.rows * operator.columns == 1:
                yield "blocks(rows=1, columns=1) changes nothing; leave it out"
            if isinstance(leaf.unit, ByColumn) or leaf.stage or leaf.segmented:
                yield "blocks cannot go with by_column, stage or thread(nonzeros=), which take single entries"
            if leaf.indices.form in ("deltas", "diagonals") or leaf.values.form in CODED_FORMS:
                yield "blocks take no deltas or diagonals, and no dictionary or single value"
        if isinstance(operator, Panels | Split) and panels:
            yield f"{operator} cannot follow {panels}; split first, and make panels once"
        if isinstance(operator, Panels | Split) and hot:
            yield f"{operator} cannot divide the hot columns again"
        panels = operator if isinstance(operator, Panels) else panels
        hot |= isinstance(operator, Split) and bool(operator.hot) and branch == 0
    if leaf.values.form == "symmetric" and not _is_triangle([step for step, _ in route], leaf):
        yield (
            "values(symmetric) takes the whole matrix, with thread(rows=1) and either indices(diagonals), "
            "or square blocks and on the CPU block(count=)"
        )
    if hot and not leaf.stage:
        yield "the first part of split(hot=) needs stage, which gathers its columns"
    if panels and not panels.atomic and "atomic" in leaf.sums:
        yield f"sum(atomic) cannot add into the partial sums of {panels}; make the panels atomic too"
