"""`tvm.autotvm.record`: logs in AutoTVM's own format, a line of JSON a trial."""

import io
import json
import math
import os
import statistics
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.autotvm.measure import MeasureInput, MeasureResult
from tilewright.compat.tvm.autotvm.space import ENTITIES, Config
from tilewright.compat.tvm.autotvm.task import Workload, histories, logger, setting, workload
from tilewright.core.errors import FileError, InputError
from tilewright.runtime.files import reading, refuse_own_data, user_path, write_file

__getattr__ = missing_names("tvm.autotvm.record")

Record = tuple[MeasureInput, MeasureResult]
MAX_LINES = 1_000_000
MAX_LINE_LENGTH = 1 << 16
MAX_LOG_LENGTH = 256 << 20

# What AutoTVM writes for a failure's time.
_NEVER = 1e9


def encode(inp: MeasureInput, result: MeasureResult) -> str:
    entities = [[name, entity.tag, entity.value] for name, entity in inp.config.chosen.items()]
    return json.dumps(
        {
            "input": [str(inp.target), inp.task.name, inp.task.args, {}],
            "config": {"index": -1, "code_hash": None, "entity": entities},
            "result": [[_NEVER] if result.error_no else result.costs, *result[1:]],
            "version": 0.2,
            "tvm_version": "0.19.0",
        },
        default=str,
    )


def decode(row: str) -> Record:
    record = json.loads(row)
    target, name, args, *_ = record["input"]
    if not isinstance(target, str) or not isinstance(name, str):
        raise TypeError("a record's target and template are named by texts")
    chosen = {knob: ENTITIES[tag](value) for knob, tag, value in record["config"]["entity"]}
    costs, *rest = record["result"]
    measured = MeasureInput(target, SimpleNamespace(name=name, args=tuple(args)), Config(chosen))
    return measured, MeasureResult(tuple(map(float, costs)), *rest)


def log_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank or comments, each with its number."""
    length = 0
    try:
        with reading(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
            for number, row in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
                if len(row) > MAX_LINE_LENGTH:
                    raise FileError(
                        f"cannot read the log {path}: line {number} has more than "
                        f"{MAX_LINE_LENGTH:,} characters"
                    )
                if (length := length + len(row)) > MAX_LOG_LENGTH or number > MAX_LINES:
                    raise FileError(
                        f"cannot read the log {path}: it has more than {MAX_LINES:,} lines or "
                        f"{MAX_LOG_LENGTH:,} characters; split it, and use pick_best on each part"
                    )
                if row.strip()[:1] not in ("", "#"):
                    yield number, row
    except UnicodeDecodeError as error:
        raise FileError(f"cannot read the log {path}: it is not UTF-8 text; save it as that") from error


def append_lines(path: str | os.PathLike[str], rows: Iterable[str]) -> None:
    refuse_own_data(path)
    try:
        with user_path(path).open("a", encoding="utf-8") as file:
            file.writelines(f"{row}\n" for row in rows)
    except OSError as error:
        raise FileError(f"cannot write the log {path}: {error.strerror}") from error


def _record(row: str) -> Record | None:
    try:
        return decode(row)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None


def _workload(record: Record) -> Workload | None:
    """None for a target that Tilewright lacks."""
    try:
        return workload(record[0].target, record[0].task.name, record[0].task.args)
    except InputError:
        return None


def load_from_file(filepath: str | os.PathLike[str]) -> Iterator[Record]:
    """A line that cannot be read, such as one cut short by a kill, is passed over with a warning."""
    records, unread = [], []
    # A log that is past a limit is refused before its records take several times its size.
    for number, row in list(log_lines(filepath)):
        if record := _record(row):
            records.append(record)
        else:
            unread.append(number)
    if unread and not records:
        raise FileError(
            f"cannot read the log {filepath}: no line is an AutoTVM record of knobs that Tilewright knows"
        )
    if unread:
        logger.warning(
            "%s: %d lines are not records, the first being line %d", filepath, len(unread), unread[0]
        )
    return iter(records)


def _best(records: Iterable[Any]) -> dict[Workload, Record]:
    found: dict[Workload, Record] = {}
    for each in records:
        for inp, result in load_from_file(each) if isinstance(each, str | os.PathLike) else [each]:
            key = _workload((inp, result))
            if key and not result.error_no and 0 < sum(result.costs) < math.inf:
                rivals = [found[key], (inp, result)] if key in found else [(inp, result)]
                found[key] = min(rivals, key=lambda record: statistics.fmean(record[1].costs))
    return found


def apply_history_best(records: Any) -> AbstractContextManager[None]:
    """Within it, a template takes its fastest configuration in some logs or records."""
    best = _best([records] if isinstance(records, str | os.PathLike) else records or ())
    return setting(histories, (*histories.get(), {key: inp.config for key, (inp, _) in best.items()}))


def pick_best(in_file: str | os.PathLike[str], out_file: str | os.PathLike[str]) -> None:
    """The best records of both go to the second. Its lines that cannot be compared here stay as they are."""
    earlier = [out_file] if os.path.isfile(user_path(out_file)) else []
    rows = [encode(*record) for record in _best([in_file, *earlier]).values()]
    for path in earlier:
        rows += [
            row.strip() for _, row in log_lines(path) if not ((record := _record(row)) and _workload(record))
        ]
    write_file(out_file, "".join(f"{row}\n" for row in rows))
