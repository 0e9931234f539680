"""cloudpickle, extended to what kernel authors' functions use: Triton's kernels, and cached factories."""

import ast
import functools
import inspect
import io
import linecache
import marshal
import os
import pickle
import textwrap
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tilewright.custom.functions.origins import is_library
from tilewright.runtime import forks
from tilewright.runtime.arrays import is_of

LRU_CACHE: Any = type(functools.cache(print))
_TRITON_CLASSES = [
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.jit", "ConstexprFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
]
_TRITON_OPTIONS = (
    "version do_not_specialize do_not_specialize_on_alignment debug noinline _repr launch_metadata"
)
# cloudpickle's list of the modules to pickle by value is the whole process's.
_lock = forks.lock()


def dumps_by_value(value: object, modules: Sequence[ModuleType]) -> bytes | None:
    """What is defined in the modules is sent as it is now, whatever has become of their files.

    None if something in them cannot be pickled.
    """
    with suppress(Exception), _lock, ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return dumps(value)
    return None


def dumps(value: object) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    return pickle.dumps(_Call(_with_sources, pickler.sources, file.getvalue()))


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        """The lines of code that is in no file, such as a notebook's cells, by the names given to it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            name = value.co_filename
            if not os.path.exists(name) and (lines := linecache.getlines(name)):
                self.sources[name] = lines
            # cloudpickle would drop the file's name.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, LRU_CACHE) and not is_library(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if is_triton_function(value):
            return _reduced_triton_function(value)
        return super().reducer_override(value)


def is_triton_function(value: object) -> bool:
    return any(is_of(value, module, name) for module, name in _TRITON_CLASSES)


def triton_options(kernel: Any) -> dict[str, Any]:
    """Those that its decorator was given."""
    own = {
        name.lstrip("_"): getattr(kernel, name) for name in _TRITON_OPTIONS.split() if hasattr(kernel, name)
    }
    return dict(getattr(kernel, "kwargs", own))


def triton_globals(function: FunctionType) -> dict[str, Any]:
    """The globals in a kernel's annotations, which Triton looks up though its bytecode does not name them."""
    with suppress(OSError, SyntaxError):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
        annotations = filter(None, (getattr(node, "annotation", None) for node in nodes))
        names = {node.id for each in annotations for node in ast.walk(each) if isinstance(node, ast.Name)}
        return {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    return {}


def _reduced_triton_function(kernel: Any) -> tuple[Any, ...]:
    """It holds locks and compiled code, so it is made anew from its function and its text."""
    function = kernel.fn
    if is_library(function.__module__):
        return _imported, (function.__module__, function.__qualname__)
    lines = getattr(kernel, "raw_src", None) or inspect.getsourcelines(function)[0]
    parts = type(kernel), function, triton_globals(function), lines, triton_options(kernel)
    return _triton_function, parts


# Users' pickles name the functions below, so they must keep their names, their module and their parameters.


def _with_sources(sources: dict[str, list[str]], data: bytes) -> Any:
    """Tracebacks and compilers find a function's text through `linecache`."""
    for name, lines in sources.items():
        linecache.cache.setdefault(name, (sum(map(len, lines)), None, lines, name))
    return pickle.loads(data)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _imported(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), import_module(module))


def _triton_function(
    kind: type, function: FunctionType, names: dict[str, Any], lines: list[str], options: dict[str, Any]
) -> Any:
    """Triton reads the text as it makes the kernel, and gets that which was pickled and not the file's."""
    function.__globals__.update(names)
    name, first = function.__code__.co_filename, function.__code__.co_firstlineno
    before = linecache.cache.get(name)
    linecache.cache[name] = 0, None, ["\n"] * (first - 1) + lines, name
    try:
        return kind(function, **options)
    finally:
        del linecache.cache[name]
        if before is not None:
            linecache.cache[name] = before
