"""Adds the prefetch statements that `Stage.prefetch` asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.errors import ScheduleError
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.ir.regions import Span, region
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import For, Prefetch, Stmt, find, guarded, loop, map_loops, seq
from tilewright.te.schedule.stage import Stage

_LINE_BYTES = 64


def add_prefetches(
    program: Stmt, stages: Sequence[Stage], homes: Mapping[ir.Buffer, ir.Buffer], simplify: Simplifier
) -> Stmt:
    asked = {
        (stage, axis): n.prefetches
        for stage in stages
        for axis, n in stage.annotations.items()
        if n.prefetches
    }

    def rule(site: For) -> Stmt:
        if site.label not in asked:
            return site
        requests = []
        for tensor, distance in asked[site.label]:
            buffer = homes.get(tensor.buffer, tensor.buffer)
            box = region(site.body, [buffer], {inner.var for inner in find(site.body, For)}, simplify)
            if box is None:
                raise ScheduleError(
                    f"cannot prefetch {tensor.name} along axis {site.var.name} of {site.label[0].name}: "
                    "that loop does not read it from an argument or a root stage; prefetch one that it does"
                )
            later = ir.substituting({site.var: ir.binary("+", site.var, distance)})
            requests.append(_requests(buffer, [Span(later(span.start), span.extent) for span in box], ()))
        return replace(site, body=seq(*requests, site.body))

    return map_loops(program, rule) if asked else program


def _requests(buffer: ir.Buffer, box: Sequence[Span], at: tuple[ir.Expr, ...]) -> Stmt:
    if not box:
        ends = zip(at, buffer.shape, strict=True)
        tests = [test for i, size in ends for test in (ir.binary("<=", 0, i), ir.binary("<", i, size))]
        return guarded(ir.conjunction(tests), Prefetch(ir.Load(buffer, at)))
    step = _LINE_BYTES // ITEM_BYTES[buffer.dtype] if len(box) == 1 else 1

    def inner(step_index: ir.Expr) -> Stmt:
        return _requests(buffer, box[1:], (*at, ir.affine(step_index, step, box[0].start)))

    return loop(
        "line" if len(box) == 1 else "row", Simplifier()(ir.ceil_div(box[0].extent, step)), "serial", inner
    )
