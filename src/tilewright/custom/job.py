"""A job file: a user's kernel, its space and its arguments, in TOML."""

import difflib
import os
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import FileError, InputError, prefixed_errors
from tilewright.core.program import Array
from tilewright.custom.arguments import HostArgument
from tilewright.custom.described import arguments_of, described_by, expected_of
from tilewright.custom.sizes import MAX_SIZES
from tilewright.custom.source import SourceKernel, included_files
from tilewright.custom.task import first_configs
from tilewright.runtime.files import read_toml, user_path
from tilewright.tuning.space import Space
from tilewright.tuning.space.formulas import formula

_OF_KERNEL = "language", "grid", "block", "shared_bytes", "options"
_OF_TUNE = "device budget trials seed timeout strategy cache rtol atol default outputs flops"
_KEYS = "source", "entry", "space", "where", "args", *_OF_KERNEL, *_OF_TUNE.split()
_SOURCE_SUFFIXES = (
    ".c",
    ".cc",
    ".cl",
    ".clh",
    ".cpp",
    ".cu",
    ".cuh",
    ".cxx",
    ".def",
    ".h",
    ".hpp",
    ".inc",
    ".inl",
)
_CONFIGS_PREPROCESSED = 8
_ARGUMENT_KEYS = "name", "dtype", "value", "shape", "fill", "file", "expected"


@dataclass(frozen=True)
class Job:
    kernel: SourceKernel
    space: Space
    args: list[HostArgument]
    expected: dict[int, Array] | None
    options: dict[str, Any]
    """For `tune`."""
    files: list[Path]
    """Those that the job file names, and itself."""

    def headers_among(self, outputs: Iterable[Path | None]) -> list[Path]:
        """Files that the kernel may include, enough of them to keep these outputs off every one.

        Only the first configurations are preprocessed, so any file that is named as a header counts too.
        """
        if not (existing := [path for path in outputs if path and os.path.isfile(path)]):
            return []
        found = [path for path in existing if path.suffix.lower() in _SOURCE_SUFFIXES]
        found += [path for path in existing if f'{path.name}"' in self.kernel.source]
        configs = islice(first_configs(self.space), _CONFIGS_PREPROCESSED)
        return found + [path for config in configs for path in included_files(self.kernel, config)]


def read_jobs(path: str | os.PathLike[str]) -> list[Job]:
    """One for each size, if some arguments have a list of values."""
    table, file = read_toml(path), user_path(path)
    with prefixed_errors(f"cannot use the job {path}: ", FileError):
        table = _keyed(table, _KEYS, "the top of the file")
        if missing := [key for key in ("source", "entry", "space", "args") if key not in table]:
            raise InputError(f"it lacks {', '.join(missing)}")
        if not isinstance(table["args"], list):
            raise InputError("args must be one [[args]] table for each argument, in order")
        tables = [
            _keyed(each, _ARGUMENT_KEYS, f"argument {place}") for place, each in enumerate(table["args"])
        ]
        return [_job(table, each, file) for each in _for_each_size(tables)]


def _for_each_size(tables: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    listed = {
        place: each["value"] for place, each in enumerate(tables) if isinstance(each.get("value"), list)
    }
    counts = set(map(len, listed.values())) or {1}
    if len(counts) > 1 or not 0 < (count := counts.pop()) <= MAX_SIZES:
        raise InputError(
            f"lists of values must have one length, from 1 to {MAX_SIZES}: an item for each size"
        )
    return [
        [
            each | {"value": listed[place][size]} if place in listed else each
            for place, each in enumerate(tables)
        ]
        for size in range(count)
    ]


def _keyed(table: object, known: Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table, not {table!r:.60}")
    found = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(found) < len(table):
        raise InputError(f"two keys of {where} differ only in case")
    for key in (key for key in found if key not in known):
        if close := difflib.get_close_matches(key, list(known), 1):
            raise InputError(f"{where} has the unknown key {key!r}; did you mean {close[0]}?")
        hint = "; put it above the first table" if key in _KEYS else f"; its keys are {', '.join(known)}"
        raise InputError(f"{where} has the unknown key {key!r}{hint}")
    return found


def _job(table: dict[str, Any], tables: list[dict[str, Any]], file: Path) -> Job:
    files = [file]

    def beside(name: object) -> Path:
        files.append(file.parent / user_path(name))
        return files[-1]

    launching = {key: table[key] for key in _OF_KERNEL if key in table}
    kernel = SourceKernel(beside(table["source"]), table["entry"], **launching)
    described = described_by(tables, kernel)
    args = arguments_of(described, beside)
    numbers = [name for name, arg in args.items() if isinstance(arg, np.generic)]
    space, where = _space(table, numbers)
    options = _options(table, args)
    if where:
        options["where"] = where
    return Job(kernel, space, [*args.values()], expected_of(described, args, beside), options, files)


def _space(table: dict[str, Any], numbers: list[str]) -> tuple[Space, list[Any]]:
    """With the constraints that take any of those arguments, which are for `tune`."""
    parameters, where = table["space"], table.get("where")
    if isinstance(parameters, dict):
        # TOML puts whatever follows a table's heading into it.
        where = (parameters := dict(parameters)).pop("where", ()) if where is None else where
        for key in ("where", *_OF_TUNE.split()):
            if not isinstance(parameters.get(key, []), list):
                raise InputError(f"[space] has {key}, which is a setting; put it above the first table")
        parameters = {name: each if isinstance(each, list) else [each] for name, each in parameters.items()}
    rules = list(where) if isinstance(where, list | tuple) else [] if where is None else [where]
    on_arguments = [
        rule
        for rule in rules
        if isinstance(parameters, dict)
        and not (set(re.findall(r"\w+", str(rule))) - parameters.keys()).isdisjoint(numbers)
    ]
    return Space(parameters, [rule for rule in rules if rule not in on_arguments]), on_arguments


def _options(table: dict[str, Any], args: dict[str, HostArgument]) -> dict[str, Any]:
    options, names = {key: table[key] for key in _OF_TUNE.split() if key in table}, list(args)
    if isinstance(options.get("outputs"), list):
        options["outputs"] = [names.index(each) if each in names else each for each in options["outputs"]]
    if isinstance(options.get("flops"), str):
        numbers = {name: arg.item() for name, arg in args.items() if isinstance(arg, np.generic)}
        options["flops"] = flops = formula(options["flops"], "flops", numbers)(numbers)
        if isinstance(flops, int) and abs(flops) > sys.float_info.max:
            raise InputError("flops is too large for a floating-point number")
    words = {key: options[key].lower() for key in ("cache", "strategy") if isinstance(options.get(key), str)}
    return options | words
