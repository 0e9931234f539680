"""`tilewright.ragged.sequence`."""

from collections.abc import Iterable

from tilewright.core.errors import InputError
from tilewright.ragged.plan import Plan
from tilewright.ragged.streams import Place
from tilewright.runtime.chain import chained


class Step:
    """Call it to run its plans in turn."""

    def __init__(self, plans: tuple[Plan, ...]) -> None:
        self.plans = plans
        places = [plan._place for plan in plans]
        device = places[0].device
        place = Place(device, [m for p in places for m in p.read], [m for p in places for m in p.written])
        work = chained(device, [plan._program for plan in plans])
        self._call = place.caller(device.as_graph(work) if len(plans) > 1 else work)

    def __call__(self) -> None:
        self._call()

    def __repr__(self) -> str:
        return f"<sequence of {len(self.plans)} ragged GEMVs on {self.plans[0].device}>"


def sequence(plans: Iterable[Plan | Step]) -> Step:
    """Plans as one call: a graph on CUDA, and one call into C elsewhere. Each sees what the last wrote."""
    listed = plans if isinstance(plans, Iterable) else ()
    given = tuple(plan for each in listed for plan in (each.plans if isinstance(each, Step) else [each]))
    if not given:
        raise InputError("a sequence needs a list of one plan or more")
    for i, plan in enumerate(given):
        if not isinstance(plan, Plan):
            raise InputError(f"item {i} of the sequence must be a plan, and is a {type(plan).__name__}")
        if plan.device != given[0].device:
            raise InputError(
                f"plan 0 is on {given[0].device} and plan {i} is on {plan.device}; use one device"
            )
        if plan._place.device.stream != given[0]._place.device.stream:
            raise InputError(f"plans 0 and {i} have different queues; plan them with one queue=")
    return Step(given)
