"""The work of `tilewright spmv`, a matrix at a time."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tilewright import sparse
from tilewright.baselines.spmv import summarise
from tilewright.cli.matrix_folder import possible_matrices
from tilewright.cli.outputs import export_files, in_new_folders
from tilewright.cli.progress import showing_progress
from tilewright.core.errors import Error, InputError, TuningError
from tilewright.operators import export
from tilewright.report.html import write_page
from tilewright.report.section import Section
from tilewright.report.spmv import SpmvSummary
from tilewright.report.t4 import write_t4
from tilewright.report.trials import write_csv
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.files import check_outputs, user_path
from tilewright.sparse.files import is_matrix, read_contents
from tilewright.sparse.files.messages import printable
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.summary import summarize
from tilewright.sparse.tuning import task_for
from tilewright.tuning.settings import Settings
from tilewright.tuning.task import Task

_GALLERY = "gallery:"
_GALLERY_SCALE = 0.1


@dataclass(frozen=True)
class Outputs:
    folder: str | None
    """That of the matrices, if there are several. Then `save` and `export` are folders with one for each."""
    save: Path | None
    export: Path | None
    csv: Path | None
    t4: Path | None
    report: Path | None
    as_json: bool

    def _own(self, path: Path, matrix: str, suffix: str = "") -> Path:
        return (
            user_path(path) / (os.path.relpath(matrix, user_path(self.folder)) + suffix)
            if self.folder
            else path
        )

    def check(
        self, matrices: Sequence[str], left_out: Sequence[str], cluster: str | None, info: DeviceInfo
    ) -> None:
        """No output may replace another, the cluster's file, or anything that could be a matrix."""
        if self.folder and (self.csv or self.t4):
            raise InputError("--output and --t4 take the trials of one matrix, and this is a folder")
        if self.folder and self.save and os.path.isfile(self.save):
            raise InputError(f"for a folder of matrices --save names a folder, and {self.save} is a file")
        saved, exported = [], []
        for matrix in matrices:
            if self.save and self.folder:
                saved.append(self._own(self.save, matrix, ".twk"))
            if self.export:
                export.check(self._own(self.export, matrix), "spmv", info)
                exported += export_files(self._own(self.export, matrix), "spmv")
        # An export replaces only the files of an earlier one, whatever their endings.
        others = *filter(is_matrix, left_out), *possible_matrices([self.report, *saved], left_out), cluster
        check_outputs(
            [Path(each) for each in (*matrices, *others) if each],
            [
                None if self.folder else self.save,
                self.csv,
                self.t4,
                self.report,
                *in_new_folders(saved + exported),
            ],
            "the inputs, --save, --export, --output, --t4 and --report",
        )

    def write(self, op: SparseOperator, matrix: str) -> None:
        assert op.tuning is not None
        if self.save:
            path = self._own(self.save, matrix, ".twk")
            if self.folder:
                path.parent.mkdir(parents=True, exist_ok=True)
            op.save(path)
        if self.export:
            op.export(self._own(self.export, matrix))
        if self.csv:
            write_csv(self.csv, op.tuning)
        if self.t4:
            write_t4(self.t4, op.tuning)


@dataclass(frozen=True)
class Run:
    info: DeviceInfo
    settings: Settings
    dtype: str | None
    threads: int | None
    design: str | None
    deterministic: bool | None
    max_padding: float
    limits: bool

    def task(self, matrix: str) -> Task:
        source, _ = load(matrix, self.limits)
        return task_for(
            source, self.info, self.settings.seed, self.dtype, self.deterministic, self.max_padding
        )

    def tune(self, matrix: str, left_out: list[str]) -> SparseOperator:
        """Adds the file's other matrices to `left_out`."""
        settings = self.settings
        source, others = load(matrix, self.limits)
        for name in others:
            print(f"left out {printable(name)} in {matrix}: a file gives one matrix", file=sys.stderr)
            left_out.append(f"{matrix}:{name}")
        tune = partial(sparse.tune, source, self.info.name, budget=settings.budget)
        with showing_progress(f"Tuning {matrix} on {self.info}", settings.budget) as progress:
            return tune(
                trials=settings.trials,
                seed=settings.seed,
                dtype=self.dtype,
                threads=self.threads,
                strategy=settings.strategy,
                progress=progress,
                design=self.design,
                deterministic=self.deterministic,
                max_padding=self.max_padding,
                devices=settings.devices,
                cluster=settings.cluster,
            )

    def all(self, matrices: Sequence[str], left_out: list[str], outputs: Outputs) -> None:
        """In a folder, a matrix that fails does not stop the rest."""
        summaries: list[SpmvSummary] = []
        sections: list[Section] = []
        failures: list[Error] = []
        for matrix in matrices:
            try:
                op = self.tune(matrix, left_out)
                outputs.write(op, matrix)
                summaries.append(summary := replace(summarise(op, matrix), given=self.design is not None))
            except (InputError, TuningError) as error:
                if not outputs.folder:
                    raise
                print(f"tilewright: {matrix}: {error}", file=sys.stderr)
                failures.append(error)
                continue
            if not outputs.as_json:
                width = shutil.get_terminal_size((120, 0)).columns
                print("\n" * (len(summaries) > 1) + summary.to_text(width), flush=True)
            sections += [_section(op, summary)] if outputs.report else []
            del op
            if summary.interrupted:
                break
        records = [summary.to_json() for summary in summaries]
        if outputs.as_json:
            result = {"results": records} if outputs.folder else records[0]
            print(json.dumps({**result, "left_out": left_out}))
        if outputs.report and sections:
            write_page(outputs.report, sections)
        if left := len(matrices) - len(summaries):
            kind = InputError if any(isinstance(each, InputError) for each in failures) else TuningError
            raise kind(f"{left} of {len(matrices)} matrices were not tuned")


def _section(op: SparseOperator, summary: SpmvSummary) -> Section:
    assert op.tuning is not None
    drawn = summarize(op)
    return Section(
        op.tuning,
        replace(
            drawn,
            title=f"{os.path.basename(summary.matrix)}: {drawn.title}",
            seconds=summary.time_us / 1e6,
            peer=summary.peer or "",
            peer_seconds=(summary.peer_time_us or 0.0) / 1e6,
        ),
    )


def load(matrix: str, limits: bool) -> tuple[Any, Sequence[str]]:
    """With the names of any other matrices in its file."""
    if not matrix.startswith(_GALLERY):
        return read_contents(matrix, limits=limits)
    from tilewright.sparse import gallery

    name, _, scale = matrix.removeprefix(_GALLERY).partition(":")
    try:
        size = float(scale) if scale else _GALLERY_SCALE
    except ValueError:
        raise InputError(f"the scale in {matrix} must be a number, such as 0.5") from None
    return gallery.generate(name.lower(), size), ()
