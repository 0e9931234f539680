"""`tilewright.variants.check`: chooses each file's compilers, and checks the files in parallel."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tilewright.core.errors import DeviceMissingError, FileError, InputError
from tilewright.report.check import left_out_lines
from tilewright.runtime import cache, host
from tilewright.runtime.files import check_outputs, user_path
from tilewright.tuning.versions import code_digest
from tilewright.variants import compilers
from tilewright.variants.compilers.base import Compiler
from tilewright.variants.compilers.pool import Pool
from tilewright.variants.file_check import AllRejected, FileCheck
from tilewright.variants.guessing.neighbours import Suggestions, suggestions_for
from tilewright.variants.inputs import possible_inputs, read_forced_includes, sources_among
from tilewright.variants.paths import tidy
from tilewright.variants.preprocessor.snapshot import are_unchanged
from tilewright.variants.records import FileReport, LeftOut, Report, Unchecked
from tilewright.variants.selection import SelectedFile, Selection, select
from tilewright.variants.settings import Settings, texts
from tilewright.variants.verdicts.provenance import UnexpectedInput, has_precompiled_headers
from tilewright.variants.verdicts.resolver import VerdictResolver

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Progress = Callable[[int, int, int], None]
MAX_JOBS = 256
_OUTPUT_NAMES = "the sources, their headers, the configuration, --junit, --sarif and --report"


def _compilers(selected: SelectedFile, pool: Pool) -> list[Compiler] | Unchecked:
    """Those that the user named, which must work; otherwise the language's first default that works."""
    language, target = selected.language, selected.settings.target
    asked = [name for name in selected.settings.compilers if compilers.named(name, language, target)]
    if not asked and language == "opencl" and target.extensions is not None:
        # Only Clang can imitate a device with a given set of extensions.
        asked = ["clang"]
    try:
        read_forced_includes(selected)
    except FileError as error:
        return Unchecked(selected.path, str(error))
    reasons = []
    for names in [asked] if asked else ([name] for name in compilers.DEFAULTS[language]):
        group = []
        try:
            for name in names:
                for compiler in compilers.named(name, language, target):
                    selected.check_options(compiler, name)
                    pool.describe(compiler)
                    group.append(compiler)
        except DeviceMissingError as error:
            if asked:
                raise
            reasons.append(str(error))
        else:
            return group
    return Unchecked(selected.path, "; and ".join(reasons) + "; or skip the file")


class _Result(NamedTuple):
    report: FileReport | Unchecked
    read: set[str]
    """The files that the check read."""


def _check_file(
    selected: SelectedFile,
    compiler: Compiler,
    suggestions: Suggestions,
    pool: Pool,
    compiles: bool,
    on_run: Callable[[], None],
) -> _Result:
    """Checks one file with one compiler, or returns the cached report if no input has changed."""
    # GCC and Clang pass the file's bare name to their subprograms, which read `@name` as a file of flags.
    if (name := os.path.basename(selected.path)).startswith("@") and os.path.exists(name[1:]):
        reason = f"a compiler would take flags from the file {name[1:]}; rename one of the two"
        return _Result(Unchecked(selected.path, reason), set())
    description = pool.describe(compiler)
    key = [
        "report",
        code_digest("variants"),
        description,
        repr(compiler),
        selected.path,
        os.getcwd(),
        repr(suggestions),
        repr(selected.settings.grid),
        repr(replace(selected.settings, unused_profiles=frozenset())),
    ]
    if compiles and (kept := cache.recall(key)):
        depends_on, fields = json.loads(kept)
        if are_unchanged(depends_on) and not has_precompiled_headers(depends_on):
            read = {path for path, digest in depends_on.items() if digest}
            return _Result(replace(FileReport.from_json(fields), runs=0), read)
    new_resolver = partial(VerdictResolver, selected.path, selected.settings, compiler, pool, on_run)
    try:
        report = _report(resolver := new_resolver(), suggestions, compiles)
    except UnexpectedInput:
        report = _report(resolver := new_resolver(shares_verdicts=False), suggestions, compiles)
    snapshot = resolver.environment.snapshot
    # The compiler read the files later than the snapshot did, and an edit in between would mix two versions.
    if resolver.diagnostics.is_persistent and snapshot.is_current:
        resolver.diagnostics.save()
        if compiles and isinstance(report, FileReport) and not resolver.diagnostics.has_transient_failures:
            cache.keep(key, json.dumps([snapshot.digests, asdict(report)]).encode())
    return _Result(report, {*snapshot.looked_at, *resolver.read})


