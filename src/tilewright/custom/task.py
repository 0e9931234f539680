"""A user's kernel or schedule as a task for the tuner."""

import hashlib
import itertools
import math
import random
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import CompileError, InputError, TuningError
from tilewright.core.program import Kernel, Launch, source_of
from tilewright.core.signature import Shape
from tilewright.custom.arguments import HostArgument
from tilewright.custom.constraints import ArgumentConstraints
from tilewright.custom.verifier import CustomVerifier, Workload
from tilewright.operators.operator import Operator
from tilewright.runtime.cache import digest
from tilewright.runtime.device import Device, DeviceInfo, Executable
from tilewright.runtime.fingerprints import REFUSED, of_file
from tilewright.tuning import store
from tilewright.tuning.causes import explained
from tilewright.tuning.measurement.pool import COMPILE_SECONDS
from tilewright.tuning.measurement.runner import TrialRunner
from tilewright.tuning.measurement.worker import Crashed, Hung, Worker
from tilewright.tuning.records import Trial, ranked
from tilewright.tuning.reference_check import is_disputed
from tilewright.tuning.search import problem_record
from tilewright.tuning.space import Config, Space, SpaceTooSparse, Union
from tilewright.tuning.strategies.candidates import draws
from tilewright.tuning.task import Task, Timing
from tilewright.tuning.verify import Check
from tilewright.tuning.versions import code_digest

# A space of up to this many configurations is searched to its end, if the budget allows.
_MAX_SMALL_SPACE = 100
_FIRST_CONFIGS = 50
# Where `design` is slow, only this many of the best stored trials are checked against it.
_LEADERS_CHECKED = 16
# The random configurations on which constraints are evaluated, to tell whether they have changed.
_PROBES = 500
# An OpenCL driver finishes compiling at the first launch.
_FIRST_LAUNCH_SECONDS = 3.0


class Maker(ABC):
    """Turns configurations into launches. It holds the user's functions, so it stays in their process."""

    title: str
    names: Sequence[str]
    """Of the arguments; empty if they are not known."""
    args: Sequence[HostArgument]
    written: Sequence[int]
    """The arrays that it may write."""
    design_is_cheap = True
    """Whether `design` can be called for every stored trial."""
    can_return = False
    """Whether a candidate may return results, besides writing its arguments."""
    axes: Mapping[int, Shape] = {}
    """As a `Workload` has them."""

    @abstractmethod
    def identity(self) -> object:
        """What tells its source from another's, as JSON."""

    @abstractmethod
    def launches(self, config: Config) -> Sequence[Launch]:
        """Raises `CompileError` if the configuration cannot be built."""

    @abstractmethod
    def design(self, config: Config) -> str:
        """Describes what a configuration builds. It must change with any input that `identity` leaves out."""

    @abstractmethod
    def callable(self, config: Config, outputs: Collection[int], where: ArgumentConstraints) -> Operator:
        """`outputs` are the positions of the arrays whose results were verified."""

    def prune_reason(self, config: Config) -> str | None:
        return None

    def source(self, config: Config) -> str:
        return source_of(launch.kernel for launch in self.launches(config))

    def named_arguments(self) -> dict[str, int]:
        """The positions of those that a constraint may take: by default, the numbers."""
        return {name: i for i, name in enumerate(self.names) if not isinstance(self.args[i], np.ndarray)}

    def values(self) -> Sequence[Any]:
        """The arguments as a constraint takes them."""
        return self.args

    def copies(self) -> list[Any]:
        """Of the arguments, as a function in `expected` takes them."""
        copies = {id(arg): arg.copy() for arg in self.args}
        return [copies[id(arg)] for arg in self.args]

    def read_ahead(self, configs: Sequence[Config]) -> None:  # noqa: B027
        """Prepares the `design` of many configurations in parallel."""

    def require_unchanged(self, config: Config) -> None:  # noqa: B027
        """Raises if a file that the configuration reads has changed since `design` first saw it."""

    def tried(self, config: Config) -> None:  # noqa: B027
        """Called before a trial is stored, and may raise as `require_unchanged` does."""

    def shared_files(self, config: Config) -> Sequence[Path]:
        """The user's files that a worker on another machine must have the same copies of."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Ends any process that it has started."""

    def passed(self) -> Sequence[int]:
        """The positions of the arguments that the launches take, in their order."""
        return range(len(self.args))


def as_sent(config: Config) -> Config:
    """With plain tuples for those of the user's own classes, which a worker could not import."""
    return {name: tuple(value) if isinstance(value, tuple) else value for name, value in config.items()}


class _BuiltConfig(dict[str, Any]):
    """A configuration with its launches, since the worker cannot run the user's functions to make them."""

    launches: Sequence[Launch]
    files: Mapping[Path, str | None]
    """Digests of the maker's `shared_files`."""


