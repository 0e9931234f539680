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
_MACRO_FLAG = re.compile(r"""(?:^|[\s"'=:(])-[DU] ?[A-Za-z_]""")
_FLAG = re.compile(r"-([DUI])(.*)", re.DOTALL)
_START_OF_FLAG = re.compile(r"(?<=\s)(?=-[A-Za-z])|(?<=[=:(])(?=-[DUI])")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_BETWEEN_COMMANDS = "&&", "||", ";", "|"
_OPENERS = dict(zip(")]}", "([{", strict=True))


@dataclass(frozen=True)
class Build:
    place: str
    """Where it was found, such as `build.log:12`."""
    sources: tuple[str, ...]
    """The source files that it names: real paths where those are known, or else bare names."""
    macros: tuple[Setting, ...]
    folders: tuple[str, ...]


def _without_punctuation(word: str) -> str:
    """Without the comma or the closing brackets of a sentence that it ends."""
    surplus = {closer: word.count(closer) - word.count(opener) for closer, opener in _OPENERS.items()}
    end = len(word := word.strip())
    while end and (word[end - 1] == "," or surplus.get(word[end - 1], 0) > 0):
        end -= 1
        surplus[word[end]] = surplus.get(word[end], 0) - 1
    return word[:end]


def _words(line: str) -> Iterator[str]:
    """A log may quote all of a kernel's options as one string, which is split before each flag."""
    try:
        quoted = shlex.split(line)
    except ValueError:
        # Prose can have a lone apostrophe.
        quoted = line.split()
    for word in quoted:
        parts, depth = list[str](), 0
        for part in _START_OF_FLAG.split(word):
            if depth <= 0 and parts:
                yield _without_punctuation("".join(parts))
                parts, depth = [], 0
            parts.append(part)
            depth += part.count("(") - part.count(")") if parts[0].startswith("-D") else 0
        yield _without_punctuation("".join(parts))


def _commands(line: str) -> Iterator[list[str]]:
    words: list[str] = []
    for word in _words(_COLOUR.sub("", line)):
        words += [] if word in _BETWEEN_COMMANDS else [word.removesuffix(";")]
        if word in _BETWEEN_COMMANDS or word.endswith(";"):
            yield words
            words = []
    yield words


def _named_source(word: str) -> str | None:
    """`host.c:` is where a program's logger was called from, while `kernel.cl:` is what it built."""
    path = word.strip(":()[]")
    is_kernel = folders.language_of(path) in ("opencl", "cuda")
    return os.path.basename(path) if is_kernel or (folders.is_source(path) and word[-1] != ":") else None


def _build(place: str, words: Sequence[str], folder: str) -> Build:
    macros: list[Setting] = []
    includes, names, rest = [], [], iter(words)
    for word in rest:
        if not (flag := _FLAG.fullmatch(word)):
            names.append(_named_source(word))
            continue
        head, equals, text = (argument := flag[2] or next(rest, "")).partition("=")
        if flag[1] == "I":
            includes.append(os.path.join(folder, argument))
        elif NAME.fullmatch(as_source(name_of(head))):
            with prefixed_errors(f"cannot use {place}: ", FileError):
                macros.append(checked_setting(head, None if flag[1] == "U" else text if equals else "1"))
    return Build(place, tuple(filter(None, names)), tuple(macros), tuple(includes))


def _from_database(path: str, text: str) -> Iterator[Build]:
    expected = "a JSON list of entries that each have a directory, a file, and a command or arguments"
    try:
        entries = json.loads(text)
        for number, entry in enumerate(entries if isinstance(entries, list) else [None], 1):
            match entry:
                case {"directory": str(folder), "file": str(file), "arguments": [*words]} if all(
                    isinstance(word, str) for word in words
                ):
                    pass
                case {"directory": str(folder), "file": str(file), "command": str(command)}:
                    words = shlex.split(command)
                case _:
                    raise FileError(f"cannot read {path}: it is not {expected}; see entry {number}")
            folder = os.path.join(os.path.dirname(path), folder)
            # A database from another machine has other folders, so only the file's name tells.
            source = os.path.realpath(os.path.join(folder, file))
            source = source if os.path.exists(source) else os.path.basename(file)
            yield replace(_build(f"{path} entry {number}", words, folder), sources=(source,))
    except FileError:
        raise
    except (ValueError, RecursionError) as error:
        raise FileError(f"cannot read {path}: it is not {expected} ({error})") from error


def _from_log(path: str, text: str) -> Iterator[Build]:
    parts, first, seen = [], 1, set()
    for number, line in enumerate([*text.splitlines(), ""], 1):
        parts.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        if (whole := "".join(parts)) not in seen and _MACRO_FLAG.search(_COLOUR.sub("", whole)):
            seen.add(whole)
            for index, words in enumerate(_commands(whole)):
                place = f"{path}:{first}" + (f" command {index + 1}" if index else "")
                if (build := _build(place, words, os.path.dirname(path))).macros:
                    yield build
        parts, first = [], number + 1


class BuildFile:
    def __init__(self, path: str) -> None:
        self.path, self.is_used = path, False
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
        builds = next(filter(None, map(self._by_source.get, names)), [])
        self.is_used |= bool(builds)
        return builds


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
