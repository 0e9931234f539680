"""The outcome of a tuned dense product, and the table of its cases."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tilewright.core.units import significant
from tilewright.report.outcome import Outcome, Record, labelled, timing_facts
from tilewright.report.ratios import UNSUPPORTED
from tilewright.report.section import Section
from tilewright.report.trials import BY_HEURISTIC, search_facts, search_line, write_table
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.settings import Progress

_DURATION = "task_duration(us)"
_TOP = 10


class CaseTable:
    """A row for each case that ran, in msTuner's columns, numbered through all the problems of a run."""

    def __init__(self, device_id: int, echo: bool = False) -> None:
        """With `echo`, each case is shown on standard error as it ends."""
        self._device_id, self._echo = device_id, echo
        self._earlier_rows: list[Record] = []
        self.problem: Record = {}
        """The current problem's columns: m, n, k, A, B, C and perhaps group_count."""
        self.trials: Sequence[Trial] = ()
        """The current problem's."""

    def follow(self, problem: Record, progress: Progress) -> Progress:
        """Starts the next problem. Its search is to call the result, which calls `progress` in turn."""
        self._earlier_rows, self.problem, self.trials = self.rows, problem, ()

        def update(result: Result) -> None:
            self.case_ended(result.trials)
            progress(result)

        return update

    def case_ended(self, trials: Sequence[Trial]) -> None:
        self.trials = trials
        if self._echo:
            cells = self._row(len(trials) - 1).items()
            block = "".join(f"{name:>18} : {cell}\n" for name, cell in cells if cell not in (None, ""))
            print(block, file=sys.stderr, flush=True)

    @property
    def current_rows(self) -> list[Record]:
        return [self._row(index) for index in range(len(self.trials))]

    @property
    def rows(self) -> list[Record]:
        return self._earlier_rows + self.current_rows

    def write_csv(self, path: Path) -> None:
        # Only a grouped problem's rows have every column.
        columns = max((list(row) for row in self.rows), key=len)
        write_table(path, columns, (map(row.get, columns) for row in self.rows))

    def _row(self, index: int) -> Record:
        trial = self.trials[index]
        return {
            "case_id": len(self._earlier_rows) + index + 1,
            _DURATION: trial.time and round(trial.time * 1e6, 3),
            "device_id": self._device_id,
            "operation": "Gemm",
            "description": trial.design,
            **self.problem,
            "status": trial.status,
            "detail": trial.detail,
        }


def census(counts: Record) -> str:
    """What became of a space's cases: a line, and one for each reason to prune."""
    pruned = Counter[str](counts["pruned"])
    parts = [f"{counts['generated']:,} generated"]
    if filtered := counts["generated"] - counts["runnable"] - pruned.total():
        parts.append(f"{filtered:,} filtered out")
    parts += [f"{pruned.total():,} pruned", f"{counts['runnable']:,} can run"]
    reasons = (f"{'':12}{count:,} pruned: {reason}" for reason, count in pruned.most_common())
    return "\n".join([f"Cases       {', '.join(parts)}", *reasons])


def outcome(section: Section, table: CaseTable, counts: Record, hardware: str) -> Outcome:
    """Of the table's current problem, whose rows this completes."""
    result, summary = section.result, section.summary
    table.trials = result.trials
    if result.best is None:
        # The heuristic's case ran in no trial, and gets a row from its time after the search.
        table.case_ended([*result.trials, Trial({}, "ok", summary.seconds, design=summary.design)])
    rows = table.current_rows
    top = sorted((row for row in rows if row["status"] == "ok"), key=lambda row: row[_DURATION])[:_TOP]
    record = table.problem | counts | search_facts(result)
    record |= {"top": top, "description": summary.design} | timing_facts(section)
    peer_time_us = record["peer_time_us"]

    def line(label: object, time_us: float, name: str) -> str:
        gflops = significant(summary.flops / time_us / 1e3)
        speedup = f"{peer_time_us / time_us:.2f}x" if peer_time_us and section.speedup else "-"
        return f"{label:>8}  {time_us:17.3f}  {gflops:>8}  {speedup:>8}  {name}"

    problem = "m={m} n={n} k={k}, A {A}, B {B}, C {C}".format_map(record)
    if "group_count" in record:
        problem += f", group_count={record['group_count']}"
    chosen = next(row["case_id"] for row in rows if row["description"] == summary.design)
    no_baseline = "Baseline    none was timed; for cuBLAS, install Tilewright's extra [peers]"
    lines = [
        labelled([("Problem", problem), ("Device", hardware)]),
        census(counts),
        labelled([("Tuning", search_line(record, BY_HEURISTIC))]),
        f"\nTop {len(top)}, fastest first:",
        f" case_id  {_DURATION}   GFLOP/s  speed-up  description",
        *(line(row["case_id"], row[_DURATION], row["description"]) for row in top),
        f"\nCase {chosen} was chosen, and timed again after the search:",
        line("chosen", record["time_us"], summary.design),
        line("baseline", peer_time_us, summary.peer) if peer_time_us else no_baseline,
    ]
    if peer_time_us:
        lines.append(labelled([("Speed-up", str(section.speedup or f"unknown: {UNSUPPORTED}"))]))
    return Outcome(record, "\n".join(lines), section)
