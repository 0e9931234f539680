"""`tilewright report`."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli import options
from tilewright.core.errors import InputError

if TYPE_CHECKING:
    from tilewright.report.section import Section


def report(
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="WHAT",
            help="A problem's number or part of its title, as `tilewright cache` lists them, or a saved "
            "operator (.twk). Default: the problem that was tuned last.",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="Where to write the report.")
    ] = Path("report.html"),
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Device on which to time a saved operator. Default: the one it was tuned for.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write an HTML report on a problem that you tuned earlier."""
    from tilewright.report.html import write_page
    from tilewright.report.stored import find
    from tilewright.runtime.files import check_outputs

    saved = Path(what) if what and (what.lower().endswith(".twk") or os.path.isfile(what)) else None
    if device is not None and saved is None:
        raise InputError("--device is for a saved operator; a tuned problem's times belong to its own device")
    check_outputs([saved], [output], "the operator and --output")
    section = _of_saved(saved, device) if saved else find(what)
    write_page(output, [section])
    record = {"report": str(output), "title": section.title, "device": section.hardware}
    print(json.dumps(record) if as_json else f"Wrote {output}: {section.title} on {section.hardware}")


def _of_saved(path: Path, device: str | None) -> "Section":
    """A saved operator holds no times, so it is timed now. The store may still have its trials."""
    from tilewright.baselines import gemm, spmv
    from tilewright.gemm.operator import GemmOperator
    from tilewright.operators.loading import load
    from tilewright.report.section import Section
    from tilewright.report.stored import search_behind
    from tilewright.sparse.operator import SparseOperator

    op = load(path, device)
    if isinstance(op, SparseOperator | GemmOperator):
        times = spmv.compare(op) if isinstance(op, SparseOperator) else gemm.compare(op)
        summary = times.added_to(op._summary())
    elif not hasattr(op, "time"):
        raise InputError(
            f"{path} holds a solver or a preconditioner; `tilewright solve --report` describes a solve"
        )
    else:
        summary = replace(op._summary(), seconds=op.time)
    return Section(search_behind(summary), replace(summary, title=f"{path.name}: {summary.title}"))
