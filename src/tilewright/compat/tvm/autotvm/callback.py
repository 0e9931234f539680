"""`tvm.autotvm.callback`."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from tilewright.compat.tvm.autotvm.measure import MeasureInput, MeasureResult
from tilewright.compat.tvm.autotvm.record import encode
from tilewright.core.errors import FileError
from tilewright.runtime.files import refuse_own_data, user_path

Callback = Callable[[Any, Sequence[MeasureInput], Sequence[MeasureResult]], None]


def log_to_file(file_out: Any) -> Callback:
    """Appends a line a trial, to a path or an open file."""

    def log(tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        named = isinstance(file_out, str | os.PathLike)
        if named:
            refuse_own_data(file_out)
        try:
            with user_path(file_out).open("a", encoding="utf-8") if named else nullcontext(file_out) as file:
                file.writelines(f"{encode(*record)}\n" for record in zip(inputs, results, strict=True))
        except OSError as error:
            raise FileError(f"cannot write the log {file_out}: {error.strerror}") from error

    return log


def progress_bar(total: int, prefix: str = "", si_prefix: str = "G") -> Callback:
    done = itertools.count(1)

    def show(tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        print(f"{prefix} {next(done)}/{total}, best {tuner.best_flops / 1e9:.2f} GFLOPS", file=sys.stderr)

    return show
