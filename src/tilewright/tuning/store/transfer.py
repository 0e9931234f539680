"""Moves stored trials as a whole: to another machine, or out of a damaged file."""

import hashlib
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from tilewright.runtime import cache
from tilewright.runtime.files import replacing, write_file
from tilewright.tuning import store
from tilewright.tuning.store import Store, open_store
from tilewright.tuning.store.foreign import open_foreign

_PAGE_BYTES = 4096
# No row is shorter, which bounds the row numbers that a damaged file can hold.
_MIN_ROW_BYTES = 48
# The header's count of pages. If it is zero, the file's own size counts.
_PAGE_COUNT = slice(28, 32)


class Counts(NamedTuple):
    problems: int
    trials: int


def _counts(of: Store) -> Counts:
    problems = of.problems()
    return Counts(len(problems), sum(len(of.trials(problem)) for problem in problems))


def export_store(path: str | os.PathLike[str]) -> Counts:
    """Writes a consistent copy, even while searches write to it."""
    with open_store() as stored, closing(sqlite3.connect(":memory:")) as copy:
        stored.copy_to(copy)
        counts, image = _counts(Store(copy)), copy.serialize()
    write_file(path, image)
    return counts


def import_store(path: str | os.PathLike[str]) -> Counts:
    """Adds what the store lacks, all or nothing, and returns how much that was. The file is not changed."""
    with open_foreign(path) as other, open_store() as stored:
        before = _counts(stored)
        stored.merge(other)
        return Counts(*(now - was for now, was in zip(_counts(stored), before, strict=True)))


def repair_store() -> tuple[Counts, Path | None]:
    """What the store holds afterwards and, if it was damaged, where the file is kept as it was."""
    with suppress(store.StoreDamaged), open_store() as stored:
        stored.check()
        return _counts(stored), None
    file = store.path()
    with cache.explaining_failure():
        image = bytearray(file.read_bytes())
        kept = file.with_name(f"trials-damaged-{hashlib.sha256(image).hexdigest()[:8]}.sqlite")
        shutil.copyfile(file, kept)
    with closing(sqlite3.connect(":memory:")) as sound, closing(sqlite3.connect(":memory:")) as damaged:
        store.upgrade(sound, file)
        # The first page lists the tables, which start at the same pages in every store.
        image[:_PAGE_BYTES] = sound.serialize()[:_PAGE_BYTES]
        image[_PAGE_COUNT] = bytes(4)
        del image[len(image) // _PAGE_BYTES * _PAGE_BYTES :]
        damaged.deserialize(image.ljust(len(sound.serialize()), b"\0"))
        Store(sound).salvage(damaged, len(image) // _MIN_ROW_BYTES)
        with cache.explaining_failure(), replacing(file.resolve()) as draft:
            draft.write_bytes(sound.serialize())
        return _counts(Store(sound)), kept
