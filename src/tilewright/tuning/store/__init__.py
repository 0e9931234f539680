"""The trial store: SQLite, with one commit for each trial."""

import itertools
import json
import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from tilewright.core.errors import StoreError
from tilewright.runtime import cache
from tilewright.runtime.files import cache_directory
from tilewright.tuning.records import Status, Trial
from tilewright.tuning.space import Config, config_key, config_of

T = TypeVar("T")
_LOCK_WAIT_SECONDS = 60
# Failures of the file system, which leave the store itself sound.
_FILE_SYSTEM_ERRORS = "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM"
# The statements that make each format from the one before.
MIGRATIONS = [
    [
        """CREATE TABLE problems (
            key TEXT PRIMARY KEY, problem TEXT NOT NULL, device TEXT NOT NULL, source TEXT NOT NULL,
            title TEXT NOT NULL)""",
        """CREATE TABLE trials (
            key TEXT NOT NULL, config TEXT NOT NULL, status TEXT NOT NULL, time REAL, error REAL,
            detail TEXT NOT NULL, cost REAL NOT NULL, score REAL, UNIQUE (key, config))""",
        """CREATE TABLE searches (
            key TEXT NOT NULL, strategy TEXT NOT NULL, budget REAL NOT NULL, trials INTEGER, winner TEXT)""",
    ],
    [
        "ALTER TABLE problems ADD COLUMN features TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE trials ADD COLUMN design TEXT NOT NULL DEFAULT ''",
    ],
    ["ALTER TABLE problems ADD COLUMN portrait TEXT NOT NULL DEFAULT '{}'"],
    [
        "ALTER TABLE trials ADD COLUMN spread REAL NOT NULL DEFAULT 0",
        "ALTER TABLE trials ADD COLUMN disturbed INTEGER NOT NULL DEFAULT 0",
    ],
]
FORMAT_VERSION = len(MIGRATIONS)


@dataclass(frozen=True)
class ProblemRecord:
    """What trials are stored under. `problem` and `source` are digests, and `device` names a model."""

    problem: str
    device: str
    source: str
    title: str
    features: Mapping[str, float] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return cache.digest(self.problem, self.device, self.source)


@dataclass(frozen=True)
class SearchRecord:
    """A search that ran to its end: what it was allowed, and what it chose."""

    strategy: str
    budget: float
    trials: int | None
    winner: Config


class StoreDamaged(StoreError):
    """The store's file is damaged. `tilewright cache repair` can save what is left."""


def _problem(problem: str, device: str, source: str, title: str, features: str) -> ProblemRecord:
    return ProblemRecord(
        problem, device, source, title, {name: value + 0 for name, value in json.loads(features).items()}
    )


def _trial(config: str, *rest: Any) -> Trial:
    trial = Trial(config_of(config), *rest)
    trial = replace(trial, disturbed=bool(trial.disturbed))
    timed = all(isinstance(each, float) and each > 0 for each in (trial.time, trial.score))
    timed &= 0 <= trial.spread < math.inf
    if trial.status not in get_args(Status) or (trial.status == "ok" and not timed):
        raise ValueError("a trial has no sound status and time")
    return trial


def _search(strategy: str, budget: float, trials: int | None, winner: str) -> SearchRecord:
    return SearchRecord(strategy, float(budget), trials and int(trials), config_of(winner))


