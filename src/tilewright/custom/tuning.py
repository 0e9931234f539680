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
from tilewright.operators.operator import Operator
from tilewright.operators.tuning import tune_operator
from tilewright.report.summary import KernelSummary, of_kernels, store_summary
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.cluster.target import targeting
from tilewright.tuning.measurement.pool import primary_device
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.settings import Progress, Settings
from tilewright.tuning.space import Config, Space, config_text

BUDGET = 60.0


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuned(Result):
    best: Trial = field(kw_only=False)
    kernel: Operator
    """The best, ready to call."""
    reference: Config | None
    """The configuration that the others were compared with, if no results were expected."""
    _summary: KernelSummary

    @property
    def verification(self) -> str:
        return _verification(self.reference)

    def __repr__(self) -> str:
        return f"{super().__repr__()}, {self.verification}"


def _verification(reference: Config | None) -> str:
    if reference is None:
        return "verified against the expected results"
    settings = config_text(reference)
    return f"compared only with the default configuration ({settings}), since no results were expected"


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

        def make(config: Config) -> Operator:
            task.require_unchanged(config)
            return maker.callable(space.own(config), list(workload.expected) or workload.outputs)

        try:
            winner = tune_operator(task, info, replace(settings, cluster=connection), make, verify=is_here)
        except TuningError:
            # If a header was edited meanwhile, that is the true cause.
            task.require_unchanged(None)
            raise
        assert winner.tuning is not None
        assert winner.tuning.best is not None
        best = replace(winner.tuning.best, config=space.own(winner.tuning.best.config))
        summary = _summary(task, maker, best.config, info, float(flops))
    result = replace(winner.tuning, best=best)
    # It says more than the operator can, and `flops` may be new.
    store_summary(result, summary)
    return Tuned(**vars(result), kernel=winner, reference=task.reference_config, _summary=summary)


def _summary(task: CustomTask, maker: Maker, config: Config, info: DeviceInfo, flops: float) -> KernelSummary:
    return replace(
        of_kernels([launch.kernel for launch in maker.launches(config)], info),
        design=task.describe(config),
        note=f"Candidates were {_verification(task.reference_config)}.",
        flops=flops,
        nbytes=sum({id(arg): arg.nbytes for arg in maker.args if isinstance(arg, np.ndarray)}.values()),
    )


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
