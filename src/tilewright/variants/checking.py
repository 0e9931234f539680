"""The check of many files: choosing their compilers, and running them side by side."""

import hashlib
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
from typing import Any, NamedTuple, NoReturn

from tilewright.core.errors import DeviceMissingError, FileError, InputError
from tilewright.report.check import left_out_lines
from tilewright.runtime import cache, host
from tilewright.runtime.files import check_outputs, user_path
from tilewright.variants import compilers
from tilewright.variants.compilers.base import Compiler
from tilewright.variants.compilers.pool import Pool
from tilewright.variants.file_check import AllRejected, Examination
from tilewright.variants.inputs import possible_inputs, read_forced_includes, sources_among
from tilewright.variants.paths import tidy
from tilewright.variants.preprocessor.snapshot import still_hold
from tilewright.variants.records import FileReport, LeftOut, Report, Unchecked
from tilewright.variants.selection import Selection, Subject, select
from tilewright.variants.settings import Settings, texts
from tilewright.variants.verdicts.provenance import Unexpected, has_precompiled_headers
from tilewright.variants.verdicts.resolver import Judge

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Progress = Callable[[int, int, int], None]
MAX_JOBS = 256
_OUTPUT_NAMES = "the sources, their headers, the configuration, --junit and --report"


@remembering
def _version() -> str:
    """Of the checker's own code, which the keys in the cache depend on."""
    code = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"\0".join(code)).hexdigest()


def _compilers(subject: Subject, pool: Pool) -> list[Compiler] | Unchecked:
    """One that was asked for must work. Otherwise the first of the language's own that does is taken."""
    language, target = subject.language, subject.settings.target
    asked = [name for name in subject.settings.compilers if compilers.named(name, language, target)]
    if not asked and language == "opencl" and target.extensions is not None:
        # No driver can imitate another device.
        asked = ["clang"]
    try:
        read_forced_includes(subject)
    except FileError as error:
        return Unchecked(subject.path, str(error))
    reasons = []
    for names in [asked] if asked else ([name] for name in compilers.DEFAULTS[language]):
        group = []
        try:
            for name in names:
                for compiler in compilers.named(name, language, target):
                    subject.check_options(compiler, name)
                    pool.describe(compiler)
                    group.append(compiler)
        except DeviceMissingError as error:
            if asked:
                raise
            reasons.append(str(error))
        else:
            return group
    return Unchecked(subject.path, "; and ".join(reasons) + "; or skip the file")


class _Result(NamedTuple):
    report: FileReport | Unchecked
    read: set[str]
    """The files that were read for it."""


def _examine(
    subject: Subject, compiler: Compiler, pool: Pool, compiles: bool, on_run: Callable[[], None]
) -> _Result:
    """A report stands until a file that it depends on changes."""
    # GCC and Clang pass the file's bare name to their subprograms, which read `@name` as a file of flags.
    if (name := os.path.basename(subject.path)).startswith("@") and os.path.exists(name[1:]):
        reason = f"a compiler would take flags from the file {name[1:]}; rename one of the two"
        return _Result(Unchecked(subject.path, reason), set())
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
        if still_hold(depends_on) and not has_precompiled_headers(depends_on):
            read = {path for path, digest in depends_on.items() if digest}
            return _Result(replace(FileReport.from_json(fields), runs=0), read)
    judge = Judge(subject.path, subject.settings, compiler, pool, _version(), on_run)
    try:
        report = _report(judge, compiles)
    except Unexpected:
        judge = Judge(
            subject.path, subject.settings, compiler, pool, _version(), on_run, shares_verdicts=False
        )
        report = _report(judge, compiles)
    snapshot = judge.surroundings.snapshot
    # The compiler read the files later than the snapshot did, and an edit in between would mix two versions.
    if judge.ledger.is_lasting and snapshot.is_current:
        judge.ledger.save()
        if compiles and isinstance(report, FileReport) and not judge.ledger.has_mishaps:
            cache.keep(key, json.dumps([snapshot.digests, asdict(report)]).encode())
    return _Result(report, {*snapshot.looked_at, *judge.read})


