"""`tvm.autotvm.record`: logs in AutoTVM's own format, a line of JSON a trial."""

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
from tilewright.errors import FileError, InputError
from tilewright.runtime.files import user_path, writing

__getattr__ = missing_names("tvm.autotvm.record")

Record = tuple[MeasureInput, MeasureResult]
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
    chosen = {knob: ENTITIES[tag](value) for knob, tag, value in record["config"]["entity"]}
    costs, *rest = record["result"]
    measured = MeasureInput(target, SimpleNamespace(name=name, args=tuple(args)), Config(chosen))
    return measured, MeasureResult(tuple(map(float, costs)), *rest)


def load_from_file(filepath: str | os.PathLike[str]) -> Iterator[Record]:
    """A line that cannot be read, such as one cut short by a kill, is passed over with a warning."""
    try:
        with user_path(filepath).open(encoding="utf-8-sig") as file:
            rows = [(number, row) for number, row in enumerate(file, 1) if row.strip()[:1] not in ("", "#")]
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text; save it as that"
        raise FileError(f"cannot read the log {filepath}: {cause}") from error
    records, unread = [], []
    for number, row in rows:
        try:
            records.append(decode(row))
        except (ValueError, LookupError, TypeError):
            unread.append(number)
    if unread and not records:
        raise FileError(
            f"cannot read the log {filepath}: no line is an AutoTVM record of splits, orders or knobs"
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
            try:
                key = workload(inp.target, inp.task.name, inp.task.args)
            except InputError:
                # For a target that Tilewright lacks.
                continue
            if not result.error_no and result.costs and 0 < statistics.fmean(result.costs) < math.inf:
                rivals = [found[key], (inp, result)] if key in found else [(inp, result)]
                found[key] = min(rivals, key=lambda record: statistics.fmean(record[1].costs))
    return found


def apply_history_best(records: Any) -> AbstractContextManager[None]:
    """Within it, a template takes its fastest configuration in some logs or records."""
    best = _best([records] if isinstance(records, str | os.PathLike) else records or ())
    return setting(histories, (*histories.get(), {key: inp.config for key, (inp, _) in best.items()}))


def pick_best(in_file: str | os.PathLike[str], out_file: str | os.PathLike[str]) -> None:
    """The best records of both go to the second."""
    best = _best([in_file, *[out_file] * os.path.isfile(out_file)])
    with writing(out_file) as draft:
        draft.write_text("".join(f"{encode(*record)}\n" for record in best.values()), encoding="utf-8")
