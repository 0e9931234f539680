"""A search's trials in T4, the open format that autotuners share their results in."""

import json
import os
from typing import Any

from tilewright.runtime.files import write_file
from tilewright.tuning.records import Result, Trial
from tilewright.tuning.replay.recorded import INVALIDITIES


def write_t4(path: str | os.PathLike[str], result: Result) -> None:
    document = {
        "schema_version": "1.0.0",
        "metadata": {"timeunit": "milliseconds", "kernel_name": result.title, "device_name": result.device},
        "results": list(map(_result, result.trials)),
    }
    write_file(path, json.dumps(document, indent=1) + "\n")


def _result(trial: Trial) -> dict[str, Any]:
    times = {"time": trial.time, "score": trial.score}
    measurements = [
        {"name": name, "value": seconds * 1e3, "unit": "ms"}
        for name, seconds in times.items()
        if seconds is not None
    ]
    return {
        "configuration": trial.config,
        "times": {"runtimes": [] if trial.time is None else [trial.time * 1e3]},
        "invalidity": INVALIDITIES[trial.status],
        "correctness": int(trial.status == "ok"),
        # As in Kernel Tuner's files, a failure has a text for its time.
        "measurements": measurements or [{"name": "time", "value": trial.status, "unit": ""}],
        "objectives": ["time"],
    }
