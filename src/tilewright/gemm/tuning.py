"""`tilewright.gemm.tune`."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.core.errors import CompileError, DeviceMissingError
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.epilogues.tracing import traced
from tilewright.gemm.kinds import operator_of
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.sizes import listed_sizes, ranged_sizes
from tilewright.gemm.space.catalogue import Catalogue, Selection
from tilewright.gemm.space.user import read_spaces
from tilewright.gemm.task import GemmTask, require_room
from tilewright.operators.tuning import tune_operator
from tilewright.runtime import affinity, host
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.tuning.measurement.pool import primary_device
from tilewright.tuning.records import Result
from tilewright.tuning.settings import Progress, Settings
from tilewright.tuning.space import Config

# With a smaller budget, a search's worker has hardly started when it must stop.
_MIN_BUCKET_SECONDS = 5.0


def tune(
    m: int | range | Sequence[int],
    n: int | Sequence[int],
    k: int | Sequence[int],
    kind: str | None = None,
    a: str | None = None,
    b: str | None = None,
    c: str | None = None,
    device: Any = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    extras: Mapping[str, str] | None = None,
    gated: bool = False,
    budget: float = 10.0,
    calls: int | None = None,
    trials: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    strategy: str = "auto",
    progress: Progress | None = None,
    space: str | os.PathLike[str] | None = None,
    kernels: str | None = None,
    group_count: int | None = None,
    block: tuple[int, int] | None = None,
    devices: Any = None,
    cluster: Any = None,
) -> GemmOperator:
    """Finds the fastest verified kernel for an m x k matrix times a k x n one, and returns it as an operator.

    Args:
        m, n, k: m may be a `range`, or its first and last. For `grouped_matmul` any may be a list, with a
            size for each product; if none is, k is cut evenly among the groups.
        kind: With or without its number. By default `basic_matmul` and `optimized_matmul` compete.
        a, b, c: `dtype:layout`, such as `bf16:column`. By default by rows, in the inputs' dtype or fp16.
        device: `cpu`, `cuda[:N]`, `opencl[:N]`, or N of the default kind: CUDA where present, else the CPU.
        epilogue: Makes an element of C from its sum and the extras' elements, with `te`'s functions.
        extras: For each array that the epilogue reads, its name and its axes: `m`, `n`, `mn` or `gn`.
        gated: Whether the epilogue takes the sums of two neighbouring columns, so that C has n / 2.
        budget: Wall seconds for the whole call. 0 picks by heuristic, with no search.
        calls: How often it will be called. The search spends no more than that can repay, or nothing.
        trials: The most candidates to run, counting those already stored for this problem.
        seed: For the order of the search and the test matrices.
        threads: On the CPU, the most threads to use. By default one a core.
        strategy: `model`, `local`, `random` or `exhaustive`. By default the one that suits the family.
        progress: Called with the search so far after every trial.
        space: A TOML or Python file that defines the search space.
        kernels: Keeps the cases whose description contains it. A whole description is that case.
        group_count: For the grouped and batched kinds; by default 128.
        block: Rows and columns, for an operand in a padding layout that names none; by default 64 x 64.
        devices: Local devices of one model to share the trials among, or `all`.
        cluster: A Dask scheduler's address, or a `Client`, whose workers compile and time the candidates.

    Ctrl-C ends the search and returns the best so far.

    Returns:
        An operator, called as `mm(a, b)`, with any extras by name and an optional `out`.

    Example:
        mm = tw.gemm.tune(m, n, k, epilogue=lambda acc, bias: te.max(acc + bias, 0), extras={"bias": "n"})
        c = mm(a, b, bias=bias)
    """
    settings = Settings(budget, trials, seed, strategy, progress, devices, cluster, calls)
    target = numbered_device(primary_device(device, devices), threads)
    spaces = () if space is None else read_spaces(space)
    select = partial(
        Selection,
        kind,
        (a, b, c),
        spaces,
        kernels,
        group_count,
        block,
        epilogue=traced(epilogue, extras, gated),
    )
    asked = listed_sizes(m, n, k) if select().kinds == {Kind.LISTED} else ranged_sizes(m, n, k)
    selection = select(asked.listed)
    catalogues = []
    for sizes, share in zip(asked.buckets, bucket_budgets(len(asked.buckets), settings.budget), strict=True):
        catalogue = (selection.catalogue if share else selection.heuristic)(*sizes, target.info)
        asked.require_served(catalogue.problem)
        catalogues.append(catalogue)
    return tune_among(catalogues, target, settings, asked.least)


def numbered_device(name: object, threads: int | None) -> Device:
    """A bare number is that device of the default kind."""
    if not (number := str(name).strip()).isdecimal():
        return open_device(name, threads)
    default = open_device(None, threads)
    if default.info.kind != "cpu":
        return open_device(f"{default.info.kind}:{number}")
    if number.strip("0"):
        raise DeviceMissingError(f"there is no device {number}: the default kind here is the CPU, device 0")
    return default


def bucket_budgets(count: int, budget: float) -> list[float]:
    """Equal shares for as many buckets as the budget allows: the last, and others evenly spread."""
    searched = max(1, int(min(count, budget / _MIN_BUCKET_SECONDS)))
    places = {round((count - 1) * (1 - turn / max(searched - 1, 1))) for turn in range(searched)}
    return [budget / searched if place in places else 0.0 for place in range(count)]


def task_for(catalogue: Catalogue, device: DeviceInfo, settings: Settings) -> GemmTask:
    cases = catalogue.cases if settings.strategy == "exhaustive" else catalogue.distinct
    return GemmTask(catalogue.problem, cases, device, settings.seed)


def tune_among(
    catalogues: Sequence[Catalogue], device: Device, settings: Settings, least: int | None = None
) -> GemmOperator:
    """Tunes one bucket for each catalogue. They share the budget, and after Ctrl-C the rest go by heuristic.

    `least` is the smallest m, if the buckets cover a range.
    """
    require_room(catalogues[-1].problem, device.info)
    tasks = [task_for(each, device.info, settings) for each in catalogues]
    shares = dict(zip(tasks, bucket_budgets(len(tasks), settings.budget), strict=True))
    _compile_heuristics([task for task in tasks if not shares[task]], device)
    tuned: dict[GemmTask, GemmOperator] = {}
    result = Result(None, (), 0, 0.0)
    # Those with no share go first, so that the searches know how much time is left.
    for task in sorted(tasks, key=shares.__getitem__):
        share = 0.0 if result.interrupted else shares[task]
        tuned[task] = _tune_bucket(task, device, _with_share(settings, share, len(tasks) - len(tuned)))
        if not result.interrupted:
            result = tuned[task].tuning or result
    operator = operator_of([bucket for task in tasks for bucket in tuned[task]._buckets], least)
    operator.tuning = replace(result, seconds=settings.elapsed)
    return operator


def _tune_bucket(task: GemmTask, device: Device, settings: Settings) -> GemmOperator:
    def make(config: Config) -> GemmOperator:
        return operator_of([Bucket(task.problem, task.case(config), device)], None)

    return tune_operator(task, device.info, settings, make, verify=False, make_early=True)


def _with_share(settings: Settings, share: float, searches_left: int) -> Settings:
    """The store knows a search by its budget, so one with less time than its share is backdated instead."""
    late = 0.0
    if share < math.inf:
        late = max(0.0, share - (settings.budget - settings.elapsed) / searches_left)
    return replace(settings, budget=share, started=settings.clock() - late)


def _compile_heuristics(tasks: Sequence[GemmTask], device: Device) -> None:
    """Fills the cache in parallel. A compile error is met again when that bucket is made."""
    kernels = {kernel for task in tasks for kernel in task.kernels(task.heuristic())}
    with ThreadPoolExecutor(host.cores(), initializer=affinity.unpin) as pool, suppress(CompileError):
        list(pool.map(device.compile, kernels))
