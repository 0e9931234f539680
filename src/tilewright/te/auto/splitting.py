"""Cuts a long reduction into parts, where its outputs are too few to keep the device busy."""

import math
from collections.abc import Mapping

from tilewright.core.integers import ceil_div, floor_pow2, round_up
from tilewright.ir import expr as ir
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import has_reuse
from tilewright.te.auto.inlining import choose_inlined
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.reads import can_rearrange, contiguous_variables, is_regular
from tilewright.te.auto.sketches.loops import Loops
from tilewright.te.auto.trace import Name, Recorder
from tilewright.te.lowering.graph import graph_of
from tilewright.te.schedule.schedule import Schedule
from tilewright.te.tensor.operations import ComputeOp

# By whether a reduction is tiled, runs along memory, or runs across it: the outputs that keep one
# multiprocessor or one core busy, and the fewest terms in a part.
_GPU = {"tiled": (2048, 256), "along": (1, 8192), "across": (128, 512)}
_CPU = {"tiled": (1024, 1024), "along": (2, 16384), "across": (1024, 512)}
_ALIGNMENT, _MAX_TRIES = 64, 1000


def split_reductions(
    recorder: Recorder,
    problem: Problem,
    schedule: Schedule,
    names: Mapping[ir.Buffer, Name],
    device: DeviceInfo,
    scale: int,
) -> None:
    """Each gets `scale` times the parts that would just fill the device."""
    recurrent = graph_of(schedule).recurrent
    for stage, op in choose_inlined(problem, schedule, device).ops.items():
        if not op.fold or not op.fold.axes or stage in recurrent or not is_regular(op):
            continue
        parts, extents = _parts(problem, op, device, scale), [problem.size(e) for e in op.fold.extents]
        if parts < 2 or not can_rearrange(op):
            continue
        position = next(
            (i for i, extent in enumerate(extents) if 2 * extent >= parts), extents.index(max(extents))
        )
        loops, is_last = Loops.of(recorder, names[op.buffers[0]], op), position == len(extents) - 1
        outer, _ = loops.split(
            loops.reduce[position], _length(extents[position], parts, _ALIGNMENT if is_last else 1)
        )
        loops.rfactor(outer, 0)


def _length(extent: int, parts: int, alignment: int) -> int:
    """Of a part. One that divides the extent needs no guard, and an aligned one takes whole vectors."""
    length = ceil_div(extent, parts)
    step = alignment if length > alignment else 1
    length = round_up(length, step)
    near = range(length, min(length * 3 // 2, length + _MAX_TRIES * step) + 1, step)
    return next((each for each in near if extent % each == 0), length)


def _parts(problem: Problem, op: ComputeOp, device: DeviceInfo, scale: int) -> int:
    assert op.fold
    is_along = any(axis.node in contiguous_variables(problem, [op]) for axis in op.fold.axes)
    kind = "tiled" if has_reuse(problem, op) else "along" if is_along else "across"
    busy, shortest = (_CPU if device.kind == "cpu" else _GPU)[kind]
    outputs, terms = problem.count(op.buffers[0]), math.prod(map(problem.size, op.fold.extents))
    wanted = busy * device.units / max(outputs, 1)
    if wanted < 1.5:
        return 1
    # A row's blocks are small, and many fit on one multiprocessor.
    wanted *= 8 if kind == "along" and device.kind != "cpu" else 1
    return min(floor_pow2(1.5 * scale * wanted), terms // shortest)
