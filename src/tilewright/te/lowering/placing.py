"""Places each stage's loops at the root or at its `compute_at` site, consumers first.

An attached stage's box is inferred from the loops that were really built around its reads, so it is right
under any split or fuse.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tilewright.core.errors import ScheduleError
from tilewright.ir import expr as ir
from tilewright.ir.linear import linear
from tilewright.ir.regions import Span, region, whole
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    VIRTUAL,
    Allocate,
    For,
    Pass,
    Produce,
    Stmt,
    expressions,
    find,
    guarded,
    parts,
    rewrite,
    seq,
    with_parts,
)
from tilewright.te.lowering.graph import Graph, Site
from tilewright.te.lowering.nest import compute_nest, scan_nest
from tilewright.te.lowering.padding import padded_buffers, with_safe_reads
from tilewright.te.schedule.stage import Stage
from tilewright.te.tensor.operations import ComputeOp
from tilewright.te.tensor.recurrence import ScanOp

_WITHIN_BLOCK = (*THREADS, VIRTUAL)


class Placer:
    def __init__(self, graph: Graph, arguments: Collection[ir.Buffer], simplify: Simplifier) -> None:
        self.graph, self.arguments, self.simplify = graph, arguments, simplify
        self.build_errors: list[str] = []
        self._trees: dict[Stage, Stmt] = {}
        self._steps: dict[Stage, tuple[ir.Expr, ir.Expr]] = {}
        self.homes: dict[ir.Buffer, ir.Buffer] = {}
        """The buffer that replaces each of the schedule's buffers in the finished program."""
        self._padded = padded_buffers(graph, arguments)

    def program(self) -> Stmt:
        for stage, op in reversed(self.graph.ops.items()):
            if isinstance(op, ScanOp):
                nest, step, exists = scan_nest(stage, op, self.simplify)
                self._steps[stage], self._trees[stage] = (step, exists), nest
            elif isinstance(op, ComputeOp) and stage in self.graph.sites:
                self._attach(stage, op)
            elif isinstance(op, ComputeOp):
                nest = compute_nest(stage, op, whole(op.buffers[0].shape), self.simplify)
                self._trees[stage] = Produce(stage.name, op.buffers, nest)
        return self._joined()

    def _joined(self) -> Stmt:
        graph, homes = self.graph, self.homes
        items: list[Stmt] = []
        for stage in filter(self._trees.__contains__, graph.ops):
            for buffer in stage.op.buffers:
                home = graph.aliases.get(buffer, buffer)
                if home not in self.arguments and home not in homes:
                    homes[home] = _buffer(
                        home, home.shape, stage.scope or "global", stage if home is buffer else None
                    )
                    items.append(Allocate(homes[home]))
            tree = self._trees[stage]
            if stage in self._steps:
                tree = _replaced(tree, (stage, stage.leaves[-1]), partial(guarded, self._steps[stage][1]))
            items.append(tree)
        body = seq(*items)
        read = {buffer for expr in expressions(body) for buffer in expr.buffers}
        for stage, (parent, axis) in graph.sites.items():
            if any(buffer in read and buffer not in graph.aliases for buffer in stage.op.buffers):
                raise ScheduleError(
                    f"cannot compute {stage.name} at axis {axis.name} of {parent.name}: it is also read "
                    "outside that loop; compute its other readers there too, or use compute_root"
                )
        homes |= {buffer: homes.get(result, result) for buffer, result in graph.aliases.items()}
        return rewrite(body, ir.redirecting(homes, lambda load: ir.Load(homes[load.buffer], load.indices)))

    def _attach(self, stage: Stage, op: ComputeOp) -> None:
        site, root = self.graph.sites[stage], self.graph.root(stage)
        path = _path(self._trees[root], site)
        body = path[-1].body
        if op.buffers[0] in self.graph.aliases:
            box = [Span(self._steps[site[0]][0], ir.ONE), *whole(op.buffers[0].shape[1:])]
            made = seq(Produce(stage.name, op.buffers, compute_nest(stage, op, box, self.simplify)), body)
        else:
            made = self._with_producer(stage, op, path)
        self._trees[root] = _replaced(self._trees[root], site, lambda _: made)

    def _with_producer(self, stage: Stage, op: ComputeOp, path: Sequence[For]) -> Stmt:
        body = path[-1].body
        scope = _scope(stage, path)
        varying = {loop.var for loop in find(body, For)}
        if scope == "shared":
            varying |= {loop.var for loop in path if loop.kind in _WITHIN_BLOCK}
        if is_padded := op.buffers[0] in self._padded:
            op = with_safe_reads(op, self._padded)
        exact_rows = stage in self.graph.recurrent
        box = region(body, op.buffers, varying, self.simplify, exact_rows, is_padded)
        # With no reads here, the stage is dead, or else read elsewhere, which is refused later.
        box = box if box is not None else [Span(ir.ZERO, ir.ZERO) for _ in op.axis]
        for dimension, multiple in (stage.padding or {}).items() if is_padded else ():
            extent = ir.binary("*", ir.ceil_div(box[dimension].extent, multiple), multiple)
            box[dimension] = replace(box[dimension], extent=self.simplify(extent))
        if scope != "global" and any(stage.kind(leaf) in BLOCKS for leaf in stage.leaves):
            self.build_errors.append(
                f"cannot bind {stage.name} to blocks: "
                f"it is computed within one block of {self.graph.sites[stage][0].name}; "
                "bind it to threads alone, or use compute_root"
            )
        shape = tuple(span.extent for span in box)
        homes: dict[ir.Buffer, ir.Buffer] = {old: _buffer(old, shape, scope, stage) for old in op.buffers}
        for old in filter(self.arguments.__contains__, op.buffers):
            homes[old] = replace(homes[old], shape=old.shape, scope="global")
            self.homes[homes[old]] = old
            self._check_argument(stage, old, box, path)

        def moved(load: ir.Load) -> ir.Load:
            if load.buffer in self.arguments:
                return ir.Load(homes[load.buffer], load.indices)
            offsets = (
                ir.binary("-", index, span.start) for index, span in zip(load.indices, box, strict=True)
            )
            return ir.Load(homes[load.buffer], tuple(map(self.simplify, offsets)))

        loops = compute_nest(stage, op, box, self.simplify, is_padded)
        nest = Produce(stage.name, tuple(homes.values()), loops, stage.doubled)
        allocations = [Allocate(home) for old, home in homes.items() if old not in self.arguments]
        return rewrite(seq(*allocations, nest, body), ir.redirecting(homes, moved))

    def _check_argument(
        self, stage: Stage, buffer: ir.Buffer, box: Sequence[Span], path: Sequence[For]
    ) -> None:
        """An argument is written in place, which is sound only if the boxes tile it."""
        loops = {loop.var: loop for loop in path}
        sound = not stage.doubled and all(loop.kind not in (*BLOCKS, *THREADS, "scan") for loop in path)
        for span, size in zip(box, buffer.shape, strict=True):
            start, covered = linear(span.start), span.extent
            for term, stride in sorted(start.terms.items(), key=lambda item: item[1]):
                loop = loops.pop(term, None) if isinstance(term, ir.Var) else None
                sound &= loop is not None and ir.constant(covered) == stride
                covered = self.simplify(ir.binary("*", covered, loop.extent)) if loop else covered
            sound &= start.offset == 0 and self.simplify.proves("<=", size, covered)
        for loop in loops.values():
            repeats = loop.kind in ("serial", "unrolled") and self.simplify.proves("<", 0, loop.extent)
            sound &= repeats or loop.extent is ir.ONE
        if not sound:
            self.build_errors.append(
                f"cannot return {buffer.name}: it is an argument, and at axis {path[-1].var.name} of "
                f"{self.graph.sites[stage][0].name} parts of it may be written twice at once or never; "
                "use compute_root, or leave it out of the arguments"
            )


