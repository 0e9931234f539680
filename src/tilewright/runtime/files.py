"""Users' paths, and writing a file so that it is either whole or as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.errors import FileError, InputError


def user_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    # Path.expanduser would raise on a name such as ~draft.mtx.
    return Path(os.path.expanduser(path))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which becomes `path` by an atomic rename unless the block fails."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder) / "file"
        yield draft
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """`replacing`, for a path that the user chose."""
    target = user_path(path)
    try:
        if target.exists() and not target.is_file():
            # A pipe or a device such as /dev/null is written to, never replaced.
            yield target
        else:
            with replacing(Path(os.path.realpath(target))) as draft:
                yield draft
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: Path) -> None:
    """Finds out before a long job that its output has nowhere to go."""
    target = user_path(path)
    try:
        # Opening a pipe would wait for its reader.
        if target.is_dir() or not target.exists():
            target.open("a").close()
            target.resolve().unlink()
        elif not os.access(target, os.W_OK):
            raise FileError(f"cannot write {path}: permission denied")
    except OSError as error:
        cause = "it is a folder" if os.path.isdir(target) else error.strerror
        raise FileError(f"cannot write {path}: {cause}") from error
