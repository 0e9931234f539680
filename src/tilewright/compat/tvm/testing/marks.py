"""Decorators that skip a test or run it for each target.

Each leaves a pytest mark, if pytest is installed, and an attribute for the runner that stands in for it.
"""

import functools
import inspect
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from tilewright.compat.tvm.runtime import Device, device, enabled
from tilewright.core.errors import InputError, UnsupportedError
from tilewright.te.targets import target_text

TARGETS = ("llvm", "cuda", "opencl")
_NEVER_MET = (
    "aarch64_sme aarch64_sve arm_dot arm_fp16 cublas cudagraph cudnn cutlass hexagon hipblas libtorch "
    "matrixcore metal micro nccl openclml rocm rpc tensorcore vulkan x86_amx x86_avx512 x86_vnni"
)


def installed(module: str) -> Any:
    """The module, or None."""
    try:
        return import_module(module)
    except ImportError:
        return None


def enabled_targets() -> list[tuple[str, Device]]:
    return [(target, device(target)) for target in TARGETS if enabled(target)]


def runs_here(target: Any) -> bool:
    try:
        return enabled(target)
    except UnsupportedError:
        return False


@dataclass(frozen=True)
class Requirement:
    """Skips a test unless it is met. It does not stop a script from calling the function itself."""

    what: str
    is_met: Callable[[], bool]

    def __call__(self, func: Any = None, *, support_required: str = "compile-and-run") -> Any:
        if func is None:
            return functools.partial(self, support_required=support_required)
        if self._skips(support_required):
            func.tvm_skipped = True
        return functools.reduce(lambda marked, mark: mark(marked), self.marks(support_required), func)

    def marks(self, support_required: str = "compile-and-run") -> list[Any]:
        pytest = installed("pytest")
        skips = self._skips(support_required)
        return [pytest.mark.skipif(skips, reason=f"needs {self.what}")] if pytest else []

    def _skips(self, support_required: str) -> bool:
        if support_required not in ("compile-and-run", "compile-only", "optional"):
            raise InputError(
                f"support_required must be compile-and-run, compile-only or optional: {support_required!r}"
            )
        # A target is built without its device.
        builds = support_required == "compile-only" and self.what in (*TARGETS, "nvptx", "gpu")
        return not (support_required == "optional" or builds or self.is_met())


_CONDITIONS: dict[str, Callable[[], bool]] = {
    **{target: functools.partial(enabled, target) for target in (*TARGETS, "nvptx")},
    "gpu": lambda: enabled("cuda") or enabled("opencl"),
    "multi_gpu": lambda: device("cuda", 1).exist or device("opencl", 1).exist,
    "x86": lambda: platform.machine().lower() in ("x86_64", "amd64"),
    "aarch64": lambda: platform.machine().lower() in ("aarch64", "arm64"),
    **dict.fromkeys(_NEVER_MET.split(), lambda: False),
}
REQUIREMENTS = {
    **{f"requires_{name}": Requirement(name, condition) for name, condition in _CONDITIONS.items()},
    **{f"uses_{name}": Requirement(name, lambda: True) for name in ("gpu", "multi_gpu")},
    "slow": Requirement(
        "SKIP_SLOW_TESTS to be unset", lambda: os.getenv("SKIP_SLOW_TESTS", "").lower() not in ("1", "true")
    ),
}


def requires_package(*packages: str) -> Requirement:
    return Requirement(" and ".join(packages), lambda: all(map(installed, packages)))


def target_arguments(func: Any, target: Any) -> dict[str, Any]:
    """Those that the test takes of the target and its device, which was `ctx` before TVM 0.8."""
    where = device(target) if runs_here(target) else None
    offered = {"target": target, "dev": where, "ctx": where}
    return {name: value for name, value in offered.items() if name in inspect.signature(func).parameters}


def parametrize_targets(*args: Any) -> Any:
    """Runs a test for each of the targets, or of all if none is given, and skips those that are absent."""
    if len(args) == 1 and callable(args[0]):
        return parametrize_targets()(args[0])

    def decorate(func: Any) -> Any:
        func.tvm_targets = targets = args or TARGETS
        if not (names := list(target_arguments(func, "llvm"))):
            raise InputError(f"parametrize_targets needs {func.__name__} to take `target` or `dev`")
        if not (pytest := installed("pytest")):
            return func
        cases = [
            pytest.param(
                *target_arguments(func, target).values(),
                id=str(target),
                marks=pytest.mark.skipif(not runs_here(target), reason=f"needs {target}"),
            )
            for target in targets
        ]
        return pytest.mark.parametrize(names, cases)(func)

    return decorate


def exclude_targets(*kinds: str) -> Callable[[Any], Any]:
    def decorate(func: Any) -> Any:
        @functools.wraps(func)
        def test(*args: Any, **kwargs: Any) -> Any:
            if (kind := target_text(kwargs.get("target")).partition(" ")[0]) in kinds:
                raise import_module("unittest").SkipTest(f"{kind} is excluded")
            return func(*args, **kwargs)

        return test

    return decorate


known_failing_targets = exclude_targets


def fixture(func: Any = None, *, cache_return_value: bool = False) -> Any:
    """pytest's. Caching only saves time, so each test gets a new value."""
    return _pytest_for("fixture").fixture(func)


def parameter(
    *values: Any, ids: Sequence[str] | None = None, by_dict: Mapping[str, Any] | None = None
) -> Any:
    """A fixture that runs each test that takes it once for each value."""
    if by_dict is not None:
        if values or ids:
            raise InputError("parameter takes either values or by_dict, and was given both")
        ids, values = list(by_dict), tuple(by_dict.values())

    def value(*instance: Any, request: Any) -> Any:
        return request.param

    return _pytest_for("parameter").fixture(value, params=values, ids=ids, scope="session")


def _pytest_for(name: str) -> Any:
    if not (pytest := installed("pytest")):
        raise UnsupportedError(f"tvm.testing.{name} makes a pytest fixture; install pytest")
    return pytest
