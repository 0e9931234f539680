"""Reads a large JSON document one value at a time.

`json.load` takes up to 30 times a text's size in memory, and takes all of it before anything can be checked.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

MAX_VALUE_LENGTH = 1 << 20

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class JsonStream:
    """A position in a JSON text. Its methods raise `ValueError` on a text that is not JSON.

    `read(n)` gives up to n more characters, and none only at the end of the text.
    """

    def __init__(self, read: Callable[[int], str]) -> None:
        self._read = read
        self._text, self._at, self._earlier_lines, self._is_last = "", 0, 0, False

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._is_last or len(self._text) - self._at > MAX_VALUE_LENGTH:
                return self._text[self._at : self._at + 1]
            more = self._read(MAX_VALUE_LENGTH)
            self._earlier_lines += self._text.count("\n", 0, self._at)
            self._text, self._at, self._is_last = self._text[self._at :] + more, 0, not more

    def value(self) -> Any:
        """The next value, whole."""
        self.peek()
        too_long = f"a value is longer than {MAX_VALUE_LENGTH:,} characters"
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            # The position of a string with no end is that of its start.
            at = len(self._text) if error.msg.startswith("Unterminated string") else error.pos
            if at - self._at > MAX_VALUE_LENGTH:
                raise self._refusal(too_long, self._at) from None
            raise self._malformed(error.msg.removesuffix(" at"), error.pos) from None
        except RecursionError:
            raise self._refusal("a value is nested too deeply", self._at) from None
        except ValueError:
            raise self._refusal("a number has too many digits", self._at) from None
        if end - self._at > MAX_VALUE_LENGTH:
            raise self._refusal(too_long, self._at)
        self._at = end
        return value

    def items(self) -> Iterator[Any]:
        """The values of the list that comes next."""
        return (self.value() for _ in self._elements("[", "]", may_end=False))

    def keys(self, may_end: bool = False) -> Iterator[str]:
        """The keys of the object that comes next. After each, the caller must read its value.

        With `may_end`, the text may stop after any member, with no closing brace.
        """
        for _ in self._elements("{", "}", may_end):
            if self.peek() != '"':
                raise self._malformed("Expecting a name in double quotes", self._at)
            key = self.value()
            self._take(":")
            yield key

    def require_end(self) -> None:
        if self.peek():
            raise self._malformed("Extra data", self._at)

    def _elements(self, opening: str, closing: str, may_end: bool) -> Iterator[None]:
        self._take(opening)
        is_first = True
        while (mark := self.peek()) != closing:
            if mark and not is_first:
                self._take(",")
            if may_end and not self.peek():
                return
            is_first = False
            yield
        self._at += 1

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._malformed(f"Expecting {mark!r}", self._at)
        self._at += 1

    def _malformed(self, cause: str, at: int) -> ValueError:
        return self._refusal(f"it is not JSON, or is cut short: {cause}", at)

    def _refusal(self, cause: str, at: int) -> ValueError:
        line = 1 + self._earlier_lines + self._text.count("\n", 0, at)
        return ValueError(f"{cause} (line {line:,})")