def _report(judge: Judge, compiles: bool) -> FileReport | Unchecked:
    try:
        return Examination(judge).report(compiles)
    except FileError as error:
        return Unchecked(judge.path, str(error), excused=isinstance(error, AllRejected))
    except RecursionError:
        return Unchecked(judge.path, "its conditionals, macros or expressions are nested too deeply")


def _left_out(selection: Selection, read: set[str]) -> list[LeftOut]:
    """Less what was checked all the same: through an include, by its own name, or by another path."""
    real = {os.path.realpath(path) for path in read}
    headers = [LeftOut(path, "included by no checked file") for path in selection.headers]
    return [
        each
        for each in dict.fromkeys([*selection.left_out, *headers])
        if os.path.realpath(each.path) not in real
    ]


def _refuse(cause: str, left_out: list[LeftOut]) -> NoReturn:
    lines = left_out_lines([asdict(each) for each in left_out])
    raise InputError("\n".join([f"nothing could be checked: {cause}", *lines]))


def _why_empty(selection: Selection, given: Sequence[str]) -> str:
    if selection.unreadable:
        return f"{selection.unreadable[0].file}: {selection.unreadable[0].reason}"
    if selection.skipped:
        return "every file is skipped"
    return f"there is no .cl, .cu or .c file in {', '.join(given) or 'no paths'}"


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
    outputs: Paths = (),
    **settings: Any,
) -> Report:
    """Compiles the macro variants of files, or of the .cl, .cu and .c files in folders.

    `settings` are the keys of `tilewright.toml`, such as `define`, `include` and `compiler`, and overrule it.
    `progress` is given the checks done, their number, and the compiler's runs so far.
    `cluster` is a Dask scheduler's address, or a `Client`, whose workers compile.
    `outputs` are files that the caller will write. It is an error if one is an input of the check.
    """
    start = time.monotonic()
    if jobs is not None and not (isinstance(jobs, Integral) and 1 <= jobs <= MAX_JOBS):
        raise InputError(f"jobs must be a whole number from 1 to {MAX_JOBS}, not {jobs!r}")
    overrides: Mapping[str, Any] = {key: value for key, value in settings.items() if value is not None}
    given = [os.path.expanduser(path) for path in texts(paths, "paths")]
    Settings().updated({key: value for key, value in overrides.items() if key != "profiles"})
    selection = select(
        given, None if config is None else str(user_path(config)), texts(skip, "skip"), overrides, exact
    )
    if not selection.subjects:
        _refuse(_why_empty(selection, given), _left_out(selection, set()))
    found, written = selection.subjects, [Path(path) for path in texts(outputs, "outputs")]
    if written:
        folders = [*given, *(each.path for each in selection.left_out)]
        inputs = [*map(Path, possible_inputs(selection)), *sources_among(written, folders)]
        check_outputs(inputs, written, _OUTPUT_NAMES)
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
            results = selection.unreadable + [group for _, group in chosen if isinstance(group, Unchecked)]
            for future in as_completed(futures):
                future.result()
                advance(1, 0)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    reports = [future.result().report for future in futures]
    read = {subject.path for subject in found}.union(*(future.result().read for future in futures))
    if written:
        # Only now are the headers known that a macro names.
        check_outputs(map(Path, read), written, _OUTPUT_NAMES)
    files = [report for report in reports if isinstance(report, FileReport)]
    unchecked = list(dict.fromkeys(results + [report for report in reports if isinstance(report, Unchecked)]))
    checked = {file.file for file in files}
    unchecked = [replace(each, excused=each.excused and tidy(each.file) in checked) for each in unchecked]
    left_out = _left_out(selection, read)
    if not files:
        _refuse("; ".join(f"{each.file}: {each.reason}" for each in unchecked[:3]), left_out)
    return Report(files, unchecked, list(selection.skipped), left_out, time.monotonic() - start)
