"""The trial store: SQLite, with one commit for each trial."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path

from tilewright.errors import StoreError
from tilewright.runtime import cache
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, config_key

_LOCK_WAIT_SECONDS = 60
# The statements that make each format from the one before.
_MIGRATIONS = [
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
]
FORMAT_VERSION = len(_MIGRATIONS)


@dataclass(frozen=True)
class Problem:
    """What trials are filed under."""

    problem: str
    device: str
    source: str
    title: str
    features: Mapping[str, float] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return cache.digest(self.problem, self.device, self.source)


@dataclass(frozen=True)
class Finished:
    """A search that ran to its end: what it was allowed, and what it chose."""

    strategy: str
    budget: float
    trials: int | None
    winner: Config


def path() -> Path:
    return cache.directory() / "trials.sqlite"


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def problems(self) -> list[Problem]:
        rows = self._db.execute(
            "SELECT problem, device, source, title, features FROM problems ORDER BY rowid"
        )
        return [
            Problem(key, device, source, title, json.loads(features))
            for key, device, source, title, features in rows
        ]

    def trials(self, problem: Problem) -> list[Trial]:
        rows = self._db.execute(
            "SELECT config, status, time, error, detail, cost, score, design FROM trials "
            "WHERE key = ? ORDER BY rowid",
            [problem.key],
        )
        return [Trial(json.loads(config), *rest) for config, *rest in rows]

    def searches(self, problem: Problem) -> list[Finished]:
        rows = self._db.execute(
            "SELECT strategy, budget, trials, winner FROM searches WHERE key = ? ORDER BY rowid",
            [problem.key],
        )
        return [Finished(how, budget, trials, json.loads(won)) for how, budget, trials, won in rows]

    def add_trial(self, problem: Problem, trial: Trial) -> None:
        """A trial that passed is never replaced; one that failed gives way to a later attempt."""
        row = config_key(trial.config), *astuple(trial)[1:]
        statement = """
            INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key, config)
            DO UPDATE SET status = excluded.status, time = excluded.time, error = excluded.error,
                detail = excluded.detail, cost = excluded.cost, score = excluded.score
            WHERE status != 'ok'
        """
        self._add(problem, statement, row)

    def add_search(self, problem: Problem, search: Finished) -> None:
        row = search.strategy, search.budget, search.trials, config_key(search.winner)
        self._add(problem, "INSERT INTO searches VALUES (?, ?, ?, ?, ?)", row)

    def empty(self) -> None:
        self._db.executescript(
            "BEGIN IMMEDIATE; DELETE FROM searches; DELETE FROM trials; DELETE FROM problems; COMMIT; VACUUM;"
        )

    def _add(self, problem: Problem, statement: str, row: tuple[object, ...]) -> None:
        named = problem.key, problem.problem, problem.device, problem.source, problem.title
        with self._db:
            self._db.execute(
                "INSERT OR IGNORE INTO problems VALUES (?, ?, ?, ?, ?, ?)",
                (*named, json.dumps(problem.features)),
            )
            self._db.execute(statement, (problem.key, *row))


def _migrate(connection: sqlite3.Connection) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        # Read again under the lock: another run may have got here first.
        [(version,)] = connection.execute("PRAGMA user_version")
        for statement in (statement for step in _MIGRATIONS[version:] for statement in step):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {max(version, FORMAT_VERSION)}")


@contextmanager
def open_store() -> Iterator[Store]:
    file = path()
    with cache.explaining_failure():
        file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(file, _LOCK_WAIT_SECONDS, isolation_level="IMMEDIATE")) as connection:
            [(version,)] = connection.execute("PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"the trial store {file} has format {version}, and this Tilewright reads up to "
                    f"{FORMAT_VERSION}; upgrade it, or set TILEWRIGHT_CACHE_DIR to another folder"
                )
            if version < FORMAT_VERSION:
                _migrate(connection)
            yield Store(connection)
    except sqlite3.Error as error:
        raise StoreError(
            f"cannot use the trial store {file}: {error}; set TILEWRIGHT_CACHE_DIR to a writable folder "
            "with free space or, if the store is damaged, run `tilewright cache clear`"
        ) from error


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
