"""Source bytes to preprocessing tokens.

A token is a string with a character for each byte, so no encoding is ever guessed.
"""

import os
import re
from collections.abc import Container
from functools import cache

SPACE = " "
Tokens = tuple[str, ...]
NAME = re.compile(r"[A-Za-z_$\x80-\xff][\w$\x80-\xff]*", re.ASCII)
# Names that some compiler defines on some target, even if this one does not.
RESERVED = re.compile(r"__\w+|_[A-Z]\w*|cl_[a-z]\w*|CL_VERSION_\d_\d|FP_FAST_FMAF?(_HALF)?")
BOM = b"\xef\xbb\xbf"

_MAX_PASTED_LENGTH = 100
_NEWLINE = re.compile(r"\r\n?")
SPLICE = re.compile(r"\\[ \t]*\n")
_CONTINUED = re.compile(r"^(?:.*\\[ \t]*\n)+.*", re.MULTILINE)
_PUNCTUATORS = r"%:%:|\.\.\.|<<=|>>=|->|\+\+|--|<<|>>|&&|\|\||##|[-+*/%&|^<>=!]=|<:|:>|<%|%>|%:|\?\?="
_OTHER_SPELLINGS = {"<:": "[", ":>": "]", "<%": "{", "%>": "}", "%:": "#", "%:%:": "##", "??=": "#"}


@cache
def _lexer(cplusplus: bool) -> re.Pattern[str]:
    # A literal that is never closed ends with its line, so an apostrophe in `#error don't` opens no comment.
    literal = r"""(?:u8|[uUL])?(?:"(?:\\.|[^"\n])*"?|'(?:\\.|[^'\n])*'?)"""
    number = r"\.?\d(?:[eEpP][-+]|[\w.$]" + (r"|'\w" if cplusplus else "") + ")*"
    forms = [r"[ \t\f\v]+", r"//.*", r"/\*(?s:.*?)(?:\*/|\Z)", literal, NAME.pattern, number]
    if cplusplus:
        forms.insert(3, r'(?:u8|[uUL])?R"(?P<mark>[^\s()\\]{0,16})\((?s:.*?)(?:\)(?P=mark)"|\Z)')
        forms.append(r"<<<|>>>|<=>|->\*|\.\*|::|<(?=::[^:>])")
    return re.compile("|".join([*forms, _PUNCTUATORS, "(?s:.)"]), re.ASCII)


def decode(data: bytes) -> str:
    """The file with its BOM dropped and every line ending in a line feed."""
    return _NEWLINE.sub("\n", data.removeprefix(BOM).decode("latin-1"))


def as_source(text: str) -> str:
    """A user's string as the bytes that a compiler would be given."""
    return os.fsencode(text).decode("latin-1")


def as_typed(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


def logical_lines(text: str, cplusplus: bool) -> list[tuple[int, int, list[str]]]:
    """Each line that has tokens, with the numbers of its first and last lines in the file.

    Comments and runs of white space become one SPACE. A comment that is never closed stays as a token.
    """
    # The newlines of a continued line are put back after it, so that later lines keep their numbers.
    text = _CONTINUED.sub(lambda lines: SPLICE.sub("", lines[0]) + "\n" * lines[0].count("\n"), text)
    lines: list[tuple[int, int, list[str]]] = []
    tokens: list[str] = []
    first = number = 1
    for match in _lexer(cplusplus).finditer(text + "\n"):
        token = match[0]
        if token == "\n":
            if tokens:
                lines.append((first, number, tokens))
            elif lines:
                lines[-1] = lines[-1][0], number, lines[-1][2]
            tokens = []
            first = number = number + 1
            continue
        number += token.count("\n")
        closed_comment = token.startswith("//") or (token.startswith("/*") and token.endswith("*/", 2))
        if token[0] not in " \t\f\v" and not closed_comment:
            tokens.append(_OTHER_SPELLINGS.get(token, token))
        elif tokens and tokens[-1] != SPACE:
            tokens.append(SPACE)
    return [*lines, (first, number, tokens)] if tokens else lines


def tokenize(text: str, cplusplus: bool = False) -> Tokens:
    return trimmed([token for _, _, line in logical_lines(text, cplusplus) for token in line])


def trimmed(tokens: list[str] | Tokens) -> Tokens:
    start, stop = 0, len(tokens)
    while start < stop and tokens[start] == SPACE:
        start += 1
    while start < stop and tokens[stop - 1] == SPACE:
        stop -= 1
    return tuple(tokens[start:stop])


def could_be_pasted(name: str, tokens: Container[str]) -> bool:
    """Whether `##` could put the name together from these tokens and from digits."""
    if len(name) > _MAX_PASTED_LENGTH:
        return True
    ends = [0]
    for end in range(1, len(name) + 1):
        if any(name[start:end] in tokens or name[start:end].isdigit() for start in ends):
            ends.append(end)
    return ends[-1] == len(name)


def without_spaces(tokens: list[str] | Tokens) -> list[str]:
    return [token for token in tokens if token != SPACE]
