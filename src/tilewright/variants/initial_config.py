"""Writes a first `tilewright.toml` from the report of a check that had none."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.core.errors import FileError
from tilewright.variants.planning.axes import name_of
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.headers import reachable
from tilewright.variants.preprocessor.tokens import as_source
from tilewright.variants.records import FileReport, Report
from tilewright.variants.toml_text import assignment, quoted
from tilewright.variants.usage import Usage, written_runs

_OPENING = """\
# For `tilewright check`. What stands at the top holds for every file; a [files."PATTERN"] section adds to it.
# The macros' texts are guesses that compile. Replace them with what your program passes.
# A list of values leaves out one that the check invented and that does not compile.

# skip = ["*subgroup*"]
# excludes = [["RELU", "RELU6"]]            # never two of these at once
# requires = { USE_IMAGE = "TILE >= 8" }    # a macro, a profile, or any #if condition
# expressions.OPERATOR = ["a+b", "a*b"]     # the first is crossed with everything, the others are tried once
"""
# Not `options` or a phone, which a configuration that is found by itself may not have.
_PLAIN_KEYS = "skip", "compiler", "language", "arch", "cl_std", "extensions", "werror", "cap", "timeout"
_TABLES = "profiles.fp32", "profiles.fp16", "values", "define"


class _Line(NamedTuple):
    table: str
    text: str


Entries = dict[str, tuple[_Line, ...]]
"""The lines that set each macro."""


def _kept_values(file: FileReport) -> Iterator[tuple[str, list[str | None]]]:
    """For each macro with an invented value that fails, the values that all the rules keep."""
    rules = [tomllib.loads(failure.rule)["values"] for failure in file.failures if failure.rule]
    for name, labels in file.macros.items():
        lists = [
            {None if each is False else str(each) for each in rule[name]} for rule in rules if name in rule
        ]
        if lists and (kept := [label for label in labels if all(label in each for each in lists)]):
            yield name, kept


def _entries(file: FileReport) -> Entries:
    table, entries = file.assumed.as_table(), Entries()
    parts = *(table["profiles"].get(name, {}) for name in ("fp32", "fp16")), table["values"], table["define"]
    for name, settings in zip((*_TABLES, "values"), (*parts, dict(_kept_values(file))), strict=True):
        for head, text in settings.items():
            entries[name_of(head)] = *entries.get(name_of(head), ()), _Line(name, assignment(head, text))
    return entries


def _own_names(file: FileReport, names: Iterable[str], folders: Sequence[str]) -> set[str]:
    """Those of the names that the file declares, defines or tests. A general setting would change it."""
    environment = IncludeEnvironment("opencl", [], [], lambda header, asked: {})
    with suppress(FileError):
        paths = reachable(
            [file.file, *file.assumed.prelude], [*folders, *file.assumed.include], environment.snapshot
        )
        sources = list(map(environment.source, paths))
        usage = Usage(written_runs(sources))
        macros = {name for source in sources for name, _ in source.definitions}
        macros.update(*(source.tested_words for source in sources))
        return {name for name in names if as_source(name) in macros or usage.is_declared(as_source(name))}
    return set(names)


def _general(files: Sequence[FileReport], entries: Mapping[str, Entries], folders: Sequence[str]) -> Entries:
    """The commonest setting of each macro, where it disturbs no file that does without one."""
    general = Entries()
    for (name, lines), _ in Counter(item for each in entries.values() for item in each.items()).most_common():
        general.setdefault(name, lines)
    # A file that tests one of these gets it set in one profile and unset in the other, which is no loss.
    switches = {flag for file in files for flag in file.assumed.half_flags}
    for file in files:
        for name in _own_names(file, general.keys() - entries[file.file].keys() - switches, folders):
            del general[name]
    return general


def _lines_in(table: str, entries: Entries) -> list[str]:
    return [line.text for name in sorted(entries) for line in entries[name] if line.table == table]


def _pattern(path: str, folder: str, inner_names: Container[str]) -> str:
    """A pattern for one file. A bare name would also match those of that name further down."""
    relative = os.path.relpath(path, folder or ".")
    return ("./" if relative in inner_names else "") + re.sub(r"([*?\[])", r"[\1]", relative)


def initial_config(report: Report, folder: str, given: Mapping[str, Any]) -> str:
    """`given` are the settings from the command line, by their keys."""

    def paths(key: str, listed: Iterable[str]) -> list[str]:
        relative = [quoted(os.path.relpath(path, folder or ".")) for path in dict.fromkeys(listed)]
        return [f"{key} = [{', '.join(relative)}]"] if relative else []

    files = list({file.file: file for file in reversed(report.files)}.values())[::-1]
    entries, folders = {file.file: _entries(file) for file in files}, given.get("include", [])
    general = _general(files, entries, folders)
    for head, text in given.get("define", {}).items():
        general[name_of(head)] = (_Line("define", assignment(head, text)),)
    guessed = {path for file in files for path in file.assumed.include}
    # Two folders may have headers of one name, so each then stays with its own files.
    shared = sorted(guessed) if len(guessed) == 1 else []
    lines = [line for key in ("prelude", "builds") for line in paths(key, given.get(key, []))]
    lines += paths("include", [*folders, *shared])
    lines += (f"{key} = {json.dumps(given[key], ensure_ascii=False)}" for key in _PLAIN_KEYS if key in given)
    for table in _TABLES:
        if (inside := _lines_in(table, general)) or table == "define":
            lines += "", f"[{table}]", *inside
    inner_names = {
        name for file in files for name in Path(os.path.relpath(file.file, folder or ".")).parts[1:]
    }
    for file in files:
        own = {name: each for name, each in entries[file.file].items() if general.get(name) != each}
        section = paths("prelude", file.assumed.prelude) + paths(
            "include", [] if shared else file.assumed.include
        )
        section += (f"{table}.{line}" for table in _TABLES for line in _lines_in(table, own))
        found = (head for head in file.macros if name_of(head) not in entries[file.file])
        section += (f"# values.{assignment(head, file.macros[head])}" for head in found)
        if section:
            lines += "", f"[files.{quoted(_pattern(file.file, folder, inner_names))}]", *section
    return _OPENING + "\n".join(lines) + "\n"
