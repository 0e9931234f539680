"""What a family says about one call, and the launches that follow from that."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from tilewright.runtime.device import Executable, Stream


class Argument(NamedTuple):
    """Stands for whatever a call gives the parameter at this position of the signature."""

    position: int
    imaginary: bool = False
    """For a complex number, which of its parts."""


class Monitor(Protocol):
    """Turns what kernels record about a call, such as a failed bounds check, into an error."""

    handle: Any
    """The memory that the kernels write to."""
    words: int

    def another(self) -> "Monitor": ...
    def before_call(self) -> None: ...
    def after_call(self, stream: Stream) -> None: ...
    def wait(self, earlier: bool = True) -> None: ...


class Specialization(NamedTuple):
    """How an operator serves all the calls of one shape."""

    key: Hashable
    """Names the program. Calls with equal keys share its code and its constants."""
    runs: Sequence[Sequence[Any]]
    """For each run of the program, its kernels' last arguments: `Argument`s, numbers or the monitor."""
    depends_on: Sequence[int] = ()
    """The positions of the scalars whose values this went by."""
    monitor: Monitor | None = None


class Run(NamedTuple):
    executable: Executable
    values: Sequence[Any]
    sources: Sequence[Any] = ()
    """What the specialization has for each of the values."""
    owner: object = None
    """Keeps alive any memory of the operator's own that the values point to."""


class Dispatch(NamedTuple):
    """The runs of one call, with their values filled in."""

    runs: Sequence[Run]
    depends_on: Sequence[int] = ()
    monitor: Monitor | None = None

    def apart(self) -> "Dispatch":
        """With a monitor of its own, for runs that any thread may queue."""
        if self.monitor is None:
            return self
        monitor, runs = self.monitor.another(), []
        for run in self.runs:
            pairs = zip(run.values, run.sources, strict=True)
            runs.append(
                run._replace(
                    values=[monitor.handle if source is self.monitor else value for value, source in pairs]
                )
            )
        return self._replace(runs=runs, monitor=monitor)

    def queue(self, stream: Stream) -> None:
        for run in self.runs:
            run.executable(stream, *run.values)


def values_of(sources: Sequence[Any], values: Sequence[Any], monitor: Monitor | None) -> list[Any]:
    """A run's arguments in one call, which gives its parameters those `values`."""
    found = []
    for source in sources:
        if isinstance(source, Argument):
            value = values[source.position]
            if isinstance(value, complex):
                value = value.imag if source.imaginary else value.real
            found.append(value)
        else:
            found.append(monitor.handle if monitor and source is monitor else source)
    return found
