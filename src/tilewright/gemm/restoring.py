"""From a saved file to the operator."""

import warnings
from dataclasses import replace
from typing import Any

from tilewright.errors import InputError
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.case import FORMS, Case
from tilewright.gemm.engines import Engines
from tilewright.gemm.kinds import operator_of
from tilewright.gemm.operand import whole_number
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import MAX_GROUPS, Form, Problem
from tilewright.gemm.sizes import Asked, listed_sizes
from tilewright.gemm.task import heuristic, require_room
from tilewright.operators.saving import Saved

# What format 1 could not say otherwise.
_FIRST_FORMAT: dict[str, Any] = {"group_count": 1, "least_m": None, "smaller_buckets": []}


def restore(saved: Saved, device: Any, threads: int | None) -> GemmOperator:
    """A case that the device cannot run gives way to the heuristic."""
    with saved.parsing():
        cases, least = _parsed(saved)
    target = saved.open_device(device, threads)
    buckets = []
    for problem, case in cases.items():
        require_room(problem, target.info)
        if (reason := Engines(problem, target.info).misfit(case)) and device is None:
            warnings.warn(
                f"the case in {saved.path} cannot run on {target.info}: {reason}; tune again", stacklevel=3
            )
        buckets.append(Bucket(problem, heuristic(problem, target.info) if reason else case, target))
    return operator_of(buckets, least)


def _parsed(saved: Saved) -> tuple[dict[Problem, Case], int | None]:
    facts = {**(_FIRST_FORMAT if saved.version == 1 else {}), **saved.facts}
    m, n, k = facts["shape"]
    groups = whole_number(facts["group_count"], "group_count", most=MAX_GROUPS)
    asked = listed_sizes(*saved.arrays["listed"].T) if saved.arrays else Asked([(m, n, k)])
    cases = {}
    for end, description in [*facts["smaller_buckets"], (m, facts["description"])]:
        if (case := Case.parse(description)) is None:
            raise InputError("its description names no case")
        problem = Problem(end, n, k, *case.variant.operands, FORMS[case.variant.kind], groups, asked.listed)
        cases[problem] = case
    ends, least = [each.m for each in cases], facts["least_m"]
    if (
        asked.buckets != [(m, n, k)]
        or (groups > 1 and not problem.grouped)
        or (asked.listed and (problem.form != Form.LISTED or len(asked.listed) != groups))
        or any(replace(each, m=m) != problem for each in cases)
        or ends != sorted(ends)
        or (least is None and len(ends) > 1)
    ):
        raise InputError("its sizes, kinds and buckets do not agree")
    least = least if least is None else whole_number(least, "its least m", 0, ends[0])
    asked._replace(least=least).require_served(problem)
    return cases, least
