"""From verified buckets to the operator of their kind."""

from collections.abc import Sequence

from tilewright.gemm.bucket import Bucket
from tilewright.gemm.lists import ListedOperator
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import Scheduler


def operator_of(buckets: Sequence[Bucket], least: int | None) -> GemmOperator:
    """With `least`, each bucket is verified at the low end of its range of m too."""
    if least is not None:
        starts = [max(least, 1), *(bucket.problem.m + 1 for bucket in buckets)]
        for bucket, start in zip(buckets, starts, strict=False):
            bucket.verify_at(start)
    return (ListedOperator if buckets[-1].problem.scheduler == Scheduler.LISTED else GemmOperator)(
        buckets, least
    )
