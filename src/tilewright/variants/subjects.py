"""From the paths that a user gives to the files to check, each with its settings."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from tilewright.errors import FileError
from tilewright.variants.config import Config, matches, nearest
from tilewright.variants.settings import Settings

_LANGUAGES = {".c": "c", ".cu": "cuda", ".cl": "opencl"}


@dataclass(frozen=True)
class Subject:
    path: str
    language: str
    settings: Settings


def _within(given: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise FileError(f"cannot read {error.filename}: {error.strerror}") from error

    for folder, folders, names in os.walk(given, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.join(folder, name) for name in sorted(names) if not name.startswith("."))


def _plain(path: str) -> str:
    """As a compiler can take it: not as an option, nor as a file of options."""
    path = path.removeprefix("./").lstrip("/") if path.startswith("./") else path
    return f"./{path}" if path.startswith(("-", "@")) else path


def subjects(
    paths: Sequence[str], config: str | None, skips: Sequence[str], overrides: Mapping[str, Any], exact: bool
) -> tuple[list[Subject], list[str]]:
    """With the files that are skipped."""
    read, above = cache(Config.read), cache(lambda folder, given: nearest(os.path.join(folder, "_"), given))
    found: dict[str, list[Subject]] = {}
    skipped: dict[str, None] = {}
    for given in paths:
        if not (is_folder := os.path.isdir(given)) and not os.path.isfile(given):
            raise FileError(
                f"cannot read {given}: "
                + ("it is not a file" if os.path.exists(given) else "there is no such file or folder")
            )
        for path in map(_plain, _within(given) if is_folder else [given]):
            chosen = read(None if exact else config or above(os.path.dirname(path), given))
            usual = _LANGUAGES.get(os.path.splitext(path)[1].lower())
            if (
                is_folder
                and not usual
                and not matches(path, os.path.dirname(chosen.path), chosen.gives_languages)
            ):
                continue
            if (
                chosen.skips_file(path)
                or matches(path, given if is_folder else os.path.dirname(path), skips)
                or any(fnmatchcase(path, skip) for skip in skips)
            ):
                skipped[path] = None
                continue
            settings = replace(chosen.settings(path).updated(overrides), exact=exact)
            if not (languages := settings.languages or ([usual] if usual else [])):
                raise FileError(f"the name of {path} does not end in .cl, .cu or .c; give its --language")
            found.setdefault(
                os.path.realpath(path), [Subject(path, language, settings) for language in languages]
            )
    return [subject for each in found.values() for subject in each], list(skipped)
