"""One tuned problem on a page."""

from dataclasses import dataclass, field
from functools import cached_property

from tilewright.report.summary import KernelSummary
from tilewright.report.values import score_of
from tilewright.tuning.records import Result, Trial, ranked


@dataclass(frozen=True)
class Section:
    result: Result
    summary: KernelSummary = field(default_factory=KernelSummary)

    @property
    def title(self) -> str:
        return self.summary.title or self.result.title or "A search"

    @property
    def hardware(self) -> str:
        return self.result.device or self.summary.hardware

    @cached_property
    def chosen(self) -> Trial | None:
        """The best trial of the summary's design, since only its time matches the summary's source."""
        best = self.result.best
        trials = sorted(ranked(self.result.trials), key=lambda trial: not best or trial.config != best.config)
        return next((trial for trial in trials if self.summary.design in ("", trial.design)), None)

    @property
    def seconds(self) -> float:
        """The time per call; 0 if it was never timed."""
        return self.summary.seconds or (self.chosen and self.chosen.time) or 0.0

    @property
    def gflops(self) -> float:
        return self.seconds and self.summary.flops / self.seconds / 1e9

    @property
    def speedup(self) -> float:
        """Over the peer; 0 if none was timed."""
        return self.summary.seconds and self.summary.peer_seconds / self.summary.seconds

    @property
    def gain(self) -> float:
        """Over the first trial that passed; 0 if there is no other."""
        scores = list(filter(None, map(score_of, self.result.trials)))
        best = score_of(self.chosen) if self.chosen and len(scores) > 1 else 0.0
        return best and scores[0] / best
