"""A digest of Tilewright's own code, so that stored trials and verdicts expire when it changes."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SOURCE_SUFFIXES = ".py", ".c", ".cl", ".cu", ".h", ".j2"


@cache
def code_digest(*packages: str) -> str:
    """Of some packages' kernels and Python, and the runtime that launches them. By default, of everything."""
    contents = hashlib.sha256()
    for folder in (*packages, "runtime") if packages else ["."]:
        for parent, _, names in sorted(os.walk(_PACKAGE / folder)):
            for name in sorted(name for name in names if name.endswith(_SOURCE_SUFFIXES)):
                with suppress(FileNotFoundError), open(f"{parent}/{name}", "rb", buffering=0) as file:
                    contents.update(file.read() + b"\0")
    return contents.hexdigest()[:32]
