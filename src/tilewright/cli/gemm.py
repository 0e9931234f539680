"""`tilewright gemm`."""

import json
import math
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError

_OPERAND = "DTYPE:LAYOUT"


def gemm(
    context: typer.Context,
    m: Annotated[
        str | None, typer.Option(metavar="N", help="Rows of A and C, or a range as FIRST:LAST. Default: 256.")
    ] = None,
    # Typer 0.27 would name it --N, after its metavar.
    n: Annotated[
        int | None, typer.Option("--n", metavar="N", help="Columns of B and C. Default: 512.")
    ] = None,
    k: Annotated[
        int | None, typer.Option(metavar="N", help="Columns of A and rows of B. Default: 1024.")
    ] = None,
    a: Annotated[
        str | None,
        typer.Option(
            "--A",
            metavar=_OPERAND,
            help="Type and layout of A, such as bf16:column. "
            "Default: row-major, with a type that matches the other matrices, or else fp16.",
        ),
    ] = None,
    b: Annotated[str | None, typer.Option("--B", metavar=_OPERAND, help="The same for B.")] = None,
    c: Annotated[str | None, typer.Option("--C", metavar=_OPERAND, help="The same for C.")] = None,
    group_count: Annotated[
        int | None,
        typer.Option(
            "--group_count",
            "--group-count",
            metavar="N",
            help="Number of groups in a grouped product (--kernels=grouped). Default: 128.",
        ),
    ] = None,
    shapes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Tune every shape in a CSV file of m, n and k, or in a Transformers config.json.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="cpu, cuda[:N] or opencl[:N]; a bare N is device N of the default back end. "
            "Default: CUDA if available, else the CPU.",
        ),
    ] = None,
    kernels: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Search only the cases whose description contains TEXT, such as grouped or quant.",
        ),
    ] = None,
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use your own search space, from a .toml or .py file.")
    ] = None,
    list_only: Annotated[
        bool, typer.Option("--list", help="Print the description of each case, and run nothing.")
    ] = False,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Time every case, ignoring the budget.")
    ] = False,
    budget: Annotated[float, options.budget_option("tuning each shape")] = 10.0,
    threads: options.Threads = None,
    calls: options.Calls = None,
    trials: options.Trials = None,
    seed: options.Seed = 0,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write every case that ran as CSV.")
    ] = None,
    save: options.Save = None,
    export: options.Export = None,
    t4: options.T4 = None,
    report: options.Report = None,
    strategy: options.Strategy = "auto",
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print each case's result as soon as it finishes.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Tune a dense matrix product C = AB.

    Times many kernel configurations, called cases, and lists the ten fastest by their descriptions, which
    name the types and tile sizes. The chosen case is compared with NumPy, or on an NVIDIA GPU with cuBLAS.

    \b
    Examples:
      tilewright gemm --m=512 --n=512 --k=512 --A=fp32:row
      tilewright gemm --shapes config.json --m=1:64 --save layers/
    """
    from tilewright.baselines.gemm import compare_if_possible
    from tilewright.cli.batch.outputs import Outputs
    from tilewright.cli.batch.progress import showing_progress
    from tilewright.cli.batch.runner import Job, run
    from tilewright.cli.batch.shapes import FILE_OPTIONS, Shapes
    from tilewright.gemm.bucket import Bucket
    from tilewright.gemm.kinds import operator_of
    from tilewright.gemm.problem import Problem
    from tilewright.gemm.shapes.shape import Options
    from tilewright.gemm.space.catalogue import Catalogue
    from tilewright.gemm.space.user import read_spaces
    from tilewright.gemm.spelling import description_of
    from tilewright.gemm.summary import columns_of, counts_of
    from tilewright.gemm.tuning import numbered_device, task_for, tune_among
    from tilewright.report.gemm import CaseTable, census, outcome
    from tilewright.report.outcome import Outcome, Record
    from tilewright.report.section import Section
    from tilewright.runtime.files import check_outputs, user_path
    from tilewright.runtime.registry import open_device, parse_name
    from tilewright.tuning.cluster.target import targeting
    from tilewright.tuning.measurement.pool import primary_device
    from tilewright.tuning.settings import Settings

    # Whatever can be refused is refused before anything runs.
    settings = Settings(budget, trials, seed, strategy, devices=options.device_list(devices), calls=calls)
    inputs = [shapes, space, Path(cluster) if cluster else None]
    outputs = Outputs(as_json, t4, report, output, save, export)
    check_outputs(inputs, (replace(outputs, save=None) if shapes else outputs).files, FILE_OPTIONS)
    selected = Options((a, b, c), read_spaces(space) if space else (), kernels, group_count)
    name = primary_device(device, settings.devices)
    if str(name).strip().isdecimal():
        name = None if cluster else numbered_device(name, threads).info.name
    target = context.with_resource(targeting(cluster, name, threads))
    connection, info, is_local = target
    problems = Shapes((m, n, k), shapes, selected, info)
    catalogues = problems.catalogues

    if list_only:
        for each in catalogues:
            print(f"{each.problem} on {info}", census(counts_of(each)), sep="\n", file=sys.stderr)
        descriptions = list(dict.fromkeys(description_of(case) for each in catalogues for case in each.cases))
        print(json.dumps({"descriptions": descriptions}) if as_json else "\n".join(descriptions))
        return
    if not is_local and (save or export or output):
        raise InputError(f"--save, --export and --output need {info.identity} on this machine")
    problems.check(inputs, outputs)
    table = CaseTable(parse_name(info.name)[1] or 0, echo=verbose)
    buckets: dict[Problem, list[Bucket]] = {key: [] for key in problems.operators}
    files = problems.files_to_save(save) if save else {}

    def tune(catalogue: Catalogue, settings: Settings) -> Outcome:
        title = f"Warming up and tuning {catalogue.problem} on {info}"
        with showing_progress(title, settings.budget, len(catalogue.cases)) as show:
            progress = table.follow(columns_of(catalogue.problem), show)
            settings = replace(settings, progress=progress, started=time.monotonic())
            op = tune_among([catalogue], open_device(info.name, threads), settings)
        assert op.tuning is not None
        key = problems.operator_for(catalogue.problem)
        if save or export:
            buckets[key].extend(op._buckets)
        if len(buckets[key]) == len(problems.operators[key]):
            whole = operator_of(buckets.pop(key), problems.least_m)
            if save:
                if files[key] != save:
                    user_path(save).mkdir(parents=True, exist_ok=True)
                whole.save(files[key])
            if export:
                whole.export(export)
        section = Section(op.tuning, compare_if_possible(op).added_to(op._summary()))
        return outcome(section, table, counts_of(catalogue), str(info))

    def as_document(records: list[Record]) -> Record:
        return {"device": info.name, "hardware": str(info), "results": records}

    jobs = []
    for each, share in zip(catalogues, problems.budgets(budget), strict=True):
        own = replace(settings, budget=share, cluster=connection)
        if exhaustive:
            own = replace(own, budget=math.inf, strategy="exhaustive")
        jobs.append(
            Job(str(each.problem), partial(tune, each, own), (partial(task_for, each, info, own), own))
        )
    try:
        run(jobs, outputs, as_document, target, "problems" if len(jobs) > 1 else None)
    finally:
        # The cases of a problem that failed are in the table too.
        if output and table.rows:
            table.write_csv(output)
