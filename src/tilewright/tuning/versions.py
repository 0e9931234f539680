"""A digest of the code behind a family's kernels, so that stored trials expire when it changes."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SOURCE_SUFFIXES = ".py", ".c", ".cu", ".h", ".j2"


@cache
def code_digest(family: str) -> str:
    """Covers the kernels, the Python that plans and packs for them, and the runtime that launches them."""
    contents = hashlib.sha256()
    for folder in family, "runtime":
        for path in sorted((_PACKAGE / folder).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES and path.is_file():
                contents.update(path.read_bytes() + b"\0")
    return contents.hexdigest()[:32]
