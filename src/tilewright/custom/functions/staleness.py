"""Catches a module whose file has been edited since this process imported it.

A worker that imports such a module gets the new code, and would verify what the caller never runs.
"""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import psutil

from tilewright.core.errors import InputError
from tilewright.custom.functions.fingerprint import fingerprint

Outlines = Mapping[str, Mapping[str, str]]
"""For each module, a digest of each of its definitions that the function names."""
# A process's start is known only to within this.
_SLACK_SECONDS = 2


def outlines_of(modules: Iterable[str], names: Collection[str]) -> Outlines:
    """Of those modules that are loaded, and whose files are younger than this process."""
    found, start = {}, psutil.Process().create_time() - _SLACK_SECONDS
    for name in set(modules) - {"__main__"}:
        with suppress(KeyError, AttributeError, TypeError, OSError):
            if os.path.getmtime((module := sys.modules[name]).__file__ or "") > start:
                found[name] = {
                    each: _digest(vars(module)[each], module) for each in names if each in vars(module)
                }
    return found


def require_alike(outlines: Outlines) -> None:
    """In the worker."""
    for name, digests in outlines.items():
        module = import_module(name)
        for each, digest in digests.items():
            if each in vars(module) and _digest(vars(module)[each], module) != digest:
                raise InputError(
                    f"{name}.{each} is not what {module.__file__} now defines, so the worker would verify "
                    "other code than you run; reload the module, or restart Python"
                )


def _digest(value: Any, module: ModuleType) -> str:
    return fingerprint(_definition(value, module.__name__)).digest


def _definition(value: Any, module: str, is_member: bool = False) -> Any:
    """Code and constants. Containers that can change, such as caches, are left out."""
    for wrapped in "__wrapped__", "py_func", "fn", "fget":
        if not isinstance(value, ModuleType | type) and isinstance(
            inner := getattr(value, wrapped, None), FunctionType
        ):
            return _definition(inner, module)
    if isinstance(value, FunctionType):
        return value.__code__, _definition(value.__defaults__, module)
    if isinstance(value, type) and value.__module__ == module and not is_member:
        members = sorted(vars(value).items())
        return [
            (name, _definition(each, module, True))
            for name, each in members
            if callable(each) or name[:2] != "__"
        ]
    if isinstance(value, tuple):
        return [_definition(each, module, is_member) for each in value]
    return value if isinstance(value, int | float | complex | str | bytes | np.generic) else None
