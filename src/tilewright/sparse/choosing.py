"""The designs that an operator takes with no search, and their packed launches."""

from contextlib import suppress
from itertools import chain

from tilewright.core.program import Launch
from tilewright.sparse import program
from tilewright.sparse.graph.design import READ_ONLY_FORMS, Design
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.task import SpmvTask
from tilewright.sparse.vectors import design_for
from tilewright.tuning.records import Result, ranked
from tilewright.tuning.task import Pruned


def launches_for(task: SpmvTask, design: Design, vectors: Vectors = ONE_VECTOR) -> list[Launch]:
    """A block of vectors has a design of its own, which stores no values only if this one does not."""
    if vectors != ONE_VECTOR:
        values = "single" if design.value_forms == {"single"} else "plain"
        design = design_for(vectors, task.structure, task.device, values)
    if reason := task.design_prune_reason(design):
        raise Pruned(reason)
    return program.launches(task.planner.plan(design, task.device, vectors))


def heuristic_design(task: SpmvTask) -> tuple[Design, list[Launch]]:
    """The first of the heuristic's choices that suits. If the padding bound rules all out, it gives way."""
    priors = task.priors()
    fitted = next(config for config in priors if config["skeleton"] == "fitted")
    for design in map(task.design, priors):
        with suppress(Pruned):
            return design, launches_for(task, design)
    design = task.design(fitted)
    return design, launches_for(SpmvTask(task.matrix, task.device, max_padding=float("inf")), design)


def design_after_update(design: Design, tuning: Result | None, task: SpmvTask) -> Design:
    """The design for new values: this one, else the fastest measured one that fits, else a plain one."""
    if design.takes_any_values:
        return design
    if "float32" in design.value_forms:
        return design.with_values("plain")
    measured = (parse(trial.design, design.execution) for trial in ranked(tuning.trials if tuning else ()))
    for each in chain([design], measured):
        if not each.value_forms & READ_ONLY_FORMS and all(map(task.planner.can_store, each.value_forms)):
            return each
    return task.plain_design(design)
