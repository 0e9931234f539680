"""Asks any compiler what its own macros are, through the message of an assertion that fails.

Drivers and NVRTC have no option that lists them.
"""

import re
from collections.abc import Sequence

from tilewright.variants.compilers.base import Diagnostic

# NVRTC prints only the characters of C's basic set.
_ANSWER = re.compile(r"~tw(\d+)=\( ?(.*?) ?\)(?=~tw)")


def question(language: str, header: str, asked: Sequence[str]) -> bytes:
    """Source whose error message holds the expansion of each of `asked`, which are names or calls."""
    lines = [f"#include {header}"] if header else []
    lines += "#define TW_QUOTED(x) #x", "#define TW_TEXT(x) TW_QUOTED(x)"
    for number, words in enumerate(asked):
        # These are errors without their arguments.
        text = (
            f'"({words})"'
            if re.fullmatch(r"__(has|is|building)_\w+|_Pragma", words)
            else f"TW_TEXT(({words}))"
        )
        define = f"#define TW_{number}"
        lines += (
            f"#ifdef {words.partition('(')[0]}",
            f'{define} "~tw{number}=" {text}',
            "#else",
            define,
            "#endif",
        )
    answers = " ".join(f"TW_{number}" for number in range(len(asked)))
    assertion = "static_assert" if language == "cuda" else "_Static_assert"
    return "\n".join([*lines, f'{assertion}(0, "~tw_start" {answers} "~tw_end");', ""]).encode("latin-1")


def answers(asked: Sequence[str], reported: Sequence[Diagnostic]) -> dict[str, str] | None:
    """The expansions of those that are defined. None if the message is missing or was cut short."""
    for diagnostic in reported:
        if re.search("~tw_start.*~tw_end", diagnostic.message):
            return {
                asked[int(number)]: re.sub(r"\\(.)", r"\1", text)
                for number, text in _ANSWER.findall(diagnostic.message)
            }
    return None
