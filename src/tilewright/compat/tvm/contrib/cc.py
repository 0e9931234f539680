"""`tvm.contrib.cc`."""

from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.core.errors import UnsupportedError
from tilewright.operators.loading import load_module

__getattr__ = missing_names("tvm.contrib.cc")


def create_shared(output: str, objects: Any, options: Any = None, cc: Any = None) -> None:
    """Makes a library for `load_module` from what one module's `save` wrote."""
    paths = objects if isinstance(objects, list | tuple) else [objects]
    if len(paths) != 1:
        raise UnsupportedError(
            "linking several objects is not supported by Tilewright; export each module apart"
        )
    load_module(paths[0]).export_library(output)
