"""The further products that an operator's gradients take. Each is chosen by heuristic, at its first use."""

from dataclasses import replace
from typing import Literal

from tilewright.gemm.bucket import Bucket
from tilewright.gemm.operand import Operand
from tilewright.gemm.problem import Problem, Scheduler
from tilewright.gemm.task import heuristic, require_room

Role = Literal["sums", "a", "b"]
"""With G for the gradient of A B: A B in float32; G B', which is A's gradient; and A' G, which is B's."""


def derived_bucket(forward: Bucket, role: Role, is_ranged: bool) -> Bucket:
    problem, device = _problem(forward.problem, role), forward.device
    require_room(problem, device.info)
    bucket = Bucket(problem, heuristic(problem, device.info), device)
    if is_ranged:
        bucket.verify_at(1)
    return bucket


def differentiable(problem: Problem) -> tuple[str, ...]:
    """The arguments that have a gradient."""
    if problem.weights or problem.is_8_bit or any(operand.blocked for operand in problem.operands):
        return ()
    if problem.scheduler == Scheduler.LISTED or (problem.scheduler == Scheduler.SLICED and problem.epilogue):
        return ()
    return (
        ("a",)
        if problem.scheduler == Scheduler.SLICED
        else ("a", "b", *(extra.name for extra in problem.extras))
    )


def _problem(forward: Problem, role: Role) -> Problem:
    m, n, k, (a, b, _) = forward.m, forward.n, forward.k, forward.operands
    by_row, groups = Operand(a.dtype, "row"), (forward.scheduler, forward.groups)
    match role:
        case "sums":
            return replace(forward, c=Operand("fp32", "row"), epilogue=None)
        case "a":
            return Problem(m, k, n, by_row, b.transposed, by_row, *groups)
        case "b":
            return Problem(k, n, m, a.transposed, by_row, b, *groups)
