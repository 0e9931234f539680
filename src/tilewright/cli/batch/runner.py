"""The loop of every tuning command: tune each problem, print its result, and write the outputs."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewright.cli.batch.outputs import Outputs
from tilewright.core.errors import Error, InputError, TuningError
from tilewright.report import search
from tilewright.report.outcome import Outcome, Record
from tilewright.report.trials import NO_TIME, search_facts, search_line
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.batch import search_many
from tilewright.tuning.cluster.connection import Cluster
from tilewright.tuning.records import Result
from tilewright.tuning.settings import Settings
from tilewright.tuning.task import Task


class Job(NamedTuple):
    """One problem of a command."""

    name: str
    tune: Callable[[], Outcome]
    """Tunes it on this machine, saves the operator, and times it."""
    search: tuple[Callable[[], Task], Settings] | None = None
    """The search alone. With it, each of a cluster's devices can take a different job."""


def run(
    jobs: Sequence[Job],
    outputs: Outputs,
    as_document: Callable[[list[Record]], Record],
    target: tuple[Cluster | None, DeviceInfo, bool] | None = None,
    plural: str | None = None,
) -> None:
    """Runs the jobs in order. Whatever has finished is printed and written, however the run ends.

    Args:
        as_document: Makes what `--json` prints from the records of the finished jobs.
        target: For jobs that have a `search`: the cluster, if any, the device to tune for, and whether this
            machine has its model. If it has not, no operator is built and no peer is timed.
        plural: What a batch consists of, such as `matrices`. In a batch, a job that fails does not stop
            the rest; with None, its error is raised as it is.
    """
    outcomes: list[Outcome] = []
    failures: list[Error] = []
    results, is_local = _tune_here(jobs), True
    if target:
        cluster, device, is_local = target
        if cluster and not is_local:
            results = iter(_search_on_cluster(jobs, cluster, device))
        elif cluster and len(jobs) > 1:
            _search_on_cluster(jobs, cluster, device)
    try:
        for job, outcome in zip(jobs, results, strict=False):
            if isinstance(outcome, Error):
                if plural is None:
                    raise outcome
                print(f"tilewright: {job.name}: {outcome}", file=sys.stderr)
                failures.append(outcome)
                continue
            if not outputs.as_json:
                print(f"\n{outcome.text}" if outcomes else outcome.text, flush=True)
            outcomes.append(outcome)
    finally:
        if outputs.as_json and (outcomes or plural):
            records = [outcome.record for outcome in outcomes]
            print(json.dumps(as_document(records) if is_local else {"results": records}), flush=True)
        outputs.write([outcome.section for outcome in outcomes])
    if not is_local:
        print(
            "To use these results on a machine that has the device, run `tilewright cache export`",
            file=sys.stderr,
        )
    if left := len(jobs) - len(outcomes):
        kind = InputError if any(isinstance(each, InputError) for each in failures) else TuningError
        advice = "; run again to resume" if left > len(failures) else ""
        raise kind(f"{left} of {len(jobs)} {plural} were not tuned{advice}")


def _tune_here(jobs: Sequence[Job]) -> Iterator[Outcome | Error]:
    """Ends early after Ctrl-C. A job that a cluster has searched finds its trials in the store."""
    for job in jobs:
        try:
            outcome = job.tune()
        except (InputError, TuningError) as error:
            # The traceback would keep the failed problem's arrays in memory.
            yield error.with_traceback(None)
            continue
        yield outcome
        if outcome.section.result.interrupted:
            return


def _search_on_cluster(jobs: Sequence[Job], cluster: Cluster, device: DeviceInfo) -> list[Outcome | Error]:
    """Fills the trial store, with a line of progress for each job."""
    outcomes: dict[int, Outcome | Error] = {}

    def ended(index: int, result: Result | Error) -> None:
        if isinstance(result, Result):
            outcomes[index] = search.outcome(result)
            line = f"{result.title}: {search_line(search_facts(result), NO_TIME)}"
        else:
            outcomes[index], line = result, str(result)
        print(f"{len(outcomes)} of {len(jobs)}  {line}", file=sys.stderr, flush=True)
        if isinstance(result, Result) and result.interrupted:
            raise KeyboardInterrupt

    print(f"Tuning on the cluster's {device.identity}", file=sys.stderr, flush=True)
    search_many(cluster, device, [job.search for job in jobs if job.search], ended)
    return [outcomes[index] for index in range(len(jobs))]
