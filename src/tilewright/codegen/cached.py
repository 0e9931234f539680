"""Keeps plans in the compile cache, since generating source is most of a build's time in Python."""

import json
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.codegen.archive import from_records, table, to_records
from tilewright.codegen.plan import GeneratedCode
from tilewright.ir.function import Function
from tilewright.runtime.cache import compiled, digest
from tilewright.runtime.sources import PRELUDES, read_source

# Neither has any bearing on what a program computes.
_IGNORED = ("label", "serial")


def cached_plan(
    generate: Callable[[Function, Any], GeneratedCode], function: Function, facts: Any
) -> GeneratedCode:
    """`generate(function, facts)`."""
    key = [_generator(), generate.__name__, repr(facts), table(function, _every_field)]
    _, stored = compiled(key, lambda: json.dumps(to_records(generate(function, facts))).encode())
    return from_records(json.loads(stored))


@cache
def _generator() -> str:
    """Changes with the passes and printers, the C that they paste in, and NumPy, which folds constants.

    Lowering is not cached: its result, the function, is part of the key.
    """
    package = Path(__file__).parents[1]
    paths = [path for folder in ("codegen", "ir") for path in sorted((package / folder).rglob("*.py"))]
    texts = [path.read_text("utf-8") for path in paths]
    return digest(texts, read_source(PRELUDES / "team.h"), np.__version__)


def _every_field(thing: Any) -> tuple[str, list[str]]:
    return type(thing).__name__, [part.name for part in fields(thing) if part.name not in _IGNORED]