def _summary(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def _read(reader: Callable[..., T], rows: Iterable[Sequence[Any]]) -> list[T]:
    try:
        return [reader(*row) for row in rows]
    except (ValueError, TypeError, AttributeError) as error:
        raise sqlite3.DatabaseError(f"a row cannot be read: {error}") from error


def path() -> Path:
    return cache_directory() / "trials.sqlite"


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def problems(self) -> list[ProblemRecord]:
        rows = self._db.execute(
            "SELECT problem, device, source, title, features FROM problems ORDER BY rowid"
        )
        return _read(_problem, rows)

    def trials(self, problem: ProblemRecord) -> list[Trial]:
        rows = self._db.execute(
            "SELECT config, status, time, error, detail, cost, score, design, spread, disturbed FROM trials "
            "WHERE key = ? ORDER BY rowid",
            [problem.key],
        )
        return _read(_trial, rows)

    def searches(self, problem: ProblemRecord) -> list[SearchRecord]:
        rows = self._db.execute(
            "SELECT strategy, budget, trials, winner FROM searches WHERE key = ? ORDER BY rowid",
            [problem.key],
        )
        return _read(_search, rows)

    def _searches_by_key(self) -> defaultdict[str, list[tuple[Any, ...]]]:
        """The rows of every problem, in one pass: the table has no index."""
        rows = defaultdict(list)
        for key, *row in self._db.execute("SELECT * FROM searches ORDER BY rowid"):
            rows[key].append(tuple(row))
        return rows

    def latest(self) -> ProblemRecord | None:
        """The problem of the newest trial."""
        keys = [key for (key,) in self._db.execute("SELECT key FROM trials ORDER BY rowid DESC LIMIT 1")]
        return next((problem for problem in self.problems() if problem.key in keys), None)

    def summary(self, key: str) -> dict[str, Any]:
        """What a report shows besides the trials; empty if none was kept."""
        rows = self._db.execute("SELECT portrait FROM problems WHERE key = ?", [key])
        return next(iter(_read(_summary, rows)), {})

    def set_summary(self, key: str, summary: Mapping[str, Any]) -> None:
        with self._db:
            self._db.execute("UPDATE problems SET portrait = ? WHERE key = ?", [json.dumps(summary), key])

    def add_trial(self, problem: ProblemRecord, trial: Trial) -> None:
        """An earlier trial of the configuration gives way only if it failed or was disturbed."""
        with self._db:
            self._insert_trial(problem, trial)

    def fail(self, problem: ProblemRecord, trial: Trial) -> None:
        """Replaces a trial that passed with the failure that came later."""
        self._db.execute(
            "UPDATE trials SET status = ?, detail = ?, time = NULL, score = NULL "
            "WHERE key = ? AND config = ?",
            (trial.status, trial.detail, problem.key, config_key(trial.config)),
        )
        self._db.commit()

    def retime(self, problem: ProblemRecord, trials: Sequence[Trial]) -> None:
        """Takes new times for trials that passed."""
        self._db.executemany(
            "UPDATE trials SET time = ?, score = ?, spread = ?, disturbed = ? "
            "WHERE key = ? AND config = ? AND status = 'ok'",
            [(t.time, t.score, t.spread, t.disturbed, problem.key, config_key(t.config)) for t in trials],
        )
        self._db.commit()

    def add_search(self, problem: ProblemRecord, search: SearchRecord) -> None:
        with self._db:
            self._insert_search(problem, search)

    def empty(self) -> None:
        self._db.executescript(
            "BEGIN IMMEDIATE; DELETE FROM searches; DELETE FROM trials; DELETE FROM problems; COMMIT; VACUUM;"
        )

    def copy_to(self, target: sqlite3.Connection) -> None:
        self._db.backup(target)

    def check(self) -> None:
        """Raises on a file that is damaged, or whose rows are not such as Tilewright writes."""
        [(verdict,), *_] = self._db.execute("PRAGMA integrity_check")
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict)
        for problem in self.problems():
            self.trials(problem), self.summary(problem.key)
        _read(_search, itertools.chain.from_iterable(self._searches_by_key().values()))

    def salvage(self, damaged: sqlite3.Connection, most_rows: int) -> None:
        """Adds each row that can be read. They are asked for singly: a scan would end at a bad page."""
        readers: dict[str, Callable[..., object]] = {
            "problems": lambda *row: (_problem(*row[1:-1]), _summary(row[-1])),
            "trials": lambda *row: _trial(*row[1:]),
            "searches": lambda *row: _search(*row[1:]),
        }
        for (table, reader), number in itertools.product(readers.items(), range(1, most_rows)):
            with suppress(sqlite3.Error, MemoryError):
                for row in damaged.execute(f"SELECT * FROM {table} WHERE rowid = ?", [number]):
                    _read(reader, [row])
                    self._db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        self._db.commit()

    def merge(self, other: "Store") -> None:
        """Adds what this lacks, in one transaction."""
        ours, theirs = self._searches_by_key(), other._searches_by_key()
        with self._db:
            for problem in other.problems():
                for trial in other.trials(problem):
                    self._insert_trial(problem, trial)
                known = set(ours[problem.key])
                for row in theirs[problem.key]:
                    if row not in known:
                        self._insert_search(problem, *_read(_search, [row]))
                self._db.execute(
                    "UPDATE problems SET portrait = ? WHERE key = ? AND portrait = '{}'",
                    [json.dumps(other.summary(problem.key)), problem.key],
                )

    def _insert_trial(self, problem: ProblemRecord, trial: Trial) -> None:
        row = config_key(trial.config), *astuple(trial)[1:]
        statement = """
            INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key, config)
            DO UPDATE SET status = excluded.status, time = excluded.time, error = excluded.error,
                detail = excluded.detail, cost = excluded.cost, score = excluded.score,
                design = excluded.design, spread = excluded.spread, disturbed = excluded.disturbed
            WHERE status != 'ok' OR disturbed
        """
        self._insert(problem, statement, row)

    def _insert_search(self, problem: ProblemRecord, search: SearchRecord) -> None:
        row = search.strategy, search.budget, search.trials, config_key(search.winner)
        self._insert(problem, "INSERT INTO searches VALUES (?, ?, ?, ?, ?)", row)

    def _insert(self, problem: ProblemRecord, statement: str, row: tuple[object, ...]) -> None:
        named = problem.key, problem.problem, problem.device, problem.source, problem.title
        self._db.execute(
            "INSERT OR IGNORE INTO problems VALUES (?, ?, ?, ?, ?, ?, '{}')",
            (*named, json.dumps(problem.features)),
        )
        self._db.execute(statement, (problem.key, *row))


