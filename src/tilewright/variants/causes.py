"""From all that a compiler said of a file's variants to the few faults behind it."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic, Verdict

_NUMBER = re.compile(r"-?\b(?:0x[\da-f]+|\d+)\b")
_DECLARED = re.compile(r"(?:\w\s+|[*,]\s*)(\w+)(?=\s*[=;,\[()])")


@dataclass
class Cause:
    key: Hashable
    followers: list[Diagnostic] = field(default_factory=list)
    """What is said only after it, and seems to come of it."""

    def lead(self, verdict: Verdict | None) -> Diagnostic | None:
        """Its diagnostic in a verdict that has one."""
        return next((said for said in verdict or () if key_of(said) == self.key), None)


@lru_cache(1 << 16)
def key_of(said: Diagnostic) -> Hashable:
    """A missing macro is one fault wherever it is used, and so is a size that is wrong by any amount."""
    if messages.looks_like_macro(name := messages.undeclared(said)):
        return name
    return said.path, said.line, said.kind if said.kind == "crash" else _NUMBER.sub("", said.message)


def _explained(
    verdict: Verdict, line_of: Callable[[Diagnostic], str]
) -> Iterator[tuple[Diagnostic, Diagnostic | None]]:
    """Each diagnostic, with an earlier one that may be its reason."""
    by_line: dict[tuple[str | None, int | None], Diagnostic] = {}
    by_message: dict[str, Diagnostic] = {}
    by_name: dict[str | None, Diagnostic] = {}
    derailed = None
    for said in verdict:
        name, place = messages.undeclared(said), (said.path, said.line)
        reason = by_name.get(name) if place not in by_line else None
        if not messages.looks_like_macro(name):
            reason = reason or by_line.get(place) or by_message.get(said.message) or derailed
        yield said, reason
        if said.kind == "error" and (messages.derails(said) or "unknown type name" in said.message):
            derailed = derailed or said
        if place not in by_line and said.kind == "error":
            # What that line declares may never have been.
            by_name = dict.fromkeys(_DECLARED.findall(line_of(said)), said) | by_name
        by_line.setdefault(place, said)
        by_message.setdefault(said.message, said)


def causes(verdicts: Sequence[Verdict], line_of: Callable[[Diagnostic], str]) -> list[Cause]:
    """A diagnostic is a cause unless something before it explains it every time."""
    leads: dict[Hashable, Cause] = {}
    reasons: dict[Diagnostic, Diagnostic] = {}
    for verdict in dict.fromkeys(verdicts):
        for said, reason in _explained(verdict, line_of):
            if reason is None:
                leads.setdefault(key_of(said), Cause(key_of(said)))
            else:
                reasons.setdefault(said, reason)
    listed = set(leads)
    for said, reason in reasons.items():
        if key_of(said) not in listed:
            listed.add(key_of(said))
            # Each reason was first met before what it explains, so this ends.
            while key_of(reason) not in leads:
                reason = reasons[reason]
            leads[key_of(reason)].followers.append(said)
    return list(leads.values())
