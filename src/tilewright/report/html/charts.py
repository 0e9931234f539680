"""Where each mark of a chart goes. The templates draw them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.report.roofs import Roofs
from tilewright.report.section import Section
from tilewright.report.summary import Bin
from tilewright.report.values import time_of

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 464, 34, 256
_MAX_TICKS = 7
# Ways to divide a decade, the finest first.
_MANTISSAS = (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    logarithmic: bool = False
    vertical: bool = False

    def at(self, value: float) -> float:
        low, here, high = (
            math.log(each) if self.logarithmic else each for each in (self.low, value, self.high)
        )
        start, end = (BOTTOM, TOP) if self.vertical else (LEFT, RIGHT)
        return round(start + (end - start) * (here - low) / (high - low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [
            (self.at(value), f"{value:,.0f}" if value >= 1000 else f"{value:g}") for value in self._round()
        ]

    def _round(self) -> list[float]:
        if not self.logarithmic or self.high < 3 * self.low:
            least = max((self.high - self.low) / (_MAX_TICKS - 1), 0 if self.logarithmic else 1)
            step = next(
                each
                for factor in (1, 2, 5, 10)
                if (each := factor * 10 ** math.floor(math.log10(least))) >= least
            )
            return [step * count for count in range(math.ceil(self.low / step), int(self.high / step) + 1)]
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for mantissas in _MANTISSAS:
            values = [
                value
                for decade in decades
                for each in mantissas
                if self.low <= (value := each * 10.0**decade) <= self.high
            ]
            if len(values) <= _MAX_TICKS:
                break
        return values[:: math.ceil(len(values) / _MAX_TICKS)]


def _line(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x:g} {y:g}" for x, y in points)


def _dots(points: Iterable[Point]) -> str:
    """Strokes of no length, with round ends. Of those that would cover each other, one is drawn."""
    distinct = {(x // 2, y // 2): f"M{x:g} {y:g}h0" for x, y in points}
    return "".join(distinct.values())


@dataclass(frozen=True)
class Progress:
    x: Axis
    y: Axis
    passed: str
    failed: str
    best: str
    chosen: Point | None


def progress(section: Section) -> Progress | None:
    trials = section.result.trials
    times = {number: time for number, trial in enumerate(trials, 1) if (time := time_of(trial))}
    if len(times) < 2:
        return None
    least, most = min(times.values()), max(times.values())
    scale, unit = (
        (1e6, "microseconds") if least < 1e-3 else (1e3, "milliseconds") if least < 1 else (1, "seconds")
    )
    margin = max(most / least, 1.2) ** 0.07
    x, y = (
        Axis("trial", 0, len(trials) * 1.01),
        Axis(f"time in {unit}", least * scale / margin, most * scale * margin, True, True),
    )
    points = {number: (x.at(number), y.at(time * scale)) for number, time in times.items()}
    stairs, record = list[Point](), math.inf
    for number, time in times.items():
        if time < record:
            stairs += [*((points[number][0], level) for _, level in stairs[-1:]), points[number]]
            record = time
    stairs.append((x.at(len(trials)), stairs[-1][1]))
    failed = (
        (x.at(number), TOP - 9)
        for number, trial in enumerate(trials, 1)
        if trial.status not in ("ok", "pruned")
    )
    chosen = next((point for number, point in points.items() if trials[number - 1] is section.chosen), None)
    return Progress(x, y, _dots(points.values()), _dots(failed), _line(stairs), chosen)


@dataclass(frozen=True)
class Convergence:
    x: Axis
    y: Axis
    line: str


def convergence(residuals: Sequence[float]) -> Convergence | None:
    """Of the iterations that fall on one point of the x axis, the last is drawn."""
    shown = {number: each for number, each in enumerate(residuals, 1) if 1e-100 < each < 1e100}
    if len(shown) < 2:
        return None
    x = Axis("iteration", 0, len(residuals) * 1.01)
    y = Axis("relative residual", min(shown.values()) / 2, max(shown.values()) * 2, True, True)
    return Convergence(x, y, _line({x.at(number): y.at(each) for number, each in shown.items()}.items()))


@dataclass(frozen=True)
class Roofline:
    x: Axis
    y: Axis
    roof: str
    """The one that applies to the kernel."""
    memory: str
    """The memory's slope, if that lies below a cache's."""
    labels: list[tuple[Point, str]]
    ours: Point


def roofline(section: Section, roofs: Roofs) -> Roofline:
    """It needs the bandwidth. With no peak, the slopes run on.

    A kernel that beat a measured roof shows that the device can do more, so the roof is raised to meet it.
    """
    intensity, speed = (section.summary.flops / section.summary.nbytes, section.gflops)
    slope = max((roofs.cache or roofs.bandwidth) / 1e9, speed / intensity)
    peak = max(roofs.peak / 1e9 or math.inf, speed)
    slopes = {"cache": slope, "memory": roofs.bandwidth / 1e9} if roofs.cache else {"memory": slope}
    ridges = [peak / each if roofs.peak else intensity for each in slopes.values()]
    low, high = min(intensity, ridges[0]) / 5, max(intensity, ridges[-1]) * 5
    x = Axis("operations per byte", low, high, True)
    bottom, top = min(min(slopes.values()) * low, speed / 2), min(slope * high, peak)
    y = Axis("GFLOP/s", bottom, 2 * top, True, True)

    def on_roof(slope: float, intensity: float) -> Point:
        return x.at(intensity), y.at(min(slope * intensity, peak))

    roof = _line(on_roof(slope, each) for each in (low, ridges[0], high))
    ends = low, ridges[-1] if roofs.peak else high
    memory = _line(on_roof(slopes["memory"], each) for each in ends) if roofs.cache else ""
    labels = [(on_roof(each, 2 * low), name) for name, each in slopes.items()]
    return Roofline(x, y, roof, memory, labels, (x.at(intensity), y.at(speed)))


def shares(bins: Sequence[Bin]) -> list[tuple[Bin, float, float]]:
    """Each with its share of the rows and of the entries."""
    rows, entries = sum(each.rows for each in bins), sum(each.entries for each in bins)
    return [(each, each.rows / rows, each.entries / max(entries, 1)) for each in bins]
