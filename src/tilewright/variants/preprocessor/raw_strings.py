"""Kernels that are kept inside C++ raw strings, `R"( ... )"`, so that the host's code can `#include` them."""

import re

from tilewright.variants.preprocessor.tokens import decode

_GAP = r"(?:\s|//[^\n]*+|/\*.*?\*/)*+"
_VARIABLE = r"(?:[\w:]++[\s*&]*+){2,}+(?:\[\s*+\]\s*+)?="
_OPENING = r'(?:u8)?R"(?P<mark>[^\s()\\]{0,16})\('
_STRING = re.compile(rf'{_GAP}{_OPENING}(?P<text>.*?)\)(?P=mark)"', re.DOTALL)
_DECLARATION = re.compile(_GAP + _VARIABLE, re.DOTALL)
_END = re.compile(rf"{_GAP}[;,]?{_GAP}", re.DOTALL)


def unwrapped(data: bytes, cplusplus: bool) -> bytes | None:
    """The text of the raw strings that a file consists of, on its original lines. None for any other file.

    The strings may be a variable's value, except in C++, where that is ordinary code.
    """
    if b'R"' not in data:
        return None
    text, parts = decode(data), list[str]()
    declaration = None if cplusplus else _DECLARATION.match(text)
    position, copied = declaration.end() if declaration else 0, 0
    while string := _STRING.match(text, position):
        parts += "\n" * text.count("\n", copied, string.start("text")), string["text"]
        position, copied = string.end(), string.end("text")
    return "".join([*parts, "\n"]).encode("latin-1") if parts and _END.fullmatch(text, position) else None
