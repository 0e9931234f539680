"""Turns the cause of some failing variants into a record, and judges how far it is to be trusted."""

import re
import shlex
from collections.abc import Sequence

from tilewright.variants import records, toml_text
from tilewright.variants.causes import Cause, gist
from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic
from tilewright.variants.guessing import candidates
from tilewright.variants.lines import SourceLines
from tilewright.variants.paths import tidy
from tilewright.variants.planning.axes import Setting, name_of
from tilewright.variants.planning.plan import Choice, VariantPlan
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.tokens import as_source, tokenize, without_spaces
from tilewright.variants.settings import Settings
from tilewright.variants.shrinking import Trigger
from tilewright.variants.usage import BUILTIN_TYPE, Usage
from tilewright.variants.verdicts.resolver import VerdictResolver

MAX_FOLLOW_ONS = 20


class Findings:
    def __init__(
        self, resolver: VerdictResolver, plan: VariantPlan, expansion: Expansion, assumed: records.Assumptions
    ) -> None:
        self._resolver, self._plan, self._expansion, self._assumed = resolver, plan, expansion, assumed
        self._axes = plan.grid.axes
        self.lines = SourceLines(expansion)

    def doubtful_values(self, diagnostic: Diagnostic) -> list[Choice]:
        """The invented values that the host may never pass: idle ones, and those that an error is about."""
        words, name = self.lines.words(diagnostic), messages.undeclared(diagnostic)
        # A name that is not written was pasted together, as `float5` is.
        if not (name not in words if name else messages.is_about_a_number(diagnostic)):
            return self._plan.idle_values
        used = [
            (index, choice)
            for index, axis in enumerate(self._axes)
            for choice, label in enumerate(axis.labels)
            if label in axis.invented and as_source(axis.name) in words
        ]
        return list(dict.fromkeys([*self._plan.idle_values, *used]))

    def failure(
        self, cause: Cause, trigger: Trigger, count: int, invented: Sequence[Choice]
    ) -> records.Failure:
        """`invented` are the doubtful values without which it does not occur."""
        diagnostic, path = cause.lead(trigger.verdict), tidy(self._resolver.path)
        assert diagnostic is not None
        chosen = [
            (self._axes[index], self._axes[index].labels[trigger.row[index]]) for index in trigger.matters
        ]
        profiles = [str(label) for axis, label in chosen if axis.profiles]
        definitions = self._plan.grid.definitions(trigger.row)
        guesses = self._guesses(diagnostic, definitions, by_profile=bool(profiles))
        return records.Failure(
            file=diagnostic.path or path,
            line=diagnostic.line,
            message=diagnostic.message,
            macros={axis.name: label for axis, label in chosen if label is not None and not axis.profiles},
            count=count,
            kind=diagnostic.kind,
            profile=", ".join(profiles) or None,
            unset=[axis.name for axis, label in chosen if label is None],
            compiler=self._resolver.description.label,
            command=self._command(definitions, self._resolver.settings, bool(diagnostic.line)),
            source=self._shown(diagnostic),
            hint=self._hint(diagnostic),
            also=[
                f"{more.path or path}{f':{more.line}' if more.line else ''}: {more.message}"
                for more in (cause.first, *cause.follow_ons[:MAX_FOLLOW_ONS])
                if more != diagnostic and (more is not cause.first or gist(more) != gist(diagnostic))
            ],
            category="invented" if invented else "guess" if guesses else "fault",
            guesses=guesses,
            rule=self._rule(invented),
        )

    def needs_value(self, count: int) -> records.Failure:
        """The one failure for all that was assumed."""
        path, macros = tidy(self._resolver.path), self._assumed.macros
        first = Diagnostic(macros[0].file, macros[0].line, "") if macros else Diagnostic(path, None, "")
        guessed = {name_of(guess.head) for guess in macros}
        simplest = self._plan.grid.definitions([0] * len(self._axes))
        return records.Failure(
            file=first.path or path,
            line=first.line,
            message=records.needs_value_message([self._assumed]),
            macros={},
            count=count,
            kind="error",
            profile=None,
            unset=[],
            compiler=self._resolver.description.label,
            command=self._command(
                tuple(each for each in simplest if name_of(each[0]) not in guessed),
                self._resolver.given_settings,
                True,
            ),
            source=self._shown(first),
            hint=records.needs_value_hint([self._assumed]),
            also=[],
            category="needs_value",
        )

    def _shown(self, diagnostic: Diagnostic) -> str:
        return self.lines.text(diagnostic).strip().encode("latin-1").decode(errors="replace")[:200]

    def _guesses(
        self, diagnostic: Diagnostic, definitions: Sequence[Setting], by_profile: bool
    ) -> dict[str, str]:
        """The guesses that an error may rest on: those on its line, or else types that it could be about."""
        words, name = self.lines.words(diagnostic), messages.undeclared(diagnostic)
        if self._assumed.prelude and messages.is_about_a_call(diagnostic):
            return {"prelude": " ".join(self._assumed.prelude)}
        if name in words or messages.is_about_a_declaration(diagnostic):
            return {}
        heads = {guess.head for guess in self._assumed.macros}
        texts = {head: text for head, text in definitions if head in heads and text is not None}
        on_line = {head: text for head, text in texts.items() if as_source(name_of(head)) in words}
        types = {head: text for head, text in texts.items() if BUILTIN_TYPE.fullmatch(text)}
        named = {head: text for head, text in types.items() if re.search(rf"\b{text}\b", diagnostic.message)}
        halves = {guess.head for guess in self._assumed.macros if guess.half and by_profile}
        return on_line or named or {head: text for head, text in types.items() if head in halves}

    def _rule(self, invented: Sequence[Choice]) -> str | None:
        """A line of configuration that lists a macro's values without the doubtful one."""
        for index, choice in invented:
            axis = self._axes[index]
            unwanted = {choice, *(each for other, each in self._plan.idle_values if other == index)}
            if kept := [label for each, label in enumerate(axis.labels) if each not in unwanted]:
                return f"values.{toml_text.assignment(axis.name, kept)}"
        return None

    def _command(self, definitions: tuple[Setting, ...], settings: Settings, has_line: bool) -> str:
        """A command to reproduce a failure. Profiles set many macros, so unused ones are left out."""
        expansion = self._expansion
        words = {word for source in expansion.sources.values() for word in source.words}
        bodies = {as_source(name_of(head)): tokenize(as_source(text or "")) for head, text in definitions}
        while more := {word for name in words & bodies.keys() for word in bodies[name]} - words:
            words |= more
        if has_line and "##" not in words and not expansion.irregular:
            definitions = tuple(each for each in definitions if as_source(name_of(each[0])) in words)
        return shlex.join(self._resolver.command(definitions, expansion, settings))

    def _hint(self, diagnostic: Diagnostic) -> str | None:
        """For a name that was not guessed although it might be a macro, as with `exact`."""
        name = messages.undeclared(diagnostic)
        if not name or not messages.looks_like_macro(name) or name in self._expansion.table:
            return None
        usage = Usage([without_spaces(tokenize(self.lines.text(diagnostic)))])
        role = "type" if "type name" in diagnostic.message else usage.role(name)
        likeliest, *_ = candidates.by_role(
            name, role, usage.arguments(name), self._resolver.compiler.language
        )
        return toml_text.assignment(*likeliest)