def _report(resolver: VerdictResolver, suggestions: Suggestions, compiles: bool) -> FileReport | Unchecked:
    try:
        return FileCheck(resolver, suggestions, compiles).report()
    except FileError as error:
        return Unchecked(resolver.path, str(error), excused=isinstance(error, AllRejected))
    except RecursionError:
        return Unchecked(resolver.path, "its conditionals, macros or expressions are nested too deeply")


def _left_out(selection: Selection, read: set[str]) -> list[LeftOut]:
    """What the selection left out, unless it was read anyway: as an include, by name, or by another path."""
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
    return f"there is no .cl, .opencl, .cu or .c file in {', '.join(given) or 'no paths'}"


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
    """Compiles the macro variants of kernels, and reports the few macros that each failure needs.

    Args:
        paths: Files, or folders of .cl, .opencl, .cu and .c files.
        config: The configuration file. By default each file takes the nearest `tilewright.toml`.
        skip: Patterns of files to leave out.
        jobs: Compilations at once. By default, one for each core.
        plan_only: Count the variants, and compile none.
        exact: Compile only the variant that `define` gives, with no configuration and no guesses.
        progress: Called with the checks finished, the checks in all, and the compilations so far.
        cluster: A Dask scheduler's address, or a `Client`, whose workers compile.
        outputs: Files that the caller will write. It is an error if one is an input of the check.
        **settings: Keys of `tilewright.toml`, such as `define`, `include` and `compiler`. They overrule it.

    Returns:
        The report, with `ok`, `failures` and `to_json()`.

    Example:
        report = tw.variants.check("kernels", define={"REAL": "float"})
        for failure in report.failures:
            print(failure.file, failure.line, failure.macros)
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
    if not selection.files:
        _refuse(_why_empty(selection, given), _left_out(selection, set()))
    found, written = selection.files, [Path(path) for path in texts(outputs, "outputs")]
    if written:
        folders = [*given, *(each.path for each in selection.left_out)]
        inputs = [*map(Path, possible_inputs(selection)), *sources_among(written, folders)]
        check_outputs(inputs, written, _OUTPUT_NAMES)
    named = Settings().updated({"compiler": overrides.get("compiler", ())})
    if named.compilers and not any(
        compilers.named(name, selected.language, named.target)
        for name in named.compilers
        for selected in found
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

    # Planning holds the GIL, so a few files at a time are enough to keep the compilers busy.
    with ThreadPoolExecutor(min(jobs or host.cores(), 8) + 1) as threads, _pool(jobs, cluster) as pool:
        chosen = [(selected, _compilers(selected, pool)) for selected in found]
        suggested = {} if plan_only or exact else suggestions_for(selection)
        work = [
            (selected, compiler, suggested.get((selected.path, selected.language), Suggestions()))
            for selected, group in chosen
            if isinstance(group, list)
            for compiler in group
        ]
        try:
            futures = [threads.submit(_check_file, *each, pool, not plan_only, advance) for each in work]
            results = selection.unreadable + [group for _, group in chosen if isinstance(group, Unchecked)]
            for future in as_completed(futures):
                future.result()
                advance(1, 0)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    reports = [future.result().report for future in futures]
    read = {selected.path for selected in found}.union(*(future.result().read for future in futures))
    if written:
        # Headers that are included through a macro are known only after the check.
        check_outputs(map(Path, read), written, _OUTPUT_NAMES)
    files = [report for report in reports if isinstance(report, FileReport)]
    unchecked = list(dict.fromkeys(results + [report for report in reports if isinstance(report, Unchecked)]))
    checked = {file.file for file in files}
    unchecked = [replace(each, excused=each.excused and tidy(each.file) in checked) for each in unchecked]
    left_out = _left_out(selection, read)
    if not files:
        _refuse("; ".join(f"{each.file}: {each.reason}" for each in unchecked[:3]), left_out)
    return Report(files, unchecked, list(selection.skipped), left_out, time.monotonic() - start)
