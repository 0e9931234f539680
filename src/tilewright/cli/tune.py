"""`tilewright tune`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import options


def tune(
    job: Annotated[
        Path, typer.Argument(metavar="JOB.toml", help="Your kernel, its space and its arguments.")
    ],
    device: Annotated[str | None, typer.Option(help="Default: the first of the kernel's language.")] = None,
    budget: Annotated[
        float | None, typer.Option(help="Seconds for tuning. Default: the job's, or 60.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="The most candidates to run.")] = None,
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
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Tune a C, CUDA or OpenCL kernel of your own."""
    from tilewright.cli.progress import showing_progress
    from tilewright.custom import tuning
    from tilewright.custom.job import read_job
    from tilewright.report import custom
    from tilewright.report.html import Section, write_page
    from tilewright.report.t4 import write_t4
    from tilewright.report.trials import write_csv
    from tilewright.runtime.files import check_outputs
    from tilewright.tuning.settings import Settings

    read = read_job(job)
    outputs = [output, t4, report]
    inputs = [*read.files, *read.headers_among(outputs), Path(cluster) if cluster else None]
    check_outputs(inputs, outputs, "the job's files and headers, --output, --t4 and --report")
    given: dict[str, Any] = {
        "device": device,
        "budget": budget,
        "trials": trials,
        "seed": seed,
        "strategy": strategy,
    }
    given |= {"timeout": timeout, "cache": cache}
    chosen = read.options | {name: value for name, value in given.items() if value is not None}
    seconds = Settings(chosen.get("budget", tuning.BUDGET)).budget
    with showing_progress(f"Tuning {read.kernel.entry}", seconds) as progress:
        result = tuning.tune(
            read.kernel,
            read.space,
            read.args,
            read.expected,
            progress=progress,
            devices=options.device_list(devices),
            cluster=cluster,
            **chosen,
        )
    record = custom.summary(result, result.verification)
    print(json.dumps(record) if as_json else custom.as_text(record, result), flush=True)
    if output:
        write_csv(output, result, "")
    if t4:
        write_t4(t4, result)
    if report:
        write_page(report, [Section(result, result._summary)])
