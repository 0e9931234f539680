"""One tuned problem on a page."""

from dataclasses import dataclass, field
from functools import cached_property

from tilewright.report import ratios
from tilewright.report.ratios import Ratio
from tilewright.report.summary import KernelSummary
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
    def speedup(self) -> Ratio | None:
        """Over the baseline."""
        summary = self.summary
        return ratios.supported(summary.peer_seconds, summary.seconds, summary.peer_spread, summary.disturbed)

    @property
    def gain(self) -> Ratio | None:
        return ratios.gain(self.chosen, self.result.trials)
