"""The files that a compiler reads besides the source: those that it lists, and those that its flags name."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilewright.runtime.cc import prerequisites
from tilewright.variants.compilers import logs
from tilewright.variants.compilers.base import Compilation, Job

# Flags with which a compiler may read a file that no `#include` names.
_HIDDEN_INCLUDE = re.compile(
    r"-i(?!system|dirafter|quote)|--(pre-)?include|--imacros|--?(use-)?pch|-Wp,|-Xpreprocessor|@"
)
_BEFORE_A_PATH = re.compile(r"^(?:@|-include|-imacros|--?[\w-]+=)")
_FORCED_INCLUDE = re.compile(r"(?<![^\0])--?(?:pre-include|include|imacros)[=\0]?([^\0]+)")


def has_hidden_includes(options: Sequence[str]) -> bool:
    # A driver splits its options at spaces.
    return any(_HIDDEN_INCLUDE.match(word) for option in options for word in option.split())


def forced_includes(options: Sequence[str]) -> list[str]:
    """The headers that flags such as `-include` put before the source."""
    return _FORCED_INCLUDE.findall("\0".join(options))


def named_paths(options: Sequence[str]) -> list[str]:
    """Whatever in these flags could be the path of a file."""
    words = [word for option in options for word in (option, *re.split(r"[\s,]", option))]
    return list(dict.fromkeys(_BEFORE_A_PATH.sub("", word).lstrip("=") for word in words))


def headers_among(paths: Iterable[str], source: str) -> frozenset[str]:
    """The real paths, except the source and GCC's stdc-predef.h, which is part of the compiler's identity."""
    real = {os.path.realpath(path) for path in paths if os.path.basename(path) != "stdc-predef.h"}
    return frozenset(real - {os.path.realpath(source)})


def run_listing(command: Sequence[str], source: str, job: Job) -> Compilation:
    """Runs GCC or Clang, and has it list what it reads. It writes no list after a fatal error."""
    listing = Path(tempfile.gettempdir(), "dependencies")
    listing.unlink(missing_ok=True)
    verdict = tuple(logs.of_program([*command, "-MD", "-MF", str(listing), "-MT", "x"], job))
    if not listing.exists():
        return Compilation(verdict, None)
    return Compilation(verdict, headers_among(prerequisites(listing.read_bytes()), source))
