"""Writing a file so that it is either whole or as it was."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewright.errors import FileError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which becomes `path` by an atomic rename unless the block fails."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder) / "file"
        yield draft
        draft.replace(path)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """`replacing`, for a path that the user chose."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():
            # A pipe or a device such as /dev/null is written to, never replaced.
            yield target
        else:
            with replacing(target.resolve()) as draft:
                yield draft
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: Path) -> None:
    """Finds out before a long job that its output has nowhere to go."""
    target = path.expanduser()
    if target.is_dir():
        raise FileError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise FileError(f"cannot write {path}: the folder {target.parent} does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise FileError(f"cannot write {path}: permission denied")
