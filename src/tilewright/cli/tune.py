"""`tilewright tune`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError


def tune(
    job: Annotated[
        Path, typer.Argument(metavar="JOB.toml", help="Your kernel, its space and its arguments.")
    ],
    device: Annotated[str | None, typer.Option(help="Default: the first of the kernel's language.")] = None,
    budget: Annotated[
        float | None, typer.Option(help="Seconds for tuning. Default: the job's, or 60.")
    ] = None,
    trials: options.Trials = None,
    seed: Annotated[int | None, typer.Option(help="Seed of the search.")] = None,
    strategy: Annotated[str | None, typer.Option(help="model, local, random or exhaustive.")] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds for one run. Default: the job's, or 10.")
    ] = None,
    cache: Annotated[str | None, typer.Option(help="warm, or cold to time out of the caches.")] = None,
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    output: Annotated[Path | None, typer.Option(help="Write every trial here, as CSV.")] = None,
    t4: options.T4 = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Tune a C, C++, CUDA or OpenCL kernel of your own."""
    from tilewright.cli.batch.outputs import Outputs
    from tilewright.cli.batch.progress import showing_progress
    from tilewright.cli.batch.runner import Job, run
    from tilewright.custom import tuning
    from tilewright.custom.job import read_jobs
    from tilewright.report.outcome import Outcome
    from tilewright.report.search import outcome
    from tilewright.report.trials import write_csv
    from tilewright.runtime.files import check_outputs
    from tilewright.tuning.settings import Settings

    sizes, outputs = read_jobs(job), Outputs(as_json, t4, report, output)
    inputs = [*sizes[0].files, *sizes[0].headers_among(outputs.files), Path(cluster) if cluster else None]
    if (output or t4) and len(sizes) > 1:
        raise InputError("--output and --t4 take one search, and the job has several sizes; use --report")
    check_outputs(inputs, outputs.files, "the job's files and headers, --output, --t4 and --report")
    given: dict[str, Any] = {
        "device": device,
        "budget": budget,
        "trials": trials,
        "seed": seed,
        "strategy": strategy,
        "timeout": timeout,
        "cache": cache,
        "devices": options.device_list(devices),
        "cluster": cluster,
    }

    def search(number: int) -> Outcome:
        read = sizes[number]
        chosen = read.options | {name: value for name, value in given.items() if value is not None}
        chosen["budget"] = seconds = Settings(chosen.get("budget", tuning.BUDGET)).budget / len(sizes)
        with showing_progress(f"Tuning {read.kernel.entry}", seconds) as progress:
            result = tuning.tune(
                read.kernel, read.space, read.args, read.expected, progress=progress, **chosen
            )
        if output:
            write_csv(output, result, "")
        return outcome(result, result._summary, result.verification)

    jobs = [Job(read.kernel.entry, partial(search, number)) for number, read in enumerate(sizes)]
    run(jobs, outputs, as_document=lambda records: records[0] if len(sizes) == 1 else {"results": records})
