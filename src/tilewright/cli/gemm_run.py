"""The work of `tilewright gemm`, a problem at a time."""

import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilewright.baselines.gemm import compare
from tilewright.cli.progress import showing_progress
from tilewright.core.errors import Error
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.kinds import operator_of
from tilewright.gemm.space.catalogue import Catalogue
from tilewright.gemm.summary import summarize
from tilewright.gemm.tuning import tune_among
from tilewright.report.gemm import Cases, GemmSummary
from tilewright.report.section import Section
from tilewright.runtime.device import Device
from tilewright.runtime.registry import parse_name
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.settings import Settings


@dataclass
class Run:
    device: Device
    verbose: bool
    save: Path | None
    export: Path | None
    least: int | None
    """The smallest m, if the problems are the buckets of a range."""
    buckets: list[Bucket] = field(default_factory=list)
    measured: list[Cases] = field(default_factory=list)
    """Every problem so far, the last as it stands."""

    sections: list[Section] = field(default_factory=list)

    def tune(self, catalogue: Catalogue, settings: Settings, last: bool) -> GemmSummary:
        problem, info = catalogue.problem, self.device.info
        first_id = 1 + sum(len(cases.trials) for cases in self.measured)
        operands = [*map(str, problem.operands)]
        sizes, groups = (problem.m, problem.n, problem.k), problem.groups if problem.grouped else None
        self.measured.append(Cases(sizes, operands, parse_name(info.name)[1], first_id, (), groups))
        title = f"Warming up and tuning {problem} on {info}"
        with showing_progress(title, settings.budget, len(catalogue.cases)) as show:

            def progress(result: Result) -> None:
                self._note(result.trials)
                show(result)

            op = tune_among(
                [catalogue], self.device, replace(settings, progress=progress, started=time.monotonic())
            )
        assert op.tuning is not None
        self.measured[-1] = replace(self.measured[-1], trials=op.tuning.trials)
        if self.save or self.export:
            self.buckets += op._buckets
        if last and self.save:
            operator_of(self.buckets, self.least).save(self.save)
        if last and self.export:
            operator_of(self.buckets, self.least).export(self.export)
        try:
            comparison = compare(op)
        except (Error, MemoryError) as error:
            # Were the fault the operator's, it would show again here.
            comparison = compare(op, with_peers=False)
            print(f"the vendor library was not timed: {str(error) or 'out of memory'}", file=sys.stderr)
        if op.tuning.best is None:
            self._note((*op.tuning.trials, Trial({}, "ok", comparison.seconds, design=op.description)))
        peer, peer_seconds = comparison.best_peer or (None, None)
        timed = replace(
            summarize(op), seconds=comparison.seconds, peer=peer or "", peer_seconds=peer_seconds or 0.0
        )
        self.sections.append(Section(op.tuning, timed))
        return GemmSummary(
            self.measured[-1],
            problem.flops,
            str(info),
            catalogue.generated,
            catalogue.pruned,
            len(catalogue.cases),
            op.tuning,
            op.description,
            comparison.seconds * 1e6,
            peer,
            peer_seconds and peer_seconds * 1e6,
        )

    def _note(self, trials: tuple[Trial, ...]) -> None:
        """The last of them has just ended."""
        cases = self.measured[-1] = replace(self.measured[-1], trials=trials)
        if self.verbose:
            print(cases.block(len(trials) - 1), file=sys.stderr, flush=True)
