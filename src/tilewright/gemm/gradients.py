"""The further products that an operator's gradients take. Each is chosen by heuristic, at its first use."""

from dataclasses import replace
from typing import Literal
from weakref import WeakKeyDictionary

from tilewright.gemm.bucket import Bucket
from tilewright.gemm.kinds import operator_of
from tilewright.gemm.operand import Operand
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import Form, Problem
from tilewright.gemm.task import heuristic, require_room

Role = Literal["sums", "a", "b"]
"""With G for the gradient of A B: A B in float32; G B', which is A's gradient; and A' G, which is B's."""

_made: WeakKeyDictionary[Bucket, dict[Role, GemmOperator]] = WeakKeyDictionary()


def derived(bucket: Bucket, role: Role, ranged: bool) -> GemmOperator:
    """It goes when the bucket does. If `ranged`, it serves any smaller m too."""
    made = _made.setdefault(bucket, {})
    if role not in made:
        problem, device = _problem(bucket.problem, role), bucket.device
        require_room(problem, device.info)
        chosen = Bucket(problem, heuristic(problem, device.info), device)
        made.setdefault(role, operator_of([chosen], 0 if ranged else None))
    return made[role]


def _problem(forward: Problem, role: Role) -> Problem:
    m, n, k, (a, b, _) = forward.m, forward.n, forward.k, forward.operands
    by_row = Operand(a.dtype, "row")
    match role:
        case "sums":
            return replace(forward, c=Operand("fp32", "row"), form=Form.PLAIN)
        case "a":
            form = Form.SLICED if forward.grouped else Form.PLAIN
            return Problem(m, k, n, by_row, b.transposed, by_row, form, forward.groups)
        case "b":
            return Problem(k, n, m, a.transposed, by_row, b)
