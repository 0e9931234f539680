"""What a GPU cannot run, said in terms of the schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.errors import ScheduleError
from tilewright.core.integers import round_up
from tilewright.ir.bounds_check import is_arithmetic
from tilewright.ir.expr import Var
from tilewright.ir.passes.workspace import nbytes
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    Allocate,
    AllReduce,
    Barrier,
    For,
    If,
    Produce,
    Stmt,
    Store,
    find,
    own_expressions,
)
from tilewright.ir.text import expr_text

_CUDA_GRID = ((1 << 31) - 1, 65535, 65535)
_CUDA_DEPTH = 64
_LOCAL_BYTES = 256 << 10
# A CPU's OpenCL driver keeps the local arrays of a whole block on one thread's stack.
_OPENCL_STACK_BYTES = 4 << 20


@dataclass(frozen=True)
class Limits:
    """The defaults are those of every CUDA device."""

    kind: str
    block_threads: int = 1024
    shared_bytes: int = 48 << 10
    pocl: bool = False
    """Whether it is a CPU under PoCL, an OpenCL driver."""
    cluster_blocks: int = 1


def check_loops(kernel: Produce) -> None:
    for stage in reversed(list(find(kernel, Produce))):
        for loop in find(stage, For):
            what = f"axis {loop.var.name} of {stage.name}"
            if loop.kind == "parallel":
                raise ScheduleError(
                    f"cannot run {what} in parallel on a GPU: that is for CPU threads; use bind"
                )
            if loop.kind in BLOCKS + THREADS and not loop.extent.fixed:
                raise ScheduleError(
                    f"cannot bind {what} to {loop.kind}: its extent varies; "
                    "split it by a factor, and bind the inner part"
                )
    own = {loop.var for loop in find(kernel, For)}
    targets = [at for store in find(kernel, Store) for at in store.targets if at.buffer.scope == "global"]
    if all(loop.kind not in BLOCKS + THREADS for loop in find(kernel, For)) and any(
        at.variables & own for at in targets
    ):
        raise ScheduleError(
            f"cannot run {kernel.name} on a GPU: none of its axes is bound; bind them to blockIdx and "
            "threadIdx, inline it, or use compute_at within its reader's blocks"
        )


def check_host_step(stmt: Stmt) -> None:
    """The loops and tests around kernels run in order, on sizes alone."""
    if not isinstance(stmt, For | If) or not any(find(stmt, Produce)):
        return
    start = f"cannot launch {next(find(stmt, Produce)).name} from a loop"
    remedy = "compute it within its reader's blocks, or use compute_root"
    if isinstance(stmt, For) and stmt.kind == "parallel":
        raise ScheduleError(f"{start} that is parallel, as axis {stmt.var.name} is; {remedy}")
    if not all(map(is_arithmetic, own_expressions(stmt))):
        raise ScheduleError(f"{start} whose range depends on data; {remedy}")


def check_barriers(name: str, body: Stmt, threads: set[Var]) -> None:
    for loop in find(body, For):
        private = any(buffer.scope == "local" for buffer in loop.extent.buffers)
        diverges = private or loop.extent.variables & threads
        if diverges and (any(find(loop, Barrier)) or any(find(loop, AllReduce))):
            raise ScheduleError(
                f"cannot have threads cooperate within axis {loop.var.name} of {name}: its extent differs "
                "between them, so some would miss a barrier; compute the shared stage outside that loop"
            )


def check_memory(name: str, body: Stmt, threads: int, limits: Limits) -> None:
    local = min(_LOCAL_BYTES, _OPENCL_STACK_BYTES // threads) if limits.kind == "opencl" else _LOCAL_BYTES
    remedy = "use smaller tiles, or compute_at a loop further in"
    for scope, limit in ("shared", limits.shared_bytes), ("local", local):
        buffers = dict.fromkeys(node.buffer for node in find(body, Allocate) if node.buffer.scope == scope)
        for buffer in buffers:
            if nbytes(buffer) is None:
                raise ScheduleError(
                    f"cannot keep {buffer.name} in {scope} memory: its size, {expr_text(buffer.shape[0])}, "
                    "is not constant; split the axis of its reader by a factor, and compute_at the outer part"
                )
        sizes = [(buffer.name, round_up(nbytes(buffer) or 0, 16)) for buffer in buffers]
        if (total := sum(size for _, size in sizes)) > limit:
            shares = ", ".join(f"{owner} {size:,}" for owner, size in sizes)
            raise ScheduleError(
                f"the kernel of {name} needs {total:,} bytes of {scope} memory ({shares}), and may "
                f"have {limit:,}; {remedy}"
            )


def check_cluster(kernel: Produce, blocks: int | None, limits: Limits) -> None:
    start = f"cannot spread threadIdx.z of {kernel.name} over a cluster"
    if not blocks or blocks > limits.cluster_blocks:
        raise ScheduleError(
            f"{start}: on this device its extent must be a constant up to {limits.cluster_blocks}"
        )
    if shared := next(
        (each.buffer for each in find(kernel, Allocate) if each.buffer.scope == "shared"), None
    ):
        raise ScheduleError(
            f"{start}: each block has its own shared memory; give {shared.name} another scope"
        )


def check_launch(name: str, grid: Sequence[int], block: Sequence[int], limits: Limits) -> None:
    if math.prod(block) > limits.block_threads:
        shape = ", ".join(f"{axis} {count}" for axis, count in zip(THREADS, block, strict=True) if count > 1)
        raise ScheduleError(
            f"the kernel of {name} has {math.prod(block):,} threads a block ({shape}), and may have "
            f"{limits.block_threads:,}; split the bound axes, and bind the outer parts to blockIdx"
        )
    if limits.kind == "cuda":
        bounded = [*zip(BLOCKS, grid, _CUDA_GRID, strict=True), (THREADS[2], block[2], _CUDA_DEPTH)]
        for axis, count, most in bounded:
            if count > most:
                raise ScheduleError(
                    f"the kernel of {name} has {count:,} along {axis}, and may have {most:,}; "
                    "split that axis, or bind it along x"
                )
