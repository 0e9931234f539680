"""`tilewright.compile`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tilewright import gemm
from tilewright.compiling.pipeline import Part, Pipeline, Slot
from tilewright.compiling.products import Expressions, Product, cut_at_products
from tilewright.core.errors import InputError
from tilewright.operators.operator import Operator
from tilewright.runtime.device import Device
from tilewright.runtime.registry import open_device
from tilewright.te.auto.examples import problems_of
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.task import ExpressionTask
from tilewright.te.auto.tuning import ScheduledModule, tune_expressions
from tilewright.tuning.measurement.pool import primary_device
from tilewright.tuning.settings import Progress, Settings

# The share of a pipeline's budget for verifying the whole. A product gets more of the rest than a schedule.
_VERIFYING_SHARE, _PRODUCT_WEIGHT = 0.1, 2


def compile(
    tensors: Any,
    device: Any = None,
    *,
    budget: float = 10.0,
    example: Any = None,
    name: str = "default_function",
    calls: int | None = None,
    trials: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    strategy: str = "auto",
    progress: Progress | None = None,
    devices: Any = None,
    cluster: Any = None,
) -> ScheduledModule | Pipeline:
    """Finds a fast schedule for tensor expressions, and returns it built and verified.

    Args:
        tensors: The function's arguments: placeholders, vars, and the tensors to compute.
        device: `cpu`, `cuda[:N]` or `opencl[:N]`. By default CUDA if there is one, and otherwise the CPU.
        budget: Wall seconds for the whole call. 0 picks by heuristic, with no search.
        example: What to tune at: a dict from vars to numbers and from inputs to arrays. A name can stand for
            either. What it lacks is made up. The function still takes any sizes.
        name: The function's.
        calls: How often it will be called. The search spends no more than that can repay, or nothing.
        trials: The most candidates to run, counting those already stored for this expression.
        seed: For the order of the search and the made-up inputs.
        threads: On the CPU, the most threads to use. By default one a core.
        strategy: `local`, `model`, `random` or `exhaustive`. By default `local`.
        progress: Called with the search so far after every trial.
        devices: Local devices of one model to share the trials among, or `all`.
        cluster: A Dask scheduler's address, or a `Client`, whose workers compile and time the candidates.

    Returns:
        A function of an array for each tensor and a number for each var, which fills its outputs.

    Example:
        f = tw.compile([A, B, C], device="cuda", budget=10)
        f(a, b, c)
        print(f.schedule)
    """
    settings = Settings(budget, trials, seed, strategy, progress, devices, cluster, calls)
    target = open_device(primary_device(device, devices), threads)
    task, has_checks = _checked_task(problems_of(tensors, example), target, int(seed), str(name))
    problem = task.problem
    if has_checks or not (parts := cut_at_products(problem)):
        return tune_expressions(task, target, settings)
    pipeline = _joined(problem, parts, target, settings, str(name))
    verifier = task.verifier(target)
    verifier.run(pipeline._loaded(None, target), verifier.checks)
    pipeline.tuning = pipeline.tuning and replace(pipeline.tuning, seconds=settings.elapsed)
    return pipeline


def _checked_task(
    problems: Iterable[Problem], device: Device, seed: int, name: str
) -> tuple[ExpressionTask, bool]:
    """That of the first problem whose sizes are legal, and whether its kernels check indices as they run.

    Whatever is wrong with the expression or the example is said now, and not once for each candidate.
    """
    refusals = []
    for problem in problems:
        task = ExpressionTask(problem, device.info, seed, name)
        try:
            return task, task.check()
        except InputError as error:
            refusals.append((problem, error))
    problem, refusal = refusals[0]
    if not problem.values:
        raise refusal
    values = ", ".join(f"{each.name} = {value}" for each, value in problem.values.items())
    raise InputError(f"{refusal}. That is at {values}; example= chooses other values") from refusal


def _joined(
    problem: Problem, parts: Sequence[Product | Expressions], device: Device, settings: Settings, name: str
) -> Pipeline:
    """Its `tuning` is that of its largest product."""
    tensors = list(dict.fromkeys([*problem.tensors, *(each for part in parts for each in part.tensors)]))
    weights = [_PRODUCT_WEIGHT if isinstance(part, Product) else 1 for part in parts]
    made, texts, is_interrupted = list[Part](), [], False
    names = [each.name for each in tensors]
    names = [f"{each} (argument {i})" if each in names[:i] else each for i, each in enumerate(names)]
    for part, weight in zip(parts, weights, strict=True):
        budget = 0 if is_interrupted else settings.budget * (1 - _VERIFYING_SHARE) * weight / sum(weights)
        operator, text = _tuned(
            part, device, replace(settings, budget=budget, started=settings.clock()), name
        )
        is_interrupted |= bool(operator.tuning and operator.tuning.interrupted)
        made.append(Part(operator, tuple(map(tensors.index, part.tensors))))
        texts.append(f"# Part {len(made)}, of {[names[i] for i in made[-1].slots]!r}\n{text}")
    slots = [
        Slot(own, each.dtype, problem.shape(each.buffer)) for own, each in zip(names, tensors, strict=True)
    ]
    pipeline = Pipeline(slots, len(problem.tensors), made, name)
    products = (each.operator for each in made if not isinstance(each.operator, ScheduledModule))
    pipeline.tuning = max(products, key=lambda each: each._summary().flops).tuning
    pipeline.schedule = "\n\n".join(texts)
    return pipeline


def _tuned(
    part: Product | Expressions, device: Device, settings: Settings, name: str
) -> tuple[Operator, str]:
    """A part's operator, and the Python that makes it."""
    if isinstance(part, Expressions):
        module = tune_expressions(
            ExpressionTask(part.problem, device.info, settings.seed, name), device, settings
        )
        return module, str(module.schedule)
    shared = ("budget", "calls", "trials", "seed", "strategy", "progress", "devices", "cluster")
    a, b, c = part.layouts
    options = {each: getattr(settings, each) for each in shared}
    product = gemm.tune(*part.sizes, None, a, b, c, device.info.name, threads=device.info.threads, **options)
    given = ", ".join([*map(str, part.sizes), f'a="{a}", b="{b}", c="{c}", device="{device.info.name}"'])
    return (
        product,
        f'import tilewright as tw\n\nproduct = tw.gemm.tune({given}, kernels="{product.description}")\n',
    )
