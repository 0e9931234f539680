"""From a saved file to the operator."""

import warnings
from dataclasses import replace
from typing import Any

from tilewright.core.errors import InputError
from tilewright.core.program import Scratch
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.engines import Engines
from tilewright.gemm.engines.case import Case
from tilewright.gemm.epilogues.epilogue import Epilogue
from tilewright.gemm.kinds import operator_of
from tilewright.gemm.operand import whole_number
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import MAX_GROUPS, Problem, Scheduler
from tilewright.gemm.sizes import Asked, listed_sizes
from tilewright.gemm.spelling import parse_description
from tilewright.gemm.task import heuristic, require_room
from tilewright.operators.saving import Saved, past_limit
from tilewright.runtime.host import require_memory

# The most that a range of m is ever divided into.
MAX_BUCKETS = 30
# By the model of the kernel's time, for one product in each bucket.
MAX_PRODUCT_SECONDS = 60

# What format 1 could not say otherwise.
_FIRST_FORMAT: dict[str, Any] = {"group_count": 1, "least_m": None, "smaller_buckets": []}


def restore(saved: Saved, device: Any, threads: int | None, limits: bool) -> GemmOperator:
    """A case that the device cannot run gives way to the heuristic."""
    with saved.parsing():
        cases, least = _parsed(saved)
    target = saved.open_device(device, threads)
    seconds = 0.0
    for problem, case in cases.items():
        require_room(problem, target.info)
        engines = Engines(problem, target.info)
        if reason := engines.prune_reason(case):
            cases[problem] = case = heuristic(problem, target.info)
        if reason and device is None:
            warnings.warn(
                f"the case in {saved.path} cannot run on {target.info}: {reason}; tune again", stacklevel=3
            )
        seconds += engines.of(case).estimate(case)
        if target.info.kind == "cpu":
            # Repacking pads a thin operand to many times its size.
            args = [arg for launch in engines.of(case).launches(case) for arg in launch.args]
            scratch = sum(arg.nbytes for arg in args if isinstance(arg, Scratch))
            require_memory(scratch + sum(problem.nbytes), f"loading {saved.path}")
    if limits and seconds > MAX_PRODUCT_SECONDS:
        raise past_limit(
            saved.path,
            f"loading checks its product, which would take about {seconds:,.0f} s on {target.info}, and the "
            f"limit is {MAX_PRODUCT_SECONDS} s; use a faster device, or tw.load(path, limits=False)",
        )
    return operator_of([Bucket(problem, case, target) for problem, case in cases.items()], least)


def _parsed(saved: Saved) -> tuple[dict[Problem, Case], int | None]:
    facts = {**(_FIRST_FORMAT if saved.version == 1 else {}), **saved.facts}
    m, n, k = facts["shape"]
    groups = whole_number(facts["group_count"], "group_count", most=MAX_GROUPS)
    if len(facts["smaller_buckets"]) >= MAX_BUCKETS:
        raise past_limit(saved.path, f"it divides its range of m into more than {MAX_BUCKETS} buckets")
    if saved.arrays and saved.arrays["listed"].shape != (groups, 3):
        raise InputError("its list of sizes does not have m, n and k for each product")
    asked = listed_sizes(*saved.arrays["listed"].T) if saved.arrays else Asked([(m, n, k)])
    epilogue = Epilogue.from_facts(facts["epilogue"]) if "epilogue" in facts else None
    cases = {}
    for end, description in [*facts["smaller_buckets"], (m, facts["description"])]:
        if (case := parse_description(description)) is None:
            raise InputError("its description names no case")
        problem = case.variant.kind.problem(
            (end, n, k), case.variant.operands, groups, asked.listed, epilogue
        )
        cases[problem] = case
    ends, least = [each.m for each in cases], facts["least_m"]
    if (
        asked.buckets != [(m, n, k)]
        or (groups > 1 and not problem.grouped)
        or (asked.listed and (problem.scheduler != Scheduler.LISTED or len(asked.listed) != groups))
        or any(replace(each, m=m) != problem for each in cases)
        or ends != sorted(ends)
        or (least is None and len(ends) > 1)
    ):
        raise InputError("its sizes, kinds and buckets do not agree")
    least = least if least is None else whole_number(least, "its least m", 0, ends[0])
    asked._replace(least=least).require_served(problem)
    return cases, least
