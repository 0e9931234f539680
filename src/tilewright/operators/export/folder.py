"""Puts an export's files in a folder: all or none, and in place of nothing but an earlier export's."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tilewright.core.errors import FileError
from tilewright.runtime.files import read_text, refuse_own_data, user_path

Files = Mapping[str, Sequence[bytes | memoryview] | None]
"""The pieces of each file, by its name. None is for one that `make` will write."""

_MANIFEST = ".tilewright-export.json"


def check(folder: str | os.PathLike[str], name: str, files: Files) -> None:
    with _explaining(folder) as path:
        replaceable(path, name, files)
        nearest = next(each for each in (path, *path.parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def publish(folder: str | os.PathLike[str], name: str, files: Files) -> None:
    with _explaining(folder) as path, ExitStack() as undo:
        old = replaceable(path, name, files)
        for each in reversed((path, *path.parents)):
            if not each.exists():
                each.mkdir()
                undo.callback(each.rmdir)
        with tempfile.TemporaryDirectory(dir=path, prefix=".draft-") as draft, ExitStack() as moves:
            digests = {file: _write(Path(draft, file), pieces) for file, pieces in files.items() if pieces}
            manifest = json.dumps({"format": 1, "name": name, "files": digests}, indent=1)
            Path(draft, _MANIFEST).write_text(manifest)
            aside = [(path / file, Path(draft, f"old-{file}")) for file in old]
            for source, target in aside + [
                (Path(draft, file), path / file) for file in (*digests, _MANIFEST)
            ]:
                source.rename(target)
                moves.callback(target.rename, source)
            moves.pop_all()
        undo.pop_all()


@contextmanager
def _explaining(folder: str | os.PathLike[str]) -> Iterator[Path]:
    if isinstance(folder, str) and (not folder or "\0" in folder):
        raise FileError(f"cannot export to {os.fspath(folder)!r}: it is not the name of a folder")
    refuse_own_data(folder)
    try:
        yield Path(os.path.realpath(user_path(folder)))
    except OSError as error:
        raise FileError(f"cannot export to {folder}: {error.strerror or error}") from error


def _write(path: Path, pieces: Iterable[bytes | memoryview]) -> str:
    with path.open("wb") as file:
        file.writelines(pieces)
    return _digest(path)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def replaceable(path: Path, name: str, files: Files) -> list[str]:
    """The files that an earlier export wrote and nobody has changed. Raises if any other is in the way."""
    present = set(os.listdir(path)) if path.exists() else set()
    plain = {file for file in present if (path / file).is_file() and not (path / file).is_symlink()}
    earlier, digests = None, {}
    if _MANIFEST in plain:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            manifest = json.loads(read_text(path / _MANIFEST))
            earlier, digests = manifest["name"], dict(manifest["files"])
    if earlier not in (None, name):
        raise FileError(f"cannot export {name} to {path}: it holds the export {earlier}; use another folder")
    own = [file for file in plain & digests.keys() if _digest(path / file) == digests[file]]
    own += [_MANIFEST] * bool(earlier)
    # What `make` built from an earlier export, it will build again.
    needed = {_MANIFEST, *(file for file, pieces in files.items() if pieces is not None or not earlier)}
    if others := sorted(needed & present - set(own)):
        raise FileError(
            f"cannot export to {path}: that would replace {', '.join(others)}, which an export did not write "
            f"or which changed since; move {'it' if len(others) == 1 else 'them'} away, or use another folder"
        )
    return own
