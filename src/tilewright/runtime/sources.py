"""Reads the product's own kernel files."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tilewright.core.program import Kernel

PRELUDES = Path(__file__).parent / "kernels"


@cache
def read_source(path: Path) -> str:
    """The file with each `#include "name"` inlined, from its own folder or else the preludes.

    One self-contained text is what a cache key needs, and every compiler takes it.
    """

    def inline(match: re.Match[str]) -> str:
        beside = path.parent / match[1]
        return read_source(beside if beside.exists() else PRELUDES / match[1])

    return re.sub(r'^#include "(.+)"$', inline, path.read_text(encoding="utf-8"), flags=re.MULTILINE)


def read_kernel(path: Path, entry: str, codes: str, macros: Mapping[str, int | str]) -> Kernel:
    return Kernel(read_source(path), entry, codes, tuple(sorted(macros.items())))
