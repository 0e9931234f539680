"""Asks any compiler what its own macros are, through the message of an assertion that fails.

Drivers and NVRTC have no option that lists them.
"""

import re
from collections.abc import Sequence

from tilewright.variants.compilers.base import Diagnostic

# NVRTC prints only the characters of C's basic set.
_ANSWER = re.compile(r"~tw(\d+)=\( ?(.*?) ?\)(?=~tw)")


def question(language: str, header: str, asked: Sequence[str]) -> bytes:
    """Each of `asked` is a name, or a call of one."""
    lines = [f"#include {header}"] * bool(header) + [
        "#define TW_QUOTED(x) #x",
        "#define TW_TEXT(x) TW_QUOTED(x)",
    ]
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


def answers(asked: Sequence[str], said: Sequence[Diagnostic]) -> dict[str, str] | None:
    """The text of those that are defined. None if the compiler did not say it all."""
    for diagnostic in said:
        if re.search("~tw_start.*~tw_end", diagnostic.message):
            return {
                asked[int(number)]: re.sub(r"\\(.)", r"\1", text)
                for number, text in _ANSWER.findall(diagnostic.message)
            }
    return None
