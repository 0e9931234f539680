"""The ways to schedule a group. Each has parameters, a model of their time, and the primitives for them."""

from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.grouping import Group, Rows, Tiled
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.sketches.cpu_rows import CpuRows
from tilewright.te.auto.sketches.cpu_tiles import CpuTiles
from tilewright.te.auto.sketches.flat import CpuFlat, GpuFlat
from tilewright.te.auto.sketches.gpu_rows import GpuRows
from tilewright.te.auto.sketches.gpu_tiles import GpuTiles
from tilewright.te.auto.sketches.operands import is_streamed
from tilewright.te.auto.sketches.sketch import Sketch


def sketch_of(group: Group, problem: Problem, device: DeviceInfo) -> Sketch:
    is_cpu = device.kind == "cpu"
    if isinstance(group, Rows):
        return (CpuRows if is_cpu else GpuRows)(group, problem, device)
    if isinstance(group, Tiled) and not is_streamed(group, problem):
        return (CpuTiles if is_cpu else GpuTiles)(group, problem, device)
    return (CpuFlat if is_cpu else GpuFlat)(group, problem, device)
