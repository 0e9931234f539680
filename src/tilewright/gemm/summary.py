"""A GEMM operator as a report shows it. For a range of m that is its last bucket, as `tuning` is."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.report.summary import KernelSummary, of_kernels

if TYPE_CHECKING:
    from tilewright.gemm.spelling import description_of
from tilewright.gemm.operator import GemmOperator

_ON_TENSOR_CORES = "wgmma", "mma"


def summarize(op: "GemmOperator") -> KernelSummary:
    bucket = op._buckets[-1]
    problem, case = bucket.problem, bucket.case
    band, by_column = case.swizzle
    facts = [
        ("Tiles", f"L1 {case.l1}, L0 {case.l0}, in bands of {band} by {'column' if by_column else 'row'}")
    ]
    if len(op.buckets) > 1:
        facts += [(f"m from {ms.start} to {ms[-1]}", description) for ms, description in op.buckets.items()]
    return replace(
        of_kernels((launch.kernel for launch in bucket.launches), bucket.device.info),
        title=f"gemm {problem}",
        facts=tuple(facts),
        design=description_of(case),
        flops=problem.flops,
        nbytes=sum(problem.nbytes),
        arithmetic="" if problem.integer or case.engine in _ON_TENSOR_CORES else "float32",
    )
