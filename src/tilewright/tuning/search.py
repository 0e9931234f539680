"""The search loop: propose, compile, measure, record, and time the finalists again."""

import itertools
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial

from tilewright.core.errors import CompileError, DeviceError, TuningError
from tilewright.core.units import counted, duration
from tilewright.runtime.cache import digest
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning import finals, reference_check
from tilewright.tuning.budget import Budget
from tilewright.tuning.causes import explained, headline
from tilewright.tuning.measurement.pool import COMPILE_SECONDS, DeviceWorker, WorkerPool, local_devices
from tilewright.tuning.measurement.sampling import Estimate
from tilewright.tuning.measurement.worker import Crashed, Hung, Lost, OutOfTime
from tilewright.tuning.records import Result, Status, Trial, attempts, ranked, reference_trial
from tilewright.tuning.reference_check import ReferenceFailed
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Config, SpaceTooSparse, config_key, config_text
from tilewright.tuning.store import ProblemRecord, SearchRecord, Store, open_store
from tilewright.tuning.strategies import STRATEGIES
from tilewright.tuning.strategies.context import Proposals, SearchContext
from tilewright.tuning.strategies.warm_start import find_similar
from tilewright.tuning.task import Task
from tilewright.tuning.verify import WrongResult

_log = logging.getLogger(__name__)
# The largest share of the budget that is reserved for timing the finalists again.
_FINALS_SHARE = 0.2
# Cutting a call short kills its worker, so one that is under way at its deadline gets this much longer.
_GRACE_SECONDS = 0.25
# How often the store is read for trials of other runs that are at work on the same problem.
_SHARING_SECONDS = 0.25
_MIN_FINALS_SECONDS = 0.05
_FAILURES = Crashed, Hung, DeviceError, WrongResult
_MAX_BATCH = 16
_MAX_CLUSTER_BATCH = 64
# An upper bound on the runs in one trial, of the candidate and of the reference trial each.
_RUNS_A_TRIAL = 60


def search(task: Task, info: DeviceInfo, settings: Settings, begin: Callable[[], object] = tuple) -> Result:
    """Tunes the task, or finds that the store already has the answer. Ctrl-C gives the best so far.

    The device itself is needed only on the machine that times the candidates. `begin` is called
    once it is clear that trials are needed.
    """
    names = local_devices(info, settings.devices)
    if not settings.allows_search:
        return Result(None, (), 0, settings.elapsed)
    with open_store() as store:
        result = _Search(task, info, settings, store).run(names, begin)
    _log.info("search ended after %s: %r", duration(result.seconds), result)
    return result


def problem_record(task: Task, info: DeviceInfo) -> ProblemRecord:
    """What trials are stored under: the problem, the device's model, the kernels' code and the compiler."""
    problem, source = task.identity()
    return ProblemRecord(problem, info.identity, digest(source, info.compiler), task.title, task.features())


@contextmanager
def _open_pool(task: Task, info: DeviceInfo, names: Sequence[str], cluster: object) -> Iterator[WorkerPool]:
    with ExitStack() as stack:
        if cluster is None:
            pool = WorkerPool(task, info, names)
        else:
            from tilewright.tuning.cluster.connection import connected
            from tilewright.tuning.cluster.pool import ClusterWorkerPool, ReservedDevice

            only = None
            if isinstance(cluster, ReservedDevice):
                only, cluster = cluster.serial, cluster.cluster
            pool = ClusterWorkerPool(task, info, names, stack.enter_context(connected(cluster)), only)
        yield stack.enter_context(closing(pool))


def _mostly_disturbed(trials: Sequence[Trial]) -> bool:
    return 2 * sum(trial.disturbed for trial in trials) > len(ranked(trials))


