"""A ragged plan as a report shows it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.core.units import counted
from tilewright.report.summary import KernelSummary, Node, of_kernels

if TYPE_CHECKING:
    from tilewright.ragged.plan import Plan


def summarize(plan: "Plan") -> KernelSummary:
    problem, design = plan._operands.problem, plan._design
    kernels = [plan._engine.kernel(design)] if plan.classes else []
    tag = "" if plan.tag is None else f" {plan.tag!r}"
    sizes = f"{counted(len(problem.y), 'output')}, {counted(len(problem.a), 'term')}, {problem.dtypes[0]}"
    classes = (
        Node((f"class {number}: {each.outputs:,} of {each.shapes}", each.design))
        for number, each in enumerate(plan.classes)
    )
    return replace(
        of_kernels(kernels, plan._place.device.info),
        title=f"ragged gemv{tag}: {sizes}",
        design=plan.design,
        flops=plan.flops,
        nbytes=plan.bytes,
        arithmetic=problem.real.name,
        graph=Node((f"{design.engine} threads={design.threads}",), tuple(classes)),
    )
