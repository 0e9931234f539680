"""Reads recorded spaces: Kernel Tuner's cache files, and results in the T4 format."""

import codecs
import gzip
import io
import json
import math
import statistics
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tilewright.core.errors import FileError
from tilewright.runtime.files import reading, user_path
from tilewright.tuning.records import Status, Trial
from tilewright.tuning.replay.json_stream import JsonStream
from tilewright.tuning.space import Config, config_key

T = TypeVar("T")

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

MAX_TEXT_BYTES = 1 << 30
# Published files unpack to about ten times their size.
MAX_EXPANSION = 200
MAX_RESULTS = 500_000
MAX_TOP_LEVEL_KEYS = 1000
# Limits on all the configurations together. Each item of a list counts as a value.
MAX_VALUES, MAX_CONFIGS_LENGTH = 8_000_000, 128_000_000
# Each item of a list counts as a parameter.
MAX_PARAMETERS = 256
MAX_PARAMETER_SETS = 256

# Stands for the unit in a T4 file's metadata, which may come after its results.
_FILES_UNIT = 0.0
_MAX_DETAIL_LENGTH = 100
# So much text is read from any file, however well it is compressed.
_MIN_TEXT_BYTES = 4 << 20
_FACTS = "tune_params_keys", "metadata", "kernel_name", "device_name"
_NEITHER = (
    "it is neither a Kernel Tuner cache, with `tune_params_keys` and `cache`, nor a T4 file, with `results`"
)


@dataclass(frozen=True, slots=True)
class Entry:
    config: Config
    status: Status
    time: float | None = None
    """In the file's unit."""
    unit: float = 1e-3
    """That unit, in seconds."""
    detail: str = ""

    @property
    def trial(self) -> Trial:
        seconds = None if self.time is None else self.time * self.unit
        return Trial(self.config, self.status, seconds, detail=self.detail)


@dataclass(frozen=True)
class Recording:
    title: str
    device: str
    entries: Mapping[str, Entry]
    """By `config_key`."""


def read_recording(path: object) -> Recording:
    """Of a configuration that is there twice, the first entry that passed counts."""
    name = user_path(path).name
    with reading(path) as file:
        try:
            entries, facts = _read(file, name, {})
            if entries is None and isinstance(facts.get("tune_params_keys"), list):
                # The cache came before the names of its parameters, as it does where keys are sorted.
                file.seek(0)
                entries, facts = _read(file, name, facts)
            if entries is None:
                raise ValueError(_NEITHER)
            facts |= facts["metadata"] if isinstance(facts.get("metadata"), dict) else {}
            for key, entry in entries.items():
                if entry.unit == _FILES_UNIT:
                    entries[key] = replace(entry, unit=_seconds(facts.get("timeunit", "ms"), "its times"))
            if not any(entry.status == "ok" for entry in entries.values()):
                raise ValueError("no configuration in it has a time")
        except UnicodeError as error:
            raise FileError(
                f"cannot read {path}: it is not JSON text; a gzipped file's name must end in .gz"
            ) from error
        except gzip.BadGzipFile as error:
            raise FileError(
                f"cannot read {path}: it is damaged, or is not gzipped as its name says"
            ) from error
        except (EOFError, zlib.error, ValueError, OverflowError) as error:
            raise FileError(f"cannot read {path}: {error}") from error
    title, device = facts.get("kernel_name") or name, facts.get("device_name", "")
    return Recording(_printable(title), _printable(device), entries)


