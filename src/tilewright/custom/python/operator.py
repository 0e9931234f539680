"""A tuned Python kernel, as an operator."""

import inspect
import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

from tilewright.core.errors import InputError
from tilewright.core.signature import Signature
from tilewright.custom.constraints import ArgumentConstraints
from tilewright.custom.functions import Packed
from tilewright.custom.python.kernel import PythonKernel
from tilewright.operators.binding import Binding
from tilewright.operators.deferred import DeferredOperator
from tilewright.operators.dispatch import Dispatch, Run
from tilewright.operators.sequence import CallSequence
from tilewright.tuning.space import Config


class TunedFunction(DeferredOperator):
    """Calls the user's function with the winning keywords, and returns what that does."""

    _noun = "the kernel"

    def __init__(self, kernel: PythonKernel, config: Config, device: str, where: ArgumentConstraints) -> None:
        super().__init__(Signature(()), device)
        self._kernel, self.config, self._where = kernel, dict(config), where

    @staticmethod
    def source_of(launch: Any) -> str:
        with suppress(OSError, TypeError):
            return inspect.getsource(launch)
        return ""

    @property
    def source(self) -> str:
        """The function's own text, if Python has it."""
        return self.source_of(self._kernel.launch)

    def __repr__(self) -> str:
        return f"TunedFunction({self._kernel.name}, {self._device_name}, {self.config})"

    def by_position(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        return inspect.signature(self._kernel.launch).bind_partial(*args, **named).args if named else args

    def __call__(self, *args: Any, **named: Any) -> Any:
        if self._where.positions:
            self._where.require(self.config, self.by_position(args, named))
        return self._kernel.launch(*args, **named, **self.config)

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        return self(*arguments)

    def bind(self, *args: Any, **named: Any) -> CallSequence:
        """A sequence that has it among its steps makes its calls one by one."""
        if named:
            raise InputError("a Python kernel is bound to its arguments by position; leave out their names")
        self._where.require(self.config, args)
        return CallSequence([(self, args)])

    def _bind(self, arguments: Sequence[Any]) -> Binding:
        return super()._bind(())

    def _dispatch(self, binding: Binding) -> Dispatch:
        """A run that is not a loaded program keeps a sequence from becoming one call."""
        return Dispatch([Run(self._build, ())])

    def _build(self, key: Any) -> NoReturn:
        raise InputError(
            f"{self._kernel.name} is a Python function, which cannot be saved or exported; pickle the "
            "kernel, or keep its config"
        )

    def _saved(self) -> NoReturn:
        self._build(None)

    def export(self, folder: str | os.PathLike[str], name: str = "kernel", *, args: Any = None) -> None:
        self._build(None)

    def __copy__(self) -> Self:
        other = type(self)(self._kernel, self.config, self._device_name, self._where)
        other.tuning = self.tuning
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._kernel.launch, self.config, self._device_name, self._where.rules, self._where.names
        return unpickle, (Packed.of(parts, self._kernel.name).data,)


def unpickle(data: bytes) -> TunedFunction:
    """Users' pickles name this function, so it must keep its name, its module and its parameters."""
    launch, config, device, rules, names = pickle.loads(data)
    return TunedFunction(PythonKernel(launch), config, device, ArgumentConstraints(rules, config, names))
