"""The matrices that `tilewright spmv` is given: a file, a generated one, or all those in a folder."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.cli.batch import generated
from tilewright.cli.batch.outputs import Outputs, export_files, in_new_folders
from tilewright.core.errors import FileError, InputError
from tilewright.operators import export
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.files import check_outputs, reading, user_path
from tilewright.sparse.files import is_matrix, read_contents
from tilewright.sparse.files.messages import printable
from tilewright.sparse.files.names import could_be_matrix

_REPORT_START = b"<!doctype html>"


class Matrices:
    """Whatever could be a matrix and is not tuned goes in `left_out`, and is named on standard error."""

    def __init__(self, argument: str, limits: bool = True, base: int | None = None) -> None:
        self._base = base
        self.folder = argument if os.path.isdir(os.path.expanduser(argument)) else None
        names, reasons = _walk(argument) if self.folder else ([argument], {})
        self.names, self.left_out, self._limits = sorted(names), sorted(reasons), limits
        for path in self.left_out:
            print(f"left out {printable(path)}: {reasons[path]}", file=sys.stderr)
        if not names:
            raise FileError(
                f"cannot read {argument}: the folder has no .mtx, .rb, .mat or .npz file, nor an archive"
            )

    def read(self, name: str, solvable: bool = False) -> Any:
        """With `solvable`, a generated matrix is made positive definite."""
        if name.startswith(generated.PREFIX):
            return generated.generate(name, solvable)
        matrix, others = read_contents(name, limits=self._limits, base=self._base)
        for other in others:
            # With a cluster, a file is read twice.
            if f"{name}:{other}" not in self.left_out:
                print(f"left out {printable(other)} in {name}: a file gives one matrix", file=sys.stderr)
                self.left_out.append(f"{name}:{other}")
        return matrix

    def outputs_of(self, name: str, outputs: Outputs) -> Outputs:
        """For a folder of matrices, `--save` and `--export` name folders that mirror it."""
        if not self.folder:
            return outputs
        relative = os.path.relpath(name, user_path(self.folder))
        return replace(
            outputs,
            save=outputs.save and user_path(outputs.save) / f"{relative}.twk",
            export=outputs.export and user_path(outputs.export) / relative,
        )

    def check(self, outputs: Outputs, cluster: str | None, device: DeviceInfo) -> None:
        """No output may replace another, the cluster's file, or anything that could be a matrix."""
        each_outputs = [self.outputs_of(name, outputs) for name in self.names]
        saved, exported = [], []
        if self.folder:
            if outputs.csv or outputs.t4:
                raise InputError("--output and --t4 take the trials of one matrix, and this is a folder")
            if outputs.save and os.path.isfile(outputs.save):
                raise InputError(
                    f"for a folder of matrices --save names a folder, and {outputs.save} is a file"
                )
            saved = [each.save for each in each_outputs if each.save]
            outputs = replace(outputs, save=None)
        for folder in (each.export for each in each_outputs if each.export):
            export.check(folder, "spmv", device)
            exported += export_files(folder, "spmv")
        # An export replaces only the files of an earlier one, so it cannot hit a matrix of unknown ending.
        at_risk = _possible_matrices([outputs.report, *saved], self.left_out)
        inputs = *self.names, *filter(is_matrix, self.left_out), *at_risk, cluster
        check_outputs(
            [Path(each) for each in inputs if each],
            [*outputs.files, *in_new_folders(saved + exported)],
            "the inputs, --save, --export, --output, --t4 and --report",
        )


def _possible_matrices(outputs: Iterable[Path | None], left_out: Iterable[str]) -> Iterator[str]:
    """The outputs that would replace a left-out file, or a possible matrix in a left-out folder.

    A report of an earlier run may be replaced.
    """
    places = {Path(os.path.realpath(path)) for path in left_out}
    for output in filter(None, outputs):
        real = Path(os.path.realpath(user_path(output)))
        is_inside = could_be_matrix(real.name) and not places.isdisjoint(real.parents)
        if (real in places or is_inside) and os.path.isfile(real):
            with reading(real) as file:
                if file.read(len(_REPORT_START)) != _REPORT_START:
                    yield str(real)


def _walk(folder: str) -> tuple[list[str], dict[str, str]]:
    """The matrices at any depth, as SuiteSparse's archives unpack, and why each other path is left out."""
    matrices: list[str] = []
    left_out: dict[str, str] = {}
    waiting = [user_path(folder)]
    while waiting:
        try:
            paths = list((parent := waiting.pop()).iterdir())
        except OSError as error:
            left_out[str(parent)] = f"cannot list it: {error.strerror}"
            continue
        for path in paths:
            is_folder = os.path.isdir(path)
            if path.name == ".git" or not (is_folder or could_be_matrix(path.name)):
                continue
            if path.name.startswith("."):
                left_out[str(path)] = "it is hidden"
            elif is_folder and os.path.islink(path):
                left_out[str(path)] = "it is a link to a folder"
            elif is_folder:
                waiting.append(path)
            elif not os.path.isfile(path):
                left_out[str(path)] = "it is a broken link, a special file or out of reach"
            elif not is_matrix(path.name):
                left_out[str(path)] = "its ending is not that of a matrix format"
            else:
                matrices.append(str(path))
    return matrices, left_out