def _printable(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def _read(
    file: io.BufferedReader, name: str, known: Mapping[str, Any]
) -> tuple[dict[str, Entry] | None, dict[str, Any]]:
    """The entries, if the file has any that can be read with what is `known`, and its other facts."""
    entries, facts = None, dict(known)
    stream = JsonStream(_text_reader(file, name.lower().endswith(".gz")))
    if stream.peek() != "{":
        raise ValueError(f"{_NEITHER}; both are JSON objects, which start with {{")
    for key in _at_most(stream.keys(), MAX_TOP_LEVEL_KEYS, "top-level keys"):
        if key == "results" and stream.peek() == "[":
            entries = _distinct(_results(_at_most(stream.items(), MAX_RESULTS, "results")))
        elif key == "cache" and stream.peek() == "{":
            # Kernel Tuner writes a cache's closing braces only when its run ends.
            keys = _at_most(stream.keys(may_end=True), MAX_RESULTS, "entries")
            records = ((each, stream.value()) for each in keys)
            if isinstance(names := facts.get("tune_params_keys"), list):
                entries = _distinct(_cached(names, records))
            else:
                deque(records, maxlen=0)
            if not stream.peek():
                break
        elif key in _FACTS:
            facts[key] = stream.value()
        else:
            stream.value()
    stream.require_end()
    return entries, facts


def _text_reader(file: io.BufferedReader, is_gzipped: bool) -> Callable[[int], str]:
    """Reads and decodes so many bytes at a time, up to the limits."""
    data = gzip.GzipFile(fileobj=file) if is_gzipped else file
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data.peek(4)[:4]))()
    length = 0

    def read(count: int) -> str:
        nonlocal length
        piece = data.read(count)
        length += len(piece)
        if length > MAX_TEXT_BYTES:
            raise ValueError(f"it holds more than {MAX_TEXT_BYTES:,} bytes of text")
        if length > _MIN_TEXT_BYTES and file.seekable() and length > MAX_EXPANSION * file.tell():
            raise ValueError(
                f"it unpacks to more than {MAX_EXPANSION} times its size; unpack it if you trust it"
            )
        return decoder.decode(piece, final=len(piece) < count)

    return read


def _at_most(items: Iterable[T], most: int, noun: str) -> Iterator[T]:
    for count, item in enumerate(items, 1):
        if count > most:
            raise ValueError(f"it has more than {most:,} {noun}")
        yield item


def _distinct(found: Iterable[Entry]) -> dict[str, Entry]:
    """By `config_key`, within the limits on what a search then has to hold."""
    entries: dict[str, Entry] = {}
    widths: dict[str, int] = {}
    name_sets, values, length = set(), 0, 0
    for entry in found:
        if (key := config_key(entry.config)) not in entries or entries[key].status != "ok":
            entries[key] = entry
        for name, value in entry.config.items():
            width = len(value) or 1 if isinstance(value, tuple) else 1
            values += width
            if width > widths.get(name, 0):
                widths[name] = width
                if sum(widths.values()) > MAX_PARAMETERS:
                    raise ValueError(f"it has more than {MAX_PARAMETERS} parameters")
        name_sets.add(frozenset(entry.config))
        if len(name_sets) > MAX_PARAMETER_SETS:
            raise ValueError(
                f"its configurations have more than {MAX_PARAMETER_SETS} different sets of parameters"
            )
        if (length := length + len(key)) > MAX_CONFIGS_LENGTH or values > MAX_VALUES:
            raise ValueError(
                f"its configurations have more than {MAX_VALUES:,} values or "
                f"{MAX_CONFIGS_LENGTH:,} characters"
            )
    return entries


def _cached(names: list[Any], records: Iterable[tuple[str, Any]]) -> Iterator[Entry]:
    for key, record in records:
        place = f"entry {key!r:.80}"
        for name in (*names, "time"):
            if not (isinstance(record, dict) and isinstance(name, str) and name in record):
                raise ValueError(f"{place} has no {name!r:.80}")
        config, time = _config({name: record[name] for name in names}, place), record["time"]
        if time == _FAILED_TIME or (isinstance(time, str) and not time[:1].isdigit()):
            yield Entry(
                config, _CACHED_FAILURES.get(time, "crash"), detail=_printable(time)[:_MAX_DETAIL_LENGTH]
            )
        else:
            yield Entry(config, "ok", _time(time, place))


def _results(results: Iterable[Any]) -> Iterator[Entry]:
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
        yield Entry(config, status, time, _seconds(own_unit, place) if own_unit else _FILES_UNIT)


def _seconds(unit: object, place: str) -> float:
    if (seconds := _SECONDS.get(str(unit).lower())) is None:
        raise ValueError(f"the unit of {place}, {unit!r:.40}, is none of {list(_SECONDS)}")
    return seconds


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
        if type(value) is int and abs(value) < 1 << 64:
            continue
        numbers = value if isinstance(value, list) else [] if isinstance(value, str | None) else [value]
        if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
            raise ValueError(f"{name:.80} in {place} must be a number, a text or a list of numbers")
    return {
        sys.intern(name): tuple(value) if isinstance(value, list) else value for name, value in values.items()
    }
