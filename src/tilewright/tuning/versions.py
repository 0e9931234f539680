"""A digest of Tilewright's own code, so that stored trials and verdicts expire when it changes."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SOURCE_SUFFIXES = ".py", ".c", ".cl", ".cu", ".h", ".j2"


@cache
def code_digest(family: str = ".") -> str:
    """Of a family's kernels and Python, and the runtime that launches them. By default, of everything."""
    contents = hashlib.sha256()
    for folder in family, "runtime":
        for path in sorted((_PACKAGE / folder).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES and path.is_file():
                contents.update(path.read_bytes() + b"\0")
    return contents.hexdigest()[:32]
