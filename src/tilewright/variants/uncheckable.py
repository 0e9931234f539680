"""Sets apart the errors that only show that the compiler here is not the vendor's."""

from functools import cache, cached_property

from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Compiler, Diagnostic, Verdict
from tilewright.variants.lines import SourceLines
from tilewright.variants.paths import tidy
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.source import enclosing
from tilewright.variants.preprocessor.tokens import RESERVED
from tilewright.variants.usage import Usage, written_runs


class VendorErrors:
    def __init__(self, compiler: Compiler, expansion: Expansion, lines: SourceLines) -> None:
        self._compiler, self._expansion, self._lines = compiler, expansion, lines
        self.split = cache(self._split)
        self._is_the_vendors = cache(self._judge)

    @cached_property
    def _usage(self) -> Usage:
        return Usage(written_runs(self._expansion.sources.values()))

    def _imitated(self, diagnostic: Diagnostic) -> list[str]:
        """The reserved macros that are tested around its line, and that the compiler itself lacks."""
        sources = (each for each in self._expansion.sources.values() if tidy(each.path) == diagnostic.path)
        around = (branch for source in sources for branch in enclosing(source.body, diagnostic.line or 0))
        names = (token for branch in around for token in branch.condition if RESERVED.fullmatch(token))
        builtin = self._expansion.environment.builtin_macro
        return [name for name in names if name in self._expansion.given and builtin("", name).body is None]

    def _judge(self, diagnostic: Diagnostic) -> bool:
        name = messages.undeclared(diagnostic)
        imitated = self._imitated(diagnostic) if messages.is_implicit_declaration(diagnostic) else []
        if not self._compiler.cannot_check(diagnostic, imitated):
            return False
        # What some branch declares is the file's own, whatever it is called.
        return name is None or not (self._lines.is_macro(name) or self._usage.defines_function(name))

    def _split(self, verdict: Verdict) -> tuple[Verdict, Verdict]:
        """A variant's errors in its own code, and those in the vendor's.

        A compiler names an unknown built-in once, so other errors where that name is used count too.
        """
        firsts = list(filter(self._is_the_vendors, verdict))
        if not firsts:
            return verdict, ()
        places, names = {each[:2] for each in firsts}, set(map(messages.undeclared, firsts))

        def is_the_vendors(diagnostic: Diagnostic) -> bool:
            if (name := messages.undeclared(diagnostic)) is not None and diagnostic not in firsts:
                return name in names
            return diagnostic[:2] in places or not names.isdisjoint(self._lines.statement_words(diagnostic))

        return tuple(each for each in verdict if not is_the_vendors(each)), tuple(
            filter(is_the_vendors, verdict)
        )
