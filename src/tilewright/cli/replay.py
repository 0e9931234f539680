"""`tilewright replay`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.core.errors import TuningError


def replay(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A Kernel Tuner cache or a T4 results file: .json or .json.gz."),
    ],
    trials: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many configurations the search may try.")
    ] = 100,
    seed: options.Seed = 0,
    strategy: Annotated[
        str, typer.Option(metavar="NAME", help="Search strategy: model, local, random or exhaustive.")
    ] = "model",
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.json", help="Write every trial in T4, the Open Autotuning Results Schema."
        ),
    ] = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Test a search strategy on recorded timings.

    No kernel runs: each trial looks its time up in FILE. The strategy sees only the times of the
    configurations that it tries, and its result is compared with the best in the file.
    """
    from tilewright.cli.batch.outputs import Outputs
    from tilewright.core.units import counted, duration
    from tilewright.report.section import Section
    from tilewright.report.trials import search_facts, search_line
    from tilewright.runtime.files import check_outputs
    from tilewright.tuning import replay as replaying
    from tilewright.tuning.replay.recorded import read_recording
    from tilewright.tuning.settings import Settings
    from tilewright.tuning.space import config_key, config_text

    settings = Settings(math.inf, trials, seed, strategy)
    outputs = Outputs(as_json, t4=output, report=report)
    check_outputs([file], outputs.files, "FILE, --output and --report")
    recording = read_recording(file)
    result = replaying.replay(recording, replaying.space_of(recording), settings)
    outputs.write([Section(result)])
    best = result.best
    if as_json:
        found = best and {"config": best.config, "time": recording.entries[config_key(best.config)].time}
        print(json.dumps({"best": found, "trials": len(result.trials)}))
    if best is None or best.time is None:
        raise TuningError(f"every configuration failed in {counted(len(result.trials), 'trial')}; allow more")
    if not as_json:
        optimum = min(entry.trial.time or math.inf for entry in recording.entries.values())
        print(
            f"Space   {recording.title}, {counted(len(recording.entries), 'configuration')}",
            f"Search  {strategy} strategy, {search_line(search_facts(result), '')}",
            f"Best    {config_text(best.config)}",
            f"Time    {duration(best.time)}, {optimum / best.time:.1%} as fast as the best in the file",
            sep="\n",
        )
