"""What tells one installation of a compiler from another, when both give the same version."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tilewright.runtime import cache, fingerprints
from tilewright.variants.compilers.base import must_run

_WORKING_FOLDER = re.compile(r'"-f\w+-compilation-dir=[^"]*"|-f\w+-compilation-dir=\S+')
_SEARCH_LISTS = re.compile(r"search starts here:\n(.*?)#include.*?\n(.*?)End of search", re.DOTALL)
_SUBPROGRAM = re.compile(r'^ (?:"([^"]+)"|(\S+)) -', re.MULTILINE)


def stamp(paths: Iterable[str]) -> str:
    """Changes when any of these files is written or replaced."""
    facts = []
    for path in sorted({os.path.realpath(path) for path in paths}):
        with suppress(OSError):
            status = os.stat(path)
            facts.append((path, status.st_size, status.st_mtime_ns))
    return cache.digest(facts)


def files_under(folders: Iterable[str]) -> list[str]:
    walks = (step for folder in folders for step in os.walk(folder))
    return [os.path.join(folder, name) for folder, _, names in walks for name in names]


class CompilerBinary(NamedTuple):
    """What GCC or Clang reports about itself, with the environment and any wrapper script in effect."""

    name: str
    version: str
    identity: str
    """A digest of its executables, its predefined macros, and any text that it puts before a source."""
    quote_folders: tuple[str, ...]
    system_folders: tuple[str, ...]
    installation: str

    @classmethod
    def ask(cls, command: Sequence[str], advice: str) -> "CompilerBinary":
        """The command must name the language."""
        done = must_run([*command, "-E", "-v", "-dD", "-P", os.devnull], advice)
        lists = _SEARCH_LISTS.search(done.stderr)
        quoted, angled = (
            tuple(line.strip() for line in text.splitlines())
            for text in (lists.groups() if lists else ("", ""))
        )
        # The log has the whole command of the compiler proper, such as cc1, with all that a wrapper added.
        subprograms = [first or second for first, second in _SUBPROGRAM.findall(done.stderr)]
        words = (shutil.which(word) or word for word in (*command, *subprograms, "as"))
        programs = [fingerprints.of_program(path) for path in words if os.path.isfile(path)]
        identity, installation = (
            cache.digest(programs, done.stdout),
            cache.digest(_WORKING_FOLDER.sub("", done.stderr)),
        )
        found = re.search(r"(\w+) version ([\d.]+)", done.stderr)
        name, version = found.groups() if found else (command[0], "")
        return cls(name, version, identity, quoted, angled, installation)
