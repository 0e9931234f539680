"""`tilewright gemm`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilewright.errors import InputError, TuningError

_DEFAULT_SIZES = 256, 512, 1024
_OPERAND = "as dtype:layout, such as bf16:column. Default: by rows, in the inputs' dtype or fp16."


def gemm(
    m: Annotated[int | None, typer.Option(help="Rows of A and C. Default: 256.")] = None,
    n: Annotated[int | None, typer.Option(help="Columns of B and C. Default: 512.")] = None,
    k: Annotated[int | None, typer.Option(help="Columns of A and rows of B. Default: 1024.")] = None,
    a: Annotated[str | None, typer.Option("--A", help=f"A {_OPERAND}")] = None,
    b: Annotated[str | None, typer.Option("--B", help=f"B {_OPERAND}")] = None,
    c: Annotated[str | None, typer.Option("--C", help=f"C {_OPERAND}")] = None,
    shapes: Annotated[Path | None, typer.Option(help="A CSV file of m, n and k; each is tuned.")] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="cpu, cuda[:N], opencl[:N], or N of the default kind: CUDA where present, else the CPU."
        ),
    ] = None,
    kernels: Annotated[
        str | None, typer.Option(help="Keep the cases whose description contains this.")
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
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show a block for each case as it ends.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Tune a dense matrix product, and show the ten best tilings beside the vendor library."""
    from tilewright.cli.gemm_run import Run
    from tilewright.gemm.catalogue import Selection
    from tilewright.gemm.shapes import read_shapes
    from tilewright.gemm.spaces import read_spaces
    from tilewright.gemm.task import require_room
    from tilewright.gemm.tuning import numbered_device
    from tilewright.report.gemm import census, write_csv
    from tilewright.runtime.files import check_outputs
    from tilewright.tuning.settings import Settings

    # Whatever can be refused is refused before anything runs.
    Settings(budget, trials, seed)
    if shapes and (m, n, k) != (None, None, None):
        raise InputError("--shapes gives the sizes; leave out --m, --n and --k")
    check_outputs([shapes, space], [output, save], "--shapes, --space, --output and --save")
    sizes = tuple(
        usual if size is None else size for size, usual in zip((m, n, k), _DEFAULT_SIZES, strict=True)
    )
    selection = Selection(None, (a, b, c), read_spaces(space) if space else (), kernels)
    target = numbered_device(device, threads)
    by_shape = [
        selection.catalogues(m, n, k, target.info) for m, n, k in (read_shapes(shapes) if shapes else [sizes])
    ]
    catalogues = [catalogue for each in by_shape for catalogue in each]

    if list_only:
        for each in catalogues:
            print(
                f"{each.problem} on {target.info}",
                census(each.generated, each.pruned, len(each.cases)),
                sep="\n",
                file=sys.stderr,
            )
        descriptions = list(dict.fromkeys(case.description for each in catalogues for case in each.cases))
        print(json.dumps({"descriptions": descriptions}) if as_json else "\n".join(descriptions))
        return
    if save and len(catalogues) > 1:
        raise InputError(
            f"--save takes one operator, and this run has {len(catalogues)} shapes or sets of operands"
        )
    for each in catalogues:
        require_room(each.problem, target.info)

    run = Run(target, trials, seed, exhaustive, verbose, save)
    summaries = []
    try:
        for catalogue, share in ((catalogue, len(each)) for each in by_shape for catalogue in each):
            summaries.append(run.tune(catalogue, budget / share))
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
            print(json.dumps({"device": target.info.name, "hardware": str(target.info), "results": results}))
