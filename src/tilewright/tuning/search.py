"""The search loop: propose, compile, measure, record, and time the finalists again."""

import math
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from tilewright.errors import DeviceError, TuningError
from tilewright.runtime import host
from tilewright.runtime.device import Device
from tilewright.tuning.bench import Bench
from tilewright.tuning.records import Result, Status, Trial, anchor_of, attempts, ranked
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Config, config_key
from tilewright.tuning.store import Finished, Problem, Store, open_store
from tilewright.tuning.strategies import STRATEGIES, Proposals
from tilewright.tuning.task import Task
from tilewright.tuning.worker import Crashed, Hung, OutOfTime, Worker

_FINALISTS = 5
_FINALIST_FACTOR = 1.15
_FINALS_SHARE = 0.2
_COMPILE_SECONDS = 60.0
_MOST_IN_A_BATCH = 16


def search(task: Task, device: Device, settings: Settings) -> Result:
    """Tunes the task, or finds that the store already has the answer. Ctrl-C gives the best so far."""
    if settings.budget == 0 or settings.trials == 0:
        return Result(None, (), 0, settings.elapsed)
    with open_store() as store:
        return _Search(task, device, settings, store).run()


class _Search:
    def __init__(self, task: Task, device: Device, settings: Settings, store: Store) -> None:
        self.task, self.settings, self.store = task, settings, store
        problem, source = task.identity()
        self.problem = Problem(problem, device.info.identity, source, task.title, task.features())
        self.method = f"{settings.strategy} {task.scope()}".strip()
        self.trials: dict[str, Trial] = {}
        self.new_trials = 0
        self.winner: Config | None = None
        info = device.info
        self.worker = Worker(Bench, task, info.name, info.units if info.kind == "cpu" else None)

    def run(self) -> Result:
        settings = self.settings
        earlier = self.store.searches(self.problem)
        if any(self._covered_by(finished) for finished in earlier) and self._reuse(earlier):
            return self._result()
        self._adopt_stored()
        try:
            self._explore()
            self._finals()
        except KeyboardInterrupt:
            return self._result(interrupted=True)
        finally:
            self.worker.stop()
        result = self._result()
        if result.best is not None:
            limit = None if settings.trials is None else int(settings.trials)
            finished = Finished(self.method, float(settings.budget), limit, result.best.config)
            self.store.add_search(self.problem, finished)
        elif attempts(self.trials.values()):
            raise TuningError(f"no candidate for {self.task.title} worked: {self._failures()}")
        return result

    def _reuse(self, earlier: list[Finished]) -> bool:
        """Takes the stored answer, or the best trial that the task admits. False if there is none."""
        stored = [trial for trial in self.store.trials(self.problem) if self.task.admits(trial.config)]
        if not ranked(stored):
            return False
        self.trials = {config_key(trial.config): trial for trial in stored}
        # The latest winner among the finalists. One far behind won a search that could not admit the leader.
        close = [trial.config for trial in self._finalists()]
        self.winner = next((each.winner for each in reversed(earlier) if each.winner in close), None)
        return True

    def _adopt_stored(self) -> None:
        """Takes over the stored trials, less the failures that may have been the machine's fault.

        A compile error is cheap to meet again, as is a reason to prune, which may no longer hold.
        A crash or a hang is not, so it stands if anything worked.
        """
        stored = self.store.trials(self.problem)
        doubted = (
            ["compile_error", "pruned"] if ranked(stored) else ["compile_error", "pruned", "crash", "timeout"]
        )
        for trial in stored:
            if trial.status not in doubted and self.task.admits(trial.config):
                self.trials.setdefault(config_key(trial.config), trial)

    def _covered_by(self, finished: Finished) -> bool:
        return (
            finished.strategy == self.method
            and finished.budget >= self.settings.budget
            and (finished.trials or math.inf) >= (self.settings.trials or math.inf)
        )

    def _ranked(self) -> list[Trial]:
        return ranked(self.trials.values())

    def _finalists(self) -> list[Trial]:
        """The leaders, and the anchor unless it is far behind: its score alone owes nothing to luck."""
        leaders, anchor = self._ranked()[:_FINALISTS], anchor_of(self.trials.values())
        if anchor is None:
            return []
        best = leaders[0].score or 0.0
        close = [each for each in leaders if (each.score or 0.0) <= _FINALIST_FACTOR * best]
        return close + [anchor] * (
            anchor not in close and (anchor.score or 0.0) <= _FINALIST_FACTOR**2 * best
        )

    def _result(self, interrupted: bool = False) -> Result:
        chosen = self.trials.get(config_key(self.winner)) if self.winner is not None else None
        best = chosen or next(iter(self._ranked()), None)
        trials, features = tuple(self.trials.values()), self.problem.features
        return Result(best, trials, self.new_trials, self.settings.elapsed, interrupted, features)

    def _failures(self) -> str:
        counts = Counter(trial.status for trial in self.trials.values())
        examples = {trial.status: trial.detail for trial in self.trials.values()}
        return "; ".join(f"{count} {status} ({examples[status]})" for status, count in counts.items())

    def _deadline(self, finals: bool) -> float:
        """When work must stop to leave time for the finals, if still to come, and for the operator."""
        settings = self.settings
        build = next((trial.cost for trial in self._ranked()), self.task.cold_build)
        # This process opens the device only once the worker is gone: a context takes much memory.
        reserve = self.task.handover + self.worker.opening_seconds + build
        if finals and len(finalists := self._finalists()) > 1:
            reserve += min(len(finalists) * (build + self.task.duel_seconds), _FINALS_SHARE * settings.budget)
        return settings.started + settings.budget - reserve

    def _explore(self) -> None:
        settings = self.settings
        rng = random.Random(int(settings.seed))
        proposals = STRATEGIES[settings.strategy](self.task.space(), self.task.priors(), self.trials, rng)
        with suppress(OutOfTime):
            while batch := self._next_batch(proposals):
                # If a compiler crashes or hangs, `measure` finds out on which candidate.
                with suppress(Crashed, Hung):
                    self.worker.call(
                        "compile", batch, timeout=_COMPILE_SECONDS, deadline=self._deadline(True)
                    )
                for config in batch:
                    self._measure(config)
                # Another run may be at work on the same problem.
                self._adopt_stored()

    def _next_batch(self, proposals: Proposals) -> list[Config]:
        """As many as compile at once; the first is alone if there is nothing yet to fall back on."""
        most = 2 * self.task.compilers if self.task.compilers else _MOST_IN_A_BATCH
        size = min(max(host.cores(), 2), most) if self.trials else 1
        if cost := next((trial.cost for trial in self._ranked()), 0.0):
            # No more than there is time to measure, with as long again to get them ready.
            size = max(1, int(min(size, (self._deadline(finals=True) - time.monotonic()) / (2 * cost))))
        if self.settings.trials is not None:
            size = min(size, self.settings.trials - attempts(self.trials.values()))
        batch: dict[str, Config] = {}
        for config in proposals if size > 0 else ():
            if time.monotonic() >= self._deadline(finals=True):
                raise OutOfTime
            if config is None:
                if batch:
                    break
            elif config_key(config) not in self.trials:
                if reason := self.task.prune(config) or self._hopeless(config):
                    self._record(Trial(config, "pruned", detail=reason))
                else:
                    batch[config_key(config)] = config
            if len(batch) == size:
                break
        return list(batch.values())

    def _hopeless(self, config: Config) -> str | None:
        best = next((trial.time for trial in self._ranked()), None)
        if best and (least := self.task.least_time(config)) > best:
            return f"its bytes alone take {least * 1e6:.3g} us, and the best so far takes {best * 1e6:.3g} us"
        return None

    def _measure(self, config: Config) -> None:
        anchor = anchor_of(self.trials.values())
        best = next((trial.score for trial in self._ranked()), math.inf)
        start = self.settings.elapsed
        # A trial that is cut short takes the worker with it, and the finals would have to start another.
        if time.monotonic() >= self._deadline(finals=True):
            raise OutOfTime
        try:
            trial: Trial = self.worker.call(
                "measure",
                config,
                anchor,
                best,
                timeout=self.task.timeout,
                deadline=self._deadline(finals=False),
            )
        except (Crashed, Hung) as loss:
            status: Status = "crash" if isinstance(loss, Crashed) else "timeout"
            trial = Trial(config, status, detail=str(loss), cost=self.settings.elapsed - start)
        if trial.status in ("crash", "wrong"):
            # A CUDA error is sticky, and a wrong kernel may have written anywhere.
            self.worker.stop()
        self._record(trial)

    def _record(self, trial: Trial) -> None:
        trial = replace(trial, design=self.task.describe(trial.config))
        self.store.add_trial(self.problem, trial)
        self.trials[config_key(trial.config)] = trial
        self.new_trials += 1
        if self.settings.progress:
            self.settings.progress(self._result())

    def _finals(self) -> None:
        """The lowest of many noisy times is partly luck, so the leaders meet in pairs."""
        leaders = self._finalists()
        for challenger in leaders[1:]:
            try:
                self.winner = self.worker.call(
                    "duel",
                    leaders[0].config if self.winner is None else self.winner,
                    challenger.config,
                    timeout=2 * self.task.timeout + self.task.duel_seconds,
                    deadline=self._deadline(finals=False),
                )
            except (OutOfTime, Crashed, Hung, DeviceError):
                return
