"""What `--cluster` does for a command that tunes several problems, or for a device that is not here."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from tilewright.core.errors import Error, TuningError
from tilewright.report import custom
from tilewright.report.html import Section, write_page
from tilewright.report.summary import KernelSummary
from tilewright.report.t4 import write_t4
from tilewright.report.trials import search_facts, search_line
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.batch import Job, search_many
from tilewright.tuning.cluster.connection import Cluster
from tilewright.tuning.records import Result


def search_all(cluster: Cluster, info: DeviceInfo, jobs: Sequence[Job]) -> list[Result | Error]:
    """Fills the store, with a line of progress for each."""
    outcomes: dict[int, Result | Error] = {}

    def ended(place: int, outcome: Result | Error) -> None:
        outcomes[place] = outcome
        words = str(outcome)
        if isinstance(outcome, Result):
            words = f"{outcome.title}: {search_line(search_facts(outcome), 'no time for one')}"
        print(f"{len(outcomes)} of {len(jobs)}  {words}", file=sys.stderr, flush=True)
        if isinstance(outcome, Result) and outcome.interrupted:
            raise KeyboardInterrupt

    print(f"Tuning on the cluster's {info.identity}", file=sys.stderr, flush=True)
    search_many(cluster, info, jobs, ended)
    return [outcomes[place] for place in range(len(jobs))]


def show(outcomes: Sequence[Result | Error], as_json: bool, report: Path | None, t4: Path | None) -> None:
    """For a device that this machine lacks: no operator is built, and no peer is timed."""
    results = [each for each in outcomes if isinstance(each, Result)]
    records = list(map(custom.summary, results))
    print(json.dumps({"results": records}) if as_json else "\n\n".join(map(custom.as_text, records, results)))
    if report and results:
        write_page(report, [Section(result, KernelSummary()) for result in results])
    if t4 and results:
        write_t4(t4, results[0])
    print("`tilewright cache export` carries these results to a machine that has the device", file=sys.stderr)
    if failed := len(outcomes) - len(results):
        raise TuningError(f"{failed} of {len(outcomes)} problems were not tuned")