class _Search:
    pool: WorkerPool

    def __init__(self, task: Task, info: DeviceInfo, settings: Settings, store: Store) -> None:
        self.task, self.info, self.settings, self.store = task, info, settings, store
        self.problem, self.timing = problem_record(task, info), task.timing
        self.strategy = task.strategy if settings.strategy == "auto" else settings.strategy
        self.method = f"{self.strategy} {task.scope()}".strip()
        """The strategy and the space, as a finished search is stored."""
        self.trials: dict[str, Trial] = {}
        self.retried: set[str] = set()
        """The keys of stored trials that this search tries again."""
        self.new_trials = 0
        self.budget = Budget(task, settings)
        self.winner: Config | None = None
        self.disturbed = False

    @cached_property
    def heuristic(self) -> Config | None:
        return self.task.heuristic()

    def run(self, names: Sequence[str], begin: Callable[[], object]) -> Result:
        settings, title = self.settings, self.task.title
        _log.info(
            "searching %s on %s: %s strategy, budget %g s", title, self.info, self.strategy, settings.budget
        )
        if self._reuse():
            _log.info("reusing a finished search of %s", counted(len(self.trials), "stored trial"))
            # A longer search may since have found candidates that differ from the reference.
            if self._is_disputed():
                with _open_pool(self.task, self.info, names, settings.cluster) as self.pool:
                    self._check_reference()
            return self._result()
        self._adopt_stored()
        if not self._allowance():
            _log.info("no search: %s calls would not repay one", settings.calls)
            return self._result()
        if self.trials:
            _log.info("carrying on from %s", counted(len(self.trials), "stored trial"))
        exhausted = False
        begin()
        try:
            with _open_pool(self.task, self.info, names, settings.cluster) as self.pool:
                with suppress(OutOfTime):
                    self._try_reference()
                    self._explore()
                    exhausted = attempts(self.trials.values()) < (settings.trials or math.inf)
                self.pool.settle()
                self._check_reference()
                self._finals()
                self.pool.release()
        except KeyboardInterrupt:
            result = self._result(interrupted=True)
            return replace(result, best=None) if self._is_disputed() else result
        self.disturbed |= _mostly_disturbed(list(self.trials.values()))
        result = self._result()
        if result.best is not None and not result.disturbed:
            limit = None if settings.trials is None else int(settings.trials)
            finished = SearchRecord(self.method, float(self._allowance()), limit, result.best.config)
            self.store.add_search(self.problem, finished)
        elif result.best is None and attempts(self.trials.values()):
            hint = "" if exhausted else "\nmore budget or trials would let it try others"
            raise TuningError(f"no candidate for {title} worked:\n{explained(result.trials)}{hint}")
        return result

    def _reuse(self) -> bool:
        """Takes the trials and the winner of a finished search, if one was as thorough as is asked now."""
        if not (earlier := self.store.searches(self.problem)):
            return False
        stored = [trial for trial in self.store.trials(self.problem) if self.task.admits(trial.config)]
        self.trials = {config_key(trial.config): trial for trial in stored}
        if not (ranked(stored) and any(map(self._covered_by, earlier)) and self.task.is_covered_by(stored)):
            self.trials = {}
            return False
        # An earlier search may have had a smaller space, without today's best trials. So its winner is
        # taken only if it would be a finalist now.
        close = [trial.config for trial in ranked(stored) if finals.is_close(trial, ranked(stored)[0])]
        self.winner = next((each.winner for each in reversed(earlier) if each.winner in close), None)
        return True

    def _adopt_stored(self) -> None:
        """Takes over the stored trials, except failures that are worth another try.

        If no trial has passed, the machine may have been at fault, so only wrong results are believed.
        A timeout is not believed if the limit is longer now, and nor are the times of a disturbed search.
        """
        stored = self.store.trials(self.problem)
        leaders = ranked(stored)
        limit, was_disturbed = self._run_limit(leaders) or 0.0, _mostly_disturbed(stored)
        for trial in stored:
            stands = self.task.trusts(trial) if leaders else trial.status == "wrong"
            stands &= trial.status != "timeout" or trial.cost >= limit
            stands &= not (trial.disturbed and was_disturbed)
            key = config_key(trial.config)
            if not stands or (key in self.retried and (trial.status != "ok" or trial.disturbed)):
                self.retried.add(key)
            elif key not in self.trials and self.task.admits(trial.config):
                self.trials[key] = trial

    def _run_limit(self, leaders: Sequence[Trial]) -> float | None:
        """The limit on one run: too low for a hang to use up the budget, but far above the best time."""
        limit, budget = self.timing.run_limit, self.settings.budget
        if limit is None or not leaders or limit <= budget / 2:
            return limit
        return min(limit, max(budget / 4, self.timing.min_run_limit + 10 * (leaders[0].time or 0.0)))

    def _covered_by(self, finished: SearchRecord) -> bool:
        """Whether a stored search was at least as thorough as this one is asked to be."""
        return (
            finished.strategy == self.method
            and finished.budget >= self._allowance()
            and (finished.trials or math.inf) >= (self.settings.trials or math.inf)
        )

    def _ranked(self) -> list[Trial]:
        return ranked(self.trials.values())

    def _incumbent(self) -> Trial | None:
        """The trial to beat: that of the heuristic's choice, or else the first that passed."""
        passed = [trial for trial in self.trials.values() if trial.status == "ok"]
        return next((trial for trial in passed if trial.config == self.heuristic), next(iter(passed), None))

    def _allowance(self) -> float:
        return self.settings.budget if self.settings.calls is None else self.budget.seconds(self._incumbent())

    def _finalists(self) -> list[Trial]:
        return finals.finalists(list(self.trials.values()), self._incumbent(), self.timing.max_finalists)

    def _result(self, interrupted: bool = False) -> Result:
        problem, trials = self.problem, tuple(self.trials.values())
        chosen = self.trials.get(config_key(self.winner)) if self.winner is not None else None
        best = chosen or finals.winner(trials, self._incumbent())
        facts = problem.features, problem.title, problem.device, problem.key, self.disturbed
        return Result(best, trials, self.new_trials, self.settings.elapsed, interrupted, *facts)

    def _deadline(self, finals: bool) -> float:
        """When work must stop, to leave time for making the operator and, with `finals`, for those too."""
        allowance = self._allowance()
        build = next((trial.cost for trial in self._ranked()), self.timing.cold_build)
        reserve = self.timing.handover + self.pool.opening_seconds + build
        if finals and len(finalists := self._finalists()) > 1:
            reserve += min(build + len(finalists) * self.timing.comparison_seconds, _FINALS_SHARE * allowance)
        return self.settings.started + allowance - reserve

    def _try_reference(self) -> None:
        if (config := self.task.reference_config) is None:
            return
        if config not in (trial.config for trial in self._ranked()):
            self._run([config])
        if (trial := self.trials[config_key(config)]).status != "ok":
            raise ReferenceFailed(
                "the others are compared with the default configuration, and that failed:\n"
                f"{explained([trial])}\nmend it, name another default, or give the expected results"
            )

    def _is_disputed(self) -> bool:
        if self.task.reference_config is None:
            return False
        return reference_check.is_disputed(list(self.trials.values()), not self.task.stops_early)

    def _check_reference(self) -> None:
        """It runs whatever the budget, since otherwise a wrong kernel might be returned."""
        if (config := self.task.reference_config) is not None:
            trials = list(self.trials.values())
            reference_check.require_undisputed(config, trials, not self.task.stops_early, self._agree)

    def _agree(self, one: Config, other: Config) -> bool:
        pair = [self.task.for_worker(one), self.task.for_worker(other)]
        timeout = 2 * (COMPILE_SECONDS + self.timing.timeout)
        while True:
            try:
                return bool(self.pool.workers()[0].call("agree", *pair, timeout=timeout, deadline=math.inf))
            except Lost:
                continue
            except (Crashed, Hung, DeviceError):
                return False

    def _explore(self) -> None:
        settings = self.settings
        context = SearchContext(
            self.task.space(),
            self.task.priors(),
            self.trials,
            random.Random(int(settings.seed)),
            settings.trials is None and self.task.stops_early,
            self.task.coordinates,
            partial(find_similar, self.store, self.problem),
        )
        first = [] if self.heuristic is None else [self.heuristic]
        proposals = itertools.chain(first, STRATEGIES[self.strategy](context))
        shared_at = settings.clock()
        for batch, ahead in (self._windows if self.pool.compiles_ahead else self._batches)(proposals):
            self._run(batch, ahead)
            if reference_check.writer_of_skipped_elements(list(self.trials.values())):
                return
            if context.stops_early and self.strategy != "exhaustive" and self._is_near_floor():
                return
            if settings.clock() - shared_at > _SHARING_SECONDS:
                self._adopt_stored()
                shared_at = settings.clock()

    def _is_near_floor(self) -> bool:
        if is_near := self.budget.is_near_floor(self.trials.values()):
            _log.info("stopping early: the best trial is near the limits of the device")
        return is_near

    def _batches(self, proposals: Proposals) -> Iterator[tuple[list[Config], list[Config]]]:
        """Candidates that are compiled together, and then measured while no compiler runs."""
        while self._fill(batch := list[Config](), self._batch_size(), proposals) or batch:
            yield batch, []

    def _windows(self, proposals: Proposals) -> Iterator[tuple[list[Config], list[Config]]]:
        """One candidate at a time, and those that are to compile while it is measured."""
        window: list[Config] = []
        must_drain = False
        while True:
            window[:] = [config for config in window if config_key(config) not in self.trials]
            if not (must_drain and window):
                size = min(self.pool.compilers, self.timing.max_compilers or _MAX_BATCH) * 3 // 2 + 1
                must_drain = self._fill(window, min(size, self._trials_left()), proposals)
            if not window:
                return
            yield [window.pop(0)], window

    def _trials_left(self) -> int:
        limit = self.settings.trials
        return _MAX_CLUSTER_BATCH if limit is None else limit - attempts(self.trials.values())

    def _batch_size(self) -> int:
        """As many as compile at once. The first candidate goes alone, to have a result early."""
        workers, settings = len(self.pool.workers()), self.settings
        most = 2 * self.timing.max_compilers if self.timing.max_compilers else _MAX_BATCH
        if settings.cluster is not None:
            most = _MAX_CLUSTER_BATCH
        size = max(min(self.pool.compilers, most), 2 * workers) if self.trials else 1
        if cost := next((trial.cost for trial in self._ranked()), 0.0):
            # No more than there is time for, if compiling takes as long as measuring.
            seconds_left = self._deadline(finals=True) - settings.clock()
            size = max(1, int(min(size, workers * seconds_left / (2 * cost))))
        return min(size, self._trials_left())

    def _fill(self, batch: list[Config], size: int, proposals: Proposals) -> bool:
        """Adds new configurations up to `size`, and records those that are pruned on the way.

        Returns whether the strategy asked for the batch to be measured before it proposes more.
        """
        with suppress(SpaceTooSparse):
            for config in proposals if len(batch) < size else ():
                if self.settings.clock() >= self._deadline(finals=True):
                    raise OutOfTime
                if config is None:
                    if batch:
                        return True
                elif (key := config_key(config)) not in self.trials and key not in map(config_key, batch):
                    if reason := self.task.prune_reason(config) or self._too_slow(config):
                        self._record(Trial(config, "pruned", detail=reason))
                    else:
                        batch.append(config)
                if len(batch) == size:
                    break
        return False

    def _too_slow(self, config: Config) -> str | None:
        best = next((trial.time for trial in self._ranked()), None)
        if best and (least := self.task.least_time(config)) > best:
            return f"moving its data takes {least * 1e6:.3g} us, and the best so far took {best * 1e6:.3g} us"
        return None

    def _run(self, batch: Sequence[Config], ahead: Sequence[Config] = ()) -> None:
        sent, later = self._for_worker(batch), self._for_worker(ahead)
        last_start = self._deadline(finals=True)
        seconds = last_start - self.settings.clock()
        for trial in self.pool.run(sent, self._attempt, seconds, last_start + _GRACE_SECONDS, later):
            self._record(replace(trial, config=dict(trial.config)))

    def _for_worker(self, configs: Sequence[Config]) -> list[Config]:
        """Without those that cannot be built, which are recorded."""
        sent = []
        for config in configs:
            try:
                sent.append(self.task.for_worker(config))
            except CompileError as error:
                self._record(Trial(config, "compile_error", detail=str(error)))
        return sent

    def _attempt(self, config: Config) -> Callable[[DeviceWorker], Trial]:
        """A function that runs one trial on a worker. It reads no changing state, so is thread-safe."""
        if reference := reference_trial(self.trials.values()):
            reference = replace(reference, config=self.task.for_worker(reference.config))
        best = next((trial.seconds for trial in self._ranked()), math.inf)
        limit, clock = self._run_limit(self._ranked()), self.settings.clock
        last_start, deadline = self._deadline(finals=True), self._deadline(finals=False) + _GRACE_SECONDS

        def measure(worker: DeviceWorker) -> Trial:
            # Cutting a trial short kills its worker, which the finals need. So none starts this late.
            if (start := clock()) >= last_start:
                raise OutOfTime
            call, timeout = partial(worker.call, deadline=deadline), self.timing.timeout
            try:
                if limit is not None:
                    call("load", config, timeout=COMPILE_SECONDS + timeout)
                    seconds = call("probe", timeout=limit)
                    timeout += _RUNS_A_TRIAL * (seconds + ((reference and reference.time) or 0.0))
                trial: Trial = call("measure", config, reference, best, timeout=timeout)
            except (Crashed, Hung) as loss:
                status: Status = "crash" if isinstance(loss, Crashed) else "timeout"
                trial = Trial(config, status, detail=str(loss), cost=clock() - start)
            if trial.status in ("crash", "wrong"):
                # A CUDA error is sticky, and a wrong kernel may have written anywhere.
                worker.stop()
            return trial

        return measure

    def _record(self, trial: Trial) -> None:
        self.task.check_trial(trial)
        trial = replace(trial, design=self.task.describe(trial.config))
        self.store.add_trial(self.problem, trial)
        self.trials[config_key(trial.config)] = trial
        self.new_trials += 1
        outcome = duration(trial.time) if trial.time else headline(trial)
        _log.info("trial %d, %s: %s: %s", len(self.trials), config_text(trial.config), trial.status, outcome)
        if self.settings.progress:
            self.settings.progress(self._result())

    def _finals(self) -> None:
        """Times the finalists again, in turn and on one device. Their new times replace the old."""
        estimates: list[Estimate] = []
        while len(finalists := self._finalists()) > 1:
            try:
                estimates = self._time_again(finalists)
            except _FAILURES:
                if self._find_failed(finalists):
                    continue
            break
        if (incumbent := self._incumbent()) is None or len(finalists) < 2:
            return
        _log.info("finals: %s", ", ".join(duration(each.seconds) for each in estimates) or "none were run")
        rest = [trial for trial in self._ranked() if trial not in finalists]
        updated = finalists
        if estimates:
            updated = finals.retimed(finalists, estimates, rest[0].seconds if rest else math.inf)
            self.disturbed = _mostly_disturbed(updated)
        if finalists[0] is incumbent:
            is_confirmed = bool(estimates) and not any(each.bursty for each in estimates)
            updated = finals.with_ties_resolved(
                updated if is_confirmed else updated + rest, updated[0], is_confirmed
            )
        self.store.retime(self.problem, updated)
        self.trials.update({config_key(trial.config): trial for trial in updated})
        self.winner = ranked(updated)[0].config

    def _time_again(self, finalists: Sequence[Trial], deadline: float | None = None) -> list[Estimate]:
        """Empty if the time runs out. A last trial that ran late does not take all of it."""
        sent = [replace(trial, config=self.task.for_worker(trial.config)) for trial in finalists]
        most, clock = len(finalists) * self.timing.comparison_seconds, self.settings.clock
        timeout = most + sum(self.timing.timeout + _RUNS_A_TRIAL * trial.seconds for trial in finalists)
        deadline = deadline or max(self._deadline(finals=False), clock() + _MIN_FINALS_SECONDS)
        with suppress(OutOfTime):
            while (left := deadline - clock()) > 0:
                with suppress(Lost):
                    call = partial(
                        self.pool.workers()[0].call, timeout=timeout, deadline=deadline + _GRACE_SECONDS
                    )
                    return list(call("time_finalists", sent, min(most, left)))
        return []

    def _find_failed(self, finalists: Sequence[Trial]) -> bool:
        """Runs each alone, whatever the budget, since one that crashes must not be returned."""
        failed = []
        for trial in finalists:
            try:
                self._time_again([trial], math.inf)
            except _FAILURES as error:
                status: Status = "wrong" if isinstance(error, WrongResult) else "crash"
                failed.append(
                    Trial(trial.config, status, detail=f"when timed again: {error}", design=trial.design)
                )
        for trial in failed:
            self.store.fail(self.problem, trial)
            self.trials[config_key(trial.config)] = trial
        return bool(failed)
