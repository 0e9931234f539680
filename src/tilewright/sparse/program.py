"""From a packing plan to its program: the kernel files joined, and their launches with the packed data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Array, Kernel, Launch, Scratch
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.host import CACHE_LINE
from tilewright.runtime.templates import kernel_template
from tilewright.sparse.graph.operators import WARP, Cpu, Gpu
from tilewright.sparse.packing.plan import PackingPlan
from tilewright.sparse.packing.steps import PackingContext, Step
from tilewright.tuning.task import Pruned

_KERNELS = Path(__file__).parent / "kernels"
_STEALABLE_CHUNKS = 8
# Below this many entries, waking another thread takes longer than its share of the work.
_ENTRIES_PER_THREAD = 4000
_CACHED_BYTES = 64e6
# With this many threads on a multiprocessor, each can have 64 registers.
_ROOMY_THREADS, _MAX_RESIDENT_BLOCKS = 1024, 16
_CPU_SHARED_BYTES = 64 << 20


@dataclass(frozen=True)
class _StepGroup:
    """Steps that share a launch, or on the CPU one parallel region."""

    steps: Sequence[Step]
    declared_bytes: int = 0
    """The shared memory that OpenCL must know when it compiles."""
    resident_blocks: int = 0
    """The blocks on each multiprocessor if all run at once, and leave registers to spare; else 0."""

    @property
    def shared_bytes(self) -> int:
        return max(step.shared_bytes for step in self.steps)

    @property
    def signature(self) -> str:
        return "".join("P" * (len(s.tables) + len(s.packed)) + "i" * (len(s.numbers) + 1) for s in self.steps)


def _launches_of(plan: PackingPlan) -> list[_StepGroup]:
    device = plan.context.device
    on_cpu = device.kind == "cpu"
    # Portable GPU code is full of barriers, and some compilers mistreat those under a branch.
    stages = (
        plan.stages if on_cpu or device.capability else [[step] for stage in plan.stages for step in stage]
    )
    limit = _CPU_SHARED_BYTES if on_cpu else max(device.shared_bytes, device.dynamic_shared_bytes)
    launches = [_StepGroup(stage) for stage in stages]
    if (needed := max((launch.shared_bytes for launch in launches), default=0)) > limit:
        raise Pruned(f"it needs {needed:,} bytes of shared memory, and a block has {limit:,}")
    if _is_cached(plan):
        return [replace(each, resident_blocks=_resident_blocks(each, plan.context)) for each in launches]
    if device.kind != "opencl":
        return launches
    # Rounded up, so that designs which differ a little share a kernel.
    return [replace(each, declared_bytes=min(limit, (each.shared_bytes | 2047) + 1)) for each in launches]


def _is_cached(plan: PackingPlan) -> bool:
    """Whether it is CUDA's product with one vector, and asks the L2 cache to keep all of a small matrix."""
    context, entries = plan.context, sum(int(step.costs.sum()) for stage in plan.stages for step in stage)
    if not isinstance(context.execution, Gpu) or context.device.kind != "cuda" or context.vectors.columns > 1:
        return False
    return entries * (context.dtype.itemsize + 4) <= min(context.execution.keep * 1e6, _CACHED_BYTES)


def _resident_blocks(launch: _StepGroup, context: PackingContext) -> int:
    blocks = ceil_div(sum(step.blocks for step in launch.steps), context.device.units)
    return blocks if blocks * context.threads <= _ROOMY_THREADS and blocks <= _MAX_RESIDENT_BLOCKS else 0


