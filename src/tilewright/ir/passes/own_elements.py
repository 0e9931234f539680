"""Turns each buffer of the scope `thread` into a local one that holds only this thread's elements.

Accesses must have been flattened, and threads bound.
"""

from dataclasses import replace

from tilewright.core.errors import ScheduleError
from tilewright.ir.expr import Buffer, Load, Var, binary, ceil_div, constant, loads, redirecting
from tilewright.ir.linear import Linear, linear
from tilewright.ir.passes.threads import Axes, extent_of
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import THREADS, Allocate, Stmt, expressions, find, with_buffers


def keep_own_elements(kernel: Stmt, axes: Axes, simplify: Simplifier) -> Stmt:
    chosen = dict.fromkeys(node.buffer for node in find(kernel, Allocate) if node.buffer.scope == "thread")
    if not chosen:
        return kernel
    accesses, threads = loads(expressions(kernel)), [axes[name] for name in THREADS if name in axes]
    moved: dict[Load, Load] = {}
    for buffer in chosen:
        moved |= _compacted(buffer, [each for each in accesses if each.buffer is buffer], threads, simplify)
    homes = {buffer: replace(buffer, scope="local") for buffer in chosen}
    homes |= {old.buffer: new.buffer for old, new in moved.items()}
    return with_buffers(kernel, homes, redirecting(chosen, moved.__getitem__))


def _compacted(
    buffer: Buffer, accesses: list[Load], threads: list[Var], facts: Simplifier
) -> dict[Load, Load]:
    """Every index must be `(outer * threads + thread) * run + inner`, which becomes `outer * run + inner`."""
    forms, [size] = [linear(each.indices[0]) for each in accesses], buffer.shape
    refusal = ScheduleError(
        f"cannot keep {buffer.name} in the scope thread: a thread may read what another has written; "
        "split and bind its loops as those of its readers, or use the scope shared"
    )
    if any(not index.buffers.isdisjoint([buffer]) for each in accesses for index in each.indices):
        raise refusal
    for thread in sorted(threads, key=lambda each: max((f.stride(each) or 0 for f in forms), default=0)):
        strides, count = {form.stride(thread) for form in forms}, constant(extent_of(thread))
        if strides <= {0}:
            continue
        if len(strides) > 1 or not count or (run := strides.pop() or 0) <= 0:
            raise refusal
        parts = [form.plus(Linear({thread: run}), -1).divided(run * count) for form in forms]
        if any(not 0 <= end < run for _, inner in parts for end in facts.bounds(inner)):
            raise refusal
        forms = [inner.plus(outer, run) for outer, inner in parts]
        size = facts(binary("*", ceil_div(size, run * count), run))
    home = replace(buffer, shape=(size,), scope="local")
    return {old: Load(home, (form.expr,)) for old, form in zip(accesses, forms, strict=True)}