def upgrade(connection: sqlite3.Connection, file: Path, must_exist: bool = False) -> None:
    """Brings a store of any earlier format, or an empty file, to the current one."""
    [(version,)] = connection.execute("PRAGMA user_version")
    if version > FORMAT_VERSION:
        way_out = "" if must_exist else ", or set TILEWRIGHT_CACHE_DIR to another folder"
        raise StoreError(
            f"the trial store {file} has format {version}, and this Tilewright reads up to "
            f"{FORMAT_VERSION}; upgrade it{way_out}"
        )
    if must_exist and version < 1:
        raise sqlite3.DatabaseError("it holds no trials")
    if version == FORMAT_VERSION:
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        # Read again under the lock: another run may have got here first.
        [(version,)] = connection.execute("PRAGMA user_version")
        for statement in (statement for step in MIGRATIONS[version:] for statement in step):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {max(version, FORMAT_VERSION)}")


@contextmanager
def open_store() -> Iterator[Store]:
    file = path()
    with cache.explaining_failure():
        file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(file, _LOCK_WAIT_SECONDS, isolation_level="IMMEDIATE")) as connection:
            try:
                upgrade(connection, file)
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_READONLY"):
                    raise
                # An earlier format that cannot be upgraded in place can still be read.
                connection.deserialize(connection.serialize())
                upgrade(connection, file)
                connection.execute("PRAGMA query_only = ON")
            yield Store(connection)
    except sqlite3.Error as error:
        cause = f"cannot use the trial store {file}: {error}"
        if getattr(error, "sqlite_errorname", "").startswith(_FILE_SYSTEM_ERRORS):
            raise StoreError(
                f"{cause}; its trials are kept: make room, or set TILEWRIGHT_CACHE_DIR to a writable folder"
            ) from error
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise StoreError(f"{cause}; another program has held it for {_LOCK_WAIT_SECONDS} s") from error
        raise StoreDamaged(f"{cause}; run `tilewright cache repair`, which keeps what can be read") from error


def clear() -> None:
    """Empties the store in place, since a running search has it open. A damaged one is removed."""
    if not path().exists():
        return
    try:
        with open_store() as store:
            store.empty()
    except StoreError:
        with cache.explaining_failure():
            path().unlink(missing_ok=True)
            Path(f"{path()}-journal").unlink(missing_ok=True)
