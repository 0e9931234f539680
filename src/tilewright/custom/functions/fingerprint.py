"""A digest of a function and of all that it can reach, which stored trials are tied to.

It covers code, defaults, closures, and the globals and module attributes that the code names. It follows the
user's own functions and classes, and stops at an installed library's, for which the name and version stand.
File names, line numbers, addresses and compiled kernels are left out, so a new process gets the same digest.
"""

import copyreg
import dis
import hashlib
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilewright.custom.functions.origins import is_library, version_of
from tilewright.custom.functions.pickling import LRU_CACHE, is_triton_function, triton_globals, triton_options
from tilewright.custom.host_copies import host_copy, library_name
from tilewright.runtime.fingerprints import of_file

_PLAIN = type(None), type(...), bool, int, float, complex, str, bytes, range, slice
_READS_A_GLOBAL = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
# What Python and its library note in a class, which says nothing of what the class does.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotations_cache__", "__dataclass_fields__", "__dataclass_params__"),
}


class Fingerprint(NamedTuple):
    digest: str
    user_modules: list[ModuleType]
    """Those of the user's own that it reaches."""
    libraries: frozenset[str]
    """The installed packages that it names."""
    imported: frozenset[str]
    """The user's modules that it imports when it runs."""
    names: frozenset[str]
    """All that its code names."""


def fingerprint(value: object) -> Fingerprint:
    walk = _Walk()
    walk.run(value)
    modules = [sys.modules[name] for name in sorted(walk.user_modules) if name in sys.modules]
    return Fingerprint(
        walk.hash.hexdigest(), modules, *map(frozenset, (walk.libraries, walk.imported, walk.names))
    )


