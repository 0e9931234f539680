"""The check of one file with one compiler: plans the variants, gets their verdicts, and reports."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property

import numpy as np

from tilewright.core.errors import FileError
from tilewright.variants import records
from tilewright.variants.causes import Cause, causes, key_of
from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Diagnostic, Verdict
from tilewright.variants.paths import tidy
from tilewright.variants.planning.axes import name_of, rows_of
from tilewright.variants.planning.plan import VariantPlan
from tilewright.variants.preprocessor.expressions import TooComplex
from tilewright.variants.preprocessor.source import Branch, Conditional, Node, branches
from tilewright.variants.preprocessor.tokens import as_source, as_typed, tokenize
from tilewright.variants.shrinking import Row, Trigger, shrink, simplest
from tilewright.variants.verdicts.batch import Batch
from tilewright.variants.verdicts.resolver import Outcomes, VerdictResolver

MAX_FOLLOW_ONS = 20


class AllRejected(FileError):
    """Every variant reaches an `#error`."""


class FileCheck:
    def __init__(self, resolver: VerdictResolver) -> None:
        settings = resolver.settings
        self._resolver = resolver
        self._plan = VariantPlan(
            resolver.path,
            resolver.environment,
            settings.grid,
            settings.rules,
            vary=not settings.exact,
            has_unseen_files=not resolver.shares_verdicts,
        )
        self._grid = self._plan.grid
        self._coverage, self._batch = self._within_cap()
        self._tried: dict[Row, Verdict | None] = {}
        self._line_of = cache(self._source_line)

    def _within_cap(self) -> tuple[records.Coverage, Batch]:
        """The most thorough of the plan's selections that takes no more compilations than the cap."""
        cap = self._resolver.cap
        for coverage, rows in self._plan.selections():
            if not len(rows):
                raise FileError("the rules allow no variant of it")
            with suppress(TooComplex):
                batch = self._resolver.batch(self._grid, rows, cap if coverage == "exhaustive" else None)
                if not len(batch.accepted):
                    raise AllRejected(f"every variant is rejected, as by {batch.expansion.last_error}")
                if coverage != "exhaustive" or batch.compilations <= cap or len(rows) == 1:
                    return coverage, batch
        raise FileError("its conditions are too tangled to follow; fix some of its macros with -D")

    def report(self, compiles: bool) -> records.FileReport:
        batch, axes = self._batch, self._grid.axes
        outcomes = (
            self._resolver.resolve(batch)
            if compiles
            else Outcomes([()], np.zeros(len(batch.accepted), np.intp))
        )
        failures = sorted(self._failures(outcomes), key=lambda failure: (failure.file, failure.line or 0))
        has_verdict = outcomes.has_verdict
        wholes, whole_of = batch.wholes
        accepted = batch.expansion.universe & ~batch.expansion.rejected
        reached = {branch for branch, variants in batch.expansion.reached.items() if variants & accepted}
        sources = batch.expansion.sources.values()
        return records.FileReport(
            file=tidy(self._resolver.path),
            compiler=self._resolver.description.label,
            macros={axis.name: list(axis.labels) for axis in axes if not axis.profiles},
            profiles=[str(label) for axis in axes if axis.profiles for label in axis.labels],
            rule_macros=self._plan.rule_macros,
            combinations=self._grid.combinations,
            coverage=self._coverage,
            variants=len(batch.rows),
            rejected=len(batch.rows) - len(batch.accepted),
            abandoned=int(np.count_nonzero(~has_verdict)),
            compiled=len({wholes[whole].text for whole in np.unique(whole_of[has_verdict]).tolist()}),
            runs=self._resolver.runs if compiles else batch.compilations,
            failures=failures,
            unreached=[_record(branch) for source in sources for branch in _unreached(source.body, reached)],
            reached=[
                _record(branch) for source in sources for branch in branches(source.body) if branch in reached
            ],
        )

    def _failures(self, outcomes: Outcomes) -> Iterator[records.Failure]:
        rows = self._batch.rows[self._batch.accepted]
        has_verdict = outcomes.has_verdict
        keys = [set(map(key_of, verdict or ())) for verdict in outcomes.verdicts]
        for cause in causes([verdict for verdict in outcomes.verdicts if verdict], self._line_of):
            hit = np.isin(
                outcomes.numbers, [number for number, found in enumerate(keys) if cause.key in found]
            )
            row = simplest(self._grid, rows[hit])
            verdict = self._known(outcomes, [row])[row]
            assert verdict

            def trial(wanted: Sequence[Row]) -> dict[Row, Verdict | None]:
                known = self._known(outcomes, wanted)
                return known | self._trial([row for row in wanted if row not in known])

            passing, is_smallest = rows[has_verdict & ~hit], self._coverage == "exhaustive"
            trigger = shrink(self._grid, cause, row, verdict, trial, passing, is_smallest)
            yield self._failure(cause, trigger, int(hit.sum()))

    @cached_property
    def _row_indices(self) -> dict[bytes, int]:
        """For each planned row, its index among the accepted rows, or -1 if `#error` rejects it."""
        indices = np.full(len(self._batch.rows), -1)
        indices[self._batch.accepted] = np.arange(len(self._batch.accepted))
        return dict(zip(map(bytes, self._batch.rows), indices.tolist(), strict=True))

    def _known(self, outcomes: Outcomes, rows: Sequence[Row]) -> dict[Row, Verdict | None]:
        indices = {row: self._row_indices.get(np.array(row, np.int32).tobytes()) for row in rows}
        return {
            row: outcomes.verdicts[outcomes.numbers[index]] if index >= 0 else None
            for row, index in indices.items()
            if index is not None
        }

    def _trial(self, wanted: Sequence[Row]) -> dict[Row, Verdict | None]:
        """Compiles rows that shrinking needs and the plan does not have."""
        new = [row for row in dict.fromkeys(wanted) if row not in self._tried]
        self._tried |= dict.fromkeys(new)
        if len(rows := self._plan.permitted(rows_of(new, len(self._grid.axes)))):
            batch = self._resolver.batch(self._grid, rows)
            if len(batch.accepted):
                outcomes = self._resolver.resolve(batch)
                for row, number in zip(rows[batch.accepted].tolist(), outcomes.numbers, strict=True):
                    self._tried[tuple(row)] = outcomes.verdicts[number]
        return {row: self._tried[row] for row in wanted}

    def _failure(self, cause: Cause, trigger: Trigger, count: int) -> records.Failure:
        diagnostic, path = cause.lead(trigger.verdict), tidy(self._resolver.path)
        assert diagnostic is not None
        chosen = [
            (self._grid.axes[index], self._grid.axes[index].labels[trigger.row[index]])
            for index in trigger.matters
        ]
        return records.Failure(
            file=diagnostic.path or path,
            line=diagnostic.line,
            message=diagnostic.message,
            macros={axis.name: label for axis, label in chosen if label is not None and not axis.profiles},
            count=count,
            kind=diagnostic.kind,
            profile=next((label for axis, label in chosen if axis.profiles), None),
            unset=[axis.name for axis, label in chosen if label is None],
            compiler=self._resolver.description.label,
            command=self._command(trigger.row, diagnostic),
            source=self._line_of(diagnostic).strip().encode("latin-1").decode(errors="replace")[:200],
            hint=self._hint(diagnostic),
            also=[
                f"{more.path or path}{f':{more.line}' if more.line else ''}: {more.message}"
                for more in cause.follow_ons[:MAX_FOLLOW_ONS]
            ],
        )

    def _command(self, row: Row, diagnostic: Diagnostic) -> str:
        """A command to reproduce the failure, without the macros that the file cannot use (profiles set
        many).
        """
        definitions, expansion = self._grid.definitions(row), self._batch.expansion
        words = {word for source in expansion.sources.values() for word in source.words}
        bodies = {as_source(name_of(head)): tokenize(as_source(text)) for head, text in definitions}
        while more := {word for name in words & bodies.keys() for word in bodies[name]} - words:
            words |= more
        if diagnostic.line and "##" not in words and not expansion.irregular:
            definitions = tuple(each for each in definitions if as_source(name_of(each[0])) in words)
        return shlex.join(self._resolver.compiler.command(self._resolver.job(definitions)))

    @cached_property
    def _lines(self) -> dict[str | None, list[str]]:
        """The lines of each file, except those whose `#line` makes the compiler's line numbers differ."""
        sources = self._batch.expansion.sources.items()
        return {tidy(path): source.lines for path, source in sources if not source.is_renumbered}

    def _source_line(self, diagnostic: Diagnostic) -> str:
        return "".join(
            self._lines.get(diagnostic.path, [])[(diagnostic.line or 1) - 1 : diagnostic.line or 0]
        )

    def _hint(self, diagnostic: Diagnostic) -> str | None:
        name = messages.undeclared(diagnostic)
        if not messages.looks_like_macro(name) or name in self._batch.expansion.table:
            return None
        line = self._line_of(diagnostic)
        if call := re.search(rf"\b{name}\s*\(((?:[^()]|\([^()]*\))*)\)", line):
            count = re.sub(r"\([^()]*\)", "", call[1]).count(",") + bool(call[1].strip())
            parameters = [chr(ord("a") + index) for index in range(min(count, 26))]
            return f'"{name}({",".join(parameters)})" = "({"+".join(parameters) or 0})"'
        is_type = "type name" in diagnostic.message or re.search(rf"\b{name}(\s+[A-Za-z_]|\s*\*\s*\))", line)
        width = "".join(re.findall(r"(?<=\D)[2348]$", name or ""))
        return f'{name} = "float{width}"' if is_type else f"{name} = 1"


def _record(branch: Branch) -> records.Branch:
    return records.Branch(tidy(branch.path), branch.directive.line, as_typed(str(branch.directive)))


def _unreached(body: list[Node], reached: set[Branch]) -> Iterator[Branch]:
    """The outermost branches that no variant takes. Those with an `#error` are meant not to be taken."""
    for branch in (branch for node in body if isinstance(node, Conditional) for branch in node.branches):
        if branch in reached:
            yield from _unreached(branch.body, reached)
        elif not branch.rejects:
            yield branch
