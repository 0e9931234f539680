"""`tilewright spmv`."""

import json
import shutil
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.errors import InputError

_GALLERY = "gallery:"
_GALLERY_SCALE = 0.1


class Dtype(StrEnum):
    float32 = "float32"
    float64 = "float64"
    complex64 = "complex64"
    complex128 = "complex128"


def spmv(
    matrix: Annotated[
        str,
        typer.Argument(help="A matrix file, or gallery:NAME[:SCALE], such as gallery:elasticity."),
    ],
    device: Annotated[
        str | None,
        typer.Option(help="cpu, cuda[:N] or opencl[:N]. Default: CUDA where present, else the CPU."),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(case_sensitive=False, help="Default: the file's own, or else float64."),
    ] = None,
    budget: Annotated[float, typer.Option(help="Seconds for tuning; 0 picks by heuristic.")] = 10.0,
    threads: Annotated[int | None, typer.Option(help="CPU threads. Default: one a core.")] = None,
    trials: Annotated[int | None, typer.Option(help="The most candidates to run.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the search.")] = 0,
    strategy: Annotated[str, typer.Option(help="local, random or exhaustive.")] = "local",
    design: Annotated[str | None, typer.Option(help="A graph of operators to build, with no search.")] = None,
    deterministic: Annotated[
        bool | None,
        typer.Option("--deterministic/--atomics", help="Refuse atomic sums, or let the search try them."),
    ] = None,
    max_padding: Annotated[float, typer.Option(help="The most entries to store for each real one.")] = 4.0,
    save: Annotated[Path | None, typer.Option(help="Write the operator here, for tilewright.load.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write every trial here, as a training set in CSV.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Tune the product of a sparse matrix and a vector, and compare it with the vendor library."""
    from tilewright import sparse
    from tilewright.cli.progress import showing_progress
    from tilewright.peers.spmv import summarise
    from tilewright.report.trials import write_csv
    from tilewright.runtime.files import check_outputs
    from tilewright.runtime.registry import open_device
    from tilewright.sparse.tuning import checked_options
    from tilewright.tuning.settings import Settings

    # Whatever can be refused is refused before the file is read.
    Settings(budget, trials, seed, strategy)
    check_outputs([Path(matrix)], [save, output], "the matrix, --save and --output")
    info = open_device(device, threads).info
    checked_options(info, design, deterministic, max_padding)

    source = _load(matrix)
    with showing_progress(f"Tuning {matrix} on {info}", budget) as progress:
        op = sparse.tune(
            source,
            info.name,
            budget=budget,
            trials=trials,
            seed=seed,
            dtype=dtype and dtype.value,
            threads=threads,
            strategy=strategy,
            progress=progress,
            design=design,
            deterministic=deterministic,
            max_padding=max_padding,
        )
    del source
    assert op.tuning is not None
    if save:
        op.save(save)
    if output:
        write_csv(output, op.tuning)
    summary = replace(summarise(op, matrix), given=design is not None)
    print(
        json.dumps(summary.to_json())
        if as_json
        else summary.to_text(shutil.get_terminal_size((120, 0)).columns)
    )


def _load(matrix: str) -> Any:
    from tilewright import sparse

    if not matrix.startswith(_GALLERY):
        return sparse.read(matrix)
    from tilewright.sparse import gallery

    name, _, scale = matrix.removeprefix(_GALLERY).partition(":")
    try:
        size = float(scale) if scale else _GALLERY_SCALE
    except ValueError:
        raise InputError(f"the scale in {matrix} must be a number, such as 0.5") from None
    return gallery.generate(name.lower(), size)
