"""A ragged plan as a report shows it."""

from dataclasses import replace

from tilewright.core.units import counted
from tilewright.ragged.engines.engine import Engine
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.design import Design
from tilewright.report.summary import KernelSummary, Node, of_kernels
from tilewright.runtime.device import DeviceInfo


def summarize(
    problem: Problem, engine: Engine, design: Design, tag: object, device: DeviceInfo
) -> KernelSummary:
    kernels = [engine.kernel(design)] if engine.geometries else []
    name = "ragged gemv" if tag is None else f"ragged gemv {tag!r}"
    sizes = f"{counted(len(problem.y), 'output')}, {counted(len(problem.a), 'term')}, {problem.dtypes[0]}"
    classes = (
        Node((f"class {number}: {geometry.outputs:,} of {geometry}", str(tiling)))
        for number, (geometry, tiling) in enumerate(zip(engine.geometries, design.tilings, strict=True))
    )
    return replace(
        of_kernels(kernels, device),
        title=f"{name}: {sizes}",
        design=str(design),
        flops=problem.flops,
        nbytes=problem.nbytes,
        arithmetic=problem.real.name,
        graph=Node((f"{design.engine} threads={design.threads}",), tuple(classes)),
    )
