"""The check of many files: choosing their compilers, and running them side by side."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache as remembering
from numbers import Integral
from pathlib import Path
from typing import Any

from tilewright.errors import DeviceMissingError, FileError, InputError
from tilewright.runtime import cache, host
from tilewright.runtime.files import user_path
from tilewright.variants import compilers
from tilewright.variants.compilers.base import Compiler
from tilewright.variants.compilers.pool import Pool
from tilewright.variants.examination import AllRejected, Examination
from tilewright.variants.judging.judge import Judge
from tilewright.variants.preprocessor.surroundings import file_digest
from tilewright.variants.records import FileReport, Report, Unchecked
from tilewright.variants.settings import Settings, texts
from tilewright.variants.subjects import Subject, subjects

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Progress = Callable[[int, int, int], None]
_MOST_JOBS = 256


@remembering
def _version() -> str:
    """Of the checker's own code, which the keys in the cache depend on."""
    return cache.digest([file_digest(str(path)) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def _compilers(subject: Subject, pool: Pool) -> list[Compiler] | Unchecked:
    """One that was asked for must work. Otherwise the first of the language's own that does is taken."""
    language, target = subject.language, subject.settings.target
    asked = [
        compiler
        for name in subject.settings.compilers
        for compiler in compilers.named(name, language, target)
    ]
    if not asked and language == "opencl" and target.extensions is not None:
        # No driver can imitate another device.
        asked = compilers.named("clang", language, target)
    reasons = []
    for group in (
        [asked]
        if asked
        else (compilers.named(name, language, target) for name in compilers.DEFAULTS[language])
    ):
        try:
            for compiler in group:
                pool.describe(compiler)
        except DeviceMissingError as error:
            if asked:
                raise
            reasons.append(str(error))
        else:
            return group
    return Unchecked(subject.path, "; and ".join(reasons), excused=True)


def _examine(
    subject: Subject, compiler: Compiler, pool: Pool, compiles: bool, on_run: Callable[[], None]
) -> FileReport | Unchecked:
    """A report stands until a file that it depends on changes."""
    description = pool.describe(compiler)
    key = [
        "report",
        _version(),
        description,
        repr(compiler),
        subject.path,
        os.getcwd(),
        repr(subject.settings.grid),
        repr(replace(subject.settings, unused_profiles=frozenset())),
    ]
    if compiles and (kept := cache.recall(key)):
        depends_on, fields = json.loads(kept)
        if all(file_digest(path) == digest for path, digest in depends_on.items()):
            return replace(FileReport.from_json(fields), runs=0)
    judge = Judge(subject.path, subject.settings, compiler, pool, _version(), on_run)
    try:
        report = Examination(judge).report(compiles)
    except FileError as error:
        return Unchecked(subject.path, str(error), excused=isinstance(error, AllRejected))
    except RecursionError:
        return Unchecked(subject.path, "its conditionals, macros or expressions are nested too deeply")
    finally:
        judge.ledger.save()
    if compiles and judge.ledger.is_lasting and not judge.ledger.has_mishaps:
        cache.keep(key, json.dumps([judge.surroundings.looked_at, asdict(report)]).encode())
    return report


@contextmanager
def _pool(jobs: int | None, cluster: Any) -> Iterator[Pool]:
    if cluster is None:
        with Pool(jobs or host.cores()) as pool:
            yield pool
        return
    from tilewright.tuning.cluster.connection import connected
    from tilewright.variants.compilers.cluster_pool import ClusterPool

    with connected(cluster) as connection, ClusterPool(connection, jobs) as pool:
        yield pool


def check(
    paths: Paths,
    *,
    config: str | os.PathLike[str] | None = None,
    skip: str | Sequence[str] = (),
    jobs: int | None = None,
    plan_only: bool = False,
    exact: bool = False,
    progress: Progress | None = None,
    cluster: Any = None,
    **settings: Any,
) -> Report:
    """Compiles the macro variants of files, or of the .cl, .cu and .c files in folders.

    `settings` are the keys of `tilewright.toml`, such as `define`, `include` and `compiler`, and overrule it.
    `progress` is given the checks done, their number, and the compiler's runs so far.
    `cluster` is a Dask scheduler's address, or a `Client`, whose workers compile.
    """
    start = time.monotonic()
    if jobs is not None and not (isinstance(jobs, Integral) and 1 <= jobs <= _MOST_JOBS):
        raise InputError(f"jobs must be a whole number from 1 to {_MOST_JOBS}, not {jobs!r}")
    overrides: Mapping[str, Any] = {key: value for key, value in settings.items() if value is not None}
    given = [os.path.expanduser(path) for path in texts(paths, "paths")]
    Settings().updated({key: value for key, value in overrides.items() if key != "profiles"})
    found, skipped = subjects(
        given, None if config is None else str(user_path(config)), texts(skip, "skip"), overrides, exact
    )
    if not found:
        cause = (
            "every file is skipped"
            if skipped
            else f"there is no .cl, .cu or .c file in {', '.join(given) or 'no paths'}"
        )
        raise InputError(f"nothing could be checked: {cause}")
    named = Settings().updated({"compiler": overrides.get("compiler", ())})
    if named.compilers and not any(
        compilers.named(name, subject.language, named.target) for name in named.compilers for subject in found
    ):
        raise InputError(
            f"nothing could be checked: no file is in a language that {' or '.join(named.compilers)} compiles"
        )
    done = runs = 0

    def advance(checks: int = 0, compilations: int = 1) -> None:
        nonlocal done, runs
        done, runs = done + checks, runs + compilations
        if progress:
            progress(done, len(work), runs)

    # Planning holds the interpreter's lock, so a few files at a time are enough to keep the compilers busy.
    with ThreadPoolExecutor(min(jobs or host.cores(), 8) + 1) as threads, _pool(jobs, cluster) as pool:
        chosen = [(subject, _compilers(subject, pool)) for subject in found]
        work = [
            (subject, compiler) for subject, group in chosen if isinstance(group, list) for compiler in group
        ]
        try:
            futures = [threads.submit(_examine, *each, pool, not plan_only, advance) for each in work]
            results = [group for _, group in chosen if isinstance(group, Unchecked)]
            for future in as_completed(futures):
                future.result()
                advance(1, 0)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    reports = [future.result() for future in futures]
    files = [report for report in reports if isinstance(report, FileReport)]
    unchecked = list(dict.fromkeys(results + [report for report in reports if isinstance(report, Unchecked)]))
    if not files:
        raise InputError(
            "nothing could be checked: " + "; ".join(f"{each.file}: {each.reason}" for each in unchecked[:3])
        )
    return Report(files, unchecked, skipped, time.monotonic() - start)
