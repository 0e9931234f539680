"""Calls that are bound to their arrays, and run as one: a CUDA graph, or one call into C."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from tilewright.core.errors import InputError
from tilewright.operators.binding import Binding
from tilewright.operators.dispatch import Run
from tilewright.operators.fast_path.native import pack, runner
from tilewright.operators.fast_path.outlines import Outlines
from tilewright.operators.ordering import StreamOrder
from tilewright.operators.tracing import is_tracing, untraced
from tilewright.runtime.arrays import library_of
from tilewright.runtime.device import Device, LoadedProgram, NativeStep, Stream, Work

BoundCall = tuple[Any, tuple[Any, ...]]
"""An operator, and a value for each of its parameters."""

_STREAMS_KEPT = 64


class CallSequence:
    """Call it to run its operators in turn. It returns what the last of them does."""

    def __init__(self, calls: Sequence[BoundCall]) -> None:
        self._calls, self._is_linked = calls, True
        operator, arguments = calls[-1]
        self.result = None if (position := operator._signature.result) is None else arguments[position]
        """The array that a call returns, if any."""
        for operator, _ in calls:
            operator._sequences.add(self)
        self._run: Callable[[], bool] = _prepared(calls)

    @property
    def plans(self) -> tuple[Any, ...]:
        """Its operators, in order."""
        return tuple(operator._public for operator, _ in self._calls)

    @property
    def is_one_call(self) -> bool:
        """False if an array needs a copy on every call, so that Python calls the operators one by one."""
        if self._run is _never:
            self._run = _prepared(self._calls)
        return not isinstance(self._run, partial)

    def __call__(self) -> Any:
        if is_tracing() and self._is_linked:
            for operator, arguments in self._calls:
                operator._call(arguments)
        elif not self._run():
            self._run = _prepared(self._calls)
            if not self._run():
                _one_by_one(self._calls)
        return self.result

    def _forget(self) -> None:
        if self._is_linked:
            self._run = _never

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._calls, _links(self._calls)) if self._is_linked else (self._calls, None)

    def __repr__(self) -> str:
        return f"<sequence of {len(self._calls)} on {self._calls[0][0].device}>"


def sequence(steps: Iterable[Any]) -> CallSequence:
    """Joins calls into one: a graph on CUDA, and one call into C elsewhere. Each sees what the last wrote.

    Args:
        steps: What operators' `bind` returned, ragged plans, and other sequences, all on one device.

    Returns:
        A function of no arguments.

    Example:
        step = tw.sequence([op.bind(x, out=y), f.bind(y, z), plan])
        step()
    """
    calls: list[BoundCall] = []
    for number, step in enumerate(steps if isinstance(steps, Iterable) else ()):
        if not isinstance(step, CallSequence) and not hasattr(step, "_bound_call"):
            raise InputError(
                f"item {number} of the sequence is a {type(step).__name__}; pass a plan, or what an "
                "operator's bind(...) returns"
            )
        if isinstance(step, CallSequence) and not step._is_linked:
            _unlinked()
        added = step._calls if isinstance(step, CallSequence) else [step._bound_call()]
        if calls and (first := calls[0][0].device) != (this := added[0][0].device):
            raise InputError(f"item 0 is on {first} and item {number} is on {this}; use one device")
        calls += added
    if not calls:
        raise InputError("a sequence needs a list of one step or more")
    return CallSequence(calls)


def _links(calls: Sequence[BoundCall]) -> list[list[int]]:
    """The groups of arguments whose memory meets, each by its numbers among all the arrays."""
    extents: list[tuple[int, int, int]] = []
    for _, arguments in calls:
        for argument in (
            each for given in arguments for each in (given if isinstance(given, list) else [given])
        ):
            if library := library_of(argument):
                extents.append((*library.extent(argument), len(extents)))
    groups, end = list[list[int]](), 0
    for low, high, number in sorted(each for each in extents if each[0] != each[1]):
        if low >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, high)
    return sorted(sorted(group) for group in groups if len(group) > 1)


def _unpickle(calls: Sequence[BoundCall], links: list[list[int]] | None) -> CallSequence:
    """Users' pickles name this function, so it must keep its name, its module and its parameters.

    A sequence that would compute something else still opens, so that nothing pickled with it is lost.
    """
    made = CallSequence(calls)
    if _links(calls) != links:
        made._is_linked, made._run = False, _unlinked
    return made


def _unlinked() -> bool:
    raise InputError(
        "this sequence's arrays shared memory, and no longer do since it was copied or pickled; bind its "
        "operators again"
    )


def _never() -> bool:
    return False


def _one_by_one(calls: Sequence[BoundCall]) -> bool:
    for operator, arguments in calls:
        operator._call(arguments)
    return True


@untraced
def _prepared(calls: Sequence[BoundCall]) -> Callable[[], bool]:
    """A function that makes the calls, unless an array has changed so that they must be prepared again."""
    bindings: list[Binding] = [operator._bind(arguments) for operator, arguments in calls]
    works = [operator._dispatch(each).apart() for (operator, _), each in zip(calls, bindings, strict=True)]
    runs = [run for work in works for run in work.runs]
    device, stream = bindings[0].device, bindings[0].order.streams()[0]
    is_direct = all(each.is_direct and device.shares_memory_with(each.device) for each in bindings)
    if not is_direct or not all(isinstance(run.executable, LoadedProgram) for run in runs):
        return partial(_one_by_one, calls)

    queue = as_one(device, runs, lambda stream: _one_by_one(calls))
    operands = [operand for each in bindings for operand in each.operands]
    order = StreamOrder(device, [operand.use for operand in operands])
    groups, monitors = order.groups, [work.monitor for work in works if work.monitor]
    watches = [
        Outlines().watch(each.library, device, each.arrays) for each in groups if each.library.can_move
    ]
    if not monitors and not any(each.library.needs_ordering(each.arrays, device) for each in groups):
        return lambda: queue(stream) is None
    if len(groups) == len(watches) == 1 and not monitors and (mark := groups[0].library.marker()):
        [watch], changed = watches, groups[0].changed

        # PyTorch's tensors alone, whose watch gives their stream too.
        def run_on_tensors(kept: object = (bindings, works)) -> bool:
            if (current := watch()) is None:
                return False
            queue(current)
            mark(changed)
            return True

        return run_on_tensors

    # The default argument keeps alive any array that an operator has made for its own use.
    def run(kept: object = (bindings, works)) -> bool:
        for watch in watches:
            if watch() is None:
                return False
        for monitor in monitors:
            monitor.before_call()
        streams = order.begin()
        queue(streams[0])
        order.end(streams)
        errors = []
        for monitor in monitors:
            try:
                monitor.after_call(streams[0])
            except InputError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return True

    return run


def native_steps(runs: Sequence[Run]) -> Callable[[Stream], list[NativeStep]]:
    """They have scratch of their own, so that they can be queued beside other calls of the same operators."""
    programs: list[Any] = [run.executable for run in runs]
    frames = {program: program.new_frame() for program in set(programs)}
    pairs = list(zip(programs, runs, strict=True))
    return lambda stream: [
        step for program, run in pairs for step in program.steps(stream, run.values, frames[program])
    ]


def in_one_call(device: Device, runs: Sequence[Run], fallback: Work) -> Work:
    """`fallback` makes ordinary calls, which can join a caller's capture, and explain any other refusal."""
    steps_on, run_steps = native_steps(runs), runner()

    @lru_cache(_STREAMS_KEPT)
    def packed(stream: Stream) -> tuple[bytes, list[NativeStep]]:
        return pack(steps := steps_on(stream)), steps

    def step_by_step(stream: Stream) -> None:
        if outcome := run_steps(packed(stream)[0]):
            if outcome >> 32:
                raise device.failure((outcome + (1 << 31)) % (1 << 32) - (1 << 31))
            fallback(stream)

    return step_by_step


def as_one(device: Device, runs: Sequence[Run], fallback: Work) -> Work:
    """As a graph, if the device has them and there is more than one launch."""
    programs: list[Any] = [run.executable for run in runs]
    work = in_one_call(device, runs, fallback)
    return device.as_graph(work, fallback) if sum(len(each.launches) for each in programs) > 1 else work
