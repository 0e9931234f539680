"""`tilewright.tune`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from tilewright.core.errors import InputError, TuningError
from tilewright.custom.arguments import labels
from tilewright.custom.expectation import Tolerance, expected_arrays, position
from tilewright.custom.makers import ScheduleMaker
from tilewright.custom.source import KINDS, SourceKernel
from tilewright.custom.source_maker import SourceMaker
from tilewright.custom.task import CustomTask, Maker
from tilewright.custom.verifier import Workload
from tilewright.report.summary import KernelSummary, of_kernels, store_summary
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.cluster.target import targeting
from tilewright.tuning.measurement.pool import COMPILE_SECONDS, primary_device
from tilewright.tuning.measurement.runner import TrialRunner
from tilewright.tuning.measurement.worker import Crashed, Hung, Worker
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.search import search
from tilewright.tuning.settings import Progress, Settings
from tilewright.tuning.space import Config, Space, config_text

BUDGET = 60.0


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuned(Result):
    best: Trial = field(kw_only=False)
    kernel: Callable[..., None]
    """The best, ready to call."""
    reference: Config | None
    """The configuration that the others were compared with, if no results were expected."""
    _summary: KernelSummary

    @property
    def verification(self) -> str:
        if self.reference is None:
            return "verified against the expected results"
        settings = config_text(self.reference)
        return f"compared only with the default configuration ({settings}), since no results were expected"

    def __repr__(self) -> str:
        return f"{super().__repr__()}, {self.verification}"


def tune(
    kernel: SourceKernel | Callable[..., Any],
    space: Space | Mapping[str, Sequence[Any]],
    args: Sequence[Any] | None = None,
    expected: Mapping[Any, Any] | Callable[..., Any] | None = None,
    *,
    device: Any = None,
    budget: float = BUDGET,
    trials: int | None = None,
    seed: int = 0,
    timeout: float = 10.0,
    strategy: str = "auto",
    progress: Progress | None = None,
    cache: str = "warm",
    rtol: float | None = None,
    atol: float | None = None,
    default: Config | None = None,
    outputs: Sequence[int | str] | None = None,
    flops: float = 0.0,
    devices: Sequence[Any] | str | None = None,
    cluster: Any = None,
) -> Tuned:
    """Finds the fastest configuration of your kernel that gives the right results.

    Args:
        kernel: A `SourceKernel`; or a function of the parameters, by name or as one `config`, that returns
            a schedule and the list of its arguments.
        space: The parameters' values.
        args: The arrays and numbers to run it on, never changed. A schedule's are random by default.
        expected: What arrays must hold after a run, by position or name; or a function that works that out
            from copies of `args`. With none, candidates are compared with the default configuration.
        device: By default the first of the kernel's language. For a schedule, the CPU.
        budget: Wall seconds for the whole call. 0 verifies and times the default configuration alone.
        trials: The most candidates to run, counting those already stored for this problem.
        seed: For the order of the search.
        timeout: Seconds that one run may take.
        strategy: `model`, `local`, `random` or `exhaustive`. By default `model`.
        progress: Called with the search so far after every trial.
        cache: `cold` puts the arrays out of the device's caches before every timed run.
        rtol, atol: An element may be off by `atol + rtol * |expected|`. By default they follow its type.
        default: The configuration to try first. By default the space's first that fits the device.
        outputs: With no `expected`, the arrays to compare. By default all that the kernel may write.
        flops: The operations of one run, for a report's roofline.
        devices: Local devices of one model to share the trials among, or `all`.
        cluster: A Dask scheduler's address, or a `Client`, whose workers compile and time the candidates.

    Ctrl-C ends the search and returns the best so far.
    """
    settings = Settings(budget, trials, seed, strategy, progress, devices)
    tolerance, space = Tolerance(rtol, atol), space if isinstance(space, Space) else Space(space)
    _check(kernel, space, timeout, cache, default, flops)
    kind = KINDS[kernel.language] if isinstance(kernel, SourceKernel) else None
    with ExitStack() as stack:
        target = targeting(cluster, primary_device(device, devices) or kind or "cpu", None)
        connection, info, is_here = stack.enter_context(target)
        maker = stack.enter_context(closing(_maker(kernel, space, args, info, cluster is not None)))
        workload = _workload(maker, expected, outputs, tolerance, cache == "cold")
        task = CustomTask(maker, space, workload, info, float(timeout), default and space.own(default))
        result = _winning(task, info, replace(settings, cluster=connection), is_here)
    assert result.best is not None
    best = space.own(result.best.config)
    summary = replace(
        of_kernels([launch.kernel for launch in maker.launches(best)], info),
        design=result.best.design,
        flops=float(flops),
        nbytes=sum({id(arg): arg.nbytes for arg in maker.args if isinstance(arg, np.ndarray)}.values()),
    )
    result = replace(result, best=replace(result.best, config=best), seconds=settings.elapsed)
    tuned = Tuned(
        **vars(result), kernel=maker.callable(best), reference=task.reference_config, _summary=summary
    )
    tuned = replace(tuned, _summary=replace(summary, note=f"Candidates were {tuned.verification}."))
    store_summary(tuned, tuned._summary)
    return tuned


def _check(kernel: object, space: Space, timeout: object, cache: object, default: Any, flops: object) -> None:
    if not isinstance(kernel, SourceKernel) and not callable(kernel):
        raise InputError(
            f"tune takes a SourceKernel, or a function that makes a schedule, not {kernel!r:.60}"
        )
    if not isinstance(timeout, Real) or not 0 < float(timeout) < math.inf:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if not isinstance(flops, Real) or not 0 <= float(flops) < math.inf:
        raise InputError(f"flops must be a number, 0 or more, not {flops!r}")
    if cache not in ("warm", "cold"):
        raise InputError(f'cache must be "warm" or "cold", not {cache!r}')
    if default is not None and not (isinstance(default, dict) and default in space):
        raise InputError(
            f"the default {default!r} is not in the space; give each parameter one of its values"
        )


def _maker(
    kernel: SourceKernel | Callable[..., Any], space: Space, args: Any, info: DeviceInfo, on_cluster: bool
) -> Maker:
    if not isinstance(kernel, SourceKernel):
        return ScheduleMaker(kernel, space, args, info)
    if KINDS[kernel.language] != info.kind:
        raise InputError(f"the kernel is {kernel.language}, and cannot run on {info.name}; name its language")
    return SourceMaker(kernel._as_saved_now(), space, args, info, on_cluster)


def _workload(maker: Maker, expected: Any, outputs: Any, tolerance: Tolerance, cold: bool) -> Workload:
    args, names = maker.args, maker.names
    if outputs is not None and (expected is not None or not isinstance(outputs, list | tuple)):
        raise InputError("outputs is a list of positions in args, for when there is no expected")
    known = {} if expected is None else expected_arrays(expected, args, names, maker.written)
    places = (
        maker.written if outputs is None else [position(each, args, names, "outputs") for each in outputs]
    )
    if not known and not places:
        raise InputError(f"{maker.title} writes no array, so nothing can be verified; give it an output")
    return Workload(args, labels(len(args), names), known, places, [*maker.written, *known], tolerance, cold)


def _winning(task: CustomTask, info: DeviceInfo, settings: Settings, is_here: bool) -> Result:
    """A search whose winner has been verified on this machine, if that has the device."""
    try:
        result = _searched(task, info, settings)
        assert result.best is not None
        fresh = result.trials[len(result.trials) - result.new_trials :] if settings.cluster is None else ()
        if is_here and result.best not in fresh:
            _confirm(task, info, result.best)
    except TuningError:
        # That would be the true cause.
        task.require_unchanged(None)
        raise
    task.require_unchanged(result.best)
    return result


def _searched(task: CustomTask, info: DeviceInfo, settings: Settings) -> Result:
    result = search(task, info, settings)
    if result.best is None and not result.interrupted:
        # Nothing is returned unverified, so one trial is owed whatever the budget.
        one = replace(settings, budget=math.inf, trials=1, strategy="exhaustive")
        result = search(task, info, one)
    if result.best is None:
        if result.interrupted:
            raise KeyboardInterrupt
        raise TuningError(f"no candidate for {task.title} could be run")
    return result


def _confirm(task: CustomTask, info: DeviceInfo, best: Trial) -> None:
    """A winner that was verified on another day or machine, whose compiler or libraries may have differed."""
    worker = Worker(TrialRunner, task, info.name, info.threads)
    try:
        timeout = COMPILE_SECONDS + 2 * task.timeout
        fault = worker.call("verify", task.for_worker(best.config), timeout=timeout, deadline=math.inf)
    except (Crashed, Hung) as loss:
        fault = str(loss)
    finally:
        worker.stop()
    if fault:
        raise TuningError(
            f"{best.design} won an earlier or a remote search, and fails here: {fault}; to search on this "
            "machine, set TILEWRIGHT_CACHE_DIR to an empty folder or run `tilewright cache clear`"
        )
