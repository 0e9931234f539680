"""The sets of macros that a project really builds with, from `compile_commands.json` or a build log."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tilewright.core.errors import FileError, prefixed_errors
from tilewright.runtime.files import read_text
from tilewright.variants import folders
from tilewright.variants.planning.axes import Setting, name_of
from tilewright.variants.preprocessor.headers import reachable, scan
from tilewright.variants.preprocessor.snapshot import Snapshot
from tilewright.variants.preprocessor.tokens import NAME, as_source, could_be_pasted
from tilewright.variants.settings import MAX_MACROS, Settings, check_limit, checked_setting

MAX_LENGTH = 64 << 20
MAX_SETS = 1_000
_MACRO_FLAG = re.compile(r"""(?:^|[\s"'=:])-[DU] ?[A-Za-z_]""")
_FLAG = re.compile(r"-([DUI])(.*)", re.DOTALL)
_START_OF_FLAG = re.compile(r"\s+(?=-[DUI]|-cl-)|(?<=[=:])(?=-[DUI])")


@dataclass(frozen=True)
class Build:
    place: str
    """Where it was found, such as `build.log:12`."""
    sources: tuple[str, ...]
    """The source files that it names: real paths where those are known, or else bare names."""
    macros: tuple[Setting, ...]
    folders: tuple[str, ...]


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        # Prose in a log can have a lone apostrophe.
        words = command.split()
    # A log may quote all of a kernel's options as one string.
    return [part for word in words for part in _START_OF_FLAG.split(word)]


def _build(place: str, words: Sequence[str], folder: str, source: str | None) -> Build:
    macros: list[Setting] = []
    includes, names, rest = [], [], iter(words)
    for word in rest:
        if not (flag := _FLAG.fullmatch(word)):
            path = word.strip(":,;()[]")
            names += [os.path.basename(path)] if folders.is_source(path) else []
            continue
        head, equals, text = (argument := flag[2] or next(rest, "")).partition("=")
        if flag[1] == "I":
            includes.append(os.path.join(folder, argument))
        elif NAME.match(head):
            with prefixed_errors(f"cannot use {place}: ", FileError):
                macros.append(checked_setting(head, None if flag[1] == "U" else text if equals else "1"))
    sources = names if source is None else [os.path.realpath(os.path.join(folder, source))]
    return Build(place, tuple(sources), tuple(macros), tuple(includes))


def _from_database(path: str, text: str) -> Iterator[Build]:
    try:
        entries = json.loads(text)
        for number, entry in enumerate(entries, 1):
            words = entry["arguments"] if "arguments" in entry else shlex.split(entry["command"])
            folder = os.path.join(os.path.dirname(path), entry["directory"])
            yield _build(f"{os.path.basename(path)} entry {number}", words, folder, entry["file"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileError(
            f"cannot read {path}: it is not a JSON list of entries that each have a directory, a file, "
            f"and a command or arguments ({error})"
        ) from error


def _from_log(path: str, text: str) -> Iterator[Build]:
    command, first, seen = "", 1, set()
    for number, line in enumerate(text.splitlines(), 1):
        command += line.removesuffix("\\")
        if not line.endswith("\\"):
            if command not in seen and _MACRO_FLAG.search(command):
                seen.add(command)
                yield _build(
                    f"{os.path.basename(path)}:{first}", _words(command), os.path.dirname(path), None
                )
            command, first = "", number + 1


class BuildFile:
    def __init__(self, path: str) -> None:
        read = _from_database if path.lower().endswith(".json") else _from_log
        self._by_source: dict[str, list[Build]] = {}
        for build in read(path, read_text(path, MAX_LENGTH)):
            for source in build.sources or [""]:
                self._by_source.setdefault(source, []).append(build)
        if not self._by_source:
            raise FileError(f"cannot use {path}: it has no command, or no line with a -D option")

    def of(self, path: str) -> list[Build]:
        """The builds that name the file, or else those that name no source at all."""
        names = os.path.realpath(path), os.path.basename(path), ""
        return next(filter(None, map(self._by_source.get, names)), [])


def with_builds(settings: Settings, path: str, builds: Sequence[Build]) -> Settings:
    """The settings with a file's builds. Those that differ only in macros which it never mentions are one."""
    includes = filter(os.path.isdir, dict.fromkeys(folder for build in builds for folder in build.folders))
    settings = replace(settings, folders=tuple(dict.fromkeys([*settings.folders, *includes])))
    words: set[str] = set()
    # A file that cannot be read is reported by its own check.
    with suppress(FileError):
        snapshot = Snapshot()
        for each in reachable([path, *settings.prelude], settings.folders, snapshot):
            words |= scan(snapshot.read(each)).words
    distinct: dict[frozenset[Setting], tuple[str, dict[str, Setting]]] = {}
    for build in builds:
        macros = {name_of(head): (head, text) for head, text in build.macros}
        used = words.union(*(NAME.findall(as_source(text or "")) for _, text in macros.values()))
        key = frozenset(setting for name, setting in macros.items() if could_be_pasted(as_source(name), used))
        distinct.setdefault(key, (build.place, macros))
    with prefixed_errors(f"cannot use the builds of {path}: ", FileError):
        check_limit(len(distinct), MAX_SETS, "different sets of macros")
        check_limit(len({name for _, macros in distinct.values() for name in macros}), MAX_MACROS, "macros")
    return replace(settings, builds=dict(distinct.values()))
