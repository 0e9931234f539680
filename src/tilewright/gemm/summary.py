"""A GEMM operator as a report shows it. For a range of m that is its last bucket, as `tuning` is."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.gemm.bucket import Bucket
from tilewright.gemm.problem import Problem
from tilewright.gemm.space.catalogue import Catalogue
from tilewright.gemm.spelling import description_of
from tilewright.report.outcome import Record
from tilewright.report.summary import KernelSummary, of_kernels

_ON_TENSOR_CORES = "wgmma", "mma"


def summarize(bucket: Bucket, descriptions: Mapping[range, str]) -> KernelSummary:
    """`descriptions` has the case that serves each range of m."""
    problem, case = bucket.problem, bucket.case
    band, by_column = case.swizzle
    facts = [
        ("Tiles", f"outer (L1) {case.l1}, inner (L0) {case.l0}"),
        ("Tile order", f"in bands of {band}, {'column by column' if by_column else 'row by row'}"),
    ]
    if len(descriptions) > 1:
        facts += [(f"m from {ms.start} to {ms[-1]}", description) for ms, description in descriptions.items()]
    return replace(
        of_kernels((launch.kernel for launch in bucket.launches), bucket.device.info),
        title=f"gemm {problem}",
        facts=tuple(facts),
        design=description_of(case),
        flops=problem.flops,
        nbytes=sum(problem.nbytes),
        arithmetic="" if problem.integer or case.engine in _ON_TENSOR_CORES else "float32",
    )


def columns_of(problem: Problem) -> Record:
    """How a problem is written in a table of cases."""
    columns: Record = {"m": problem.m, "n": problem.n, "k": problem.k}
    columns |= dict(zip("ABC", map(str, problem.given), strict=True))
    if problem.grouped:
        columns["group_count"] = problem.groups
    return columns


def counts_of(catalogue: Catalogue) -> Record:
    return {
        "generated": catalogue.generated,
        "pruned": dict(catalogue.pruned),
        "runnable": len(catalogue.cases),
    }
