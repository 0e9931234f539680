"""The options of a search. Those that only steer TVM's own builder, runner and model change nothing here."""

import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tilewright.core.errors import InputError, UnsupportedError


class _Ignored:
    def __init__(self, *args: Any, **options: Any) -> None:
        pass


class LocalBuilder(_Ignored):
    pass


class LocalRunner(_Ignored):
    pass


class LocalRPCMeasureContext(_Ignored):
    """Trials always run in a process of their own."""

    runner = LocalRunner()


class SketchPolicy(_Ignored):
    pass


class EmptyPolicy(_Ignored):
    pass


class PreloadMeasuredStates(_Ignored):
    """A search always goes on from the trial store."""


class RandomModel(_Ignored):
    pass


class XGBModel(_Ignored):
    def update_from_file(self, file_name: Any, n_lines: Any = None) -> None:
        """A search always goes on from the trial store."""


@dataclass(frozen=True)
class RecordToFile:
    filename: str | os.PathLike[str]


@dataclass
class TuningOptions:
    num_measure_trials: int = 0
    early_stopping: int | None = None
    num_measures_per_round: int = 64
    verbose: int = 1
    builder: Any = "local"
    runner: Any = "local"
    measure_callbacks: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.num_measure_trials, Integral) or self.num_measure_trials < 0:
            raise InputError(f"num_measure_trials must be a whole number, not {self.num_measure_trials!r}")
        if not all(isinstance(each, RecordToFile) for each in self.measure_callbacks or ()):
            raise UnsupportedError("of measure_callbacks, Tilewright supports only a list of RecordToFile")
