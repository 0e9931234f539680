"""Classifies compilers' diagnostics by their wording."""

import re
from collections.abc import Iterable

from tilewright.variants.compilers.base import Diagnostic, Verdict

_UNDECLARED = re.compile(
    r"(?:undeclared identifier|unknown (?:type name|builtin)|(?:implicit declaration of|undeclared) function)"
    r""" '(\w+)'"""
    r"""|^'(\w+)' undeclared|identifier "(\w+)" is undefined"""
)
_SYNTAX_ERROR = re.compile(
    r"expected|extraneous|unterminated|missing terminating|stray|not found|too many errors|not allowed here"
)
_LACKS_EXTENSION = re.compile(r"requires (cl_khr_fp\d+)|^declaring .*\bhalf\b.* is not allowed")
_NOT_FOUND = re.compile(r"open source file|file not found|No such file")
_ABOUT_A_CALL = re.compile(r"arguments (?:to|in) function call|to parameter of")
_ABOUT_A_NUMBER = re.compile(
    r"size|greater than|negative|zero|constant|static.assert|out of (?:range|bounds)|exceed|too much"
)


def lacking_extension(message: str) -> str | None:
    """The extension that an error says a floating-point type needs."""
    match = _LACKS_EXTENSION.search(message)
    return match and (match[1] or "cl_khr_fp16")


def is_about_a_number(diagnostic: Diagnostic) -> bool:
    return bool(_ABOUT_A_NUMBER.search(diagnostic.message))


def is_about_a_call(diagnostic: Diagnostic) -> bool:
    return is_implicit_declaration(diagnostic) or bool(_ABOUT_A_CALL.search(diagnostic.message))


def is_about_a_declaration(diagnostic: Diagnostic) -> bool:
    """Whether it says that one is repeated or that a header is missing, which no macro's text would mend."""
    return "redefinition" in diagnostic.message or lacks_header(diagnostic)


def lacks_header(diagnostic: Diagnostic) -> bool:
    return bool(_NOT_FOUND.search(diagnostic.message))


def undeclared(diagnostic: Diagnostic) -> str | None:
    match = _UNDECLARED.search(diagnostic.message)
    return match and next(filter(None, match.groups()))


def looks_like_macro(name: str | None) -> bool:
    return bool(name and name.isupper())


def breaks_parsing(diagnostic: Diagnostic) -> bool:
    """Whether the parser may not have recovered, so that what follows, even silence, means nothing."""
    return (
        bool(_SYNTAX_ERROR.search(diagnostic.message))
        and "arguments to function call" not in diagnostic.message
    )


def is_implicit_declaration(diagnostic: Diagnostic) -> bool:
    """Whether it is about a call of an undeclared function. Only the first such call is reported."""
    return "function" in diagnostic.message and undeclared(diagnostic) is not None


def without_repeats(diagnostics: Iterable[Diagnostic]) -> Verdict:
    """Merges the diagnostics of functions compiled apart, keeping each implicit declaration only once."""
    kept = [*diagnostics]
    firsts = {
        diagnostic.message: diagnostic for diagnostic in reversed(kept) if is_implicit_declaration(diagnostic)
    }
    return tuple(
        diagnostic for diagnostic in kept if firsts.get(diagnostic.message, diagnostic) is diagnostic
    )


def is_transient(verdict: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.kind in ("crash", "timeout") for diagnostic in verdict)
