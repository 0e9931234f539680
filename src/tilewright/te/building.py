"""`tilewright.build`."""

import os
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

from tilewright.codegen.archive import from_records
from tilewright.codegen.cached import cached_plan
from tilewright.codegen.cpu import cpu_plan
from tilewright.codegen.limits import Limits
from tilewright.codegen.plan import GeneratedCode
from tilewright.codegen.simt import simt_plan
from tilewright.core.errors import DeviceMissingError, InputError, ScheduleError, UnsupportedError
from tilewright.ir.function import Function
from tilewright.operators import saving
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.te.launches import LaunchPlanner, kernel_of, limits_of, steps_of
from tilewright.te.lowering.lower import Lowered, loops_of
from tilewright.te.operator import Module
from tilewright.te.targets import device_of

# What CUDA source is checked against where there is no GPU.
_ARCHITECTURE = "sm_90"


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str | None = None,
    binds: Any = None,
    *,
    threads: int | None = None,
) -> Module:
    """Compiles a schedule into a function. A GPU need not be present until the function is called.

    Args:
        inputs: A schedule, or what `lower` made of one.
        args: With a schedule, the function's arguments: its input and output tensors, and any scalar vars.
        target: `cpu` (also spelled `llvm` or `c`), `cuda[:N]` or `opencl[:N]`. By default the CPU.
        target_host: Accepted for TVM's programs. It must name the CPU.
        name: The function's name in its source.
        binds: TVM's own buffers, which are not supported.
        threads: On the CPU, the most threads that a `parallel` loop uses.

    Returns:
        A function that takes an array for each tensor and a number for each var, and fills its outputs.

    Raises:
        ScheduleError: If the schedule would change the result, or does not fit the device.

    Example:
        f = tw.build(te.create_schedule(B.op), [A, B], target="cpu")
        f(a, b)
    """
    if isinstance(inputs, list | tuple | dict):
        raise UnsupportedError(
            "a module of several functions is not supported by Tilewright; build each apart"
        )
    if isinstance(inputs, Lowered) and target is None and not isinstance(args, list | tuple):
        target = args
    kind, index = device_of("cpu" if target is None else target)
    if target_host is not None and device_of(target_host)[0] != "cpu":
        raise InputError(f'target_host must be "llvm" or "c", not {target_host!r}')
    if isinstance(inputs, Lowered):
        function, build_errors = inputs.function, inputs.build_errors
    else:
        function, build_errors = loops_of(inputs, args, "default_function", binds)
    if build_errors:
        raise ScheduleError(build_errors[0])
    function = function if name is None else replace(function, name=str(name))
    place = _place(kind, index)
    device = _present(place, threads)
    plan = plan_for(function, device.info) if device else cached_plan(simt_plan, function, Limits(kind))
    return _compiled(plan, place, threads)


def plan_for(function: Function, device: DeviceInfo) -> GeneratedCode:
    if device.kind == "cpu":
        return cached_plan(cpu_plan, function, device.vector_bytes)
    return cached_plan(simt_plan, function, limits_of(device))


def restore(saved: saving.Saved, device: Any, threads: int | None, limits: bool) -> Module:
    """Compiles what a module's `save` wrote."""
    with saved.parsing():
        plan = from_records(saved.facts["plan"])
    kind, index = device_of(device or plan.kind)
    if kind != plan.kind:
        raise InputError(f"{saved.path} was built for {plan.kind}, and cannot run on {device}")
    return _compiled(plan, _place(kind, index), threads)


def _place(kind: str, index: int | None) -> str:
    """With no index, the current device of that kind, or the first if there is none yet."""
    if kind == "cpu":
        return kind
    if index is None and (current := _present(kind, None)):
        return current.info.name
    return f"{kind}:{index or 0}"


def _present(place: str, threads: int | None) -> Device | None:
    try:
        return open_device(place, threads)
    except DeviceMissingError:
        if place == "cpu":
            raise
        return None


def _compiled(plan: GeneratedCode, place: str, threads: int | None) -> Module:
    if threads is None and plan.kind == "cpu" and os.environ.get("TVM_NUM_THREADS", "").isdecimal():
        threads = int(os.environ["TVM_NUM_THREADS"]) or None
    # Made here for its complaints about sizes that no argument gives.
    LaunchPlanner(plan, Limits(plan.kind), 1)
    device = _present(place, threads)
    for step in list(steps_of(plan.steps))[:1]:
        if device:
            device.compile(kernel_of(plan, step))
        elif plan.kind == "cuda":
            with suppress(ImportError, DeviceMissingError):
                import_module("tilewright.runtime.nvrtc").cubin(kernel_of(plan, step), _ARCHITECTURE)
    return Module(plan, place, threads)
