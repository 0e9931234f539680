"""The check of one file with one compiler: plans the variants, gets their verdicts, and reports."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from tilewright.core.errors import FileError
from tilewright.variants import records
from tilewright.variants.causes import Cause, causes, key_of
from tilewright.variants.compilers.base import Verdict
from tilewright.variants.findings import Findings
from tilewright.variants.guessing.assuming import assume
from tilewright.variants.guessing.neighbours import Suggestions
from tilewright.variants.paths import tidy
from tilewright.variants.planning.axes import Rows, rows_of
from tilewright.variants.planning.plan import Choice
from tilewright.variants.preprocessor.expressions import TooComplex
from tilewright.variants.preprocessor.source import Branch, branches, outermost_untaken
from tilewright.variants.preprocessor.tokens import as_typed
from tilewright.variants.shrinking import Row, Trial, Trigger, shrink, simplest
from tilewright.variants.uncheckable import VendorErrors
from tilewright.variants.verdicts.batch import Batch
from tilewright.variants.verdicts.resolver import Outcomes, VerdictResolver

_WORTH_PRUNING = 256
"""The number of variants from which it pays to try each idle value alone first."""


class AllRejected(FileError):
    """Every variant reaches an `#error`."""


class FileCheck:
    def __init__(self, resolver: VerdictResolver, suggestions: Suggestions, compiles: bool) -> None:
        self._resolver, self._compiles = resolver, compiles
        if compiles and not resolver.settings.exact:
            self._assumed, self._plan = assume(resolver, suggestions)
        else:
            self._assumed, self._plan = records.Assumptions(), resolver.plan()
        self._grid = self._plan.grid
        self._tried: dict[Row, Verdict | None] = {}
        self._broken = self._broken_values()
        self._coverage, self._batch = self._within_cap()
        self._findings = Findings(resolver, self._plan, self._batch.expansion, self._assumed)

    def _broken_values(self) -> dict[Choice, list[Row]]:
        """The idle values that fail when tried alone, each with such variants.

        Crossing one with all other macros would take long, and its errors would hide those of the others.
        """
        if not self._compiles or self._grid.combinations < _WORTH_PRUNING:
            return {}
        pairs: list[tuple[Choice, Row, Row]] = []
        for index, choice in (idle := self._plan.idle_values):
            usual = next(each for each in range(self._grid.sizes[index]) if (index, each) not in idle)
            for row in self._plan.rows_with((index, choice)).tolist():
                pairs.append(((index, choice), tuple(row), (*row[:index], usual, *row[index + 1 :])))
        verdicts = self._trial([row for _, *rows in pairs for row in rows])
        broken: dict[Choice, list[Row]] = {}
        for value, row, usual_row in pairs:
            others = verdicts[usual_row]
            if others is not None and set(map(key_of, verdicts[row] or ())) - set(map(key_of, others)):
                broken.setdefault(value, []).append(row)
        return broken

    def _within_cap(self) -> tuple[records.Coverage, Batch]:
        """The most thorough of the plan's selections that takes no more compilations than the cap."""
        cap = self._resolver.cap
        once = rows_of([row for rows in self._broken.values() for row in rows], len(self._grid.axes))
        for coverage, chosen in self._plan.selections(left_out=self._broken):
            if not len(rows := np.vstack([chosen, once])):
                raise FileError("the rules allow no variant of it")
            with suppress(TooComplex):
                batch = self._resolver.batch(self._grid, rows, cap if coverage == "exhaustive" else None)
                if not len(batch.accepted):
                    raise AllRejected(f"every variant is rejected, as by {batch.expansion.last_error}")
                if coverage != "exhaustive" or len(rows) == 1 or self._resolver.can_afford(batch):
                    return coverage, batch
        raise FileError("its conditions are too tangled to follow; fix some of its macros with -D")

    def report(self) -> records.FileReport:
        batch, axes = self._batch, self._grid.axes
        outcomes = (
            self._resolver.resolve(batch)
            if self._compiles
            else Outcomes([()], np.zeros(len(batch.accepted), np.intp))
        )
        split = VendorErrors(self._resolver.compiler, batch.expansion, self._findings.lines).split
        failures = [self._findings.needs_value(len(batch.accepted))] if self._assumed else []
        failures += self._failures(outcomes, lambda verdict: split(verdict)[0])
        uncheckable = self._failures(outcomes, lambda verdict: split(verdict)[1])
        has_verdict = outcomes.has_verdict
        accepted = batch.expansion.universe & ~batch.expansion.rejected
        reached = {branch for branch, variants in batch.expansion.reached.items() if variants & accepted}
        sources = batch.expansion.sources.values()
        missed = [branch for source in sources for branch in outermost_untaken(source.body, reached)]
        reasons = self._plan.reasons(missed)
        return records.FileReport(
            file=tidy(self._resolver.path),
            compiler=self._resolver.description.label,
            macros={axis.name: list(axis.labels) for axis in axes if not axis.profiles},
            profiles=[str(label) for axis in axes if axis.profiles for label in axis.labels],
            rule_macros=self._plan.rule_macros,
            combinations=self._grid.combinations,
            coverage="partial" if "unsolved" in reasons else self._coverage,
            variants=len(batch.rows),
            rejected=len(batch.rows) - len(batch.accepted),
            abandoned=int(np.count_nonzero(~has_verdict)),
            compiled=batch.distinct_texts(has_verdict),
            runs=self._resolver.runs if self._compiles else batch.compilations,
            failures=failures,
            uncheckable=uncheckable,
            assumed=self._assumed,
            unreached=[
                records.Unreached(*_place(each), why) for each, why in zip(missed, reasons, strict=True)
            ],
            reached=[
                records.Branch(*_place(branch))
                for source in sources
                for branch in branches(source.body)
                if branch in reached
            ],
        )

    def _failures(self, outcomes: Outcomes, part: Callable[[Verdict], Verdict]) -> list[records.Failure]:
        """The failures among one `part` of each verdict."""
        outcomes = replace(outcomes, verdicts=[verdict and part(verdict) for verdict in outcomes.verdicts])

        def trial(wanted: Sequence[Row]) -> dict[Row, Verdict | None]:
            known = self._known(outcomes, wanted)
            tried = self._trial([row for row in wanted if row not in known])
            return known | {row: verdict and part(verdict) for row, verdict in tried.items()}

        keys, failures = [set(map(key_of, verdict or ())) for verdict in outcomes.verdicts], []
        for cause in causes([verdict for verdict in outcomes.verdicts if verdict], self._findings.lines.text):
            hit = np.array([cause.key in found for found in keys], bool)[outcomes.numbers]
            failures.append(
                self._failure(cause, self._rows[hit], self._rows[outcomes.has_verdict & ~hit], trial)
            )
        return sorted(failures, key=records.importance)

    @cached_property
    def _rows(self) -> Rows:
        return self._batch.rows[self._batch.accepted]

    def _failure(self, cause: Cause, failing: Rows, passing: Rows, trial: Trial) -> records.Failure:
        doubtful = self._findings.doubtful_values(cause.first)
        doubts = sum((failing[:, index] == choice for index, choice in doubtful), np.zeros(len(failing), int))
        row = simplest(self._grid, failing[doubts == doubts.min()])
        verdict = trial([row])[row]
        assert verdict
        if broken := [value for value, rows in self._broken.items() if row in rows]:
            return self._findings.failure(cause, Trigger(row, verdict, (broken[0][0],)), len(failing), broken)
        is_smallest = self._coverage == "exhaustive"
        trigger = shrink(self._grid, cause, row, verdict, trial, passing, is_smallest, avoided=doubtful)
        invented = [
            (index, choice)
            for index, choice in doubtful
            if index in trigger.matters and trigger.row[index] == choice
        ]
        return self._findings.failure(cause, trigger, len(failing), invented)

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
        """Compiles rows that the plan need not have."""
        new = [row for row in dict.fromkeys(wanted) if row not in self._tried]
        self._tried |= dict.fromkeys(new)
        if len(rows := self._plan.permitted(rows_of(new, len(self._grid.axes)))):
            batch = self._resolver.batch(self._grid, rows)
            if len(batch.accepted):
                outcomes = self._resolver.resolve(batch)
                for row, number in zip(rows[batch.accepted].tolist(), outcomes.numbers, strict=True):
                    self._tried[tuple(row)] = outcomes.verdicts[number]
        return {row: self._tried[row] for row in wanted}


def _place(branch: Branch) -> tuple[str, int, str]:
    return tidy(branch.path), branch.directive.line, as_typed(str(branch.directive))
