"""`tvm.autotvm.callback`."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compat.tvm.autotvm.measure import MeasureInput, MeasureResult
from tilewright.compat.tvm.autotvm.record import append_lines, encode

Callback = Callable[[Any, Sequence[MeasureInput], Sequence[MeasureResult]], None]


def log_to_file(file_out: Any) -> Callback:
    """Appends a line a trial, to a path or an open file."""

    def log(tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        rows = [encode(*record) for record in zip(inputs, results, strict=True)]
        if isinstance(file_out, str | os.PathLike):
            append_lines(file_out, rows)
        else:
            file_out.writelines(f"{row}\n" for row in rows)

    return log


def progress_bar(total: int, prefix: str = "", si_prefix: str = "G") -> Callback:
    done = itertools.count(1)

    def show(tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        print(f"{prefix} {next(done)}/{total}, best {tuner.best_flops / 1e9:.2f} GFLOPS", file=sys.stderr)

    return show
