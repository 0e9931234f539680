"""A Python kernel and its arguments, as a maker of candidates."""

import inspect
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from tilewright.core.errors import InputError
from tilewright.core.program import Launch
from tilewright.custom.arguments import HostArgument, labels
from tilewright.custom.constraints import ArgumentConstraints
from tilewright.custom.functions import Packed, call_error
from tilewright.custom.host_copies import host_copy, library_name
from tilewright.custom.python.arrays import ArrayKind, copy_of
from tilewright.custom.python.candidate import CallPlan
from tilewright.custom.python.kernel import PythonKernel
from tilewright.custom.python.operator import TunedFunction
from tilewright.custom.task import Maker
from tilewright.runtime.arrays import library_of
from tilewright.runtime.registry import parse_name
from tilewright.tuning.space import Config, Space, config_text


class PythonMaker(Maker):
    """In `args`, arrays are NumPy's and row-major, and a zero stands for anything else but an integer."""

    can_return = True

    def __init__(self, kernel: PythonKernel, space: Space, args: Any, device: object) -> None:
        if not isinstance(args, list | tuple):
            raise InputError(f"args must be a list of the arguments of {kernel.name}, not {args!r:.60}")
        if reason := call_error(kernel.launch, len(args), space.parameters):
            raise InputError(
                f"{kernel.name} cannot be called with {len(args)} arguments and the keywords "
                f"{', '.join(space.parameters)}: {reason}"
            )
        self._kernel, self._given = kernel, args
        self.title, self.names = kernel.name, _names(kernel.launch, len(args))
        taken: dict[int, tuple[HostArgument, ArrayKind | None]] = {}
        for given, label in zip(args, labels(len(args), self.names), strict=True):
            if id(given) not in taken:
                taken[id(given)] = _taken(given, label)
        self.args = [taken[id(given)][0] for given in args]
        self._kinds = [taken[id(given)][1] for given in args]
        self.axes = {place: kind.axes for place, kind in enumerate(self._kinds) if kind}
        self.written = [place for place, kind in enumerate(self._kinds) if kind and kind.writable]
        _require_apart(args)
        self.device = _device({kind.device for kind in self._kinds if kind}, device)
        constants = [None if kind else given for given, kind in zip(args, self._kinds, strict=True)]
        self._packed = Packed.of((kernel.launch, constants), kernel.name)

    def plan(self, timeout: float) -> CallPlan:
        threads = [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]
        kernel = self._kernel
        return CallPlan(
            self._packed, self._kinds, timeout + kernel.warm_up, kernel.graph, max(threads, default=1)
        )

    def identity(self) -> object:
        layouts = [kind and (kind.library, kind.axes, kind.writable) for kind in self._kinds]
        return "python", self._packed.digest, layouts, self._kernel.graph

    def launches(self, config: Config) -> Sequence[Launch]:
        return ()

    def design(self, config: Config) -> str:
        return config_text(config, " ")

    def source(self, config: Config) -> str:
        return TunedFunction.source_of(self._kernel.launch)

    def named_arguments(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def values(self) -> Sequence[Any]:
        return self._given

    def copies(self) -> list[Any]:
        copies = {id(given): copy_of(given) for given in self._given}
        return [copies[id(given)] for given in self._given]

    def callable(self, config: Config, outputs: Collection[int], where: ArgumentConstraints) -> TunedFunction:
        return TunedFunction(self._kernel, config, self.device, where)


def _names(launch: Any, count: int) -> list[str]:
    """Of the first parameters. Empty if some have none."""
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(launch).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return names[:count] if len(names) >= count else []
    return []


def _taken(given: Any, label: str) -> tuple[HostArgument, ArrayKind | None]:
    if library := library_name(given):
        contents = host_copy(given, label)
        return np.require(contents, requirements="C"), ArrayKind.of(given, library, contents, label)
    items = given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else ()
    if any(map(library_name, items)):
        raise InputError(f"{label} holds arrays, which could not be guarded; pass each as its own argument")
    if hasattr(given, "__dlpack__") or library_of(given):
        raise InputError(
            f"{label} is a {type(given).__name__}; pass an array of NumPy, PyTorch, CuPy or Numba"
        )
    is_size = isinstance(given, int | np.integer) and abs(int(given)) < 2**63
    return np.int64(given) if is_size else np.float64(0), None


def _require_apart(args: Sequence[Any]) -> None:
    """Each array gets memory of its own in the worker, where two that overlap here would not."""
    extents = {id(each): library.extent(each) for each in args if (library := library_of(each))}
    for (low, high), (other_low, other_high) in combinations(extents.values(), 2):
        if max(low, other_low) < min(high, other_high):
            raise InputError("two of the arrays overlap; pass one array twice, or arrays that are apart")


def _device(places: set[str], asked: object) -> str:
    if len(places) > 1:
        raise InputError(f"the arrays are on {' and '.join(sorted(places))}; move them all to one device")
    if asked is None:
        return places.pop() if places else "cpu"
    kind, index = parse_name(asked)
    if kind == "opencl" or (places and parse_name(*places)[0] != kind):
        raise InputError(
            f"a PythonKernel runs where its arrays are, on the CPU or on CUDA, and not on {asked}; move them"
        )
    return places.pop() if places and index is None else str(asked)
