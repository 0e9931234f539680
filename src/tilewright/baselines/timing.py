"""Timing our operator beside its peers, which may each have a pool of threads on the same cores.

Idle OpenMP threads spin: for some milliseconds in GNU's runtime and for 200 in Intel's, and MKL takes
whichever the process has loaded. When `time_in_turn` alternates quickly, they hold a core that our own thread
needs, and our product takes up to twice as long as it does alone. Shortening the spin would slow MKL's own
calls. So `time_apart` starts each side once the other's threads are asleep, and warms it up first.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.report.summary import KernelSummary
from tilewright.runtime.samples import DISTURBED_SHARE, Samples
from tilewright.runtime.timing import Timed, sample_in_turn

_ROUND_SECONDS = _WARM_UP_SECONDS = 0.02
_MIN_ROUNDS, _OVERTIME_SECONDS = 5, 3.0
# Longer than a scheduler's tick, which is when a running thread's time is counted.
_WATCH_SECONDS = 0.012
# Threads can be told to spin for ever, and the caller may have busy ones of its own.
_MAX_WAIT_SECONDS = 0.5


@dataclass(frozen=True)
class Times:
    """Our time per call and the peers', measured in alternation."""

    seconds: float
    peers: dict[str, float]
    """Seconds by name; empty if none is installed."""
    spreads: dict[str, float] = field(default_factory=dict, kw_only=True)
    """For each peer, how far the ratio of the two times moves from sample to sample, as a share of it."""
    disturbed: bool = field(default=False, kw_only=True)
    """Whether other work took most of any side's time."""

    @property
    def best_peer(self) -> tuple[str, float] | None:
        return min(self.peers.items(), key=lambda peer: peer[1], default=None)

    def added_to(self, summary: KernelSummary) -> KernelSummary:
        peer, peer_seconds = self.best_peer or ("", 0.0)
        return replace(
            summary,
            seconds=self.seconds,
            peer=peer,
            peer_seconds=peer_seconds,
            peer_spread=self.spreads.get(peer, 0.0),
            disturbed=self.disturbed,
        )


def time_beside(ours: Timed, peers: Mapping[str, Timed], seconds: float, *, apart: bool = False) -> Times:
    """`apart` is for peers that have a thread pool."""
    sides = [[ours], list(peers.values())]
    rounds = _rounds_apart(sides, seconds) if apart else [sample_in_turn([ours, *peers.values()], seconds)]
    (own, own_spread), *others = map(_best_round, zip(*rounds, strict=True))
    pooled = (Samples([s for samples in each for s in samples.seconds]) for each in zip(*rounds, strict=True))
    return Times(
        own,
        {name: median for name, (median, _) in zip(peers, others, strict=True)},
        spreads={
            name: math.hypot(own_spread, spread) for name, (_, spread) in zip(peers, others, strict=True)
        },
        disturbed=any(each.lost_share > DISTURBED_SHARE for each in pooled),
    )


def _best_round(rounds: Sequence[Samples]) -> tuple[float, float]:
    """Its median, and its spread, which is no less than the lead over the next round."""
    best, *rest = sorted(rounds, key=lambda each: each.median)
    return best.median, max([best.spread, *(each.median / best.median - 1 for each in rest[:1])])


def time_apart(sides: Sequence[Sequence[Timed]], seconds: float) -> list[float]:
    """Each function's median time in its best round, in order. Those of one side share a thread pool.

    While another process holds a core, an OpenMP call waits out a scheduler's tick and ours does not, so
    the median over all rounds would flatter us.
    """
    return [_best_round(each)[0] for each in zip(*_rounds_apart(sides, seconds), strict=True)]


def _rounds_apart(sides: Sequence[Sequence[Timed]], seconds: float) -> list[list[Samples]]:
    rounds: list[list[Samples]] = []
    end = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < end + _OVERTIME_SECONDS * (len(rounds) < _MIN_ROUNDS):
        rounds.append([])
        for side in sides:
            wait_until_idle()
            rounds[-1] += sample_in_turn(side, _ROUND_SECONDS * len(side), _WARM_UP_SECONDS)
    # For whatever is timed next.
    wait_until_idle()
    return rounds


def wait_until_idle() -> None:
    """Returns when no other thread of this process is using a core."""
    end = time.perf_counter() + _MAX_WAIT_SECONDS
    while time.perf_counter() < end:
        before = time.process_time()
        time.sleep(_WATCH_SECONDS)
        if time.process_time() - before < _WATCH_SECONDS / 10:
            return