def _buffer(like: ir.Buffer, shape: tuple[ir.Expr, ...], scope: str, stage: Stage | None) -> ir.Buffer:
    alignments = tuple((dimension, *rule) for dimension, rule in stage.alignments.items()) if stage else ()
    return ir.Buffer(like.name, like.dtype, shape, scope, alignments)


def _scope(stage: Stage, path: Sequence[For]) -> str:
    """The scope asked for or implied by the site, widened where threads need each other's values."""
    outer = {loop.kind for loop in path}
    scope = stage.scope
    if scope in ("", "global"):
        scope = "shared" if outer.intersection(BLOCKS) else "global"
        scope = "local" if outer.intersection(_WITHIN_BLOCK) else scope
    threads = [leaf for leaf in stage.leaves if stage.kind(leaf) in THREADS]
    divided = any(leaf.role == "spatial" or stage.kind(leaf) in outer for leaf in threads)
    cooperative = (e for made in find(path[-1].body, Produce) if made.cooperative for e in expressions(made))
    read_cooperatively = outer.intersection(THREADS) and any(
        expr.buffers.intersection(stage.op.buffers) for expr in cooperative
    )
    return "shared" if scope == "local" and (divided or read_cooperatively) else scope


def _path(stmt: Stmt, site: Site) -> list[For]:
    """The loops from the outermost down to the site."""
    own = [stmt] if isinstance(stmt, For) else []
    if isinstance(stmt, For) and stmt.label == site:
        return own
    return next((own + rest for part in parts(stmt) if (rest := _path(part, site))), [])


def _replaced(stmt: Stmt, site: Site, change: Pass) -> Stmt:
    if isinstance(stmt, For) and stmt.label == site:
        return with_parts(stmt, change)
    return with_parts(stmt, lambda part: _replaced(part, site, change))
