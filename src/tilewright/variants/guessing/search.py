"""Searches for texts of the host's macros with which a few trial variants compile."""

import re
from collections.abc import Iterable, Iterator, Mapping

from tilewright.core.errors import FileError
from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic, Verdict
from tilewright.variants.guessing import candidates
from tilewright.variants.guessing.candidates import Definition
from tilewright.variants.guessing.host_macros import HostMacros, has_likely_macros
from tilewright.variants.lines import SourceLines
from tilewright.variants.planning.axes import Setting
from tilewright.variants.planning.plan import VariantPlan
from tilewright.variants.preprocessor.tokens import as_typed
from tilewright.variants.records import Guess
from tilewright.variants.uncheckable import VendorErrors
from tilewright.variants.usage import BUILTIN_TYPE
from tilewright.variants.verdicts.batch import Batch
from tilewright.variants.verdicts.resolver import VerdictResolver

MAX_TRIALS = 40
"""Of other texts than the likeliest, for one file."""
MAX_UNDECLARED = 500
_MAX_ROUNDS = 8
# A syntax error hides others.
_SYNTAX_ERROR_WEIGHT = 5

Guesses = dict[str, Definition]


def _might_follow_from_a_guess(diagnostic: Diagnostic) -> bool:
    return bool(diagnostic.line) and not messages.is_about_a_declaration(diagnostic)


