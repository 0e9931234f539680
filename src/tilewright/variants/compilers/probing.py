"""Asks any compiler what its own macros are, through the message of an assertion that fails.

Drivers and NVRTC have no option that lists them.
"""

import re
from collections.abc import Sequence

from tilewright.variants.compilers.base import Diagnostic

_ANSWER = re.compile(r"@(\d+)=\( ?(.*?) ?\)(?=@)")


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
            f'{define} "@{number}=" {text}',
            "#else",
            define,
            "#endif",
        )
    answers = " ".join(f"TW_{number}" for number in range(len(asked)))
    assertion = "static_assert" if language == "cuda" else "_Static_assert"
    return "\n".join([*lines, f'{assertion}(0, "tw_answers" {answers} "@");', ""]).encode("latin-1")


def answers(asked: Sequence[str], said: Sequence[Diagnostic]) -> dict[str, str] | None:
    """The text of those that are defined. None if the compiler did not get as far as saying."""
    for diagnostic in said:
        if "tw_answers" in diagnostic.message:
            return {
                asked[int(number)]: re.sub(r"\\(.)", r"\1", text)
                for number, text in _ANSWER.findall(diagnostic.message)
            }
    return None
