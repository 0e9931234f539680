"""Groups the diagnostics of a file's variants by root cause."""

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
    first: Diagnostic
    follow_ons: list[Diagnostic] = field(default_factory=list)
    """Diagnostics that appear only after this one, and seem to result from it."""

    def lead(self, verdict: Verdict | None) -> Diagnostic | None:
        """The diagnostic of this cause in a verdict, or None if the verdict does not have the fault."""
        return next((diagnostic for diagnostic in verdict or () if key_of(diagnostic) == self.key), None)


@lru_cache(1 << 16)
def key_of(diagnostic: Diagnostic) -> Hashable:
    """Equal for diagnostics of one fault: all on one line, or every use of a missing macro or extension."""
    if messages.looks_like_macro(name := messages.undeclared(diagnostic)):
        return name
    path, line, message, kind = diagnostic
    if extension := messages.lacking_extension(message):
        return extension
    return (path, line) if line else kind if kind == "crash" else _NUMBER.sub("", message)


def gist(diagnostic: Diagnostic) -> Hashable:
    """Equal for diagnostics that say the same, such as that a size is wrong by any amount."""
    key = key_of(diagnostic)
    return (key, _NUMBER.sub("", diagnostic.message)) if isinstance(key, tuple) else key


def _explained(
    verdict: Verdict, line_of: Callable[[Diagnostic], str]
) -> Iterator[tuple[Diagnostic, Diagnostic | None]]:
    """Each diagnostic, with the earlier one that may have caused it, or None."""
    by_line: dict[tuple[str | None, int | None], Diagnostic] = {}
    by_message: dict[str, Diagnostic] = {}
    by_name: dict[str | None, Diagnostic] = {}
    syntax_error = None
    for diagnostic in verdict:
        name, location = messages.undeclared(diagnostic), (diagnostic.path, diagnostic.line)
        reason = by_name.get(name) if location not in by_line else None
        if not messages.looks_like_macro(name):
            reason = reason or by_line.get(location) or by_message.get(diagnostic.message) or syntax_error
        yield diagnostic, reason
        is_error = diagnostic.kind == "error"
        if is_error and (messages.breaks_parsing(diagnostic) or "unknown type name" in diagnostic.message):
            syntax_error = syntax_error or diagnostic
        if location not in by_line and is_error:
            # The line's declarations may have failed with it, which would explain later uses of their names.
            by_name = dict.fromkeys(_DECLARED.findall(line_of(diagnostic)), diagnostic) | by_name
        by_line.setdefault(location, diagnostic)
        by_message.setdefault(diagnostic.message, diagnostic)


def causes(verdicts: Sequence[Verdict], line_of: Callable[[Diagnostic], str]) -> list[Cause]:
    """A diagnostic is a root cause unless an earlier one explains it in every verdict that has it."""
    leads: dict[Hashable, Cause] = {}
    reasons: dict[Diagnostic, Diagnostic] = {}
    for verdict in dict.fromkeys(verdicts):
        for diagnostic, reason in _explained(verdict, line_of):
            if reason is None:
                leads.setdefault(key_of(diagnostic), Cause(key_of(diagnostic), diagnostic))
                reasons.setdefault(diagnostic, diagnostic)
            else:
                reasons.setdefault(diagnostic, reason)
    listed = {gist(cause.first) for cause in leads.values()}
    for diagnostic, reason in reasons.items():
        if gist(diagnostic) not in listed:
            listed.add(gist(diagnostic))
            reason = diagnostic if key_of(diagnostic) in leads else reason
            # The chain has no cycle, since each reason was first seen before the diagnostic it explains.
            while key_of(reason) not in leads:
                reason = reasons[reason]
            leads[key_of(reason)].follow_ons.append(diagnostic)
    return list(leads.values())