def kernels(plan: PackingPlan) -> list[Kernel]:
    """One for each launch, all of one source. No size is compiled in, unless as part of a formula."""
    context, launches = plan.context, _launches_of(plan)
    real, vectors = np.dtype(context.dtype.char.lower()), context.vectors
    is_complex, many = context.dtype.kind == "c", vectors.columns > 1
    macros: dict[str, int | str] = {"REAL": C_TYPES[real.char], "REAL_BYTES": real.itemsize}
    macros |= {"COMPLEX": int(is_complex), "MANY": int(many), "ITEM": vectors.item, "GROUP": vectors.group}
    call = "PP" + real.char * (4 if is_complex else 2) + ("ii" if many else "")
    match context.execution:
        case Cpu(gather=gather, prefetch=prefetch):
            widths = [step.macros.get("WIDTH", 16) for stage in plan.stages for step in stage]
            vector = min([*widths, context.device.vector_bytes // real.itemsize])
            gather &= vector * real.itemsize >= 32
            macros |= {"VECTOR": vector, "GATHER": int(gather), "PREFETCH": prefetch}
            template = "program.c.j2"
            entries = {"spmv": "".join(launch.signature + "Pi" for launch in launches) + "PPqiii"}
        case Gpu(block=block):
            macros |= {"BLOCK": block, "CAPABILITY": context.device.capability}
            macros["CACHED"] = int(_is_cached(plan))
            macros["OVERLAP"] = int(_overlaps(context))
            template = "program.cu.j2"
            entries = {f"spmv_{number}": launch.signature + "PPif" for number, launch in enumerate(launches)}
    source = kernel_template(_KERNELS / template).render(launches=launches, complex=is_complex, many=many)
    settings = tuple(sorted(macros.items()))
    return [Kernel(source, entry, signature + call, settings) for entry, signature in entries.items()]


def _overlaps(context: PackingContext) -> bool:
    return context.device.can_overlap and isinstance(context.execution, Gpu) and context.execution.overlap


def launches(plan: PackingPlan) -> list[Launch]:
    """Packs the entries. A call adds x, y, alpha, beta, and for SpMM the columns and the first to compute."""
    context, groups, compiled = plan.context, _launches_of(plan), kernels(plan)
    leading = [[argument for step in each.steps for argument in _arguments(step)] for each in groups]
    partials = Scratch(context.partials * context.vectors.group * context.item_bytes)
    match context.execution:
        case Cpu(threads, stealing):
            threads = min(threads or context.device.units, context.device.units)
            chunks = _STEALABLE_CHUNKS if stealing else 1
            for each, arguments in zip(groups, leading, strict=True):
                work = sum(int(step.costs.sum()) for step in each.steps) * context.vectors.columns
                used = min(threads, 1 + work // _ENTRIES_PER_THREAD)
                arguments += [_shares(each.steps, used * chunks), used]
            local = round_up(max((each.shared_bytes for each in groups), default=0), CACHE_LINE)
            rest = partials, Scratch(threads * local), local, context.rows, context.columns, chunks
            return [Launch(compiled[0], (*(argument for each in leading for argument in each), *rest))]
        case Gpu(block=block, keep=keep):
            size = sum(each.nbytes for listed in leading for each in listed if isinstance(each, np.ndarray))
            # The fraction of the matrix that L2 is asked to keep, which may not be 0.
            kept = min(1.0, max(keep * 1e6 / max(size, 1), 1e-6))
            last = partials, Scratch(context.counters * 4), context.rows, kept
            return [
                Launch(
                    kernel,
                    (*arguments, *last),
                    sum(step.blocks for step in each.steps),
                    block,
                    each.shared_bytes,
                    _overlaps(context),
                )
                for kernel, arguments, each in zip(compiled, leading, groups, strict=True)
            ]


def with_dot(
    product: Sequence[Launch], device: DeviceInfo, term: np.dtype[Any]
) -> tuple[list[Launch], list[int]]:
    """A GPU's launches for a square matrix and one vector, changed so that they leave the terms of x . A x.

    After beta each takes an array of `term`, which starts as zeros, and its own first index in that. Those
    indices are returned too, and then the array's size.
    """
    arrivals: Any = product[0].args[-3]
    changed, firsts = [], [arrivals.nbytes // 4]
    for each in product:
        changed.append(_extended(each, "Pi", DOT=1, TERM=C_TYPES[term.char]))
        firsts.append(firsts[-1] + each.grid[0] * each.block[0] // (WARP if device.capability else 1))
    return changed, firsts


def with_smoothing(product: Sequence[Launch], outer: np.dtype[Any]) -> list[Launch]:
    """A GPU's launches for a square matrix and one vector, changed into a step of a smoother.

    After beta each takes `inverse`, `ends`, `b` and `out`, as in `numbers.h`. The design must write each row
    once.
    """
    return [_extended(each, "PiPP", SMOOTH=1, OUTER=C_TYPES[outer.char.lower()]) for each in product]


def _extended(launch: Launch, codes: str, **macros: int | str) -> Launch:
    kernel = launch.kernel
    return replace(
        launch, kernel=replace(kernel, codes=kernel.codes + codes, macros=(*kernel.macros, *macros.items()))
    )


def _arguments(step: Step) -> list[Array | int]:
    return [
        *(table.records for table in step.tables.values()),
        *step.pack(),
        *step.numbers.values(),
        step.blocks,
    ]


def _shares(steps: Sequence[Step], count: int) -> Array:
    """Where each of `count` equal shares starts. Steps differ in speed, so each is divided on its own."""
    starts = []
    for step in steps:
        middles = np.cumsum(step.costs, dtype=np.int64) - step.costs / 2
        starts.append(np.searchsorted(middles, np.linspace(0, step.costs.sum(), count + 1)))
    return np.column_stack(starts).astype(np.int32)
