"""Tells a macro that the host must define from a name that is undeclared by mistake."""

import difflib
import re
from collections.abc import Iterator
from functools import cache, cached_property

from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic
from tilewright.variants.guessing import candidates
from tilewright.variants.guessing.candidates import Definition
from tilewright.variants.planning.plan import VariantPlan
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.tokens import NAME, RESERVED, as_source
from tilewright.variants.usage import BUILTIN_TYPE, Usage, written_runs

# If one of these is missing, then so is a standard header, a version or an extension.
_STANDARD = re.compile(
    r"u?int\w*_t|(?:ptrdiff|ssize|image\w+)_t\w*|true|false|std|memory_(?:order|scope)\w*|atomic_\w+"
    r"|NULL|FILE|INFINITY|NAN|MAXFLOAT|HUGE_VALF?|(?:CLK|FLT|DBL|HALF|CUDART)_\w+"
    r"|M_(?:PI|E|LN|LOG|SQRT|\d)\w*|U?(?:CHAR|SHRT|INT\d*|L?LONG|SIZE)_(?:MAX|MIN)|(?:thread|block|grid)(?:Idx|Dim)"
)
_CLOSE = 0.88


def _is_standard(name: str) -> bool:
    return bool(_STANDARD.fullmatch(name) or RESERVED.fullmatch(name) or BUILTIN_TYPE.fullmatch(name))


def _has_capital(name: str) -> bool:
    return name != name.lower()


def has_likely_macros(plan: VariantPlan) -> bool:
    """Whether the code has a name with a capital letter that nothing declares or gives a text."""
    usage, settled = Usage(written_runs(plan.sources)), plan.settled_macros
    names = (name for name in usage.names - settled if _has_capital(name) and not _is_standard(name))
    return any(any(usage.of(name)) and not usage.is_declared(name) for name in names)


class HostMacros:
    """Judges names by the preprocessed text of some variants."""

    def __init__(self, plan: VariantPlan, expansion: Expansion, language: str) -> None:
        self._plan, self._expansion, self._language = plan, expansion, language
        self._pasted_into: dict[str, tuple[str, str]] = {}
        """For an operand of `##`, what comes before and after it in the result."""
        self._is_free, self._is_misspelt = cache(self._has_no_meaning), cache(self._is_near_a_known_name)

    @cached_property
    def _written(self) -> Usage:
        return Usage(written_runs(self._plan.sources))

    @cached_property
    def _expanded(self) -> Usage:
        return Usage(dict.fromkeys(piece.tokens for piece in self._expansion.pieces))

    def _usage(self, name: str) -> Usage:
        return self._expanded if name in self._expanded.names else self._written

    def _has_no_meaning(self, name: str) -> bool:
        """Whether nothing in the sources or the configuration gives it a meaning."""
        return not (
            name in self._plan.settled_macros or _is_standard(name) or self._usage(name).is_declared(name)
        )

    def _is_near_a_known_name(self, name: str) -> bool:
        if name.isupper() or sum(1 for _ in self._written.of(name)) > 1:
            return False
        others = self._written.names.union(self._plan.settled_macros) - {name}
        near = difflib.get_close_matches(name, others, cutoff=_CLOSE)
        near += (other for other in others if len(other) == len(name) > 3 and sorted(other) == sorted(name))
        return any(not self._is_free(other) and not _is_standard(other) for other in near)

    def _operands(self, name: str) -> list[str]:
        """The tokens that were pasted together to make the name."""
        if name not in self._expansion.pastes:
            return [name]
        return [each for operand in self._expansion.pastes[name] for each in self._operands(operand)]

    def behind(self, diagnostic: Diagnostic, is_in_simplest: bool) -> Iterator[str]:
        """The host's macros whose absence gives an error, in the simplest variant or in another."""
        name = as_source(messages.undeclared(diagnostic) or "")
        if not name or self._expanded.is_declared(name):
            return
        operands = self._operands(name)
        for index, each in enumerate(operands):
            if not NAME.fullmatch(each) or not self._is_free(each) or self._is_misspelt(each):
                continue
            is_always_needed = is_in_simplest and self._plan.is_unconditional(
                diagnostic.path, diagnostic.line
            )
            role = self._usage(each).role(each)
            is_no_switch = is_always_needed or (is_in_simplest and (role == "type" or len(operands) > 1))
            if each in self._plan.switches and not is_no_switch:
                continue
            is_plain_word = not _has_capital(each) and not (
                role == "type" or (is_always_needed and role != "function")
            )
            if is_plain_word or (not _has_capital(each) and len(operands) > 1 and role != "type"):
                continue
            if len(operands) > 1:
                self._pasted_into.setdefault(
                    each, ("".join(operands[:index]), "".join(operands[index + 1 :]))
                )
            yield each

    def candidates(self, name: str) -> list[Definition]:
        usage = self._usage(name)
        role = usage.role(name)
        listed = candidates.by_role(name, role, usage.arguments(name), self._language)
        if name not in self._pasted_into or role == "type":
            return listed
        declared = filter(self._expanded.is_declared, self._expanded.names)
        known = {*declared, *self._plan.settled_macros}
        return candidates.by_pasting(name, *self._pasted_into[name], known, self._language)
