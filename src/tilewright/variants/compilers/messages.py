"""What a compiler's message says about its cause."""

import re
from collections.abc import Iterable

from tilewright.variants.compilers.base import Diagnostic, Verdict

_UNDECLARED = re.compile(
    r"""(?:undeclared identifier|unknown type name|(?:implicit declaration of|undeclared) function) '(\w+)'"""
    r"""|^'(\w+)' undeclared|identifier "(\w+)" is undefined"""
)
_DERAILING = re.compile(
    r"expected|extraneous|unterminated|missing terminating|stray|not found|too many errors|not allowed here"
)


def undeclared(said: Diagnostic) -> str | None:
    match = _UNDECLARED.search(said.message)
    return match and next(filter(None, match.groups()))


def looks_like_macro(name: str | None) -> bool:
    return bool(name and name.isupper())


def derails(said: Diagnostic) -> bool:
    """Whether the compiler may have lost its place, so that nothing after it counts, silence included."""
    return bool(_DERAILING.search(said.message)) and "arguments to function call" not in said.message


def is_said_once(said: Diagnostic) -> bool:
    """A call declares a function that was not, so later calls pass."""
    return "function" in said.message and undeclared(said) is not None


def without_repeats(diagnostics: Iterable[Diagnostic]) -> Verdict:
    """What was said of several functions apart, as it would be of them together."""
    kept = [*diagnostics]
    firsts = {said.message: said for said in reversed(kept) if is_said_once(said)}
    return tuple(said for said in kept if firsts.get(said.message, said) is said)


def is_mishap(verdict: Iterable[Diagnostic]) -> bool:
    return any(said.kind in ("crash", "timeout") for said in verdict)
