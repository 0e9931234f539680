"""What every kernel is called, saved and combined through."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any, ClassVar, Self

from tilewright.core.errors import InputError
from tilewright.core.program import Buffer, Program, source_of
from tilewright.core.signature import ScalarParameter, Signature
from tilewright.operators import saving
from tilewright.operators.binding import Binding, CallShape
from tilewright.operators.dispatch import Argument, Dispatch, Run, Specialization, values_of
from tilewright.operators.fast_path import FastPath
from tilewright.operators.sequence import CallSequence
from tilewright.operators.tracing import TracedSignature, enrol, every_operator, is_tracing, untraced
from tilewright.report.summary import KernelSummary, of_source
from tilewright.runtime import forks
from tilewright.runtime.arrays import GradientNeeded
from tilewright.runtime.device import Device, Executable
from tilewright.tuning.records import Result

# An operator that has a program for each shape of call drops the oldest past these.
MAX_PROGRAMS, MAX_SCRATCH_BYTES = 32, 256 << 20


class Operator(ABC):
    """A compiled kernel on a device, which you call like a function. Every `tune` and `build` makes one."""

    # A family writes `_build` and `_saved`. If calls of different shapes need different programs, or its
    # kernels take other arguments than the signature's, it writes `_specialize` too. All the rest is here.

    tuning: Result | None = None
    """The search that chose it; None once saved and loaded."""
    _noun: ClassVar[str] = "the operator"
    """What messages call it."""
    _drops_programs: ClassVar[bool] = False
    _pickled_device: tuple[str | None, int | None] = None, None
    """The device's name and threads, if a saved file does not have them."""
    _differentiable: tuple[str, ...] = ()
    """The arguments that have a gradient, which `_in_pytorch` must then provide."""

    def __init__(self, signature: Signature, device: Device | None) -> None:
        """With no device, the subclass opens one as `_device` when it is first needed."""
        self._signature, self._traced = signature, TracedSignature.of(signature)
        if device is not None:
            self._device = device
        self._programs: dict[tuple[Hashable, Device], Executable] = {}
        self._scratch_bytes: dict[tuple[Hashable, Device], int] = {}
        self._spare: dict[Any, Buffer] = {}
        self._sequences: weakref.WeakSet[CallSequence] = weakref.WeakSet()
        self._fast = FastPath()
        self._lock = forks.reentrant_lock()
        self._key = enrol(self)

    @abstractmethod
    def _build(self, key: Any) -> Program:
        """The program that a specialization names."""

    @abstractmethod
    def _saved(self) -> saving.Saved:
        """All that its family's `restore` needs to make it again."""

    def _specialize(self, shape: CallShape) -> Specialization:
        """By default there is one program, whose kernels take the parameters and then the symbols."""
        return Specialization(None, [[*self._arguments(), *shape.sizes.values()]])

    def _arguments(self) -> list[Argument]:
        found = []
        for position, each in enumerate(self._signature.parameters):
            found.append(Argument(position))
            if isinstance(each, ScalarParameter) and each.dtype.numpy.kind == "c":
                found.append(Argument(position, imaginary=True))
        return found

    def _load(self, key: Any, device: Device) -> Executable:
        """On the operator's device, or in another context of it."""
        program = self._build(key)
        if self._drops_programs:
            self._make_room(program.scratch_bytes)
            self._scratch_bytes[key, device] = program.scratch_bytes
        return device.prepare(program.launches)

    def _summary(self) -> KernelSummary:
        """What a report or a notebook shows of it."""
        return of_source(self.source, self._device.info)

    @property
    def device(self) -> str:
        """Its name, such as `cuda:0`."""
        return self._device.info.name

    @property
    def _public(self) -> Any:
        """The operator that a user holds, on whose behalf this one runs."""
        return self

    @property
    def source(self) -> str:
        """The C, CUDA or OpenCL that it runs, with its macros defined."""
        return source_of(launch.kernel for launch in self._build(None).launches)

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Runs it on a value for each parameter of its signature."""
        if named or len(args) != len(self._signature.parameters):
            args = self._signature.in_order(self._noun, args, named)
        return self._call(args)

    def bind(self, *args: Any, **named: Any) -> CallSequence:
        """Checks a call's arguments once.

        Args:
            args, named: As for a call. An output that is left out is allocated now, once.

        Returns:
            A function of no arguments that makes the call on whatever the arrays hold by then. It can join
            others in `tilewright.sequence`.

        Example:
            step = op.bind(x, out=y)
            step()
        """
        arguments = list(self._signature.in_order(self._noun, args, named))
        binding = self._bind(arguments)
        if (position := self._signature.result) is not None:
            arguments[position] = binding.result(position, arguments)
        for position, each in enumerate(self._signature.parameters):
            if isinstance(each, ScalarParameter):
                arguments[position] = binding.values[position]
        return CallSequence([(self, tuple(arguments))])

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        if is_tracing():
            return self._in_pytorch(arguments)
        result = self._fast.call(arguments)
        return self._checked_call(arguments) if result is NotImplemented else result

    @untraced
    def _checked_call(self, arguments: tuple[Any, ...]) -> Any:
        """The whole way, which then plans the short one for calls like this."""
        position, fast = self._signature.result, self._fast
        if (result := fast.call_on_copies(arguments)) is not NotImplemented:
            return result
        try:
            binding = self._bind(arguments)
        except GradientNeeded:
            if not self._differentiable or position is None or arguments[position] is not None:
                raise
            return self._in_pytorch(arguments)
        work = self._dispatch(binding)
        with binding.queueing(work.monitor) as stream:
            work.queue(stream)
        fast.record(arguments, binding, work, stream)
        return binding.result(position, arguments)

    def _bind(self, arguments: Sequence[Any]) -> Binding:
        return Binding(self._signature, arguments, self._device, self._noun, self._spare)

    def _dispatch(self, binding: Binding) -> Dispatch:
        return self._dispatch_for(binding.shape)

    def _dispatch_for(self, shape: CallShape) -> Dispatch:
        key, runs, depends_on, monitor = self._specialize(shape)
        return Dispatch(
            [
                Run(self._loaded(key, shape.device), values_of(each, shape.numbers, monitor), each)
                for each in runs
            ],
            depends_on,
            monitor,
        )

    def _loaded(self, key: Hashable, device: Device) -> Executable:
        if (program := self._programs.get((key, device))) is None:
            with self._lock:
                if (program := self._programs.get((key, device))) is None:
                    program = self._programs[key, device] = self._load(key, device)
        return program

    def _make_room(self, scratch_bytes: int) -> None:
        """A sequence or a captured graph keeps the programs that it uses."""
        for old in list(self._programs):
            if (
                len(self._programs) < MAX_PROGRAMS
                and sum(self._scratch_bytes.values()) + scratch_bytes <= MAX_SCRATCH_BYTES
            ):
                break
            del self._programs[old], self._scratch_bytes[old]
            self._fast = FastPath()

    def _forget_calls(self) -> None:
        """Makes every call go the whole way once more, as it must when the programs have been replaced."""
        self._fast = FastPath()
        for sequence in list(self._sequences):
            sequence._forget()

    def _in_pytorch(self, arguments: tuple[Any, ...]) -> Any:
        """The call as PyTorch can follow it, for tensors that are traced or want a gradient."""
        from tilewright.operators.pytorch import call

        return call(self, arguments)

    def _from_pytorch(self, arguments: tuple[Any, ...]) -> None:
        """What a step of a PyTorch graph does when it runs."""
        self._call(arguments)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `tilewright.load`, or for `tilewright.load_module` if the code is yours.

        Args:
            path: The file to write, by convention with the suffix `.twk`.

        Example:
            op.save("A.twk")
        """
        saving.write(path, self._saved())

    def __reduce__(self) -> tuple[Any, ...]:
        return self._saved().reduced(*self._pickled_device)

    def __copy__(self) -> Self:
        """Shares nothing that can change."""
        other: Self = self._saved().restore(*self._pickled_device, False)
        other.tuning = self.tuning
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy(self)

    def export(self, folder: str | os.PathLike[str], name: str = "kernel", *, args: Any = None) -> None:
        """Writes it as C or CUDA that needs no Python: `name`.h, sources, data, an example and a Makefile.

        Args:
            folder: Where the files go.
            name: What the C functions' names start with.
            args: The arguments of the example. They fix any sizes that may vary. By default they are made up.

        Example:
            op.export("library", name="stiffness")
        """
        from tilewright.operators import export
        from tilewright.operators.export.by_signature import package_of

        export.check(folder, name, self._device.info)
        if args is not None and not isinstance(args, list | tuple):
            raise InputError(f"args must be a list of arrays and numbers, not {args!r:.60}")
        export.write(folder, name, package_of(self, args))

    def _repr_html_(self) -> str:
        from tilewright.report.html import card

        return card(self._summary(), self.tuning)


def _after_fork() -> None:
    """The whole way knows what a forked child cannot do."""
    for operator in every_operator():
        if isinstance(operator, Operator):
            operator._forget_calls()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
