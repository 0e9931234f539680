"""Lets a parameter stand in `#pragma GCC unroll`, where GCC expands no macro."""

import re

_DIRECTIVE = re.compile(
    r"^[ \t]*#[ \t]*pragma[ \t]+GCC[ \t]+unroll\b((?:[^\r\n\\/]|/(?![/*]))*)(?!.*\\\r?$)", re.MULTILINE
)
_OPERATOR = re.compile(r'\b_Pragma\s*\(\s*"\s*GCC\s+unroll\b([^"\r\n]*)"\s*\)')
# The first expands its argument, and the second makes a string of the result.
_MACROS = (
    "#define TW_UNROLL(...) TW_PRAGMA(GCC unroll __VA_ARGS__)",
    "#define TW_PRAGMA(...) _Pragma(#__VA_ARGS__)",
)


def with_expanded_unrolls(source: str) -> tuple[tuple[str, ...], str]:
    """The definitions that must come first, and the source with its line numbers kept."""

    def expanded(match: re.Match[str]) -> str:
        return f"TW_UNROLL({match[1].strip()}) " if re.search(r"\b[A-Za-z_]", match[1]) else match[0]

    changed = _OPERATOR.sub(expanded, _DIRECTIVE.sub(expanded, source))
    return () if changed == source else _MACROS, changed
