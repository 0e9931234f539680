"""What a file is preprocessed in: its include paths, the system's headers, and the compiler's own macros."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.variants.preprocessor.headers import SystemHeader, location, reachable
from tilewright.variants.preprocessor.macros import UNSET, Macro
from tilewright.variants.preprocessor.raw_strings import unwrapped
from tilewright.variants.preprocessor.snapshot import Snapshot
from tilewright.variants.preprocessor.source import Directive, Source, parse
from tilewright.variants.preprocessor.tokens import NAME, as_typed, tokenize

Probe = Callable[[str, Sequence[str]], dict[str, str] | None]
"""Given a header (or "") and some names or calls, returns the text of those that the compiler defines."""

_CPLUSPLUS_WORDS = {
    "and": "&&",
    "or": "||",
    "not": "!",
    "not_eq": "!=",
    "bitand": "&",
    "bitor": "|",
    "xor": "^",
    "compl": "~",
}


class IncludeEnvironment:
    def __init__(
        self,
        language: str,
        folders: Sequence[str],
        system: Sequence[str],
        probe: Probe,
        quote_folders: Sequence[str] = (),
        prelude: Sequence[str] = (),
        snapshot: Snapshot | None = None,
    ) -> None:
        self.cplusplus = language == "cuda"
        self.keywords = {} if language == "c" else {"true": "1", "false": "0"}
        """The words that have a meaning of their own in a condition."""
        if self.cplusplus:
            self.keywords |= _CPLUSPLUS_WORDS
        self.snapshot = snapshot or Snapshot()
        self.ambiguous: dict[tuple[str, ...], None] = {}
        """For each include that could mean more than one file, their paths."""
        self.probe_failed = False
        self._folders, self._system, self._probe = folders, system, probe
        self._quote_folders, self._prelude = quote_folders, prelude
        self._roots: dict[str, Source] = {}
        self._found: dict[tuple[str, str], str | None] = {}
        self._first_paths: dict[tuple[str, str], str] = {}
        self._sources: dict[str, Source] = {}
        self._headers: dict[str, SystemHeader | None] = {}
        self._answers: dict[tuple[str, str], Macro] = {}

    def source(self, path: str) -> Source:
        if path not in self._sources:
            self._first_paths.setdefault(location(path), path)
            data = self.snapshot.read(path)
            inside = unwrapped(data, self.cplusplus)
            self._sources[path] = parse(path, inside or data, self.cplusplus)
            self._sources[path].is_rewritten = inside is not None
        return self._sources[path]

    def root(self, path: str) -> Source:
        """The file that is checked, with an `#include` of each file of the prelude before its first line."""
        if path not in self._roots:
            source = self.source(path)
            includes = [Directive(1, 0, "include", (), prelude=each) for each in self._prelude]
            self._roots[path] = (
                replace(source, body=[*includes, *source.body], is_rewritten=True) if includes else source
            )
        return self._roots[path]

    def _present(self, name: str, folders: Sequence[str]) -> list[str]:
        return list(filter(self.snapshot.has, dict.fromkeys(os.path.join(each, name) for each in folders)))

    def find(self, spelled: str, including: str) -> str | None:
        """The path of the user's header that `"name"` or `<name>` refers to, or None."""
        if (spelled, including) not in self._found:
            name, path = as_typed(spelled[1:-1]), None
            first = [os.path.dirname(including), *self._quote_folders] if spelled[0] == '"' else []
            if found := self._present(name, [*first, *self._folders]):
                # Keep the first path seen, or headers that include each other through `..` get ever longer
                # ones.
                path = self._first_paths.setdefault(location(found[0]), found[0])
                if len(candidates := (*found, *self._present(name, self._system))) > 1:
                    self.ambiguous[candidates] = None
            self._found[spelled, including] = path
        return self._found[spelled, including]

    def system_header(self, spelled: str) -> SystemHeader | None:
        """A system header with everything that it might include, or None if there is no such header."""
        if spelled not in self._headers:
            folders = [*self._folders, *self._system]
            name = as_typed(spelled[1:-1])
            starts = [name] if os.path.isabs(name) else self._present(name, folders)
            paths = list(reachable(starts, [*self._quote_folders, *folders], self.snapshot))
            self._headers[spelled] = SystemHeader.of(paths, self.snapshot) if paths else None
        return self._headers[spelled]

    def builtin_macro(self, header: str, question: str) -> Macro:
        """The compiler's definition of a name or a call, after including a system header if one is given."""
        known = self.system_header(header) if header else None
        if header and (known is None or question.partition("(")[0] not in known.words):
            return UNSET
        if (header, question) not in self._answers:
            # One compilation answers for every name that is likely to come up.
            tested = {word for source in self._sources.values() for word in source.tested_words}
            likely = {word for word in (tested & known.words if known else tested) if NAME.fullmatch(word)}
            asked = sorted(
                word
                for word in likely - {"defined", *self.keywords} | {question}
                if (header, word) not in self._answers
            )
            answers = self._probe(header, asked)
            self.probe_failed |= answers is None
            for word in asked:
                text = (answers or {}).get(word)
                self._answers[header, word] = UNSET if text is None else Macro(tokenize(text), "compiler")
        return self._answers[header, question]
