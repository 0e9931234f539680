"""Completes a file's settings with guesses."""

from dataclasses import replace

from tilewright.core.errors import FileError, prefixed_errors
from tilewright.variants.guessing.neighbours import Suggestions
from tilewright.variants.guessing.search import MacroSearch
from tilewright.variants.planning.plan import VariantPlan
from tilewright.variants.preprocessor.source import Directive, descend
from tilewright.variants.preprocessor.tokens import as_typed
from tilewright.variants.records import Assumptions
from tilewright.variants.verdicts.resolver import VerdictResolver


def _folders(resolver: VerdictResolver, suggestions: Suggestions) -> list[str]:
    """The suggested folders of the headers that would not be found."""
    environment, suggested = resolver.environment, dict(suggestions.folders)
    nodes = descend(environment.source(resolver.path).body)
    spellings = (
        "".join(node.tokens) for node in nodes if isinstance(node, Directive) and node.name == "include"
    )
    lost = (
        name
        for spelled in spellings
        if (name := as_typed(spelled[1:-1])) in suggested
        and not environment.find(spelled, resolver.path)
        and not environment.system_header(spelled)
    )
    return list(dict.fromkeys(suggested[name] for name in lost))


def assume(resolver: VerdictResolver, suggestions: Suggestions) -> tuple[Assumptions, VariantPlan]:
    """Reconfigures the resolver with what the host seems to supply. Returns that, and the plan with it."""
    given, assumed = resolver.given_settings, Assumptions(include=_folders(resolver, suggestions))

    def replanned() -> VariantPlan:
        with prefixed_errors("with the macros that it lacks, ", FileError):
            resolver.reconfigure(given.updated(assumed.as_table()))
        return resolver.plan()

    plan = replanned()
    search = MacroSearch(resolver, plan)
    if not given.prelude and not search.undeclared.isdisjoint(suggestions.supplied):
        assumed = replace(assumed, prelude=list(suggestions.prelude))
        search = MacroSearch(resolver, plan := replanned())
    if guesses := search.run():
        flags = plan.half_flags if any(guess.half for guess in guesses) else None
        assumed = replace(assumed, macros=guesses, half_flags=list(map(as_typed, flags or [])))
        plan = replanned()
    return assumed, plan
