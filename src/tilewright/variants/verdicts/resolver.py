"""Chooses which variants of a file to compile, and infers the verdicts of the others from theirs."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime import cache
from tilewright.tuning.versions import code_digest
from tilewright.variants.compilers import dependencies, messages, probing
from tilewright.variants.compilers.base import Compilation, Compiler, Diagnostic, Job, Verdict
from tilewright.variants.compilers.pool import Pool
from tilewright.variants.planning.axes import Grid, Numbers, Rows, Setting, classes, name_of
from tilewright.variants.planning.plan import VariantPlan
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.snapshot import Snapshot
from tilewright.variants.settings import Settings
from tilewright.variants.verdicts import provenance
from tilewright.variants.verdicts.batch import Batch, Unit, cover
from tilewright.variants.verdicts.bundles import Bundle, bundles, elided_bundles
from tilewright.variants.verdicts.cache import DiagnosticCache

T = TypeVar("T")
CAP, CAP_IN_PARTS = 2_000, 10_000
MAX_HANGS = 4
_WORTH_BUNDLING = 32
_FEW_RUNS = 100
# How far distinct texts may exceed the cap: those that differ only in position or comments share a verdict.
_FORMS_PER_COMPILATION = 4
# With these flags a comment, or a directive that leaves no text, can fail a compilation.
_STRICT_FLAG = re.compile(
    r"(?<![\w-])--?(?:Werror(?!=implicit-function-declaration)|warning-as-error|diag-error|pedantic-errors"
    r"|ansi|std(?!=gnu)|f?trigraphs|finput-charset|fno-dollars-in-identifiers)\b"
)
# With these, so can an unset macro in a condition, whichever branch is taken.
_UNSET_MACRO_FLAG = re.compile(r"-W(?:error=)?(?:undef|everything)\b")


@dataclass(frozen=True)
class Outcomes:
    verdicts: list[Verdict | None]
    """The distinct verdicts. None is for variants abandoned after too many hangs or failures."""
    numbers: Numbers
    """For each variant, the index of its verdict."""

    @property
    def has_verdict(self) -> NDArray[np.bool_]:
        return np.array([verdict is not None for verdict in self.verdicts], bool)[self.numbers]


def _calls_too_early(batch: Batch, verdicts: Sequence[Verdict | None]) -> NDArray[np.bool_]:
    """For each unit, whether it calls a function that the file declares only later, or in other variants.

    The call is an implicit declaration, which changes later diagnostics, so such variants are compiled whole.
    """
    declared = frozenset[str]().union(*(region.declared for region in batch.regions))
    calls = (
        map(messages.undeclared, filter(messages.is_implicit_declaration, verdict or ()))
        for verdict in verdicts
    )
    return np.array([not declared.isdisjoint(names) for names in calls], bool)


class VerdictResolver:
    def __init__(
        self,
        path: str,
        settings: Settings,
        compiler: Compiler,
        pool: Pool,
        on_run: Callable[[], None],
        shares_verdicts: bool = True,
    ) -> None:
        """With `shares_verdicts`, variants with equal text share one, and `UnexpectedInput` may be raised."""
        self.path, self.settings, self.compiler = path, settings, compiler
        self.given_settings = settings
        """As they were before any guess."""
        self.description = description = pool.describe(compiler)
        self.environment = self._new_environment(Snapshot())
        self.read: set[str] = set()
        """The headers that the compiler has listed."""
        self.shares_verdicts = shares_verdicts and not dependencies.has_hidden_includes(compiler.options)
        key = ["verdicts", code_digest("variants"), description, settings.werror, os.path.basename(path)]
        self.diagnostics = DiagnosticCache(key, self.shares_verdicts)
        # The identity has the flags in `CC` and those that a wrapper adds, as well as the options.
        self._is_strict = settings.werror or bool(_STRICT_FLAG.search(description.identity))
        self._in_parts = compiler.checks_by_function and not self._is_strict
        self.cap = (CAP_IN_PARTS if self._in_parts else CAP) if settings.cap is None else settings.cap
        self.runs = self._hangs = 0
        self._pool, self._on_run = pool, on_run

    def _new_environment(self, snapshot: Snapshot) -> IncludeEnvironment:
        return IncludeEnvironment(
            self.compiler.language,
            self.settings.folders,
            self.description.system_folders,
            self._probe,
            self.description.quote_folders,
            self.settings.prelude_of(self.path),
            snapshot,
        )

    def reconfigure(self, settings: Settings) -> None:
        """Changes the macros, the prelude and the include folders, and keeps the verdicts."""
        old, self.settings = self.settings, settings
        if (old.folders, old.prelude) != (settings.folders, settings.prelude):
            self.environment = self._new_environment(self.environment.snapshot)

    def plan(self) -> VariantPlan:
        return VariantPlan(
            self.path,
            self.environment,
            self.settings.grid,
            self.settings.rules,
            vary=not self.settings.exact,
            has_unseen_files=not self.shares_verdicts,
            imitates=self.compiler.imitates,
        )

    def _probe(self, header: str, asked: Sequence[str]) -> dict[str, str] | None:
        known = self.environment.system_header(header) if header else None
        key = cache.digest("probe", header, known and known.digest, asked)
        if (reported := self.diagnostics.get(key)) is None:
            source = probing.question(self.compiler.language, header, asked)
            job = Job(self.path, folders=self.settings.folders, source=source)
            reported = self._pool.submit(self.compiler, job, self.settings.timeout).result().verdict
            self.diagnostics.put(key, reported)
        return probing.answers(asked, reported)

    def job(self, macros: tuple[Setting, ...]) -> Job:
        return Job(self.path, macros, self.settings.folders, self.settings.werror)

    def command(self, macros: tuple[Setting, ...], expansion: Expansion, settings: Settings) -> list[str]:
        """A command line that compiles the file with these macros, and the settings' other files."""
        job = replace(self.job(macros), folders=settings.folders)
        if not expansion.is_rewritten:
            return self.compiler.command(job)
        prelude = (f"--prelude={path}" for path in settings.prelude_of(self.path))
        return [*self.compiler.through_tilewright(job), *prelude]

    def try_macros(
        self, batch: Batch, variants: Iterable[int], macros: Sequence[Setting]
    ) -> dict[int, Verdict]:
        """Compiles variants with more macros, which overrule their own. The verdicts are not kept."""

        def job_of(variant: int) -> Job:
            job = self._whole_job(batch, variant)
            latest = {name_of(head): (head, text) for head, text in (*job.macros, *macros)}
            return replace(job, macros=tuple(latest.values()))

        verdicts = {
            each: done.verdict for each, _, done in self._run((each, job_of(each)) for each in variants)
        }
        if any(map(messages.is_transient, verdicts.values())):
            self.diagnostics.is_persistent = False
        return verdicts

    def batch(self, grid: Grid, rows: Rows, cap: int | None = None) -> Batch:
        """Preprocesses some rows. Raises `TooComplex` if they have far more distinct texts than `cap`."""
        limit = len(rows) if cap is None else max(cap * _FORMS_PER_COMPILATION, min(len(rows), CAP))
        expansion = Expansion(self.environment, grid.table_of(rows), (1 << len(rows)) - 1, self.path, limit)
        if self.shares_verdicts:
            provenance.confirm_no_hidden_inputs(expansion)
        warns_of_unset_macros = self._is_strict and _UNSET_MACRO_FLAG.search(self.description.identity)
        if warns_of_unset_macros or not self.shares_verdicts:
            expansion.isolate(expansion.universe)
        elif self._is_strict:
            expansion.tell_branches_apart()
        # If the compiler cannot list the files that it reads, its description already covers its own headers.
        is_opaque = self.compiler.lists_files and provenance.has_opaque_headers(expansion)
        if expansion.unsure or is_opaque:
            self.diagnostics.is_persistent = False
        return Batch(grid, rows, expansion, limit, self._is_strict, self._in_parts)

    def can_afford(self, batch: Batch) -> bool:
        """Whether it is within the cap. The higher default is only for files that bundles make quick."""
        if not batch.is_within(self.cap):
            return False
        return self.settings.cap is not None or batch.is_within(CAP) or batch.least_runs_in_bundles <= CAP

    def resolve(self, batch: Batch) -> Outcomes:
        """Compiles until the cache decides every variant, or the compiler has hung or failed too often.

        Each round compiles a few variants that together contain all the units that have no verdict yet.
        """
        (units, units_of), (wholes, whole_of) = batch.units, batch.wholes
        budget, start, may_bundle = max(self.cap, CAP), self.runs, batch.in_parts
        while True:
            of_units = list(map(self.diagnostics.verdict, units))
            of_wholes = list(map(self.diagnostics.verdict, wholes))
            unknown = np.array([verdict is None for verdict in of_units], bool)
            faulty = np.array([bool(verdict) for verdict in of_units], bool)
            is_whole = np.array([verdict is not None for verdict in of_wholes], bool)[whole_of[:, 0]]
            needs_whole = _calls_too_early(batch, of_units)[units_of].any(axis=1) & ~is_whole
            undecided = unknown[units_of].any(axis=1) & ~is_whole | needs_whole
            if self.runs - start >= CAP:
                # A syntax error hides what follows it, and compiling every text that has one would never end.
                undecided &= ~faulty[units_of].any(axis=1)
            if not undecided.any() or self._hangs >= MAX_HANGS or self.runs - start >= 3 * budget:
                break
            needed, candidates = np.zeros(len(units), bool), np.flatnonzero(undecided)
            needed[batch.key_numbers[unknown]] = True
            picks = candidates[cover(batch.key_numbers[units_of[candidates]], needed)].tolist()
            if not picks:
                firsts = np.unique(whole_of[candidates, 0], return_index=True)[1]
                picks, may_bundle = candidates[firsts[:CAP]].tolist(), False
            if (
                may_bundle
                and len(picks) > _WORTH_BUNDLING
                and batch.least_runs_in_bundles <= max(len(picks), _FEW_RUNS)
            ):
                self._confirm_includes(batch, picks)
                self._compile_bundled(batch, unknown)
            else:
                self._compile_whole(batch, picks)
            may_bundle = False
        # A variant takes the verdict of its whole text if there is one, and otherwise those of its faulty
        # units.
        own = np.where(np.array([bool(verdict) for verdict in of_wholes], bool)[whole_of], whole_of + 1, 0)
        parts = np.where(faulty[units_of] & ~is_whole[:, None], units_of + 1, 0)
        firsts, numbers = classes([undecided, *own.T, *parts.T], len(own))

        def verdict_of(variant: int) -> Verdict:
            of_parts = (each for unit in parts[variant] if unit for each in of_units[unit - 1] or ())
            return of_wholes[whole_of[variant, 0]] or messages.without_repeats(of_parts)

        return Outcomes([None if undecided[first] else verdict_of(first) for first in firsts], numbers)

    def _confirm_includes(self, batch: Batch, variants: Sequence[int]) -> None:
        """Bundles have no includes, so first compile enough whole variants to confirm every header's path."""
        unconfirmed = {source.real_path for source in list(batch.expansion.sources.values())[1:]} - self.read
        chosen = []
        for variant in variants if unconfirmed else ():
            if not unconfirmed.isdisjoint(included := batch.expansion.included(int(batch.accepted[variant]))):
                unconfirmed -= included
                chosen.append(variant)
        self._compile_whole(batch, chosen)

    def _compile_whole(self, batch: Batch, variants: Iterable[int]) -> None:
        for variant, job, done in self._run((each, self._whole_job(batch, each)) for each in variants):
            self._confirm(batch, variant, job, done)
            self._learn(batch, variant, done.verdict)

    def _compile_bundled(self, batch: Batch, unknown: NDArray[np.bool_]) -> None:
        duplicates: dict[Unit, Unit] = {}
        """Faulty units, each with an earlier unit that has the same errors and is compiled again in its
        stead.
        """
        for bundle, reported in self._run_bundles(elided_bundles(batch, self.path, unknown)):
            first_with: dict[Verdict, Unit] = {}
            for unit, faults in bundle.verdicts(reported):
                if not faults:
                    self.diagnostics.record(unit, ())
                elif (first := first_with.setdefault(faults, unit)) != unit:
                    duplicates[unit] = first
        unknown = np.array([self.diagnostics.verdict(unit) is None for unit in batch.units.distinct], bool)
        for bundle, reported in self._run_bundles(bundles(batch, self.path, unknown, duplicates)):
            for unit, verdict in bundle.verdicts(reported):
                self.diagnostics.record(unit, verdict)
        for unit, first in duplicates.items():
            if faults := self.diagnostics.verdict(first) or ():
                self.diagnostics.record(unit, faults)

    def _run_bundles(self, listed: Iterable[Bundle]) -> Iterator[tuple[Bundle, Verdict]]:
        for bundle, _, done in self._run((each, each.job) for each in listed):
            if done.read:
                raise provenance.UnexpectedInput
            yield bundle, done.verdict

    def _is_self_contained(self, batch: Batch, variant: int) -> bool:
        return (
            not self.compiler.lists_files
            and self.shares_verdicts
            and provenance.is_self_contained(
                batch.expansion, int(batch.accepted[variant]), self.description.system_folders
            )
        )

    def _whole_job(self, batch: Batch, variant: int) -> Job:
        job, expansion = self.job(batch.definitions(variant)), batch.expansion
        if self._is_self_contained(batch, variant):
            job = replace(job, folders=())
        elif not expansion.is_rewritten and self.compiler.reads(
            source.data for source in expansion.sources.values()
        ):
            # A job that names its file stays on this machine, even with a cluster.
            is_unsure = not self.shares_verdicts or expansion.unsure >> int(batch.accepted[variant]) & 1
            if self._pool.shares_files or is_unsure:
                return job
        source = expansion.flattened(int(batch.accepted[variant]))
        return replace(job, source=source, labelled=tuple(expansion.sources))

    def _confirm(self, batch: Batch, variant: int, job: Job, done: Compilation) -> None:
        """Checks which files the compiler read, and stops persisting verdicts if that cannot be known."""
        self.read |= done.read or set()
        row = int(batch.accepted[variant])
        if (
            not self.shares_verdicts
            or batch.expansion.unsure >> row & 1
            or messages.is_transient(done.verdict)
        ):
            return
        if self._is_self_contained(batch, variant):
            provenance.confirm_self_contained(done)
        elif done.read is None:
            self.diagnostics.is_persistent = False
        else:
            provenance.confirm_listed(batch.expansion, row, done.read, is_flattened=job.source is not None)
            if done.read and not self._pool.shares_files:
                # The headers were read on another machine, so their changes could not be seen here.
                self.diagnostics.is_persistent = False

    def _run(self, jobs: Iterable[tuple[T, Job]]) -> Iterator[tuple[T, Job, Compilation]]:
        """Submits a few jobs at a time, so that other files get their turn and few sources are in memory."""
        waiting = iter(jobs)
        running: deque[tuple[T, Job, Future[Compilation]]] = deque()
        while self._hangs < MAX_HANGS:
            while len(running) < 4 * self._pool.jobs and (following := next(waiting, None)):
                running.append(
                    (*following, self._pool.submit(self.compiler, following[1], self.settings.timeout))
                )
            if not running:
                break
            tag, job, future = running.popleft()
            yield tag, job, (done := future.result())
            self.runs += 1
            self._hangs += any(each.kind == "timeout" for each in done.verdict)
            self._on_run()
        for *_, future in running:
            future.cancel()

    def _learn(self, batch: Batch, variant: int, verdict: Verdict) -> None:
        """Records a whole variant's verdict, and each unit's share of it as far as that can be trusted."""
        self.diagnostics.record(batch.wholes.distinct[batch.wholes.of[variant, 0]], verdict)
        if not batch.in_parts:
            return
        by_region: list[list[Diagnostic]] = [[] for _ in batch.regions]
        for diagnostic in verdict:
            owners = [
                share
                for share, region in zip(by_region, batch.regions, strict=True)
                if any(span.holds(diagnostic.path, diagnostic.line) for span in region.form(variant).spans)
            ]
            if len(owners) != 1:
                return
            owners[0].append(diagnostic)
        implicitly_declared: set[str | None] = set()
        for unit, share, region in zip(batch.units.of[variant], by_region, batch.regions, strict=True):
            if region.words.isdisjoint(implicitly_declared):
                self.diagnostics.record(batch.units.distinct[unit], tuple(share))
            if any(map(messages.breaks_parsing, share)):
                return
            implicitly_declared.update(
                map(messages.undeclared, filter(messages.is_implicit_declaration, share))
            )
