"""One file with one compiler: its plan, its verdicts, and their report."""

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
from tilewright.variants.preprocessor.expressions import TooTangled
from tilewright.variants.preprocessor.source import Branch, Conditional, Node, branches
from tilewright.variants.preprocessor.tokens import as_source, as_typed, tokenize
from tilewright.variants.shrinking import Row, Trigger, shrink, simplest
from tilewright.variants.verdicts.batch import Batch
from tilewright.variants.verdicts.resolver import Judge, Outcomes

MAX_FOLLOWERS = 20


class AllRejected(FileError):
    """By `#error`."""


class Examination:
    def __init__(self, judge: Judge) -> None:
        settings = judge.settings
        self._judge = judge
        self._plan = VariantPlan(
            judge.path,
            judge.surroundings,
            settings.grid,
            settings.rules,
            vary=not settings.exact,
            has_unseen_files=not judge.shares_verdicts,
        )
        self._grid = self._plan.grid
        self._coverage, self._batch = self._within_cap()
        self._tried: dict[Row, Verdict | None] = {}
        self._line_of = cache(self._source_line)

    def _within_cap(self) -> tuple[records.Coverage, Batch]:
        cap = self._judge.cap
        for coverage, rows in self._plan.selections():
            if not len(rows):
                raise FileError("the rules allow no variant of it")
            with suppress(TooTangled):
                batch = self._judge.batch(self._grid, rows, cap if coverage == "exhaustive" else None)
                if not len(batch.accepted):
                    raise AllRejected(f"every variant is rejected, as by {batch.expansion.last_error}")
                if coverage != "exhaustive" or batch.compilations <= cap or len(rows) == 1:
                    return coverage, batch
        raise FileError("its conditions are too tangled to follow; fix some of its macros with -D")

    def report(self, compiles: bool) -> records.FileReport:
        batch, axes = self._batch, self._grid.axes
        outcomes = (
            self._judge.judge(batch) if compiles else Outcomes([()], np.zeros(len(batch.accepted), np.intp))
        )
        failures = sorted(self._failures(outcomes), key=lambda failure: (failure.file, failure.line or 0))
        judged = outcomes.judged
        wholes, whole_of = batch.wholes
        accepted = batch.expansion.everyone & ~batch.expansion.rejected
        reached = {branch for branch, variants in batch.expansion.reached.items() if variants & accepted}
        sources = batch.expansion.sources.values()
        return records.FileReport(
            file=tidy(self._judge.path),
            compiler=self._judge.description.label,
            macros={axis.name: list(axis.labels) for axis in axes if not axis.profiles},
            profiles=[str(label) for axis in axes if axis.profiles for label in axis.labels],
            rule_macros=self._plan.rule_macros,
            combinations=self._grid.combinations,
            coverage=self._coverage,
            variants=len(batch.rows),
            rejected=len(batch.rows) - len(batch.accepted),
            abandoned=int(np.count_nonzero(~judged)),
            compiled=len({wholes[whole].text for whole in np.unique(whole_of[judged]).tolist()}),
            runs=self._judge.runs if compiles else batch.compilations,
            failures=failures,
            unreached=[_record(branch) for source in sources for branch in _unreached(source.body, reached)],
            reached=[
                _record(branch) for source in sources for branch in branches(source.body) if branch in reached
            ],
        )

    def _failures(self, outcomes: Outcomes) -> Iterator[records.Failure]:
        rows = self._batch.rows[self._batch.accepted]
        judged = outcomes.judged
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

            spared, is_smallest = rows[judged & ~hit], self._coverage == "exhaustive"
            trigger = shrink(self._grid, cause, row, verdict, trial, spared, is_smallest)
            yield self._failure(cause, trigger, int(hit.sum()))

    @cached_property
    def _places(self) -> dict[bytes, int]:
        """Of each planned row among the accepted ones, or -1."""
        places = np.full(len(self._batch.rows), -1)
        places[self._batch.accepted] = np.arange(len(self._batch.accepted))
        return dict(zip(map(bytes, self._batch.rows), places.tolist(), strict=True))

    def _known(self, outcomes: Outcomes, rows: Sequence[Row]) -> dict[Row, Verdict | None]:
        places = {row: self._places.get(np.array(row, np.int32).tobytes()) for row in rows}
        return {
            row: outcomes.verdicts[outcomes.numbers[place]] if place >= 0 else None
            for row, place in places.items()
            if place is not None
        }

    def _trial(self, wanted: Sequence[Row]) -> dict[Row, Verdict | None]:
        """For rows that are not in the plan."""
        new = [row for row in dict.fromkeys(wanted) if row not in self._tried]
        self._tried |= dict.fromkeys(new)
        if len(rows := self._plan.permitted(rows_of(new, len(self._grid.axes)))):
            batch = self._judge.batch(self._grid, rows)
            if len(batch.accepted):
                outcomes = self._judge.judge(batch)
                for row, number in zip(rows[batch.accepted].tolist(), outcomes.numbers, strict=True):
                    self._tried[tuple(row)] = outcomes.verdicts[number]
        return {row: self._tried[row] for row in wanted}

    def _failure(self, cause: Cause, trigger: Trigger, count: int) -> records.Failure:
        said, path = cause.lead(trigger.verdict), tidy(self._judge.path)
        assert said is not None
        chosen = [
            (self._grid.axes[place], self._grid.axes[place].labels[trigger.row[place]])
            for place in trigger.matters
        ]
        return records.Failure(
            file=said.path or path,
            line=said.line,
            message=said.message,
            macros={axis.name: label for axis, label in chosen if label is not None and not axis.profiles},
            count=count,
            kind=said.kind,
            profile=next((label for axis, label in chosen if axis.profiles), None),
            unset=[axis.name for axis, label in chosen if label is None],
            compiler=self._judge.description.label,
            command=self._command(trigger.row, said),
            source=self._line_of(said).strip().encode("latin-1").decode(errors="replace")[:200],
            hint=self._hint(said),
            also=[
                f"{more.path or path}{f':{more.line}' if more.line else ''}: {more.message}"
                for more in cause.followers[:MAX_FOLLOWERS]
            ],
        )

    def _command(self, row: Row, said: Diagnostic) -> str:
        """Profiles set dozens of macros, so those that the file cannot come to are left out."""
        definitions, expansion = self._grid.definitions(row), self._batch.expansion
        words = {word for source in expansion.sources.values() for word in source.words}
        bodies = {as_source(name_of(head)): tokenize(as_source(text)) for head, text in definitions}
        while more := {word for name in words & bodies.keys() for word in bodies[name]} - words:
            words |= more
        if said.line and "##" not in words and not expansion.irregular:
            definitions = tuple(each for each in definitions if as_source(name_of(each[0])) in words)
        return shlex.join(self._judge.compiler.command(self._judge.job(definitions)))

    @cached_property
    def _lines(self) -> dict[str | None, list[str]]:
        """Of the files whose lines the compiler numbers as they lie."""
        sources = self._batch.expansion.sources.items()
        return {tidy(path): source.lines for path, source in sources if not source.is_renumbered}

    def _source_line(self, said: Diagnostic) -> str:
        return "".join(self._lines.get(said.path, [])[(said.line or 1) - 1 : said.line or 0])

    def _hint(self, said: Diagnostic) -> str | None:
        name = messages.undeclared(said)
        if not messages.looks_like_macro(name) or name in self._batch.expansion.table:
            return None
        line = self._line_of(said)
        if call := re.search(rf"\b{name}\s*\(((?:[^()]|\([^()]*\))*)\)", line):
            count = re.sub(r"\([^()]*\)", "", call[1]).count(",") + bool(call[1].strip())
            parameters = [chr(ord("a") + place) for place in range(min(count, 26))]
            return f'"{name}({",".join(parameters)})" = "({"+".join(parameters) or 0})"'
        is_type = "type name" in said.message or re.search(rf"\b{name}(\s+[A-Za-z_]|\s*\*\s*\))", line)
        width = "".join(re.findall(r"(?<=\D)[2348]$", name or ""))
        return f'{name} = "float{width}"' if is_type else f"{name} = 1"


def _record(branch: Branch) -> records.Branch:
    return records.Branch(tidy(branch.path), branch.directive.line, as_typed(str(branch.directive)))


def _unreached(body: list[Node], reached: set[Branch]) -> Iterator[Branch]:
    """The outermost ones. No variant that compiles is meant to reach an `#error`."""
    for branch in (branch for node in body if isinstance(node, Conditional) for branch in node.branches):
        if branch in reached:
            yield from _unreached(branch.body, reached)
        elif not branch.rejects:
            yield branch
