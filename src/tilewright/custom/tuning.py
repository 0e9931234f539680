"""`tilewright.tune`."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from tilewright.core.errors import InputError, TuningError, prefixed_errors
from tilewright.custom.constraints import ArgumentConstraints
from tilewright.custom.expectation import Tolerance
from tilewright.custom.makers import ScheduleMaker
from tilewright.custom.predicate import is_waiver
from tilewright.custom.python.kernel import PythonKernel
from tilewright.custom.python.maker import PythonMaker
from tilewright.custom.python.task import PythonTask
from tilewright.custom.sizes import MAX_SIZES, KernelBySize, Sizes, sizes_of
from tilewright.custom.source import KINDS, SourceKernel
from tilewright.custom.source_maker import SourceMaker
from tilewright.custom.task import CustomTask, Maker
from tilewright.custom.workload import workload_of
from tilewright.operators.operator import Operator
from tilewright.operators.tuning import tune_operator
from tilewright.report.summary import KernelSummary, of_source, store_summary
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.cluster.target import targeting
from tilewright.tuning.measurement.pool import primary_device
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.settings import Progress, Settings
from tilewright.tuning.space import Config, Space, config_text

BUDGET = 60.0

AnyKernel = SourceKernel | PythonKernel | Callable[..., Any]


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuned(Result):
    """What `tilewright.tune` returns: the search, and its winner as a kernel to call."""

    best: Trial = field(kw_only=False)
    """The fastest correct trial."""
    kernel: Operator
    """The best, ready to call."""
    reference: Config | None
    """The configuration that the others were compared with, if no results were expected."""
    verification: str
    """What the candidates were compared with."""
    sizes: Mapping[Any, "Tuned"] = field(default_factory=dict)
    """If it was tuned for several, the search for each. `best` and `trials` are then those of the last."""
    _summary: KernelSummary
    _argument_sizes: Sizes

    def __repr__(self) -> str:
        return f"{super().__repr__()}, {self.verification}"


def _verification(reference: Config | None, verify: Any) -> str:
    if is_waiver(verify):
        return "not verified, since verify is always True"
    if reference is None:
        return "verified by your function" if verify else "verified against the expected results"
    settings = config_text(reference)
    return f"compared only with the default configuration ({settings}), since no results were expected"


def tune(
    kernel: AnyKernel,
    space: Space | Mapping[str, Sequence[Any]],
    args: Sequence[Any] | Callable[[Any], Sequence[Any]] | None = None,
    expected: Any = None,
    *,
    verify: Callable[..., Any] | None = None,
    where: Any = None,
    sizes: Iterable[Hashable] | None = None,
    device: Any = None,
    budget: float = BUDGET,
    calls: int | None = None,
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
    flops: float | Callable[[Any], float] = 0.0,
    devices: Sequence[Any] | str | None = None,
    cluster: Any = None,
) -> Tuned:
    """Finds the fastest configuration of your kernel that gives the right results.

    Args:
        kernel: A `SourceKernel` or a `PythonKernel`; or a function of the parameters, by name or as one
            `config`, that returns a schedule and the list of its arguments.
        space: The parameters' values.
        args: The arrays and numbers to run it on, never changed. A schedule's are random by default.
        expected: What arrays must hold after a run, by position or name; or a function that works that out
            from copies of `args`. With none, candidates are compared with the default configuration.
        verify: In place of `expected`, a function that says whether the arguments are right after a run.
        where: Constraints that may take the kernel's arguments by name too, as `"n % TILE == 0"` does.
        sizes: With these, `args` is a function of one size, and so may `flops` be. Each size has its own
            search and a share of the budget, and the returned kernel gives a call to the nearest's winner.
        device: By default the first of the kernel's language, or that of a Python kernel's arrays. For a
            schedule, the CPU.
        budget: Wall seconds for the whole call. 0 verifies and times the default configuration alone.
        calls: How often it will be called. After the first trial, no more is spent than that can repay.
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

    Returns:
        The search, with its `trials`, the `best` of them, and that configuration as a callable `kernel`.

    Raises:
        TuningError: If no configuration gives the right results. The message groups the failures by cause.

    Example:
        kernel = tw.SourceKernel(Path("scale.c"), "scale")
        result = tw.tune(kernel, {"TILE": [16, 64]}, args=[y, x, n], expected={"y": 2 * x})
        print(result.best.config)
    """
    settings = Settings(budget, trials, seed, strategy, progress, devices, calls=calls)
    tolerance, space = Tolerance(rtol, atol), space if isinstance(space, Space) else Space(space)

    def tune_one(args: Any, flops: Any, settings: Settings) -> Tuned:
        _check(kernel, space, timeout, cache, default, flops)
        with ExitStack() as stack:
            chosen = primary_device(device, devices)
            maker: Maker | None = None
            if isinstance(kernel, PythonKernel):
                maker = PythonMaker(kernel, space, args, chosen)
                chosen = maker.device
            elif isinstance(kernel, SourceKernel):
                chosen = chosen or KINDS[kernel.language]
            connection, info, is_here = stack.enter_context(targeting(cluster, chosen or "cpu", None))
            maker = stack.enter_context(
                closing(maker or _maker(kernel, space, args, info, cluster is not None))
            )
            constraints = ArgumentConstraints(where, space.parameters, maker.named_arguments())
            narrowed = constraints.narrowed(space, maker.values())
            if default is not None:
                constraints.require(default, maker.values())
            workload = workload_of(maker, expected, verify, outputs, tolerance, cache == "cold")
            parts = narrowed, workload, info, float(timeout), default and space.own(default)
            task = PythonTask(maker, *parts) if isinstance(maker, PythonMaker) else CustomTask(maker, *parts)

            def make(config: Config) -> Operator:
                task.require_unchanged(config)
                return maker.callable(space.own(config), workload.verified, constraints)

            try:
                winner = tune_operator(
                    task, info, replace(settings, cluster=connection), make, verify=is_here
                )
            except TuningError:
                # If a header was edited meanwhile, that is the true cause.
                task.require_unchanged(None)
                raise
            assert winner.tuning is not None
            assert winner.tuning.best is not None
            best = replace(winner.tuning.best, config=space.own(winner.tuning.best.config))
            verification = _verification(task.reference_config, verify)
            summary = _summary(task, maker, best.config, info, float(flops), verification)
        result = replace(winner.tuning, best=best)
        # It says more than the operator can, and `flops` may be new.
        store_summary(result, summary)
        return Tuned(
            **vars(result),
            kernel=winner,
            reference=task.reference_config,
            verification=verification,
            _summary=summary,
            _argument_sizes=sizes_of(maker.values()),
        )

    if sizes is None:
        if callable(args):
            raise InputError("args is a function, which needs the sizes to call it with; pass sizes=[...]")
        return tune_one(args, flops, settings)
    if not callable(args):
        raise InputError("with sizes, args must be a function that makes the arguments of one size")
    if not callable(expected) and expected is not None:
        raise InputError("with sizes, expected must be a function of the arguments; or pass verify")
    return _for_sizes(
        sizes,
        settings,
        lambda size, share: tune_one(args(size), flops(size) if callable(flops) else flops, share),
    )


def _for_sizes(sizes: Any, settings: Settings, tune_size: Callable[[Any, Settings], Tuned]) -> Tuned:
    """The shares are equal, so that a later call finds each search finished in the store."""
    try:
        listed = list(dict.fromkeys(islice(sizes, MAX_SIZES + 1)))
    except TypeError:
        listed = []
    if not 0 < len(listed) <= MAX_SIZES or isinstance(sizes, str):
        raise InputError(f"sizes must list 1 to {MAX_SIZES} numbers or tuples, unlike {sizes!r:.60}")
    results: dict[Any, Tuned] = {}
    for size in listed:
        share = replace(settings, budget=settings.budget / len(listed), started=settings.clock())
        try:
            with prefixed_errors(f"for the size {size!r}: "):
                last = results[size] = tune_size(size, share)
        except TuningError as error:
            raise TuningError(f"for the size {size!r}: {error}") from error
        except KeyboardInterrupt:
            if not results:
                raise
            last = replace(last, interrupted=True)
        if last.interrupted:
            break
    found = results.values()
    kernel = KernelBySize([each.kernel for each in found], [each._argument_sizes for each in found])
    new_trials = sum(each.new_trials for each in found)
    return replace(last, kernel=kernel, sizes=results, new_trials=new_trials, seconds=settings.elapsed)


def _summary(
    task: CustomTask, maker: Maker, config: Config, info: DeviceInfo, flops: float, verification: str
) -> KernelSummary:
    summary = replace(
        of_source(maker.source(config), info),
        design=task.describe(config),
        note=f"Candidates were {verification}.",
        flops=flops,
        nbytes=sum({id(arg): arg.nbytes for arg in maker.args if isinstance(arg, np.ndarray)}.values()),
    )
    return replace(summary, language="Python") if isinstance(maker, PythonMaker) else summary


def _check(kernel: object, space: Space, timeout: object, cache: object, default: Any, flops: object) -> None:
    if not isinstance(kernel, SourceKernel | PythonKernel) and not callable(kernel):
        raise InputError(
            "tune takes a SourceKernel, a PythonKernel, or a function that makes a schedule, "
            f"not {kernel!r:.60}"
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


def _maker(kernel: Any, space: Space, args: Any, info: DeviceInfo, on_cluster: bool) -> Maker:
    if not isinstance(kernel, SourceKernel):
        return ScheduleMaker(kernel, space, args, info)
    if KINDS[kernel.language] != info.kind:
        raise InputError(f"the kernel is {kernel.language}, and cannot run on {info.name}; name its language")
    return SourceMaker(kernel._as_saved_now(), space, args, info, on_cluster)
