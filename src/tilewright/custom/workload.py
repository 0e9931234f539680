"""From what a user says of the right results to the workload that candidates are verified on."""

from typing import Any

from tilewright.core.errors import InputError
from tilewright.custom.arguments import labels
from tilewright.custom.expectation import RETURNED, Tolerance, computed, expected_arrays, position
from tilewright.custom.predicate import Predicate
from tilewright.custom.task import Maker
from tilewright.custom.verifier import Workload


def workload_of(
    maker: Maker, expected: Any, verify: Any, outputs: Any, tolerance: Tolerance, cold: bool
) -> Workload:
    args, names = maker.args, maker.names
    if outputs is not None and (expected is not None or not isinstance(outputs, list | tuple)):
        raise InputError("outputs is a list of positions in args, for when there is no expected")
    if verify is not None and (expected is not None or outputs is not None or tolerance != Tolerance()):
        raise InputError("verify alone decides what is right; leave out expected, outputs, rtol and atol")
    predicate = None if verify is None else Predicate(verify, len(args), maker.can_return)
    if callable(expected):
        only = RETURNED if maker.can_return else maker.written[0] if len(maker.written) == 1 else None
        expected = computed(expected, args, maker.copies(), only)
    known = {} if expected is None else expected_arrays(expected, args, names, maker.can_return)
    places, checks_returned = maker.written, maker.can_return
    if predicate:
        checks_returned = predicate.takes_result
    elif known:
        checks_returned = max(known) >= len(args)
    elif outputs is not None:
        named = [each for each in outputs if not (maker.can_return and each == RETURNED)]
        places = [position(each, args, names, "outputs") for each in named]
        checks_returned = len(named) < len(outputs)
    if not known and not places and not checks_returned:
        raise InputError(f"{maker.title} writes no array, so nothing can be verified; give it an output")
    written = [*maker.written, *(place for place in known if place < len(args))]
    shown = labels(len(args), names)
    return Workload(
        args, shown, known, places, written, tolerance, cold, predicate, checks_returned, maker.axes
    )