class _Walk:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.user_modules: set[str] = set()
        self.libraries: set[str] = set()
        self.imported: set[str] = set()
        self.names: set[str] = set()
        self._seen: dict[int, tuple[int, object]] = {}
        """By id: each object's number, and the object, so that no other takes its id."""
        self._names: set[str] = set()
        """All that any code names, among which are the attributes that it reads from modules."""
        self._modules: list[ModuleType] = []
        self._files: set[str] = set()

    def run(self, value: object) -> None:
        pending, read = [value], set[tuple[str, str]]()
        while pending:
            while pending:
                pending += reversed(self._parts(pending.pop()))
            for module in self._modules:
                for name in sorted(self._names & vars(module).keys()):
                    if (module.__name__, name) not in read:
                        read.add((module.__name__, name))
                        pending.append((name, vars(module)[name]))

    def _note(self, *facts: object) -> None:
        self.hash.update(ascii(facts).encode())

    def _parts(self, value: Any) -> list[Any]:
        """Notes what the value itself is, and returns those that it is made of."""
        kind = type(value)
        if kind in _PLAIN:
            self._note(hex(value) if kind is int else value, kind.__name__)
            return []
        if kind not in (tuple, frozenset, CodeType):
            if id(value) in self._seen:
                self._note("again", self._seen[id(value)][0])
                return []
            self._seen[id(value)] = len(self._seen), value
        parts = self._parts_of_object(value)
        self._note(kind.__name__, len(parts))
        return parts

    def _parts_of_object(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (tuple, list):
            return list(value)
        if kind is dict:
            return list(value.items())
        if kind in (set, frozenset):
            return sorted(value, key=_sort_key)
        if kind is CodeType:
            self._names.update(value.co_names)
            self.names.update(value.co_names)
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            names = value.co_names, value.co_varnames, value.co_freevars
            return [value.co_code, value.co_exceptiontable, counts, names, value.co_consts]
        if kind is FunctionType:
            return self._parts_of_function(value)
        if isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                self._modules.append(value)
            return self._named(value.__name__, "")
        if isinstance(value, type):
            if not self._is_users(value.__module__):
                return self._named(value.__module__, value.__qualname__)
            members = sorted(each for each in vars(value).items() if each[0] not in _BOOKKEEPING)
            return [value.__qualname__, value.__bases__, *members]
        return self._parts_of_instance(value)

    def _is_users(self, module: str | None) -> bool:
        if is_library(module):
            return False
        if (name := module or "__main__") not in self.user_modules:
            self.user_modules.add(name)
            if (file := str(getattr(sys.modules.get(name), "__file__", ""))).endswith(
                tuple(EXTENSION_SUFFIXES)
            ):
                self._note(of_file(file))
        return True

    def _named(self, module: str, name: str) -> list[Any]:
        self.libraries.add(module.partition(".")[0])
        return [module, name, version_of(module)]

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                cells.append(cell.cell_contents)
        # Unlike `__module__`, this names the library whose decorator has wrapped a user's function.
        module, code, scope = function.__globals__.get("__name__"), function.__code__, function.__globals__
        if not self._is_users(module):
            return [*self._named(str(module), code.co_qualname), cells, vars(function).get("__wrapped__")]
        self.names.add(code.co_qualname.partition(".")[0])
        names = {each.argval for each in _instructions(code) if each.opname in _READS_A_GLOBAL}
        used = [(name, scope[name]) for name in sorted(names & scope.keys())]
        imported = self._imports(code, scope.get("__package__"))
        return [code, function.__defaults__, function.__kwdefaults__, cells, vars(function), used, imported]

    def _imports(self, code: CodeType, package: str | None) -> list[Any]:
        """The files of the user's modules that are imported inside a function, and those that they import."""
        found: list[Any] = []
        for spec in (spec for name in _imported_names(code, package) for spec in _user_specs(name)):
            if spec.origin and spec.origin not in self._files:
                self._files.add(spec.origin)
                self.imported.add(spec.name)
                with suppress(OSError, SyntaxError, ValueError):
                    found.append(source := Path(spec.origin).read_bytes())
                    module = compile(source, spec.origin, "exec")
                    self.names.update(
                        each.argval for each in _instructions(module) if each.opcode in dis.hasname
                    )
                    found += self._imports(module, spec.parent)
        return found

    def _parts_of_instance(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod | LRU_CACHE):
            return [value.__wrapped__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, logging.Logger):
            return []
        if is_triton_function(value):
            if is_library(value.fn.__module__):
                return [value.fn]
            # Triton compiles the text, in which annotations count.
            text = getattr(value, "src", "")
            return [kind, text, value.fn, triton_options(value), sorted(triton_globals(value.fn).items())]
        if kind.__module__.startswith("numba") and hasattr(value, "py_func"):
            # Unless they were declared, its signatures are only those of its calls so far.
            declared = () if getattr(value, "_can_compile", True) else value.signatures
            return [kind, value.py_func, value.targetoptions, str(declared)]
        if isinstance(value, BuiltinFunctionType) and value.__module__:
            self._is_users(value.__module__)
            return self._named(value.__module__, value.__qualname__)
        if library_name(value) and getattr(value.dtype, "kind", "") != "O":
            # A sparse tensor has no such copy.
            with suppress(Exception):
                array = np.ascontiguousarray(host_copy(value, "an array"))
                self.hash.update(array.reshape(-1).view(np.uint8).data)
                return [str(array.dtype), array.shape, str(getattr(value, "device", ""))]
        return [kind, *_state(value)]


def _sort_key(value: Any) -> str:
    """Orders a set's members alike in every process, if they are plain values or have names."""
    if isinstance(value, tuple):
        return ascii([*map(_sort_key, value)])
    return ascii(
        value if type(value) in _PLAIN or isinstance(value, Enum) else getattr(value, "__qualname__", "")
    )


def _state(value: Any) -> list[Any]:
    """What pickling would keep of an object. Nothing, for such as a lock or a file."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return [list(value.items())] if isinstance(value, Mapping) else []
    if isinstance(reduced, str):
        return [reduced, version_of(getattr(value, "__module__", None) or "")]
    return [list(each) if isinstance(each, Iterator) else each for each in reduced]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions that it defines."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported_names(code: CodeType, package: str | None) -> Iterator[str]:
    """Each import follows two constants: its count of leading dots, and the names that it takes."""
    steps = list(_instructions(code))
    for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield (module := resolve_name("." * level.argval + step.argval, package))
                yield from (f"{module}.{name}" for name in taken.argval or ())


def _user_specs(name: str) -> Iterator[ModuleSpec]:
    """Of a module and the packages above it, found without importing any."""
    if is_library(name):
        return
    parts, path = name.split("."), None
    for count in range(1, len(parts) + 1):
        prefix = ".".join(parts[:count])
        spec = getattr(sys.modules.get(prefix), "__spec__", None) or PathFinder.find_spec(
            parts[count - 1], path
        )
        if spec is None:
            return
        yield ModuleSpec(prefix, None, origin=spec.origin, is_package=bool(spec.submodule_search_locations))
        if not (path := list(spec.submodule_search_locations or ())):
            return
