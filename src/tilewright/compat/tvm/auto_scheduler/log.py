"""A search's log: a line of JSON for each trial that passed, with its time and its schedule's primitives."""

import json
import math
import os
import re
from typing import Any, NamedTuple

from tilewright.compat.tvm.autotvm.record import log_lines
from tilewright.runtime.files import user_path
from tilewright.te.auto.trace import LOOPS, TENSORS, Name, StageOf, Step, Thread, Trace

VERSION = 1
_KINDS = {"name": Name, "stage": StageOf, "thread": Thread}
_PRIMITIVES = (
    *(LOOPS, TENSORS, "cache_read", "cache_write", "rfactor", "split", "fuse", "reorder", "bind", "unroll"),
    *("vectorize", "parallel", "pragma", "compute_at", "compute_inline", "set_scope", "pad"),
    *("storage_align", "double_buffer"),
)


class Record(NamedTuple):
    expression: str
    """A digest of what is computed, and at which sizes."""
    device: str
    """A kind of device."""
    seconds: float
    trace: Trace


def encode(record: Record, workload: str) -> str:
    """`workload` is for the reader."""
    trace = record.trace
    steps = [
        [each.stage, each.primitive, _tagged(each.args), _tagged(each.options), each.results]
        for each in trace.steps
    ]
    facts = {"tilewright": VERSION, "workload": workload, **record._asdict()}
    return json.dumps(facts | {"trace": [trace.parameters, trace.outputs, steps]})


def _tagged(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return list(map(_tagged, arg))
    return next(({tag: arg} for tag, kind in _KINDS.items() if isinstance(arg, kind)), arg)


def _word(text: Any) -> str:
    """It may be printed as Python, so it must be nothing more than a name."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*(\.[xyz])?", text):
        raise ValueError(text)
    return str(text)


def _untagged(arg: Any) -> Any:
    match arg:
        case list():
            return tuple(map(_untagged, arg))
        case dict():
            [(tag, text)] = arg.items()
            return _KINDS[tag](_word(text))
    return arg if isinstance(arg, int) else _word(arg)


def _names(texts: Any) -> tuple[Name, ...]:
    return tuple(Name(_word(each)) for each in texts)


def _decode(row: str) -> Record | None:
    try:
        facts = json.loads(row)
        parameters, outputs, listed = facts["trace"]
        steps = tuple(
            Step(
                None if stage is None else Name(_word(stage)),
                primitive,
                _untagged(args),
                _untagged(options),
                _names(results),
            )
            for stage, primitive, args, options, results in listed
        )
        seconds = float(facts["seconds"])
        if (
            facts["tilewright"] != VERSION
            or not 0 < seconds < math.inf
            or any(s.primitive not in _PRIMITIVES for s in steps)
        ):
            return None
        return Record(
            facts["expression"], facts["device"], seconds, Trace(_names(parameters), _names(outputs), steps)
        )
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None


def best_trace(path: str | os.PathLike[str], expression: str, device: str) -> Trace | None:
    """A line that cannot be read, such as one of TVM's own or one cut short by a kill, is passed over."""
    rows = log_lines(path) if user_path(path).exists() else ()
    records = (_decode(row) for _, row in rows if expression in row)
    own = (each for each in records if each and (each.expression, each.device) == (expression, device))
    best = min(own, key=lambda each: each.seconds, default=None)
    return best.trace if best else None
