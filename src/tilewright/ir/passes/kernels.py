"""Divides a program into kernels, and the loops on the host that launch them."""

from tilewright.core.errors import ScheduleError
from tilewright.ir.stmt import Allocate, For, Pragma, Produce, Seq, Stmt, find, with_parts

KERNEL = "kernel"


def mark_kernels(stmt: Stmt, stage: Produce | None = None) -> Stmt:
    """Wraps each kernel, as one `Produce`, in the pragma `KERNEL`.

    Blocks cannot wait for each other, so whatever holds a scan or a stage in global memory stays on the host.
    """
    if isinstance(stmt, Allocate):
        if stmt.buffer.scope != "global":
            raise ScheduleError(
                f"cannot keep {stmt.buffer.name} in {stmt.buffer.scope} memory: it is computed outside the "
                "kernel that reads it; use compute_at with a loop of its reader"
            )
        return stmt
    stage = stmt if isinstance(stmt, Produce) else stage
    inner = [made for made in find(stmt, Produce) if made is not stmt]
    on_host = any(buffer.scope == "global" for made in inner for buffer in made.buffers)
    on_host |= any(node.buffer.scope == "global" for node in find(stmt, Allocate))
    if on_host or any(loop.kind == "scan" for loop in find(stmt, For)) or not stage:
        return with_parts(stmt, lambda part: mark_kernels(part, stage))
    if isinstance(stmt, Seq) and not stmt.items:
        return stmt
    return Pragma(KERNEL, 0, stmt if stmt is stage else Produce(stage.name, stage.buffers, stmt))
