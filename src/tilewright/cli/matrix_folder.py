"""The matrices in a folder, and what else it holds that could be one."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tilewright.core.errors import FileError
from tilewright.runtime.files import reading, user_path
from tilewright.sparse.files import is_matrix
from tilewright.sparse.files.messages import printable
from tilewright.sparse.files.names import could_be_matrix

_REPORT_START = b"<!doctype html>"


def scan(folder: str) -> tuple[list[str], list[str]]:
    """The paths of the matrices, and of what is left out, which is also named on standard error."""
    matrices, left_out = _walk(folder)
    for path in sorted(left_out):
        print(f"left out {printable(path)}: {left_out[path]}", file=sys.stderr)
    if not matrices:
        raise FileError(
            f"cannot read {folder}: the folder has no .mtx, .rb, .mat or .npz file, nor an archive"
        )
    return sorted(matrices), sorted(left_out)


def possible_matrices(outputs: Iterable[Path | None], left_out: Iterable[str]) -> Iterator[str]:
    """The outputs that are files left out, or could be matrices in a folder left out. A report is none."""
    places = {Path(os.path.realpath(path)) for path in left_out}
    for output in filter(None, outputs):
        real = Path(os.path.realpath(user_path(output)))
        is_inside = could_be_matrix(real.name) and not places.isdisjoint(real.parents)
        if (real in places or is_inside) and os.path.isfile(real):
            with reading(real) as file:
                if file.read(len(_REPORT_START)) != _REPORT_START:
                    yield str(real)


def _walk(folder: str) -> tuple[list[str], dict[str, str]]:
    """At any depth, as SuiteSparse's archives unpack. Each path that is left out has its reason."""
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
