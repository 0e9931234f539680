"""From a saved or pickled plan to the plan."""

from typing import Any

import numpy as np

from tilewright.core.dtypes import DTYPES
from tilewright.core.errors import InputError
from tilewright.operators.saving import Saved, past_limit
from tilewright.ragged.array import RaggedArray
from tilewright.ragged.foreign import dtype_named
from tilewright.ragged.items import described, require_within
from tilewright.ragged.memory import copied_to
from tilewright.ragged.operands import ARRAY_NAMES, gathered
from tilewright.ragged.operator import Plan
from tilewright.ragged.problem import FACTORS
from tilewright.ragged.routing import SKIPPED
from tilewright.ragged.tuning import plan_gemv

# Items may repeat their elements, so these bound what a small file can cost to verify.
MAX_FLOPS, MAX_FLOPS_PER_BYTE = 1 << 34, 1 << 16


def restore(saved: Saved, device: Any, threads: int | None, limits: bool) -> Plan:
    """A design that does not suit the device, or the arrays as they now lie, gives way to the heuristic."""
    target = saved.open_device(device, threads)
    with saved.parsing():
        # A pickle has the ragged arrays themselves, which others may share.
        arrays = saved.facts.get("ragged_arrays") or _arrays_in(saved, target)
        ends = np.cumsum(saved.arrays["counts"])[:-1]
        a_js, x_js = (
            np.split(saved.arrays[name], ends)[: len(saved.arrays["counts"])] for name in ("A_js", "X_js")
        )
        alpha, beta, gamma = (saved.arrays[name] for name in FACTORS)
        design, tag = str(saved.facts["design"]), saved.facts["tag"]
        flops = gathered(arrays, a_js, x_js, (alpha, beta, gamma)).problem.flops
    if limits and flops > (
        most := MAX_FLOPS + MAX_FLOPS_PER_BYTE * sum(each.nbytes for each in saved.arrays.values())
    ):
        raise past_limit(
            saved.path,
            f"a call takes {flops:,} operations, and the limit for so small a file is {most:,}; "
            "if the file is your own, use tw.load(path, limits=False)",
        )
    given = alpha, arrays["A"], a_js, arrays["X"], x_js, beta, arrays["Y"], arrays["Y_in"], gamma
    options = {"budget": 0, "threads": target.info.threads, "tag": tag}
    try:
        plan = plan_gemv(*given, design=design, **options)
    except InputError:
        plan = plan_gemv(*given, **options)
    if "current_indices" in saved.arrays:
        with saved.parsing():
            plan.update_indices(*saved.arrays["current_indices"].T, skip=SKIPPED)
    plan.tuning = None
    return plan


def _arrays_in(saved: Saved, device: Any) -> dict[str, RaggedArray]:
    memories = [
        copied_to(device, saved.arrays[f"buffer{number}"].view(dtype_named(DTYPES[name].numpy)))
        for number, name in enumerate(saved.facts["dtypes"])
    ]
    arrays = {}
    for name in ARRAY_NAMES:
        memory, rows = memories[saved.facts["buffers"][name]], saved.arrays[f"{name}_items"].tolist()
        shapes, strides = ([row[first : first + row[1]] for row in rows] for first in (2, 4))
        items = described([row[0] for row in rows], shapes, strides, False)
        require_within(items, memory.length)
        arrays[name] = RaggedArray._over(memory, items)
    return arrays
