"""The settings of one file's check, and the validation of each configuration key."""

import difflib
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice, takewhile
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from tilewright.core.errors import InputError
from tilewright.variants.compilers import DEFAULTS, Target, checked_name
from tilewright.variants.compilers.clang import checked_extension, checked_version
from tilewright.variants.compilers.nvrtc import checked_architecture
from tilewright.variants.paths import tidy
from tilewright.variants.planning.axes import Axis, Grid, Setting, macro_of, name_of
from tilewright.variants.planning.reach import Rule
from tilewright.variants.preprocessor import expressions
from tilewright.variants.preprocessor.limits import TooLarge
from tilewright.variants.preprocessor.tokens import as_source, tokenize, without_spaces

_FOLDER_OPTION = re.compile(r"(?:-I|--include-path=?) *(.*)")
_HEAD = re.compile(r"[^\W\d][\w$]*(\([\w\s,.]*\))?")
_PATH_KEYS = "include", "prelude", "builds"
MAX_MACROS = 1_000
MAX_VALUES = 1_000
MAX_VALUES_IN_ALL = 5_000
MAX_PROFILES = 100
MAX_RULES = 2_000
MAX_LIST_LENGTH = 1_000
MAX_TEXT_LENGTH = 1 << 16
MAX_TIMEOUT_SECONDS = 3_600


@dataclass(frozen=True)
class Settings:
    fixed: Mapping[str, Setting] = field(default_factory=dict)
    """Keyed by the macro's name, as are `axes` and each profile."""
    axes: Mapping[str, Axis] = field(default_factory=dict)
    profiles: Mapping[str, Mapping[str, Setting]] = field(default_factory=dict)
    unused_profiles: frozenset[str] = frozenset()
    rules: tuple[Rule, ...] = ()
    folders: tuple[str, ...] = ()
    prelude: tuple[str, ...] = ()
    """The files that the host puts in front of a kernel, in order."""
    build_files: tuple[str, ...] = ()
    builds: Mapping[str, Mapping[str, Setting]] = field(default_factory=dict)
    """The sets of macros with which `build_files` say that this file was built, by where each was found."""
    languages: tuple[str, ...] = ()
    compilers: tuple[str, ...] = ()
    target: Target = field(default_factory=Target)
    werror: bool = False
    cap: int | None = None
    timeout: float = 30.0
    exact: bool = False
    option_lists: tuple[tuple[str, ...], ...] = ()
    """The target's options as they were given: a tuple for each table that has some."""

    @property
    def grid(self) -> Grid:
        # What one profile sets is unset in the others, not free to vary.
        names = [name for macros in self.profiles.values() for name in macros]
        configured = {*names, *self.fixed, *self.axes}
        builds = {
            place: tuple(setting for name, setting in macros.items() if name not in configured)
            for place, macros in self.builds.items()
        }
        names += (name_of(head) for macros in builds.values() for head, _ in macros)
        # To a rule, a profile that is not in use is a flag that is never set.
        unset = {name: (name, None) for name in (*names, *sorted(self.unused_profiles))}
        used = {
            name: tuple(macros.values())
            for name, macros in self.profiles.items()
            if name not in self.unused_profiles
        }
        sets = [
            Axis("profile", "profile", tuple(each), tuple(each.values())) for each in (used, builds) if each
        ]
        return Grid(tuple({**unset, **self.fixed}.values()), (*sets, *self.axes.values()))

    def prelude_of(self, path: str) -> tuple[str, ...]:
        """A file that is itself part of the prelude gets only those before it."""
        real = os.path.realpath(path)
        return tuple(takewhile(lambda each: os.path.realpath(each) != real, self.prelude))

    def _without(self, names: Container[str]) -> "Settings":
        def less(macros: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in macros.items() if key not in names}

        profiles = {profile: less(macros) for profile, macros in self.profiles.items()}
        return replace(self, fixed=less(self.fixed), axes=less(self.axes), profiles=profiles)

    def updated(self, table: Mapping[str, Any], folder: str = "") -> "Settings":
        """With a configuration table applied over these settings. Relative paths start at `folder`."""
        for key in table.keys() - _KEYS.keys():
            near = difflib.get_close_matches(key.lower(), _KEYS, 1)
            raise InputError(
                f"unknown key {key!r}; "
                + (f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(_KEYS)}")
            )
        settings = self
        for key in (key for key in _KEYS if key in table):
            value = (
                [os.path.join(folder, os.path.expanduser(path)) for path in texts(table[key], key)]
                if key in _PATH_KEYS
                else table[key]
            )
            settings = _KEYS[key](settings, value)
        macros = {*settings.fixed, *settings.axes}.union(*settings.profiles.values())
        check_limit(len(macros), MAX_MACROS, "macros")
        values = sum(len(axis.labels) for axis in settings.axes.values())
        check_limit(values, MAX_VALUES_IN_ALL, "values and expressions for one file")
        check_limit(len(settings.profiles), MAX_PROFILES, "profiles")
        check_limit(len(settings.folders), MAX_LIST_LENGTH, "folders to include from")
        return settings


