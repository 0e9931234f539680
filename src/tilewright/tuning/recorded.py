"""Reads recorded spaces: Kernel Tuner's cache files, and results in the T4 format."""

import gzip
import json
import math
import statistics
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import FileError
from tilewright.runtime import host
from tilewright.runtime.files import user_path
from tilewright.tuning.records import Status, Trial
from tilewright.tuning.space import Config, config_key

INVALIDITIES: dict[Status, str] = {
    "ok": "correct",
    "pruned": "constraints",
    "compile_error": "compile",
    "crash": "runtime",
    "timeout": "timeout",
    "wrong": "correctness",
}
"""T4's words for the statuses."""

_STATUSES = {word: status for status, word in INVALIDITIES.items()}
_CACHED_FAILURES: dict[str, Status] = {"InvalidConfig": "pruned", "CompilationFailedConfig": "compile_error"}
# Early versions of Kernel Tuner give a failure this time.
_FAILED_TIME = 1e20
_SECONDS = {
    **dict.fromkeys(["seconds", "s"], 1.0),
    **dict.fromkeys(["milliseconds", "miliseconds", "ms"], 1e-3),
    **dict.fromkeys(["microseconds", "us"], 1e-6),
    **dict.fromkeys(["nanoseconds", "ns"], 1e-9),
}
_MOST_BYTES = 512 << 20
_MEMORY_A_BYTE = 5


@dataclass(frozen=True)
class Entry:
    config: Config
    status: Status
    time: float | None = None
    """As the file has it."""
    unit: float = 1e-3
    """In seconds."""
    detail: str = ""

    @property
    def trial(self) -> Trial:
        seconds = None if self.time is None else self.time * self.unit
        return Trial(self.config, self.status, seconds, detail=self.detail, score=seconds)


@dataclass(frozen=True)
class Recording:
    title: str
    device: str
    entries: Mapping[str, Entry]
    """By `config_key`."""


def read_recording(path: object) -> Recording:
    """Of a configuration that is there twice, the first entry that passed counts."""
    file = user_path(path)
    entries: dict[str, Entry] = {}
    try:
        match document := _document(file):
            case {"tune_params_keys": list(names), "cache": dict(cache)}:
                found, facts = _cached(names, cache), document
            case {"results": list(results)}:
                facts = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
                found = _results(results, facts.get("timeunit", "ms"))
            case _:
                raise ValueError(
                    "it is neither a Kernel Tuner cache, with `tune_params_keys` and `cache`, "
                    "nor a T4 file, with `results`"
                )
        for entry in found:
            if (key := config_key(entry.config)) not in entries or entries[key].status != "ok":
                entries[key] = entry
        if not any(entry.status == "ok" for entry in entries.values()):
            raise ValueError("no configuration in it has a time")
    except (OSError, EOFError, zlib.error, ValueError, OverflowError, RecursionError) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return Recording(str(facts.get("kernel_name") or file.name), str(facts.get("device_name", "")), entries)


def _document(path: Path) -> Any:
    with path.open("rb") as file:
        data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(
            _MOST_BYTES + 1
        )
    if len(data) > _MOST_BYTES:
        raise ValueError(f"it holds more than {_MOST_BYTES:,} bytes of text")
    host.require_memory(_MEMORY_A_BYTE * len(data), f"reading {path}")
    text = data.decode(json.detect_encoding(data))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            # Kernel Tuner writes a cache's closing braces only when its run ends.
            return json.loads(text.rstrip().removesuffix(",") + "}}")
        except json.JSONDecodeError:
            raise ValueError(f"it is not JSON, or is cut short ({error})") from error


def _cached(names: list[Any], cache: Mapping[str, Any]) -> Iterator[Entry]:
    for key, record in cache.items():
        place = f"entry {key!r}"
        for name in (*names, "time"):
            if not (isinstance(record, dict) and isinstance(name, str) and name in record):
                raise ValueError(f"{place} has no {name!r}")
        config, time = _config({name: record[name] for name in names}, place), record["time"]
        if time == _FAILED_TIME or (isinstance(time, str) and not time[:1].isdigit()):
            yield Entry(config, _CACHED_FAILURES.get(time, "crash"), detail=str(time))
        else:
            yield Entry(config, "ok", _time(time, place))


def _results(results: list[Any], unit: Any) -> Iterator[Entry]:
    for number, result in enumerate(results, 1):
        place = f"result {number}"
        match result:
            case {"configuration": dict(values), "invalidity": str(word)} if word in _STATUSES:
                config, status = _config(values, place), _STATUSES[word]
            case _:
                raise ValueError(
                    f"{place} needs a `configuration`, and an `invalidity` among {list(_STATUSES)}"
                )
        if status != "ok":
            yield Entry(config, status, detail=word)
            continue
        time, own_unit = _measured(result, place)
        if (seconds := _SECONDS.get(str(own_unit or unit).lower())) is None:
            raise ValueError(f"the unit of {place}, {own_unit or unit!r}, is none of {list(_SECONDS)}")
        yield Entry(config, status, time, seconds)


def _measured(result: Mapping[str, Any], place: str) -> tuple[float, Any]:
    """The time and its own unit. A run that had another objective leaves only its samples."""
    for measurement in listed if isinstance(listed := result.get("measurements"), list) else ():
        match measurement:
            case {"name": "time", "value": value}:
                return _time(value, place), measurement.get("unit")
    match result:
        case {"times": {"runtimes": [_, *_] as samples}}:
            return statistics.fmean(_time(sample, place) for sample in samples), None
    raise ValueError(f"{place} has neither a measurement named `time` nor `runtimes`")


def _time(value: Any, place: str) -> float:
    if type(value) not in (int, float) or not 1 / _FAILED_TIME < value < _FAILED_TIME:
        raise ValueError(f"the time of {place} must be a positive number, not {value!r:.40}")
    return float(value)


def _config(values: Config, place: str) -> Config:
    for name, value in values.items():
        numbers = value if isinstance(value, list) else [] if isinstance(value, str | None) else [value]
        if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
            raise ValueError(f"{name} in {place} must be a number, a text or a list of numbers")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
