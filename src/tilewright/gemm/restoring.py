"""From a saved file to the operator."""

import warnings
from typing import Any

from tilewright.errors import InputError
from tilewright.gemm.case import Case
from tilewright.gemm.catalogue import Selection
from tilewright.gemm.engines import Engines
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import Problem
from tilewright.gemm.task import GemmTask, require_room
from tilewright.operators.saving import Saved


def restore(saved: Saved, device: Any, threads: int | None) -> GemmOperator:
    """A case that the device cannot run gives way to the heuristic."""
    with saved.parsing():
        if (case := Case.parse(saved.facts["description"])) is None:
            raise InputError("its description names no case")
        m, n, k = saved.facts["shape"]
        problem = Problem(m, n, k, *case.variant.operands)
    target = saved.open_device(device, threads)
    require_room(problem, target.info)
    if reason := Engines(problem, target.info).misfit(case):
        if device is None:
            warnings.warn(
                f"the case in {saved.path} cannot run on {target.info}: {reason}; tune again", stacklevel=3
            )
        [catalogue] = Selection(None, [*map(str, problem.operands)]).catalogues(m, n, k, target.info)
        case = GemmTask(problem, catalogue.distinct, target.info).heuristic()
    return GemmOperator(problem, case, target)
