"""A quick scan of files that the preprocessor here does not follow, such as the system's headers.

It ignores conditions and the order of the folders, so it finds more than a compiler would read.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilewright.runtime import cache
from tilewright.variants.preprocessor.snapshot import Snapshot
from tilewright.variants.preprocessor.tokens import NAME, SPLICE, as_typed, decode

_LITERAL_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\n])*+"?|'(?:\\.|[^'\n])*+'?)|/\*(?s:.*?)(?:\*/|\Z)|//.*""")
_SPELLED = r"""(?:"([^"\n]+)"|<([^>\n]{1,4096})>)?"""
_INCLUDE = re.compile(
    rf"^[ \t]*+(?:#|%:|\?\?=)[ \t]*+(?:include(?:_next)?|import|embed)\b[ \t]*{_SPELLED}", re.M
)
_TEST_OF_SUPPORT = re.compile(r"(?:defined[ \t(]*+|def[ \t]++|define[ \t]++)__has_(?:include|embed)")
_HAS_INCLUDE = re.compile(rf"__has_(?:include(?:_next)?|embed)\b[ \t(]*{_SPELLED}")
_DEFINITION = re.compile(rf"#[ \t]*+(?:define|undef)[ \t]+({NAME.pattern})", re.ASCII)
_BETWEEN_LITERALS = re.compile(r'(?<!\\)"\s*+"')
_ASSEMBLER_INCLUDE = re.compile(r'\.(?:incbin|include)(?:[ \t]|\\t)*+(?:\\"([^"\\\n]*)|")', re.IGNORECASE)
# With these, a file that is not included, or a directive that leaves no text, can fail a compilation.
_HIDDEN_PRAGMA = re.compile(r"(?:GCC|clang)\s++(?:dependency|poison|diagnostic\s++(?:error|fatal))\b")
# The trigraphs for `#` and for a line's closing backslash, which only some compilers take.
_TRIGRAPH = re.compile(rb"\?\?(?:=|/[ \t]*+[\r\n])")


class Scan(NamedTuple):
    words: frozenset[str]
    defined: frozenset[str]
    includes: tuple[str, ...]
    """The names of the files that it includes or tests for."""
    has_computed_include: bool
    has_hidden_input: bool
    """Whether its verdict depends on more than its preprocessed text and the files that a compiler lists."""


def assembler_includes(code: str) -> list[str]:
    """The files that string literals tell the assembler to read; "" for one whose name is not there."""
    return _ASSEMBLER_INCLUDE.findall(_BETWEEN_LITERALS.sub("", code))


@lru_cache(1)
def without_comments(data: bytes) -> str:
    return _LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", SPLICE.sub("", decode(data)))


@lru_cache(256)
def scan(data: bytes) -> Scan:
    code = without_comments(data)
    included = [quoted or angled for quoted, angled in _INCLUDE.findall(code)]
    tested = [quoted or angled for quoted, angled in _HAS_INCLUDE.findall(_TEST_OF_SUPPORT.sub("", code))]
    assembled = assembler_includes(code)
    return Scan(
        words=frozenset(NAME.findall(code)),
        defined=frozenset(_DEFINITION.findall(code)),
        includes=tuple(as_typed(name) for name in dict.fromkeys([*included, *tested, *assembled]) if name),
        has_computed_include="" in included,
        has_hidden_input="" in tested
        or bool(assembled or _HIDDEN_PRAGMA.search(code) or _TRIGRAPH.search(data)),
    )


def location(path: str) -> tuple[str, str]:
    """The same for two paths only if they are one file, and its `"includes"` are sought in one folder."""
    return os.path.realpath(os.path.dirname(path)), os.path.basename(path)


def reachable(paths: Iterable[str], folders: Sequence[str], snapshot: Snapshot) -> Iterator[str]:
    """These files, and every file that they might include."""
    waiting, seen = list(dict.fromkeys(paths)), set()
    listed = set(waiting)
    for path in waiting:
        if snapshot.has(path) and (place := location(path)) not in seen:
            seen.add(place)
            yield path
            for name in scan(snapshot.read(path)).includes:
                for folder in os.path.dirname(path), *folders:
                    if (candidate := os.path.join(folder, name)) not in listed:
                        listed.add(candidate)
                        waiting.append(candidate)


@dataclass(frozen=True)
class SystemHeader:
    """A header with all that it might include."""

    files: frozenset[str]
    """Their real paths."""
    words: frozenset[str]
    """Every name in those files: the macros that could change how they are preprocessed."""
    defined: frozenset[str]
    digest: str
    is_opaque: bool
    """Whether it names a file through a macro, so that `files` may not be all."""

    @classmethod
    def of(cls, paths: Sequence[str], snapshot: Snapshot) -> "SystemHeader":
        scans = [scan(snapshot.read(path)) for path in paths]
        return cls(
            files=frozenset(map(os.path.realpath, paths)),
            words=frozenset[str]().union(*(each.words for each in scans)),
            defined=frozenset[str]().union(*(each.defined for each in scans)),
            digest=cache.digest([snapshot.digests[path] for path in paths]),
            is_opaque=any(each.has_computed_include or each.has_hidden_input for each in scans),
        )
