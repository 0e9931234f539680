"""Opens a file of trials from elsewhere, for `tilewright cache import`.

An SQLite file can hold programs (views, triggers, generated columns) and pages that lead to each other
without end. So nothing is read from its tables until they prove to be declared exactly as ours are.
"""

import itertools
import math
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tilewright.core.errors import FileError, StoreError
from tilewright.runtime.files import reading
from tilewright.tuning import store
from tilewright.tuning.store import Store

MAX_FILE_BYTES = 512 << 20
MAX_ROW_BYTES = 4 << 20
MAX_ROWS = {"problems": 20_000, "searches": 50_000, "trials": 2_000_000}
MAX_CONFIG_LENGTH = 1 << 16
MAX_DEPTH = 64

# Steps of SQLite's virtual machine. Loading our schema takes about a hundred.
_MAX_SCHEMA_STEPS = 2000
_MAX_STATEMENT_BYTES = 10_000
_PIECE_BYTES = 1 << 20


@contextmanager
def open_foreign(path: str | os.PathLike[str]) -> Iterator[Store]:
    """A checked copy in the current format. The file is not changed."""
    with tempfile.NamedTemporaryFile() as copy:
        with reading(path) as file:
            size = os.fstat(file.fileno()).st_size
            # A pipe's size is known only once it has been read.
            while size <= MAX_FILE_BYTES and (piece := file.read(_PIECE_BYTES)):
                copy.write(piece)
                size = max(size, copy.tell())
            copy.flush()
        if size > MAX_FILE_BYTES:
            raise FileError(f"cannot import {path}: it has more than {MAX_FILE_BYTES:,} bytes")
        with closing(sqlite3.connect(copy.name)) as connection:
            try:
                _check(connection, Path(path))
            except StoreError as error:
                raise FileError(str(error)) from error
            except (sqlite3.Error, RecursionError, OverflowError, MemoryError, UnicodeError) as error:
                raise FileError(
                    f"cannot import {path}: it is damaged, or is not from `tilewright cache export` "
                    f"({error!s:.200})"
                ) from error
            yield Store(connection)


def _check(connection: sqlite3.Connection, path: Path) -> None:
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_ROW_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, _MAX_STATEMENT_BYTES)
    connection.set_progress_handler(lambda: True, _MAX_SCHEMA_STEPS)
    [(version,)] = connection.execute("PRAGMA user_version")
    if 1 <= version <= store.FORMAT_VERSION and _schema(connection) != _schema_of_format(version):
        raise sqlite3.DatabaseError("its tables are not those of a trial store")
    connection.set_progress_handler(None, 0)
    if 1 <= version <= store.FORMAT_VERSION:
        # It stops at the first fault, so at the first page that is reached twice.
        [(verdict,), *_] = connection.execute("PRAGMA integrity_check(1)")
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict)
    store.upgrade(connection, path, must_exist=True)
    for table, most in MAX_ROWS.items():
        [(count,)] = connection.execute(f"SELECT count(*) FROM {table}")
        if count > most:
            raise FileError(f"cannot import {path}: it has {count:,} {table}, and the limit is {most:,}")
        _check_types(connection, table)
    for table, column in ("trials", "config"), ("searches", "winner"), ("problems", "features"):
        if connection.execute(
            f"SELECT 1 FROM {table} WHERE length({column}) > ?", [MAX_CONFIG_LENGTH]
        ).fetchone():
            raise FileError(
                f"cannot import {path}: one of its {table} has a {column} field of more than "
                f"{MAX_CONFIG_LENGTH:,} characters"
            )
    # Without it, finding each problem's searches would scan all of them.
    connection.execute("CREATE INDEX searches_by_key ON searches (key)")
    _check_rows(connection)


def _schema(connection: sqlite3.Connection) -> set[tuple[str, ...]]:
    rows = connection.execute("SELECT type, name, tbl_name, sql FROM sqlite_master")
    return {tuple(" ".join(str(cell).split()) for cell in row) for row in rows}


def _schema_of_format(version: int) -> set[tuple[str, ...]]:
    with closing(sqlite3.connect(":memory:")) as connection:
        for statement in itertools.chain.from_iterable(store.MIGRATIONS[:version]):
            connection.execute(statement)
        return _schema(connection)


def _check_types(connection: sqlite3.Connection, table: str) -> None:
    """SQLite lets any column hold a value of any type."""
    for _, column, kind, *_ in connection.execute(f"PRAGMA table_info({table})").fetchall():
        query = f"SELECT 1 FROM {table} WHERE typeof({column}) NOT IN (?, 'null')"
        if connection.execute(query, [kind.lower()]).fetchone():
            raise sqlite3.DatabaseError(f"the column {column} of its {table} has a value that is not {kind}")


def _check_rows(connection: sqlite3.Connection) -> None:
    other = Store(connection)
    keys = [key for (key,) in connection.execute("SELECT key FROM problems ORDER BY rowid")]
    for key, problem in zip(keys, other.problems(), strict=True):
        if key != problem.key:
            raise sqlite3.DatabaseError("a problem is filed under another's key")
        trials = other.trials(problem)
        times = [time for trial in trials for time in (trial.time, trial.score) if time is not None]
        if not all(0 <= time < math.inf for time in times):
            raise sqlite3.DatabaseError("a trial's time is negative or infinite")
        if not all(isinstance(value, float) or abs(value) < 2**64 for value in problem.features.values()):
            raise sqlite3.DatabaseError("a problem's feature is out of range")
        configs = [trial.config for trial in trials] + [search.winner for search in other.searches(problem)]
        if not _is_shallow([value for config in configs for value in config.values()], (tuple,)):
            raise sqlite3.DatabaseError("a parameter's value is not a number, a text or a list of them")
        if not _is_shallow([other.summary(key)], (list, dict)):
            raise sqlite3.DatabaseError("a problem's report is not one that Tilewright writes")


def _is_shallow(values: list[Any], containers: tuple[type, ...]) -> bool:
    """Whether they nest only in `containers`, and so little that later code can walk them by recursion."""
    for _ in range(MAX_DEPTH):
        nested = [value for value in values if isinstance(value, list | tuple | dict)]
        if not all(isinstance(value, containers) for value in nested):
            return False
        values = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    return not values