class MacroSearch:
    def __init__(self, resolver: VerdictResolver, plan: VariantPlan) -> None:
        """Tries only the simplest variant, unless that or the code's names show that something is missing."""
        self._resolver, self._plan = resolver, plan
        every_branch = has_likely_macros(plan)
        self._batch, self._verdicts = self._first_trial(every_branch)
        if not every_branch and any(self.undeclared):
            self._batch, self._verdicts = self._first_trial(every_branch=True)
        self._hosts = HostMacros(plan, self._batch.expansion, resolver.compiler.language)
        self._lines = SourceLines(self._batch.expansion)
        self._vendors = VendorErrors(resolver.compiler, self._batch.expansion, self._lines)
        self._guesses: Guesses = {}
        self._first_errors: dict[str, Diagnostic] = {}
        self._optional: set[str] = set()
        """Macros that the file tests with `#ifdef`, and uses only where they are set."""
        self._tried: set[Definition] = set()

    def _first_trial(self, every_branch: bool) -> tuple[Batch, dict[int, Verdict]]:
        """These verdicts are kept, so the check itself loses nothing if no macro is missing."""
        batch = self._resolver.batch(self._plan.grid, self._plan.trial_rows(every_branch))
        if not len(batch.accepted):
            return batch, {}
        outcomes = self._resolver.resolve(batch)
        return batch, {each: outcomes.verdicts[number] or () for each, number in enumerate(outcomes.numbers)}

    @property
    def undeclared(self) -> set[str | None]:
        return {messages.undeclared(each) for verdict in self._verdicts.values() for each in verdict}

    def _compile(self, variants: Iterable[int], settings: Iterable[Setting]) -> dict[int, Verdict]:
        typed = [(as_typed(head), text and as_typed(text)) for head, text in settings]
        return self._resolver.try_macros(self._batch, variants, typed)

    def _add_missing(self) -> bool:
        """Gives each macro that is now seen to be missing its likeliest text. False if there is none."""
        if len(self.undeclared) > MAX_UNDECLARED:
            raise FileError(
                f"it uses more than {MAX_UNDECLARED:,} names that it does not declare; give its prelude or -D"
            )
        new: dict[str, Diagnostic] = {}
        for variant, verdict in self._verdicts.items():
            for diagnostic in self._vendors.split(verdict)[0]:
                for name in self._hosts.behind(diagnostic, is_in_simplest=not variant):
                    if name not in self._guesses:
                        new.setdefault(name, diagnostic)
        if new:
            self._first_errors |= new
            self._guesses |= {name: self._hosts.candidates(name)[0] for name in new}
            failing = [variant for variant, verdict in self._verdicts.items() if verdict]
            self._verdicts |= self._compile(failing, self._guesses.values())
        return bool(new)

    def _cost(self, verdicts: Mapping[int, Verdict]) -> int:
        """The faulty lines. Missing macros do not count, since a right guess can reveal more of them."""
        weights: dict[object, int] = {}
        for variant, verdict in verdicts.items():
            for each in verdict:
                if self._guesses.keys() >= set(self._hosts.behind(each, is_in_simplest=not variant)):
                    weight = _SYNTAX_ERROR_WEIGHT if messages.breaks_parsing(each) or not each.line else 1
                    weights[each.path, each.line] = max(weight, weights.get((each.path, each.line), 0))
        return sum(weights.values())

    def _suspects(self, diagnostic: Diagnostic) -> list[str]:
        """The macros whose text might cause an error: those on its line, and types that its message names."""
        words = self._lines.words(diagnostic)
        on_line = [name for name in (*self._guesses, *sorted(self._plan.switches)) if name in words]
        if (name := messages.undeclared(diagnostic)) is not None:
            return [] if name in words else on_line
        types = (name for name, (_, text) in self._guesses.items() if BUILTIN_TYPE.fullmatch(text))
        named = (name for name in types if re.search(rf"\b{self._guesses[name][1]}\b", diagnostic.message))
        is_about_number = "subscript" in diagnostic.message or "integer" in diagnostic.message
        others = (name for name, (_, text) in self._guesses.items() if text == "float" and is_about_number)
        return list(dict.fromkeys([*on_line, *named, *others]))

    def _alternatives(self) -> Iterator[tuple[int, Diagnostic, str, Definition]]:
        """Untried texts for the suspects of each variant's errors, with the likelier texts of all first."""
        listed: dict[Definition, tuple[int, int, Diagnostic, str]] = {}
        seen: set[str] = set()
        for variant, verdict in self._verdicts.items():
            for diagnostic in filter(_might_follow_from_a_guess, self._vendors.split(verdict)[0]):
                for name in (name for name in self._suspects(diagnostic) if name not in seen):
                    seen.add(name)
                    present = self._guesses.get(name, (name, "1"))
                    others = (each for each in self._hosts.candidates(name) if each != present)
                    listed |= {each: (rank, variant, diagnostic, name) for rank, each in enumerate(others)}
        for definition in sorted(listed.keys() - self._tried, key=lambda each: (*listed[each][:2], each)):
            yield *listed[definition][1:], definition

    def _improve(self) -> bool:
        """Changes one guess so that fewer lines fail. False if none of the trials that are left does."""
        for variant, diagnostic, name, definition in self._alternatives():
            if len(self._tried) >= MAX_TRIALS:
                break
            self._tried.add(definition)
            changed = candidates.with_family(definition, {name: definition} | self._guesses)
            verdicts = self._compile([variant], changed.values())
            if not verdicts or self._cost(verdicts) >= self._cost({variant: self._verdicts[variant]}):
                continue
            verdicts |= self._compile(self._verdicts.keys() - {variant}, changed.values())
            if self._cost(self._verdicts | verdicts) < self._cost(self._verdicts):
                if name not in self._guesses:
                    self._optional.add(name)
                    self._first_errors[name] = diagnostic
                self._guesses, self._verdicts = changed, self._verdicts | verdicts
                return True
        return False

    def _half_texts(self) -> dict[str, str]:
        """The guesses in half precision, if the file enables that and its simplest variant takes them."""
        halves = {name: candidates.in_half_precision(text) for name, (_, text) in self._guesses.items()}
        halves = {name: text for name, text in halves.items() if text != self._guesses[name][1]}
        flags = self._plan.half_flags
        if (
            not halves
            or flags is None
            or self._resolver.settings.profiles
            or not self._optional.isdisjoint(halves)
        ):
            return {}
        settings = [(head, halves.get(name, text)) for name, (head, text) in self._guesses.items()]
        verdicts = self._compile([0], [*settings, *((flag, "1") for flag in flags)])
        return halves if verdicts and self._cost(verdicts) <= self._cost({0: self._verdicts[0]}) else {}

    def run(self) -> list[Guess]:
        errors = [each for verdict in self._verdicts.values() for each in verdict]
        # What a missing header would declare is not the host's.
        if messages.is_transient(errors) or any(map(messages.lacks_header, self._verdicts.get(0, ()))):
            return []
        # Each guess can reveal more missing macros, or mend errors. Both kinds of step are limited.
        for _ in range(_MAX_ROUNDS + MAX_TRIALS):
            if not (self._add_missing() or self._improve()):
                break
        halves = self._half_texts()
        return [
            Guess(
                head=as_typed(head),
                text=as_typed(text),
                half=halves.get(name),
                is_optional=name in self._optional,
                file=self._first_errors[name].path or self._resolver.path,
                line=self._first_errors[name].line,
                message=self._first_errors[name].message,
            )
            for name, (head, text) in self._guesses.items()
        ]
