"""The paths that a command's options lead it to write, in the form that `check_outputs` takes."""

import os
from collections.abc import Iterable
from pathlib import Path

from tilewright.operators.export.folder import replaceable
from tilewright.operators.export.sources import names_of
from tilewright.runtime.files import user_path


def export_files(folder: Path, name: str) -> list[Path]:
    """Those that every export writes, and those of an earlier one that this one would remove."""
    files = names_of(name)
    return [folder / file for file in (*files, *replaceable(user_path(folder), name, files))]


def in_new_folders(paths: Iterable[Path]) -> list[Path]:
    """For outputs whose folders are made as needed: each one, or else the first folder made for it."""
    found = []
    for path in paths:
        real = Path(os.path.realpath(user_path(path).parent), path.name)
        found.append(next(each for each in (real, *real.parents) if os.path.exists(each.parent)))
    return list(dict.fromkeys(found))
