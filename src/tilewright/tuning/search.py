"""The search loop: propose, compile, measure, record, and time the finalists again."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from tilewright.core.errors import CompileError, DeviceError, TuningError
from tilewright.core.units import counted, duration
from tilewright.runtime.cache import digest
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning import reference_check
from tilewright.tuning.causes import explained, headline
from tilewright.tuning.measurement.pool import COMPILE_SECONDS, DeviceWorker, WorkerPool, local_devices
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

_log = logging.getLogger(__name__)
# The finalists are the best few trials, as long as they are within this factor of the best.
_MAX_FINALISTS, _FINALIST_FACTOR = 5, 1.15
# The largest share of the budget that is reserved for comparing them.
_FINALS_SHARE = 0.2
_MAX_BATCH = 16
_MAX_CLUSTER_BATCH = 64
# An upper bound on the runs in one trial, of the candidate and of the reference trial each.
_RUNS_A_TRIAL = 60


def search(task: Task, info: DeviceInfo, settings: Settings) -> Result:
    """Tunes the task, or finds that the store already has the answer. Ctrl-C gives the best so far.

    The device itself is needed only on the machine that times the candidates.
    """
    names = local_devices(info, settings.devices)
    if not settings.allows_search:
        return Result(None, (), 0, settings.elapsed)
    with open_store() as store:
        result = _Search(task, info, settings, store).run(names)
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
        """The keys of stored failures that this search tries again."""
        self.new_trials = 0
        self.winner: Config | None = None

    def run(self, names: Sequence[str]) -> Result:
        settings, title = self.settings, self.task.title
        _log.info(
            "searching %s on %s: %s strategy, budget %g s", title, self.info, self.strategy, settings.budget
        )
        earlier = self.store.searches(self.problem)
        if any(self._covered_by(finished) for finished in earlier) and self._reuse(earlier):
            _log.info("reusing a finished search of %s", counted(len(self.trials), "stored trial"))
            # A longer search may since have found candidates that differ from the reference.
            if self._is_disputed():
                with _open_pool(self.task, self.info, names, settings.cluster) as self.pool:
                    self._check_reference()
            return self._result()
        self._adopt_stored()
        if self.trials:
            _log.info("carrying on from %s", counted(len(self.trials), "stored trial"))
        exhausted = False
        try:
            with _open_pool(self.task, self.info, names, settings.cluster) as self.pool:
                with suppress(OutOfTime):
                    self._try_reference()
                    self._explore()
                    exhausted = attempts(self.trials.values()) < (settings.trials or math.inf)
                self.pool.settle()
                self._check_reference()
                self._finals()
        except KeyboardInterrupt:
            result = self._result(interrupted=True)
            return replace(result, best=None) if self._is_disputed() else result
        result = self._result()
        if result.best is not None:
            limit = None if settings.trials is None else int(settings.trials)
            finished = SearchRecord(self.method, float(settings.budget), limit, result.best.config)
            self.store.add_search(self.problem, finished)
        elif attempts(self.trials.values()):
            hint = "" if exhausted else "\nmore budget or trials would let it try others"
            raise TuningError(f"no candidate for {title} worked:\n{explained(result.trials)}{hint}")
        return result

    def _reuse(self, earlier: list[SearchRecord]) -> bool:
        """Takes the stored trials that the task admits, and their winner. False if none of those passed."""
        stored = [trial for trial in self.store.trials(self.problem) if self.task.admits(trial.config)]
        if not ranked(stored):
            return False
        self.trials = {config_key(trial.config): trial for trial in stored}
        # An earlier search may have had a smaller space, without today's best trials. So its winner is
        # taken only if it would be a finalist now.
        close = [trial.config for trial in self._finalists()]
        self.winner = next((each.winner for each in reversed(earlier) if each.winner in close), None)
        return True

    def _adopt_stored(self) -> None:
        """Takes over the stored trials, except failures that are worth another try.

        If no trial has passed, the machine may have been at fault, so only wrong results are believed.
        A timeout is not believed if the limit is longer now.
        """
        stored = self.store.trials(self.problem)
        leaders = ranked(stored)
        limit = self._run_limit(leaders) or 0.0
        for trial in stored:
            stands = self.task.trusts(trial) if leaders else trial.status == "wrong"
            stands &= trial.status != "timeout" or trial.cost >= limit
            key = config_key(trial.config)
            if not stands or (key in self.retried and trial.status != "ok"):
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
            and finished.budget >= self.settings.budget
            and (finished.trials or math.inf) >= (self.settings.trials or math.inf)
        )

    def _ranked(self) -> list[Trial]:
        return ranked(self.trials.values())

    def _finalists(self) -> list[Trial]:
        """The best trials, and the reference trial unless it is far behind: only its score has no noise."""
        leaders, reference = self._ranked()[:_MAX_FINALISTS], reference_trial(self.trials.values())
        if reference is None:
            return []
        limit = _FINALIST_FACTOR * (leaders[0].score or 0.0)
        finalists = [each for each in leaders if (each.score or 0.0) <= limit]
        if reference not in finalists and (reference.score or 0.0) <= _FINALIST_FACTOR * limit:
            finalists.append(reference)
        return finalists

    def _result(self, interrupted: bool = False) -> Result:
        chosen = self.trials.get(config_key(self.winner)) if self.winner is not None else None
        best = chosen or next(iter(self._ranked()), None)
        problem, trials = self.problem, tuple(self.trials.values())
        facts = problem.features, problem.title, problem.device, problem.key
        return Result(best, trials, self.new_trials, self.settings.elapsed, interrupted, *facts)

    def _deadline(self, finals: bool) -> float:
        """When work must stop, to leave time for making the operator and, with `finals`, for those too."""
        settings = self.settings
        build = next((trial.cost for trial in self._ranked()), self.timing.cold_build)
        # This process opens the device only once the worker is gone: a context takes much memory.
        reserve = self.timing.handover + self.pool.opening_seconds + build
        if finals and len(finalists := self._finalists()) > 1:
            needed = len(finalists) * (build + self.timing.comparison_seconds)
            reserve += min(needed, _FINALS_SHARE * settings.budget)
        return settings.started + settings.budget - reserve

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
        proposals = STRATEGIES[self.strategy](context)
        while batch := self._next_batch(proposals):
            self._run(batch)
            if reference_check.writer_of_skipped_elements(list(self.trials.values())):
                return
            # Another run may be at work on the same problem.
            self._adopt_stored()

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
        if settings.trials is not None:
            size = min(size, settings.trials - attempts(self.trials.values()))
        return size

    def _next_batch(self, proposals: Proposals) -> list[Config]:
        """New configurations to measure. Those that are pruned on the way are recorded."""
        size = self._batch_size()
        batch: dict[str, Config] = {}
        with suppress(SpaceTooSparse):
            for config in proposals if size > 0 else ():
                if self.settings.clock() >= self._deadline(finals=True):
                    raise OutOfTime
                if config is None:
                    if batch:
                        break
                elif config_key(config) not in self.trials:
                    if reason := self.task.prune_reason(config) or self._too_slow(config):
                        self._record(Trial(config, "pruned", detail=reason))
                    else:
                        batch[config_key(config)] = config
                if len(batch) == size:
                    break
        return list(batch.values())

    def _too_slow(self, config: Config) -> str | None:
        best = next((trial.time for trial in self._ranked()), None)
        if best and (least := self.task.least_time(config)) > best:
            return f"its bytes alone take {least * 1e6:.3g} us, and the best so far takes {best * 1e6:.3g} us"
        return None

    def _run(self, batch: Sequence[Config]) -> None:
        sent = []
        for config in batch:
            try:
                sent.append(self.task.for_worker(config))
            except CompileError as error:
                self._record(Trial(config, "compile_error", detail=str(error)))
        for trial in self.pool.run(sent, self._attempt, self._deadline(finals=True)):
            self._record(replace(trial, config=dict(trial.config)))

    def _attempt(self, config: Config) -> Callable[[DeviceWorker], Trial]:
        """A function that runs one trial on a worker. It reads no changing state, so is thread-safe."""
        if reference := reference_trial(self.trials.values()):
            reference = replace(reference, config=self.task.for_worker(reference.config))
        best = next((trial.score for trial in self._ranked()), math.inf)
        limit, clock = self._run_limit(self._ranked()), self.settings.clock
        last_start, deadline = self._deadline(finals=True), self._deadline(finals=False)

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
        """Compares the finalists pairwise, on one device: the lowest of many noisy times is partly luck."""
        leaders = self._finalists()
        slowest = max((trial.time or 0.0 for trial in leaders), default=0.0)
        timeout = 2 * (self.timing.timeout + _RUNS_A_TRIAL * slowest) + self.timing.comparison_seconds
        while len(leaders) > 1:
            worker, winner = self.pool.workers()[0], leaders[0].config
            try:
                for challenger in leaders[1:]:
                    pair = map(self.task.for_worker, (winner, challenger.config))
                    deadline = self._deadline(finals=False)
                    faster = worker.call("faster_of", *pair, timeout=timeout, deadline=deadline)
                    self.winner = winner = dict(faster)
            except Lost:
                continue
            except (OutOfTime, Crashed, Hung, DeviceError):
                pass
            return
