"""What tells one installation of a compiler from another, when both give the same version."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence

from tilewright.runtime import cache, fingerprints
from tilewright.variants.compilers.base import Description, must_run

_WORKING_FOLDER = re.compile(r'"-f\w+-compilation-dir=[^"]*"|-f\w+-compilation-dir=\S+')
_SEARCH_LISTS = re.compile(r"search starts here:\n(.*?)#include.*?\n(.*?)End of search", re.DOTALL)
_SUBPROGRAM = re.compile(r'^ (?:"([^"]+)"|(\S+)) -', re.MULTILINE)


def stamp(paths: Iterable[str]) -> str:
    """Changes when any of these files is written or replaced."""
    return cache.digest(fingerprints.stamps(sorted(set(map(os.path.realpath, paths)))))


def files_under(folders: Iterable[str]) -> list[str]:
    walks = (step for folder in folders for step in os.walk(folder))
    return [os.path.join(folder, name) for folder, _, names in walks for name in names]


def describe_program(command: Sequence[str], advice: str) -> Description:
    """What GCC or Clang reports about itself, with the environment and any wrapper script in effect.

    The command must name the language. The identity is a digest of the compiler's executables, its predefined
    macros, and any text that it puts before a source.
    """
    done = must_run([*command, "-E", "-v", "-dD", "-P", os.devnull], advice)
    lists = _SEARCH_LISTS.search(done.stderr)
    quoted, angled = (
        tuple(line.strip() for line in text.splitlines()) for text in (lists.groups() if lists else ("", ""))
    )
    # The log has the whole command of the compiler proper, such as cc1, with all that a wrapper added.
    subprograms = [first or second for first, second in _SUBPROGRAM.findall(done.stderr)]
    words = (shutil.which(word) or word for word in (*command, *subprograms, "as"))
    programs = [fingerprints.of_program(path) for path in words if os.path.isfile(path)]
    version = re.search(r"(\w+) version ([\d.]+)", done.stderr)
    label = " ".join(version.groups()) if version else command[0]
    installation = cache.digest(_WORKING_FOLDER.sub("", done.stderr))
    return Description(label, cache.digest(programs, done.stdout), installation, angled, quoted)
