"""`tilewright.gemm.tune`."""

import os
from dataclasses import replace
from typing import Any

from tilewright.errors import DeviceMissingError, InputError
from tilewright.gemm.catalogue import Catalogue, Selection
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.spaces import read_spaces
from tilewright.gemm.task import GemmTask, require_room
from tilewright.runtime.device import Device
from tilewright.runtime.registry import open_device
from tilewright.tuning.search import search
from tilewright.tuning.settings import Progress, Settings


def tune(
    m: int,
    n: int,
    k: int,
    kind: str | None = None,
    a: str | None = None,
    b: str | None = None,
    c: str | None = None,
    device: Any = None,
    *,
    budget: float = 10.0,
    trials: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    strategy: str = "local",
    progress: Progress | None = None,
    space: str | os.PathLike[str] | None = None,
    kernels: str | None = None,
) -> GemmOperator:
    """Finds the fastest verified kernel for an m x k matrix times a k x n one, and returns it as an operator.

    Args:
        kind: `basic_matmul` or `optimized_matmul`, with or without its number. By default both compete.
        a, b, c: `dtype:layout`, such as `bf16:column`. By default by rows, in the inputs' dtype or fp16.
        device: `cpu`, `cuda[:N]`, `opencl[:N]`, or N of the default kind: CUDA where present, else the CPU.
        budget: Wall seconds for the whole call. 0 picks by heuristic, with no search.
        trials: The most candidates to run, counting those already stored for this problem.
        seed: For the order of the search and the test matrices.
        threads: On the CPU, the most threads to use. By default one a core.
        strategy: `local`, `random` or `exhaustive`.
        progress: Called with the search so far after every trial.
        space: A TOML or Python file that defines the search space.
        kernels: Keeps the cases whose description contains it. A whole description is that case.

    Ctrl-C ends the search and returns the best so far.
    """
    settings = Settings(budget, trials, seed, strategy, progress)
    target = numbered_device(device, threads)
    selection = Selection(kind, (a, b, c), () if space is None else read_spaces(space), kernels)
    catalogue, *others = selection.catalogues(m, n, k, target.info)
    if others:
        raise InputError(
            f"the space has {1 + len(others)} combinations of operands; choose one with a, b and c"
        )
    return tune_among(catalogue, target, settings)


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


def tune_among(catalogue: Catalogue, device: Device, settings: Settings) -> GemmOperator:
    require_room(catalogue.problem, device.info)
    cases = catalogue.cases if settings.strategy == "exhaustive" else catalogue.distinct
    task = GemmTask(catalogue.problem, cases, device.info, settings.seed)
    result = search(task, device, settings)
    case = task.case(result.best.config) if result.best else task.heuristic()
    operator = GemmOperator(catalogue.problem, case, device)
    operator.tuning = replace(result, seconds=settings.elapsed)
    return operator
