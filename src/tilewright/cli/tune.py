"""`tilewright tune`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError


def tune(
    job: Annotated[
        Path,
        typer.Argument(
            metavar="JOB.toml", help="A job file, which gives the kernel's source, parameters and arguments."
        ),
    ],
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="cpu, cuda[:N] or opencl[:N]. Default: the first device for the kernel's language.",
        ),
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Time for tuning. Default: 60.")
    ] = None,
    trials: options.Trials = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Random seed for the search.")] = None,
    strategy: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Search strategy: model (the default), local, random or exhaustive."
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Time limit for one run of the kernel. Default: 10."),
    ] = None,
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="warm|cold",
            help="cold evicts the arrays from the device's caches before each timed run. Default: warm.",
        ),
    ] = None,
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write every trial as CSV.")] = None,
    t4: options.T4 = None,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Tune a C, C++, CUDA or OpenCL kernel of your own.

    Compiles the kernel with different values of its parameters, checks each result, and reports the fastest.
    An option overrides the job file's key of the same name, and the defaults below apply if neither is set.

    \b
    Example:
      tilewright tune job.toml --budget 30 --report tuning.html
    """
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
