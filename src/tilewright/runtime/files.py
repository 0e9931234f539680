"""Users' paths, and writing a file so that it is either whole or as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.errors import FileError, InputError

_MOST_TEXT = 1 << 20


def user_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    # Path.expanduser would raise on a name such as ~draft.mtx.
    return Path(os.path.expanduser(path))


def read_text(path: object) -> str:
    """A small file that a user typed."""
    try:
        with user_path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_TEXT + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"cannot read {path}: it is not UTF-8 text; save it as that") from error
    if len(text) > _MOST_TEXT:
        raise FileError(f"cannot read {path}: it is longer than {_MOST_TEXT:,} characters")
    return text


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


def check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None], names: str) -> None:
    """Finds out before a long job that an output has nowhere to go, or would replace another of its files."""
    taken = {os.path.realpath(user_path(path)) for path in inputs if path}
    for path in filter(None, outputs):
        _check_writable(path)
        if (real := os.path.realpath(user_path(path))) in taken:
            raise InputError(f"{names} must be different files")
        taken.add(real)


def _check_writable(path: Path) -> None:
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
