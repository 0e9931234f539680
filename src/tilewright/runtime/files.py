"""Users' files: reading one within limits, and writing one so that it is either whole or as it was."""

import io
import os
import re
import select
import shutil
import stat
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tilewright.errors import FileError, InputError

MAX_TEXT_LENGTH = 1 << 20
MAX_TOML_LENGTH = 1 << 19
MAX_TOML_DEPTH = 16
MAX_PIPE_WAIT_SECONDS = 3

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_DOTTED_KEY = rf"(?:\.{_KEY_PART}){{{MAX_TOML_DEPTH}}}"


def user_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    if "\0" in str(path):
        raise InputError(f"a path cannot hold a null character, and {str(path)!r:.80} does")
    # Path.expanduser would raise on a name such as ~draft.mtx.
    return Path(os.path.expanduser(path))


@contextmanager
def reading(path: object) -> Iterator[io.BufferedReader]:
    """Opens a user's file or pipe. Unlike `open`, it does not wait for a writer that never comes."""
    try:
        with open(
            user_path(path), "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
        ) as file:
            os.set_blocking(file.fileno(), True)
            if file.isatty():
                raise FileError(f"cannot read {path}: it is a terminal; give a file or a pipe")
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                waiting = select.poll()
                waiting.register(file, select.POLLIN)
                # With no writer, peek returns nothing at once. With a slow one, it waits for the data.
                if not waiting.poll(1000 * MAX_PIPE_WAIT_SECONDS) and not file.peek(1):
                    raise FileError(f"cannot read {path}: it is a pipe that no program is writing to")
            yield file
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error


def read_text(path: object, max_length: int = MAX_TEXT_LENGTH) -> str:
    """A small file that a user typed."""
    try:
        with reading(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as decoded:
            text = decoded.read(max_length + 1)
    except UnicodeDecodeError as error:
        raise FileError(f"cannot read {path}: it is not UTF-8 text; save it as that") from error
    if len(text) > max_length:
        raise FileError(f"cannot read {path}: it is longer than {max_length:,} characters")
    return text


def read_toml(path: object) -> dict[str, Any]:
    """A TOML file whose values are shallow and small enough to walk and to print."""
    text = read_text(path, MAX_TOML_LENGTH)
    too_deep = f"cannot read {path}: its tables, lists or dotted keys nest more than {MAX_TOML_DEPTH} deep"
    too_large = f"cannot read {path}: it has an integer of more than 64 bits"
    # tomllib's time and memory grow with the square of a dotted key's length, so this is checked first.
    if re.search(_LONG_DOTTED_KEY, text):
        raise FileError(too_deep)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FileError(f"cannot read {path}: it is not valid TOML: {error}") from error
    except RecursionError:
        raise FileError(too_deep) from None
    except ValueError as error:
        raise FileError(too_large) from error
    level: list[Any] = [table]
    for _ in range(MAX_TOML_DEPTH + 1):
        if any(isinstance(value, int) and value.bit_length() > 64 for value in level):
            raise FileError(too_large)
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    if level:
        raise FileError(too_deep)
    return table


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
