"""What a file is preprocessed in: its includes, the system's headers, and the compiler's own macros."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tilewright.errors import FileError
from tilewright.variants.preprocessor.macros import UNSET, Macro
from tilewright.variants.preprocessor.source import Source, parse
from tilewright.variants.preprocessor.tokens import NAME, as_typed, tokenize

MOST_BYTES = 16 << 20
Probe = Callable[[str, Sequence[str]], dict[str, str] | None]
"""From a header, or none, and some names or calls, to the text of those that the compiler defines."""

_NOT_CODE = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_INCLUDE = re.compile(r'#\s*include(?:_next)?\s*[<"]([^>"\n]+)')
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


@dataclass(frozen=True)
class SystemHeader:
    """It is not followed. All that matters is which names could change what it says."""

    words: frozenset[str]
    digest: str


def file_digest(path: str) -> str | None:
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


@lru_cache(256)
def _scan_header(data: bytes) -> tuple[frozenset[str], tuple[str, ...]]:
    code = _NOT_CODE.sub(" ", data.decode("latin-1"))
    return frozenset(NAME.findall(code)), tuple(map(as_typed, _INCLUDE.findall(code)))


class Surroundings:
    def __init__(self, language: str, folders: Sequence[str], system: Sequence[str], probe: Probe) -> None:
        self.cplusplus = language == "cuda"
        self.keywords = {} if language == "c" else {"true": "1", "false": "0"}
        """What they mean in a condition."""
        if self.cplusplus:
            self.keywords |= _CPLUSPLUS_WORDS
        self.looked_at: dict[str, str | None] = {}
        """The digest of every path that the result depends on, or None where it has no file."""
        self.probe_failed = False
        self._folders, self._system, self._probe = folders, system, probe
        self._sources: dict[str, Source] = {}
        self._headers: dict[str, SystemHeader | None] = {}
        self._answers: dict[tuple[str, str], Macro] = {}

    def source(self, path: str) -> Source:
        if path not in self._sources:
            self._sources[path] = parse(path, self._read(path), self.cplusplus)
        return self._sources[path]

    def _read(self, path: str) -> bytes:
        try:
            with open(path, "rb") as file:
                data = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror}") from error
        if len(data) > MOST_BYTES:
            raise FileError(f"cannot read {path}: it is larger than {MOST_BYTES >> 20} MiB")
        self.looked_at[path] = hashlib.sha256(data).hexdigest()
        return data

    def _present(self, name: str, folders: Sequence[str]) -> list[str]:
        paths = [os.path.join(folder, name) for folder in folders]
        for path in paths:
            if path not in self.looked_at:
                self.looked_at[path] = file_digest(path)
        return [path for path in paths if self.looked_at[path]]

    def find(self, spelled: str, including: str) -> str | None:
        """The user's file that `"name"` or `<name>` means."""
        beside = [os.path.dirname(including)] if spelled[0] == '"' else []
        found = self._present(as_typed(spelled[1:-1]), [*beside, *self._folders])
        # A header that includes its neighbour's neighbour must not get a longer name each time round.
        return (
            next((path for path in self._sources if os.path.samefile(path, found[0])), found[0])
            if found
            else None
        )

    def system_header(self, spelled: str) -> SystemHeader | None:
        """With all that it might include, whatever the conditions."""
        if spelled not in self._headers:
            folders = [*self._folders, *self._system]
            paths = self._present(as_typed(spelled[1:-1]), folders)
            words: set[str] = set()
            for path in paths:
                names, includes = _scan_header(self._read(path))
                words |= names
                for name in includes:
                    found = (Path(folder, name) for folder in (os.path.dirname(path), *folders))
                    paths += [
                        real
                        for file in found
                        if file.is_file() and (real := str(file.resolve())) not in paths
                    ]
            digest = hashlib.sha256("".join(str(self.looked_at[path]) for path in paths).encode()).hexdigest()
            self._headers[spelled] = SystemHeader(frozenset(words), digest) if paths else None
        return self._headers[spelled]

    def own(self, header: str, question: str) -> Macro:
        """What the compiler makes of a name or a call, after a system header unless that is empty."""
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
