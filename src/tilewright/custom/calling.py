"""A tuned source kernel, as something to call."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer, Kernel
from tilewright.custom.arguments import Argument, labels, scalar
from tilewright.custom.declaration import Parameter
from tilewright.custom.source import Recipe, prune_reason
from tilewright.runtime import affinity, forks
from tilewright.runtime.arrays import NumpyArrays, adopt, library_of
from tilewright.runtime.device import Device, Executable
from tilewright.runtime.registry import open_device
from tilewright.tuning.space import Config

_MOST_PROGRAMS = 32
_OPENMP = re.compile(r"\bomp\b")


class TunedKernel:
    """Takes the arguments that it was tuned with, or others of their types, and returns nothing."""

    def __init__(
        self, recipe: Recipe, config: Config, kernel: Kernel, args: Sequence[Argument], device: str
    ) -> None:
        self._kernel, self._openmp_pins = kernel, affinity.openmp_pins_threads()
        self._may_use_openmp = device == "cpu" and (kernel.reads_files or bool(_OPENMP.search(kernel.source)))
        self._recipe, self._device_name, self.config = recipe, device, config
        self._outlines = [(isinstance(arg, np.ndarray), arg.dtype, arg.shape) for arg in args]
        self._labels = labels(len(args), [each.name for each in recipe.parameters or ()])
        self._programs: dict[object, Executable] = {}
        self.source = recipe.text(config)
        """With its macros defined."""

    def __repr__(self) -> str:
        return f"TunedKernel({self._recipe.kernel.entry}, {self._device_name}, {self.config})"

    @cached_property
    def _device(self) -> Device:
        return open_device(self._device_name)

    def __call__(self, *args: Any) -> None:
        recipe, device = self._recipe, self._device
        if len(args) != len(self._outlines):
            raise InputError(f"{recipe.kernel.entry} takes {len(self._outlines)} arguments, not {len(args)}")
        values: list[Any] = list(args)
        staged: dict[int, tuple[Array, list[int]]] = {}
        streams = []
        for place, (given, (is_array, dtype, shape)) in enumerate(zip(args, self._outlines, strict=True)):
            name = self._labels[place]
            if not is_array:
                values[place] = scalar(given, name, Parameter(name, False, False, dtype))
                continue
            if (library := library_of(given, device.info, dtype)) is None:
                given, _ = adopt(given, name, self._is_written(place))
                library = library_of(given, device.info, dtype)
            assert library is not None
            library.owner = "kernel"
            # A grid that no number of the call shapes covers only the arrays that it was written for.
            wanted = tuple(given.shape) if device.info.kind == "cpu" or recipe.numbers_used else shape
            if (handle := library.locate(given, name, wanted, self._is_written(place))) is None:
                raise InputError(f"{name} is not contiguous in row-major order; pass a copy that is")
            values[place] = handle
            if not isinstance(library, NumpyArrays):
                streams.append(library.stream(given, given))
            elif device.info.kind != "cpu":
                staged.setdefault(handle, (given, []))[1].append(place)
        if streams and (streams.count(streams[0]) < len(streams) or staged):
            raise InputError("the arrays are of different libraries or streams; pass arrays of one, on one")
        stream = streams[0] if streams else device.stream
        buffers: list[Buffer] = []
        for array, places in staged.values():
            buffers.append(device.upload(array))
            for place in places:
                values[place] = buffers[-1].handle
        plain = [value.item() if isinstance(value, np.generic) else value for value in values]
        if self._may_use_openmp and (forks.is_child or self._openmp_pins):
            with affinity.restoring():
                forks.off_the_forking_thread(partial(self._program(stream, values), stream, *plain))
        else:
            self._program(stream, values)(stream, *plain)
        for buffer, (array, places) in zip(buffers, staged.values(), strict=True):
            if any(map(self._is_written, places)):
                device.read(buffer, array)

    def _is_written(self, place: int) -> bool:
        return not (self._recipe.parameters and self._recipe.parameters[place].is_const)

    def _program(self, stream: Any, values: Sequence[Any]) -> Executable:
        recipe, device = self._recipe, self._device
        # OpenCL contexts share neither programs nor memory.
        context = stream.context if device.info.kind == "opencl" else None
        key = context, *(values[recipe.numbers[name]] for name in recipe.numbers_used)
        if (program := self._programs.get(key)) is None:
            launch = replace(recipe.launch(self.config, values), kernel=self._kernel)
            if reason := prune_reason(launch, device.info):
                raise InputError(f"cannot launch {recipe.kernel.entry} for these arguments: {reason}")
            if len(self._programs) == _MOST_PROGRAMS:
                self._programs.clear()
            owner: Any = type(device)
            program = self._programs[key] = (owner.on_queue(stream) if context else device).prepare([launch])
        return program
