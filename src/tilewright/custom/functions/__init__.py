"""Users' Python functions: sending them to another process, and telling when they have changed."""

import inspect
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import InputError
from tilewright.custom.functions.fingerprint import fingerprint
from tilewright.custom.functions.pickling import dumps, dumps_by_value
from tilewright.custom.functions.staleness import Outlines, outlines_of, require_alike


@dataclass(frozen=True)
class Packed:
    """A function, or a value that holds some, as bytes that a new process can open."""

    what: str
    """What messages call it."""
    data: bytes
    digest: str
    """Of its code and of all that it uses. It is the same in every process."""
    libraries: frozenset[str]
    """The packages that it names."""
    outlines: Outlines
    """Of modules that the new process imports from files which may have been edited."""

    @classmethod
    def of(cls, value: object, what: str) -> "Packed":
        found = fingerprint(value)
        try:
            by_value = dumps_by_value(value, found.user_modules)
            data = by_value or dumps(value)
        except Exception as error:
            raise InputError(
                f"{what} cannot be sent to the worker process: {error}; create what cannot be pickled inside "
                "the function, or in a module that it imports"
            ) from error
        imported = [*found.imported, *(each.__name__ for each in found.user_modules if not by_value)]
        return cls(what, data, found.digest, found.libraries, outlines_of(imported, found.names))

    def open(self) -> Any:
        try:
            require_alike(self.outlines)
            return pickle.loads(self.data)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.what} cannot be loaded in the worker process: {type(error).__name__}: {error}"
            ) from error


def call_error(function: Any, count: int, keywords: Mapping[str, object]) -> str | None:
    """Why it cannot be called with so many arguments and those keywords. None if it can, or does not say."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*range(count), **keywords)
    except TypeError as error:
        return str(error)
    return None
