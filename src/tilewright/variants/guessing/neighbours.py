"""The files near a kernel that seem to supply what it lacks, judged by a quick scan of their text."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse

from tilewright.core.errors import FileError
from tilewright.variants import folders
from tilewright.variants.paths import tidy
from tilewright.variants.preprocessor.headers import scan, without_comments
from tilewright.variants.preprocessor.raw_strings import unwrapped
from tilewright.variants.preprocessor.snapshot import Snapshot
from tilewright.variants.selection import Selection
from tilewright.variants.usage import BUILTIN_TYPE

_TYPE = re.compile(r"(?:\btypedef\b[^;{}]{0,200}?|\}[ \t]*+)\b(\w++)\s*+;")
_FUNCTION = re.compile(r"\b(\w++)\s*+\([^;{}()]*+\)\s*+\{")
_KERNEL = re.compile(r"(?:\b(?:__)?kernel|__global__)\b[^;{}]{0,200}?\bvoid\s++(\w++)")
_CALL = re.compile(r"\b(\w++)\s*+\(")
# A header that defines these imitates one language in another.
_BUILTIN = re.compile(r"if|for|while|switch|defined|get_\w+|barrier|mad\w*|min|max|clamp|v(?:load|store)\w+")
# A name that many files define is one that each defines for itself.
_MAX_SUPPLIERS = 8
_MAX_PRELUDE = 16
_MAX_BESIDE = 500
_MIN_MACRO_LENGTH = 3
_CPLUSPLUS_WORDS = frozenset(["namespace", "template"])


@dataclass(frozen=True)
class Suggestions:
    prelude: tuple[str, ...] = ()
    supplied: tuple[str, ...] = ()
    """The names from the prelude that the file uses."""
    folders: tuple[tuple[str, str], ...] = ()
    """Names that the file includes, each with a folder that has such a header."""


@dataclass(frozen=True)
class _Outline:
    words: frozenset[str] = frozenset()
    declared: frozenset[str] = frozenset()
    """Its types and functions."""
    types: frozenset[str] = frozenset()
    functions: frozenset[str] = frozenset()
    """Those that are no kernels."""
    calls: frozenset[str] = frozenset()
    macros: frozenset[str] = frozenset()
    includes: tuple[str, ...] = ()


def _outline(path: str) -> _Outline:
    # A file that cannot be read is reported by its own check.
    with suppress(FileError):
        data = Snapshot().read(path)
        data = unwrapped(data, cplusplus=False) or data
        found, code = scan(data), without_comments(data)
        types = frozenset(filterfalse(BUILTIN_TYPE.fullmatch, _TYPE.findall(code)))
        functions = frozenset(filterfalse(_BUILTIN.fullmatch, _FUNCTION.findall(code))) - found.defined
        helpers, calls = functions.difference(_KERNEL.findall(code)), frozenset(_CALL.findall(code))
        return _Outline(found.words, types | functions, types, helpers, calls, found.defined, found.includes)
    return _Outline()


def _shared_folders(path: str, other: str) -> int:
    return len(os.path.commonpath([os.path.abspath(path), os.path.abspath(other)]).split(os.sep))


class Neighbours:
    def __init__(self, kernels: Iterable[str], headers: Sequence[str], cplusplus: bool) -> None:
        self._outlines = {path: _outline(path) for path in dict.fromkeys(map(tidy, [*kernels, *headers]))}
        self._suppliers: dict[str, list[str]] = {}
        for path, outline in self._outlines.items():
            is_host_code = not cplusplus and not outline.words.isdisjoint(_CPLUSPLUS_WORDS)
            for name in () if is_host_code else outline.types | outline.functions | outline.macros:
                self._suppliers.setdefault(name, []).append(path)
        self._headers: dict[str, list[str]] = {}
        for path in dict.fromkeys(map(tidy, headers)):
            self._headers.setdefault(os.path.basename(path), []).append(path)

    def _header(self, name: str, including: str) -> str | None:
        """The nearest header that an `#include` could mean."""
        named = self._headers.get(os.path.basename(name), [])[:_MAX_SUPPLIERS]
        fitting = (path for path in named if f"{os.sep}{path}".endswith(f"{os.sep}{name}"))
        return max(fitting, key=lambda path: _shared_folders(path, including), default=None)

    def _with_includes(self, path: str) -> list[str]:
        paths = [path]
        for each in paths:
            for name in self._outlines[each].includes:
                beside = tidy(os.path.join(os.path.dirname(each), name))
                found = beside if beside in self._outlines else self._header(name, each)
                if found and found not in paths:
                    paths.append(found)
        return paths

    def _best_supplier(
        self, path: str, lacking: set[str], present: Sequence[str], by_macros: bool
    ) -> str | None:
        """The file that supplies the most, among those that declare nothing a second time."""
        declared = frozenset[str]().union(*(self._outlines[each].declared for each in present))
        calls = frozenset[str]().union(*(self._outlines[each].calls for each in present))
        counts: Counter[str] = Counter()
        for name in lacking:
            suppliers = self._suppliers.get(name, [])
            for other in suppliers if len(suppliers) <= _MAX_SUPPLIERS else ():
                outline = self._outlines[other]
                if by_macros:
                    counts[other] += (
                        name in outline.macros and name.isupper() and len(name) >= _MIN_MACRO_LENGTH
                    )
                else:
                    counts[other] += name in outline.types or (name in outline.functions and name in calls)
        # One macro in common may be chance.
        enough = (other for other in sorted(counts) if counts[other] > by_macros)
        fitting = (other for other in enough if declared.isdisjoint(self._outlines[other].declared))
        return max(fitting, key=lambda other: (counts[other], _shared_folders(path, other)), default=None)

    def _gather(self, path: str, present: list[str], prelude: list[str]) -> None:
        """Adds the suppliers of a file to `prelude`, each after its own."""
        own = self._with_includes(path)
        present += own
        words = set[str]().union(*(self._outlines[each].words for each in own))
        while len(present) < _MAX_PRELUDE:
            outlines = [self._outlines[each] for each in present]
            lacking = words.difference(*(each.declared | each.macros for each in outlines))
            # A macro alone is no sign of a prelude, since the host may define it.
            supplier = self._best_supplier(path, lacking, present, by_macros=False)
            if not supplier and prelude:
                supplier = self._best_supplier(path, lacking, present, by_macros=True)
            if not supplier:
                return
            self._gather(supplier, present, prelude)
            prelude.append(supplier)

    def suggestions(self, path: str) -> Suggestions:
        path, prelude = tidy(path), list[str]()
        self._gather(path, [], prelude)
        own = [self._outlines[each] for each in self._with_includes(path)]
        declared = frozenset[str]().union(
            *(self._outlines[each].declared | self._outlines[each].macros for each in prelude)
        )
        supplied = declared & frozenset[str]().union(*(each.words for each in own))
        headers = {name: self._header(name, path) for each in own for name in each.includes}
        places = (
            (name, tidy(header.removesuffix(name) or ".")) for name, header in headers.items() if header
        )
        return Suggestions(tuple(prelude), tuple(sorted(supplied)), tuple(places))


def _beside(paths: Sequence[str]) -> Iterator[str]:
    """The other files in the folders of these, so that a kernel that is checked alone has neighbours too."""
    for folder in dict.fromkeys(map(os.path.dirname, paths)):
        with suppress(OSError):
            names = sorted(
                name for name in os.listdir(folder or ".") if folders.is_source(name) and name[0] != "."
            )
            yield from (os.path.join(folder, name) for name in names if len(names) <= _MAX_BESIDE)


def suggestions_for(selection: Selection) -> dict[tuple[str, str], Suggestions]:
    """By each file's path and language. Only kernels that are built at run time have a host."""
    suggested: dict[tuple[str, str], Suggestions] = {}
    for language in "opencl", "cuda":
        if paths := [each.path for each in selection.files if each.language == language]:
            beside = list(_beside(paths))
            kernels = [*paths, *(path for path in beside if folders.language_of(path) == language)]
            headers = [*selection.headers, *filter(folders.is_header, beside)]
            neighbours = Neighbours(kernels, headers, cplusplus=language == "cuda")
            suggested |= {(path, language): neighbours.suggestions(path) for path in paths}
    return suggested