class CustomTask(Task):
    strategy = "model"

    def __init__(
        self,
        maker: Maker,
        space: Space,
        workload: Workload,
        device: DeviceInfo,
        timeout: float,
        default: Config | None,
    ) -> None:
        self._maker, self._space, self._workload, self._device = maker, space, workload, device
        self._passed = maker.passed()
        arrays = [arg for arg in workload.args if isinstance(arg, np.ndarray)]
        shapes = dict.fromkeys(f"{each.dtype}[{','.join(map(str, each.shape))}]" for each in arrays)
        self.title = f"{maker.title} on {', '.join(shapes) or 'no arrays'}" + (
            ", cold" if workload.cold else ""
        )
        first_launch = _FIRST_LAUNCH_SECONDS if device.kind == "opencl" else 0.0
        self.timing = Timing(
            timeout=10.0 + timeout + first_launch + 1e-7 * sum(each.nbytes for each in arrays),
            run_limit=timeout + first_launch,
            min_run_limit=1.0 + first_launch,
            handover=0.1,
        )
        self._listing = self._listed()
        self.stops_early = self._listing is None
        self._default = self._first_runnable() if default is None else default
        self._source = digest(maker.identity(), code_digest("custom"))
        first = self._choose_key(default)
        if workload.needs_reference:
            self.reference_config = first or self._default
        # The first look at the headers, which `require_unchanged` compares with.
        self.describe(self._default)
        self._reference = None if self.reference_config is None else self.for_worker(self.reference_config)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_maker", "_space")}

    def _listed(self) -> list[Config] | None:
        if math.prod(map(len, self._space.parameters.values())) > _MAX_SMALL_SPACE**2:
            return None
        configs = list(itertools.islice(self._space, _MAX_SMALL_SPACE + 1))
        return configs if len(configs) <= _MAX_SMALL_SPACE else None

    def _first_runnable(self) -> Config:
        refused = []
        for config in first_configs(self._space):
            try:
                if not (reason := self._maker.prune_reason(config)):
                    self._maker.launches(config)
                    return config
                refused.append(Trial(config, "pruned", detail=reason))
            except CompileError as error:
                refused.append(Trial(config, "compile_error", detail=str(error)))
        raise TuningError(f"no candidate for {self.title} can run:\n{explained(refused)}")

    def _choose_key(self, default: Config | None) -> Config | None:
        """Sets the key that trials are stored under. Returns the reference configuration of stored trials.

        A function cannot be digested, and each configuration may read other headers. So stored trials are
        reused only while their configurations build the same code. Otherwise the key gets a new version.
        """
        workload = self._workload
        contents = hashlib.sha256()
        for array in (np.asarray(each) for each in (*workload.args, *workload.expected.values())):
            contents.update(f"{array.dtype} {array.shape}".encode())
            contents.update(array.reshape(-1).view(np.uint8).data)
        aliases = [[id(each) for each in workload.args].index(id(arg)) for arg in workload.args]
        compared: object = list(workload.expected) or [
            list(workload.outputs),
            workload.checks_returned,
            default,
        ]
        if workload.verify:
            compared = workload.verify.digest
        facts = contents.hexdigest(), aliases, compared, repr(workload.tolerance), workload.cold
        with store.open_store() as stored:
            for version in itertools.count():
                self._key = digest(facts, version)
                trials = stored.trials(problem_record(self, self._device))
                first = next((trial.config for trial in trials if trial.status == "ok"), None)
                # A reference that the space no longer starts with is kept only while nothing disputes it.
                has_reference = (
                    not workload.needs_reference
                    or first in (None, self._default)
                    or (first in self._space and not is_disputed(trials, not self.stops_early))
                )
                if has_reference and self._are_current(self._worth_checking(trials)):
                    return first
        raise AssertionError

    def _worth_checking(self, trials: list[Trial]) -> list[Trial]:
        trials = [trial for trial in trials if trial.config in self._space]
        failed = [trial for trial in trials if trial.status != "ok"]
        return (
            trials if self._maker.design_is_cheap else trials[:1] + ranked(trials)[:_LEADERS_CHECKED] + failed
        )

    def _are_current(self, trials: list[Trial]) -> bool:
        # Most changes show in the first trial, which saves reading ahead.
        if not all(map(self._is_current, trials[:1])):
            return False
        self._maker.read_ahead([self._space.own(trial.config) for trial in trials])
        return all(map(self._is_current, trials))

    def _is_current(self, trial: Trial) -> bool:
        """Whether it still builds its stored design, in whatever order the parameters are now listed."""
        if trial.status != "compile_error" and f"source {REFUSED}" in trial.design:
            # It was built, but with no fingerprint to compare.
            return False
        return sorted(trial.design.split()) == sorted(self.describe(trial.config).split())

    def identity(self) -> tuple[str, str]:
        return self._key, self._source

    def scope(self) -> str:
        """A constraint may be a function, which cannot be digested, so this digests what it accepts."""
        rng, space = random.Random(0), self._space
        lists = sorted(space.parameters.items())
        points = ({name: rng.choice(values) for name, values in lists} for _ in range(_PROBES))
        seen: object = self._listing or [*(point in space for point in points), space.sample(rng)]
        return digest(space.parameters, seen, self.timing.run_limit)

    def features(self) -> dict[str, float]:
        sizes = [
            arg.shape if isinstance(arg, np.ndarray) else [int(arg)] if isinstance(arg, np.integer) else []
            for arg in self._workload.args
        ]
        return {
            f"argument {i}, size {j}": size for i, each in enumerate(sizes) for j, size in enumerate(each)
        }

    def space(self) -> Union:
        return Union((self._space,))

    def priors(self) -> Sequence[Config]:
        return [self._default]

    def heuristic(self) -> None:
        """A user's kernel is never returned without a trial."""

    def admits(self, config: Config) -> bool:
        return config in self._space

    def trusts(self, trial: Trial) -> bool:
        return True

    def describe(self, config: Config) -> str:
        with suppress(CompileError):
            return self._maker.design(self._space.own(config))
        return ""

    def check_trial(self, trial: Trial) -> None:
        if trial.status != "pruned":
            self._maker.tried(self._space.own(trial.config))

    def require_unchanged(self, best: Config | None) -> None:
        """Raises if a header was edited during the search, whose trials then cannot be compared."""
        self._maker.require_unchanged(self._space.own(self._default))
        if best is not None and best != self._default:
            self._maker.require_unchanged(self._space.own(best))

    def prune_reason(self, config: Config) -> str | None:
        return self._maker.prune_reason(self._space.own(config))

    def for_worker(self, config: Config) -> _BuiltConfig:
        built = _BuiltConfig(as_sent(config))
        built.launches = self._maker.launches(self._space.own(config))
        built.files = {path: of_file(path) for path in self._maker.shared_files(self._space.own(config))}
        return built

    def kernels(self, config: Config) -> Sequence[Kernel]:
        # The launches of a schedule share one source.
        return [launch.kernel for launch in self.build(config)][: 1 if self._device.kind != "cpu" else None]

    def build(self, config: Config) -> Sequence[Launch]:
        assert isinstance(config, _BuiltConfig)
        for path, ours in config.files.items():
            if of_file(path) != ours:
                raise InputError(
                    f"{path} is missing or different on {socket.gethostname()}; give every worker the same "
                    "copy at that path, and do not edit it during a search"
                )
        return config.launches

    def checks(self) -> Sequence[Check]:
        return [()]

    def verifier(self, device: Device) -> CustomVerifier:
        return CustomVerifier(device, self._workload, self._passed, self._reference_on(device))

    def _reference_on(self, device: Device) -> Callable[[], Executable] | None:
        return None if self._reference is None else partial(self.load, self._reference, device)

    def verify(self, config: Config, info: DeviceInfo) -> None:
        """In a worker, since a user's kernel may crash or hang."""
        worker, timeout = Worker(TrialRunner, self, info.name, info.threads), 2 * self.timing.timeout
        try:
            sent = self.for_worker(config)
            fault = worker.call("verify", sent, timeout=COMPILE_SECONDS + timeout, deadline=math.inf)
        except (Crashed, Hung) as loss:
            fault = str(loss)
        finally:
            worker.stop()
        if fault:
            raise TuningError(
                f"{self.describe(config)} won an earlier or a remote search, and fails here: {fault}; to "
                "search on this machine, set TILEWRIGHT_CACHE_DIR to an empty folder or run "
                "`tilewright cache clear`"
            )


def first_configs(space: Space) -> Iterator[Config]:
    """The first configurations of a space, and then a few from anywhere in it. There is at least one."""
    first: list[Config] = []
    with suppress(SpaceTooSparse):
        for config in itertools.islice(space, _FIRST_CONFIGS):
            first.append(config)
            yield config
        if 0 < len(first) < _FIRST_CONFIGS:
            return
    for drawn in itertools.islice(draws(Union((space,)), random.Random(0)), _FIRST_CONFIGS):
        first.append(drawn)
        yield drawn
    if not first:
        raise InputError(
            "no configuration was found that the constraints accept; loosen them or, if the space is large "
            "and they accept very little of it, list only the values that can pass"
        )
