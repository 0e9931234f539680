"""`tilewright gemm`."""

import json
import math
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError, TuningError

_DEFAULT_SIZES = 256, 512, 1024
_FILES = "--shapes, --space, --cluster and the outputs"
_OPERAND = "as dtype:layout, such as bf16:column. Default: by rows, in the inputs' dtype or fp16."


def gemm(
    context: typer.Context,
    m: Annotated[
        str | None, typer.Option(help="Rows of A and C, or a range of them as FIRST:LAST. Default: 256.")
    ] = None,
    n: Annotated[int | None, typer.Option(help="Columns of B and C. Default: 512.")] = None,
    k: Annotated[int | None, typer.Option(help="Columns of A and rows of B. Default: 1024.")] = None,
    a: Annotated[str | None, typer.Option("--A", help=f"A {_OPERAND}")] = None,
    b: Annotated[str | None, typer.Option("--B", help=f"B {_OPERAND}")] = None,
    c: Annotated[str | None, typer.Option("--C", help=f"C {_OPERAND}")] = None,
    group_count: Annotated[
        int | None,
        typer.Option("--group_count", "--group-count", help="Groups, in the grouped kinds. Default: 128."),
    ] = None,
    shapes: Annotated[
        Path | None, typer.Option(help="A CSV file of m, n and k, and perhaps types, transposes and batches.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="cpu, cuda[:N], opencl[:N], or N of the default kind: CUDA where present, else the CPU."
        ),
    ] = None,
    kernels: Annotated[
        str | None, typer.Option(help="Keep the cases whose description contains this: a kind, for one.")
    ] = None,
    space: Annotated[
        Path | None, typer.Option(help="A search space of your own: FILE.toml or FILE.py.")
    ] = None,
    list_only: Annotated[
        bool, typer.Option("--list", help="Print the cases' descriptions; run nothing.")
    ] = False,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Time every case, whatever the budget.")
    ] = False,
    budget: Annotated[
        float, typer.Option(help="Seconds for tuning each shape; 0 picks by heuristic.")
    ] = 10.0,
    threads: Annotated[int | None, typer.Option(help="CPU threads. Default: one a core.")] = None,
    trials: Annotated[int | None, typer.Option(help="The most cases to run for each problem.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the search.")] = 0,
    output: Annotated[Path | None, typer.Option(help="Write every case that was run here, as CSV.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the operator here, for tilewright.load.")] = None,
    export: options.Export = None,
    t4: options.T4 = None,
    report: options.Report = None,
    strategy: Annotated[str, typer.Option(help="auto, model, local or random.")] = "auto",
    devices: options.Devices = None,
    cluster: options.Cluster = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show a block for each case as it ends.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Tune a dense matrix product, and show the ten best tilings beside the vendor library."""
    from tilewright.cli import farm
    from tilewright.cli.gemm_run import Run
    from tilewright.cli.outputs import export_files, in_new_folders
    from tilewright.gemm.shapes import read_shapes
    from tilewright.gemm.shapes.shape import Options
    from tilewright.gemm.sizes import ranged_sizes
    from tilewright.gemm.space.catalogue import Selection
    from tilewright.gemm.space.user import read_spaces
    from tilewright.gemm.spelling import description_of
    from tilewright.gemm.task import require_room
    from tilewright.gemm.tuning import bucket_budgets, numbered_device, task_for
    from tilewright.operators import export as exports
    from tilewright.report.gemm import census, write_csv
    from tilewright.report.html import write_page
    from tilewright.report.t4 import write_t4
    from tilewright.runtime.files import check_outputs
    from tilewright.runtime.registry import open_device
    from tilewright.tuning.cluster.connection import connected
    from tilewright.tuning.cluster.target import target_of
    from tilewright.tuning.measurement.pool import primary_device
    from tilewright.tuning.settings import Settings

    # Whatever can be refused is refused before anything runs.
    settings = Settings(budget, trials, seed, strategy, devices=options.device_list(devices))
    if shapes and (m, n, k) != (None, None, None):
        raise InputError("--shapes gives the sizes; leave out --m, --n and --k")
    inputs, outputs = [shapes, space, Path(cluster) if cluster else None], [output, save, t4, report]
    check_outputs(inputs, outputs, _FILES)
    given = zip((None if m is None else _rows(m), n, k), _DEFAULT_SIZES, strict=True)
    sizes = (usual if size is None else size for size, usual in given)
    wanted = Options((a, b, c), read_spaces(space) if space else (), kernels, group_count)
    selection = Selection(None, *wanted)
    name = primary_device(device, settings.devices)
    if cluster is None:
        connection, info, is_here = None, numbered_device(name, threads).info, True
    else:
        connection = context.with_resource(connected(cluster))
        info, is_here = target_of(connection, None if str(name).strip().isdecimal() else name, threads)
    asked = ranged_sizes(*sizes)
    if shapes:
        listed = read_shapes(shapes)
        by_shape = listed.catalogues(wanted, info)
        for note in listed.notes:
            print(f"{shapes}: {note}", file=sys.stderr)
    else:
        by_shape = [selection.catalogues(*each, info) for each in asked.buckets]
    catalogues = [catalogue for each in by_shape for catalogue in each]
    for each in catalogues:
        asked.require_served(each.problem)
    if group_count is not None and not any(each.problem.grouped for each in catalogues):
        print("--group_count is for the grouped kinds; --kernels=grouped selects them", file=sys.stderr)

    if list_only:
        for each in catalogues:
            print(
                f"{each.problem} on {info}",
                census(each.generated, each.pruned, len(each.cases)),
                sep="\n",
                file=sys.stderr,
            )
        descriptions = list(dict.fromkeys(description_of(case) for each in catalogues for case in each.cases))
        print(json.dumps({"descriptions": descriptions}) if as_json else "\n".join(descriptions))
        return
    if not is_here and (save or export or output):
        raise InputError(f"--save, --export and --output need {info.identity} on this machine")
    if t4 and len(catalogues) > 1:
        raise InputError(f"--t4 takes the trials of one problem, and this run has {len(catalogues)}")
    if export:
        exports.check(export, "gemm", info)
        check_outputs(inputs, [*outputs, *in_new_folders(export_files(export, "gemm"))], _FILES)
    if (save or export) and (count := len(catalogues if asked.least is None else max(by_shape, key=len))) > 1:
        raise InputError(
            f"--{'save' if save else 'export'} takes one operator, "
            f"and this run has {count} shapes, kinds or sets of operands"
        )
    for each in catalogues:
        require_room(each.problem, info)

    budgets = [budget] * len(by_shape) if asked.least is None else bucket_budgets(len(by_shape), budget)
    shares = [seconds / len(each) for each, seconds in zip(by_shape, budgets, strict=True) for _ in each]
    settings = replace(settings, cluster=connection, strategy="exhaustive" if exhaustive else strategy)
    each_settings = [replace(settings, budget=math.inf if exhaustive else share) for share in shares]
    if connection and (len(catalogues) > 1 or not is_here):
        jobs = [(partial(task_for, c, info, s), s) for c, s in zip(catalogues, each_settings, strict=True)]
        outcomes = farm.search_all(connection, info, jobs)
        if not is_here:
            farm.show(outcomes, as_json, report, t4)
            return
    run = Run(open_device(info.name, threads), verbose, save, export, asked.least)
    summaries = []
    try:
        for catalogue, own in zip(catalogues, each_settings, strict=True):
            summaries.append(run.tune(catalogue, own, catalogue is catalogues[-1]))
            if not as_json:
                print("\n" * (len(summaries) > 1) + summaries[-1].to_text(), flush=True)
            if summaries[-1].search.interrupted and (left := len(catalogues) - len(summaries)):
                raise TuningError(
                    f"interrupted with {left} of {len(catalogues)} problems untuned; run again to resume"
                )
    finally:
        # What was measured is kept, even if a later shape fails.
        if output and any(cases.trials for cases in run.measured):
            write_csv(output, run.measured)
        if as_json and summaries:
            results = [summary.to_json() for summary in summaries]
            print(json.dumps({"device": info.name, "hardware": str(info), "results": results}))
        if t4 and summaries:
            write_t4(t4, summaries[0].search)
        if report and summaries:
            write_page(report, run.sections)


def _rows(text: str) -> int | list[int]:
    try:
        first, *others = map(int, text.split(":", 1))
    except ValueError:
        raise InputError(f"--m must be a whole number, or a range such as 1:512, not {text!r}") from None
    return [first, *others] if others else first
