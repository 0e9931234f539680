"""Users' files: reading one within limits, and writing one so that it is either whole or as it was."""

import io
import os
import re
import select
import shutil
import stat
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from tilewright.core.errors import FileError, InputError

MAX_TEXT_LENGTH = 1 << 20
MAX_TOML_LENGTH = 1 << 19
MAX_TOML_DEPTH = 16
MAX_PIPE_WAIT_SECONDS = 3

# What Tilewright keeps in the cache directory, which may be a folder that holds users' files too.
_OWN_DATA = "binaries", *(f"trials.sqlite{ending}" for ending in ("", "-journal", "-wal", "-shm"))

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_DOTTED_KEY = rf"(?:\.{_KEY_PART}){{{MAX_TOML_DEPTH}}}"


def user_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    if "\0" in str(path):
        raise InputError(f"a path cannot hold a null character, and {str(path)!r:.80} does")
    # Path.expanduser would raise on a name such as ~draft.mtx.
    return Path(os.path.expanduser(path))


def cache_directory() -> Path:
    chosen = os.environ.get("TILEWRIGHT_CACHE_DIR")
    return user_path(chosen).absolute() if chosen else platformdirs.user_cache_path("tilewright")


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
    with _explaining_write(path) as target:
        if _is_stream(target):
            yield target
        elif descriptor := _redirected_to(target):
            # As in `--output /dev/stdout >> log`, where replacing the log would lose what it holds.
            with tempfile.NamedTemporaryFile() as file, open(descriptor, "wb", closefd=False) as stream:
                yield Path(file.name)
                sys.stdout.flush()
                shutil.copyfileobj(file, stream)
        else:
            with replacing(_real(target)) as draft:
                yield draft
                # Otherwise a crash soon after the rename could leave neither the old file nor the new.
                with draft.open("rb") as written:
                    os.fsync(written.fileno())


def write_file(path: str | os.PathLike[str], contents: str | bytes) -> None:
    with writing(path) as draft:
        draft.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None], names: str) -> None:
    """Finds out before a long job that an output has nowhere to go, or would replace another of its files.

    Two paths are the same file if they lead to it by any spelling or link. No output is opened or created.
    """
    taken = {_identity(user_path(path)): path for path in inputs if path}
    with ExitStack() as cleanup:
        probes: dict[Path, Path] = {}
        for path in filter(None, outputs):
            with _explaining_write(path) as target:
                if _is_stream(target):
                    continue
                real = _real(target)
                identities = [_identity(real)]
                if not _redirected_to(target):
                    if real.parent not in probes:
                        folder = tempfile.TemporaryDirectory(dir=real.parent, prefix=".draft-")
                        probes[real.parent] = Path(cleanup.enter_context(folder))
                    # A file of the same name nearby shows whether the file system allows that name, and
                    # whether it tells it from an earlier output's that differs only in case.
                    (probe := probes[real.parent] / real.name).touch()
                    identities.append(_identity(probe))
            if other := next((taken[each] for each in identities if each in taken), None):
                raise InputError(f"{names} must be different files, and writing {path} would replace {other}")
            taken |= dict.fromkeys(identities, path)


def refuse_own_data(path: str | os.PathLike[str]) -> None:
    """Raises if a file or folder written at `path` would replace or be among Tilewright's stored data."""
    cache, real = _real(cache_directory()), _real(user_path(path))
    own = {_identity(cache / name) for name in _OWN_DATA}
    inside = any(_identity(each) in own for each in (real, *real.parents))
    if inside or (cache.is_relative_to(real) and not os.path.isdir(real)):
        raise FileError(
            f"cannot write {path}: Tilewright keeps its own trials and compiled kernels there; "
            f"choose a path outside {cache_directory()}"
        )


@contextmanager
def _explaining_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Refuses a path that must not be written, and turns a failure to write it into a `FileError`."""
    target = user_path(path)
    refuse_own_data(path)
    try:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(target.stat().st_mode):
                raise FileError(f"cannot write {path}: it is a folder")
            if not os.access(target, os.W_OK):
                raise FileError(f"cannot write {path}: permission denied")
        yield target
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _identity(path: Path | int) -> object:
    """Equal for every name of a file. One that does not exist is known by its path, with links followed."""
    try:
        status = os.stat(path)
    except OSError:
        return path if isinstance(path, int) else _real(path)
    return status.st_dev, status.st_ino


def _is_stream(path: Path) -> bool:
    """A pipe or a device such as /dev/null is written to, never replaced."""
    return path.exists() and not path.is_file()


def _redirected_to(path: Path) -> int | None:
    """The descriptor of standard output or standard error, if it goes to this file."""
    return next((descriptor for descriptor in (1, 2) if _identity(descriptor) == _identity(path)), None)
