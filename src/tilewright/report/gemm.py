"""The results of GEMM tuning, as text, JSON and CSV."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.core.units import significant
from tilewright.report.trials import search_facts, search_line, write_table
from tilewright.tuning.records import Result, Trial

_LEADING = "case_id,task_duration(us),device_id,operation,description,m,n,k,A,B,C".split(",")  # noqa: SIM905
_DURATION = _LEADING[1]
TOP = 10


@dataclass(frozen=True)
class Cases:
    """One problem's trials, numbered from `first_id`."""

    sizes: tuple[int, int, int]
    operands: Sequence[str]
    device_id: int
    first_id: int
    trials: Sequence[Trial] = ()
    group_count: int | None = None

    @property
    def groups(self) -> dict[str, int]:
        return {} if self.group_count is None else {"group_count": self.group_count}

    def row(self, place: int) -> dict[str, Any]:
        trial = self.trials[place]
        time = trial.time and round(trial.time * 1e6, 3)
        cells = self.first_id + place, time, self.device_id, "Gemm", trial.design, *self.sizes, *self.operands
        ending = {**self.groups, "status": trial.status, "detail": trial.detail}
        return dict(zip(_LEADING, cells, strict=True)) | ending

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [self.row(place) for place in range(len(self.trials))]

    def block(self, place: int) -> str:
        cells = {name: cell for name, cell in self.row(place).items() if cell not in (None, "")}
        return "".join(f"{name:>18} : {cell}\n" for name, cell in cells.items())

    def __str__(self) -> str:
        (m, n, k), (a, b, c) = self.sizes, self.operands
        return f"m={m} n={n} k={k}, A {a}, B {b}, C {c}" + f", group_count={self.group_count}" * bool(
            self.groups
        )


def write_csv(path: Path, problems: Sequence[Cases]) -> None:
    columns = [*_LEADING, *["group_count"] * any(cases.groups for cases in problems), "status", "detail"]
    write_table(path, columns, (map(row.get, columns) for cases in problems for row in cases.rows))


def census(generated: int, pruned: Mapping[str, int], runnable: int) -> str:
    """What became of a space's cases: a line, and one for each reason to prune."""
    filtered = generated - runnable - sum(pruned.values())
    counts = [f"{generated:,} generated", *[f"{filtered:,} filtered out"] * bool(filtered)]
    counts += [f"{sum(pruned.values()):,} pruned", f"{runnable:,} can run"]
    reasons = (f"{count:>10,} pruned: {reason}" for reason, count in Counter(pruned).most_common())
    return "\n".join([f"Cases      {', '.join(counts)}", *reasons])


@dataclass(frozen=True)
class GemmSummary:
    cases: Cases
    operations: int
    hardware: str
    generated: int
    pruned: Mapping[str, int]
    runnable: int
    search: Result
    description: str
    """Of the operator, which like the peer was timed after the search."""
    time_us: float
    peer: str | None
    peer_time_us: float | None

    @property
    def top(self) -> list[dict[str, Any]]:
        return sorted(
            (row for row in self.cases.rows if row["status"] == "ok"), key=lambda row: row[_DURATION]
        )[:TOP]

    def _gflops(self, time_us: float) -> float:
        return self.operations / time_us / 1e3

    def to_json(self) -> dict[str, Any]:
        return {
            **dict(zip("mnkABC", (*self.cases.sizes, *self.cases.operands), strict=True)),
            **self.cases.groups,
            "generated": self.generated,
            "pruned": dict(self.pruned),
            "runnable": self.runnable,
            **search_facts(self.search),
            "top": self.top,
            "description": self.description,
            "time_us": self.time_us,
            "gflops": self._gflops(self.time_us),
            "peer": self.peer,
            "peer_time_us": self.peer_time_us,
            "speedup": self.peer_time_us and self.peer_time_us / self.time_us,
        }

    def to_text(self) -> str:
        def line(label: object, time_us: float, name: object) -> str:
            speedup = f"{self.peer_time_us / time_us:.2f}x" if self.peer_time_us else "-"
            return (
                f"{label:>7}  {time_us:17.3f}  {significant(self._gflops(time_us)):>8}  {speedup:>7}  {name}"
            )

        chosen = next(row["case_id"] for row in self.cases.rows if row["description"] == self.description)
        peer = "Vendor     none was timed (cuBLAS comes with the extra [peers])"
        return "\n".join(
            [
                f"Problem    {self.cases}",
                f"Device     {self.hardware}",
                census(self.generated, self.pruned, self.runnable),
                "Search     "
                f"{search_line(search_facts(self.search), 'by heuristic, with no budget for a trial')}",
                "",
                f"Top {len(self.top)}:",
                f"case_id  {_DURATION}   GFLOP/s  vs peer  description",
                *(line(row["case_id"], row[_DURATION], row["description"]) for row in self.top),
                "",
                f"Case {chosen} was chosen. Timed again, in turn:",
                line("chosen", self.time_us, self.description),
                line("vendor", self.peer_time_us, self.peer) if self.peer_time_us else peer,
            ]
        )
