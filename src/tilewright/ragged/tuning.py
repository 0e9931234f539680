"""`tilewright.ragged.plan_gemv`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from tilewright.core.errors import CompileError, InputError
from tilewright.operators.tuning import tune_operator
from tilewright.ragged.array import RaggedArray
from tilewright.ragged.engines import engine_for
from tilewright.ragged.engines.engine import Engine
from tilewright.ragged.operands import device_of, gathered
from tilewright.ragged.operator import Plan
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import Class, classified
from tilewright.ragged.space.design import Design
from tilewright.ragged.synthetic_inputs import compacted, sampled
from tilewright.ragged.task import RaggedTask
from tilewright.runtime.device import Device
from tilewright.tuning.settings import Progress, Settings
from tilewright.tuning.verify import Verifier, WrongResult


def plan_gemv(
    alpha: Any,
    A: RaggedArray,
    A_js: Any,
    X: RaggedArray,
    X_js: Any,
    beta: Any,
    Y: RaggedArray,
    Y_in: RaggedArray | None = None,
    gamma: Any = 0.0,
    *,
    device: Any = None,
    budget: float = 5.0,
    calls: int | None = None,
    trials: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    strategy: str = "auto",
    progress: Progress | None = None,
    tag: Any = None,
    queue: Any = None,
    design: str | None = None,
    group_size: int | None = None,
    devices: Any = None,
    cluster: Any = None,
) -> Plan:
    """Finds the fastest verified kernel for many matrix-vector products of different sizes:

        Y[i] = gamma[i] + beta[i] * Y_in[i] + alpha[i] * sum over t of A[A_js[i][t]] @ X[X_js[i][t]]

    Args:
        alpha, beta, gamma: Each a number, or one for each output. Where beta is 0, Y_in is not read.
        A, X, Y, Y_in: On one device. Y_in is Y by default. Planning neither reads nor changes them.
        A_js, X_js: A list of indices for each output, or a table of them. A number stands for a list of one.
        device: That of the arrays, which is the default.
        budget: Wall seconds for the whole call. 0 picks by heuristic, with no search.
        calls: How often it will be called. The search spends no more than that can repay, or nothing.
        trials: The most candidates to run, counting those already stored for this geometry.
        seed: For the order of the search and the test arrays.
        threads: On the CPU, the most threads to use. By default one a core.
        strategy: `model`, `local`, `random` or `exhaustive`. By default the one that suits the family.
        progress: Called with the search so far after every trial.
        tag: A name of yours for the plan.
        queue: On OpenCL, an in-order queue of the arrays' context. By default Y's.
        design: `thread`, `group`, `split`, `scale`, `dot` or `shared`, for every class of outputs; or a
            plan's whole `design`, which needs no search.
        group_size: The threads that share a dot product, a power of two; on the CPU, its partial sums.
        devices: Local devices of one model to share the trials among, or `all`.
        cluster: A Dask scheduler's address, or a `Client`, whose workers compile and time the candidates.

    Ctrl-C ends the search and returns the best so far.

    Returns:
        The plan, a function of no arguments that reads the arrays as they are when it is called.

    Example:
        plan = tw.ragged.plan_gemv(1, A, [[0, 1], [2]], X, [[0, 1], [0]], 0, Y)
        plan()  # Y[0] = A[0] @ X[0] + A[1] @ X[1], and Y[1] = A[2] @ X[0]
    """
    settings = Settings(budget, trials, seed, strategy, progress, devices, cluster, calls)
    arrays = {"A": A, "X": X, "Y": Y, "Y_in": Y if Y_in is None else Y_in}
    operands = gathered(arrays, A_js, X_js, (alpha, beta, gamma))
    target, problem = device_of(operands, device, threads, queue), operands.problem
    classes = classified(problem)
    engine, pinned = engine_for(problem, [each.geometry for each in classes], target.info, design, group_size)
    first = pinned or engine.guesses()[0]
    if reason := engine.prune_reason(first):
        raise InputError(f"the design {first} cannot run on {target.info}: {reason}")
    verify = cache(partial(_verify, problem, classes, engine, target, seed))

    def make(design: Design) -> Plan:
        if classes:
            verify(design)
        return Plan(operands, classes, engine, design, target, tag)

    if classes and pinned is None and settings.allows_search:
        # With the first guess compiled, a search can stop at any time and leave nothing to compile.
        with suppress(WrongResult, CompileError):
            verify(first)
        problem = compacted(problem)
    else:
        settings = replace(settings, trials=0)
    task = RaggedTask(problem, classes, engine, seed)
    return tune_operator(
        task,
        target.info,
        settings,
        lambda config: make(task.design(config)),
        fallback=lambda: make(first),
        verify=False,
    )


def _verify(
    problem: Problem, classes: Sequence[Class], engine: Engine, device: Device, seed: int, design: Design
) -> None:
    """Checks the kernel that the plan will run, on a sample of each class of outputs."""
    task = RaggedTask(*sampled(problem, classes), engine, seed)
    verifier = Verifier(device, task.checks())
    verifier.run(device.prepare(task.launches(design)), verifier.checks)
