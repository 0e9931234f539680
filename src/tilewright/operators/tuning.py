"""The driver behind every family's `tune`: from a task to a verified operator."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tilewright.core.errors import TuningError
from tilewright.operators.operator import Operator
from tilewright.report.summary import store_summary
from tilewright.runtime import affinity
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.tuning.records import Result
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Config, config_text
from tilewright.tuning.task import Task
from tilewright.tuning.verify import WrongResult

T = TypeVar("T", bound=Operator)


def tune_operator(
    task: Task,
    device: DeviceInfo,
    settings: Settings,
    make: Callable[[Config], T],
    *,
    fallback: Callable[[], T] | None = None,
    verify: bool = True,
    make_early: bool = False,
) -> T:
    """Searches, and makes the operator of the best configuration, or else of the task's heuristic.

    Args:
        task: What to search.
        device: The model of device to tune for.
        settings: The budget and the other options that all families share.
        make: Makes the operator of a configuration.
        fallback: Makes the operator when nothing was measured, in place of `make(task.heuristic())`.
        verify: False if `make` verifies the kernel itself.
        make_early: Whether `make` may run on another thread. On a GPU the heuristic's operator is then made
            during the search, and is ready unless a faster one is found.

    Returns:
        The operator, with the search's result as its `tuning`.

    Example:
        op = tune_operator(task, device.info, Settings(budget=10), lambda config: Scale(config, device))
    """
    early: list[Future[T]] = []
    with ThreadPoolExecutor(1, initializer=affinity.unpin) as thread:

        def begin() -> None:
            if make_early and device.times_itself and not open_device(device.name).is_exclusive:
                early.append(thread.submit(fallback or partial(make, task.heuristic() or {})))

        result = search(task, device, settings, begin)
    config = None
    try:
        if early and (result.best is None or result.best.config == task.heuristic()):
            operator = early.pop().result()
        elif result.best is None and fallback is not None:
            operator = fallback()
        else:
            early.clear()
            result, config = _chosen(task, device, settings, result)
            if verify and not _was_verified_here(result, settings):
                task.verify(config, device)
            operator = make(config)
    except WrongResult as error:
        name = (
            f"the kernel for {task.title}" if config is None else task.describe(config) or config_text(config)
        )
        raise WrongResult(
            f"{name} is wrong on {device}: {error}; a search leaves such kernels out"
        ) from error
    if result.new_trials:
        store_summary(result, operator._summary())
    operator.tuning = replace(result, seconds=settings.elapsed)
    return operator


def _chosen(task: Task, device: DeviceInfo, settings: Settings, result: Result) -> tuple[Result, Config]:
    """The search's winner, or the heuristic's choice, or the first candidate if that passes a trial."""
    if result.best is None:
        if (config := task.heuristic()) is not None:
            return result, config
        if not result.interrupted:
            result = search(
                task, device, replace(settings, budget=math.inf, calls=None, trials=1, strategy="exhaustive")
            )
    if result.best is not None:
        return result, result.best.config
    if result.interrupted:
        raise KeyboardInterrupt
    raise TuningError(f"no candidate for {task.title} could be run")


def _was_verified_here(result: Result, settings: Settings) -> bool:
    """A stored or a remote trial does not count: its compiler or libraries may have differed."""
    new_trials = result.trials[len(result.trials) - result.new_trials :]
    return settings.cluster is None and result.best in new_trials