def check_limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(f"there are more than {limit:,} {things}, which is the limit")


def texts(value: object, key: str) -> tuple[str, ...]:
    """A string or a list of strings, as a tuple."""
    listed: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) and "\0" not in os.fspath(item) for item in listed):
        raise InputError(f"{key} must be a string or a list of strings, not {value!r}")
    return tuple(str(os.fspath(item)) for item in listed)


def _words(value: object, key: str, check: Callable[[str], str]) -> tuple[str, ...]:
    """Names separated by commas or spaces. Numbers are accepted, since a version may be written as one."""
    listed = value if isinstance(value, list | tuple) else [value]
    spelled = texts([str(item) if isinstance(item, Real) else item for item in listed], key)
    words = dict.fromkeys(check(word) for text in spelled for word in text.replace(",", " ").split())
    check_limit(len(words), MAX_LIST_LENGTH, f"names in {key}")
    return tuple(words)


def _table(value: object, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise InputError(f"{key} must be a table of names, not {value!r}")
    check_limit(len(value), MAX_LIST_LENGTH, f"names in {key}")
    return value


def checked_setting(head: str, value: Any) -> Setting:
    if not isinstance(value, str | int | float | np.number | None):
        raise InputError(f"the value of {head} must be a string, a number, true or false, not {value!r}")
    text = None if value is None or value is False else "1" if value is True else str(value)
    check_limit(len(f"{head}{text}"), MAX_TEXT_LENGTH, f"characters in the macro {head:.40}")
    tokens = tokenize(as_source(text or ""))
    is_open = any(token.startswith("/*") for token in tokens) or (text or "").rstrip().endswith("\\")
    if not _HEAD.fullmatch(head):
        raise InputError(f"{head!r} is not a macro's name, or one with parameters such as OPERATE(a,b)")
    if is_open or re.search(r"[\0\r\n]", f"{head}{text}") or macro_of(head, text) is None:
        raise InputError(f"cannot define {head} as {text!r}: that is not a macro's text on one line")
    return head, text


def _define(settings: Settings, table: object) -> Settings:
    fixed = {name_of(head): checked_setting(head, value) for head, value in _table(table, "define").items()}
    settings = settings._without(fixed)
    return replace(settings, fixed={**settings.fixed, **fixed})


def _lists(key: Literal["values", "expressions"]) -> Callable[[Settings, object], Settings]:
    def add(settings: Settings, table: object) -> Settings:
        axes = {}
        for head, listed in _table(table, key).items():
            if not isinstance(listed, list | tuple | range) or not listed:
                raise InputError(f"{key}.{head} must be a list with something in it, not {listed!r}")
            # A range may be too long for `len`.
            check_limit(len(listed[: MAX_VALUES + 1]), MAX_VALUES, f"{key} for {head}")
            labels = list(dict.fromkeys(checked_setting(head, value)[1] for value in listed))
            if key == "values":
                labels.sort(key=lambda label: label is not None)
            axes[name_of(head)] = Axis(head, key, tuple(labels))
        settings = settings._without(axes)
        return replace(settings, axes={**settings.axes, **axes})

    return add


def _profiles(settings: Settings, value: object) -> Settings:
    if not isinstance(value, Mapping):
        chosen = texts(value, "profiles")
        for name in set(chosen) - settings.profiles.keys():
            raise InputError(
                f"there is no profile {name!r}; there are {', '.join(settings.profiles) or 'none'}"
            )
        return replace(settings, unused_profiles=frozenset(settings.profiles) - {*chosen})
    profiles = dict(settings.profiles)
    for name, table in _table(value, "profiles").items():
        macros = {
            name_of(head): checked_setting(head, text)
            for head, text in _table(table, f"profiles.{name}").items()
        }
        profiles[name] = {**profiles.get(name, {}), **macros}
        settings = replace(
            settings, axes={key: axis for key, axis in settings.axes.items() if key not in macros}
        )
    return replace(settings, profiles=profiles)


def _condition(text: str) -> str:
    try:
        expressions.parse(without_spaces(tokenize(as_source(text))))
    except TooLarge as error:
        raise InputError(f"the rule {text!r:.40} cannot be used: {error}") from None
    except (expressions.Malformed, RecursionError):
        raise InputError(
            f"{text!r:.200} is not a condition such as RELU or TILE >= 8 && !defined(BIAS)"
        ) from None
    return as_source(text.strip())


def _with_rules(settings: Settings, rules: Iterable[Rule]) -> Settings:
    joined = (*settings.rules, *islice(rules, MAX_RULES + 1))
    check_limit(len(joined), MAX_RULES, "rules (each pair in a list of excludes is one)")
    return replace(settings, rules=joined)


def _requires(settings: Settings, table: object) -> Settings:
    conditions = [(_condition(given), given, listed) for given, listed in _table(table, "requires").items()]
    rules = (
        Rule((condition,), _condition(needed))
        for condition, given, listed in conditions
        for needed in texts(listed, f"requires.{given}")
    )
    return _with_rules(settings, rules)


def _excludes(settings: Settings, groups: object) -> Settings:
    if not isinstance(groups, list | tuple) or not all(
        isinstance(group, list | tuple) and len(group) > 1 for group in groups
    ):
        raise InputError(f'excludes must be a list of lists such as [["RELU", "RELU6"]], not {groups!r}')
    listed = ([_condition(text) for text in texts(group, "excludes")] for group in groups)
    return _with_rules(settings, (Rule(pair) for group in listed for pair in combinations(group, 2)))


def _language(name: str) -> str:
    if name.lower() not in DEFAULTS:
        raise InputError(f"unknown language {name!r}; use {', '.join(DEFAULTS)}")
    return name.lower()


def _include(settings: Settings, folders: list[str]) -> Settings:
    for folder in folders:
        if not os.path.isdir(folder):
            raise InputError(f"cannot include from {folder}: there is no such folder")
    return replace(settings, folders=(*folders, *settings.folders))


def _files(paths: Sequence[str], earlier: Sequence[str], key: str) -> tuple[str, ...]:
    """The paths after the earlier ones, each file once."""
    check_limit(len(earlier) + len(paths), MAX_LIST_LENGTH, f"files in {key}")
    files: dict[str, str] = {}
    for path in (*earlier, *paths):
        if not os.path.isfile(path):
            raise InputError(f"{key} names {path}, and there is no such file")
        files.setdefault(os.path.realpath(path), tidy(path))
    return tuple(files.values())


def _target(settings: Settings, **changes: Any) -> Settings:
    return replace(settings, target=replace(settings.target, **changes))


def _options(settings: Settings, value: object) -> Settings:
    """An `-I` option becomes an `include` folder, so that its headers' macros are varied too."""
    words, folders, others = iter(texts(value, "options")), [], []
    for word in words:
        if match := _FOLDER_OPTION.fullmatch(word):
            folders.append(match[1] or next(words, ""))
        else:
            others.append(word)
    settings = replace(_include(settings, folders), option_lists=(*settings.option_lists, tuple(others)))
    return _target(settings, options=(*settings.target.options, *others))


def _checked(key: str, is_fit: Callable[[Any], bool], wanted: str) -> Callable[[Settings, Any], Settings]:
    def put(settings: Settings, value: Any) -> Settings:
        if not is_fit(value):
            raise InputError(f"{key} must be {wanted}, not {value!r}")
        return replace(settings, **{key: value})

    return put


_KEYS: dict[str, Callable[[Settings, Any], Settings]] = {
    "define": _define,
    "profiles": _profiles,
    "values": _lists("values"),
    "expressions": _lists("expressions"),
    "requires": _requires,
    "excludes": _excludes,
    "include": _include,
    "prelude": lambda settings, paths: replace(settings, prelude=_files(paths, settings.prelude, "prelude")),
    "builds": lambda settings, paths: replace(
        settings, build_files=_files(paths, settings.build_files, "builds")
    ),
    "language": lambda settings, value: replace(settings, languages=_words(value, "language", _language)),
    "compiler": lambda settings, value: replace(settings, compilers=_words(value, "compiler", checked_name)),
    "arch": lambda settings, value: _target(
        settings, architectures=_words(value, "arch", checked_architecture) or Target().architectures
    ),
    "cl_std": lambda settings, value: _target(settings, cl_std=checked_version(str(value))),
    "extensions": lambda settings, value: _target(
        settings, extensions=_words(value, "extensions", checked_extension)
    ),
    "options": _options,
    "werror": _checked("werror", lambda value: isinstance(value, bool), "true or false"),
    "cap": _checked(
        "cap", lambda value: isinstance(value, Integral) and int(value) >= 0, "a whole number, 0 or more"
    ),
    "timeout": _checked(
        "timeout",
        lambda value: isinstance(value, Real) and not value <= 0 and value <= MAX_TIMEOUT_SECONDS,
        f"a number of seconds above 0, and at most {MAX_TIMEOUT_SECONDS:,}",
    ),
}
