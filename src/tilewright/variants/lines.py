"""The lines of source that diagnostics point to."""

import re
from functools import cache
from itertools import takewhile

from tilewright.variants.compilers.base import Diagnostic
from tilewright.variants.paths import tidy
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.tokens import NAME

_LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"])*+"?|/\*.*?(?:\*/|$)|//.*')
_MAX_STATEMENT_LINES = 32


class SourceLines:
    def __init__(self, expansion: Expansion) -> None:
        sources = expansion.sources.items()
        # After `#line`, the compiler's line numbers are not the file's.
        self._lines: dict[str | None, list[str]] = {
            tidy(path): source.lines for path, source in sources if not source.is_renumbered
        }
        self._bodies: dict[str, set[str]] = {}
        for _, source in sources:
            for name, macro in source.definitions:
                self._bodies.setdefault(name, set()).update(
                    {*(macro.body or ())} - {*(macro.parameters or ())}
                )
        self._words = cache(self._words_in)

    def text(self, diagnostic: Diagnostic) -> str:
        lines = self._lines.get(diagnostic.path, [])
        return "".join(lines[(diagnostic.line or 1) - 1 : diagnostic.line or 0])

    def words(self, diagnostic: Diagnostic) -> set[str]:
        """The names on the line, and those in the sources' macros that it uses."""
        return self._words(self.text(diagnostic))

    def statement_words(self, diagnostic: Diagnostic) -> set[str]:
        """As `words`, with those of the earlier lines of the same statement."""
        lines, line = self._lines.get(diagnostic.path, []), diagnostic.line or 1
        earlier = reversed(lines[max(0, line - _MAX_STATEMENT_LINES) : line - 1])
        continued = takewhile(
            lambda text: not re.search(r"[;{}#]", _LITERAL_OR_COMMENT.sub("", text)), earlier
        )
        return self.words(diagnostic).union(*map(self._words, continued))

    def is_macro(self, name: str) -> bool:
        return name in self._bodies

    def _words_in(self, text: str) -> set[str]:
        found = NAME.findall(_LITERAL_OR_COMMENT.sub(" ", text))
        words = set(found)
        for word in found:
            found += (new := self._bodies.get(word, set()) - words)
            words |= new
        return words
