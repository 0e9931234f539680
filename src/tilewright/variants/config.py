"""`tilewright.toml`: finding it, reading it, and the settings that it gives a file."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tilewright.core.errors import FileError, InputError, prefixed_errors
from tilewright.runtime.files import read_toml
from tilewright.variants.settings import Settings, check_limit, texts

NAME = "tilewright.toml"
MAX_PATTERNS = 2_000


def matches(path: str, root: str, patterns: Iterable[str]) -> bool:
    """A pattern is for the file's name, its path from `root`, or a folder on that path. `*` matches `/`.

    One that starts with `./` is only for paths from `root`.
    """
    parts = Path(os.path.relpath(path, root or ".")).parts
    from_root = {"/".join(parts[: count + 1]) for count in range(len(parts))} - {".."}
    names = {*parts, *from_root} - {".."}
    spellings = (form for pattern in patterns for form in (pattern, pattern.replace("**/", "")))
    return any(
        fnmatchcase(name, form.removeprefix("./").rstrip("/"))
        for form in spellings
        for name in (from_root if form.startswith("./") else names)
    )


def nearest(path: str, given: str) -> str | None:
    """The nearest configuration at or above the file, up to its repository's root or else `given`."""
    folders = list(Path(path).absolute().parents)
    top = next((folder for folder in folders if (folder / ".git").exists()), Path(given).absolute())
    for folder in folders[: folders.index(top) + 1 if top in folders else 1]:
        if (folder / NAME).is_file():
            return str(folder / NAME) if os.path.isabs(path) else os.path.relpath(folder / NAME)
    return None


def _in_section(path: str, pattern: str) -> AbstractContextManager[None]:
    return prefixed_errors(f'cannot use {path}, in [files."{pattern}"]: ', FileError)


@dataclass(frozen=True)
class Config:
    path: str
    common: Settings
    skips: tuple[str, ...]
    sections: Mapping[str, Mapping[str, Any]]

    @classmethod
    def read(cls, path: str | None) -> "Config":
        if path is None:
            return cls("", Settings(), (), {})
        table = read_toml(path)
        with prefixed_errors(f"cannot use {path}: ", FileError):
            sections, skips = table.pop("files", {}), texts(table.pop("skip", []), "skip")
            if not isinstance(sections, dict) or not all(
                isinstance(section, dict) for section in sections.values()
            ):
                raise InputError(
                    'each of files must be a table with a pattern in quotes, such as [files."*.cl"]'
                )
            check_limit(len(sections) + len(skips), MAX_PATTERNS, "patterns in skip and files")
            common = Settings().updated(table, os.path.dirname(path))
        for pattern, section in sections.items():
            with _in_section(path, pattern):
                if not isinstance(skip := section.pop("skip", False), bool):
                    raise InputError(
                        "skip must be true or false there; a list of patterns goes at the top of the file"
                    )
                if skip:
                    skips += (pattern,)
                # Validate the section now, except for a choice of profiles, which another section may define.
                keys = [key for key in section if key != "profiles" or isinstance(section[key], dict)]
                common.updated({key: section[key] for key in keys}, os.path.dirname(path))
        return cls(path, common, skips, sections)

    def skips_file(self, path: str) -> bool:
        return matches(path, os.path.dirname(self.path), self.skips)

    def settings(self, path: str) -> Settings:
        settings, folder = self.common, os.path.dirname(self.path)
        for pattern, section in self.sections.items():
            if matches(path, folder, [pattern]):
                with _in_section(self.path, pattern):
                    settings = settings.updated(section, folder)
        return settings

    @property
    def gives_languages(self) -> list[str]:
        """The patterns whose sections set a language, making their files kernels whatever the suffix."""
        return [pattern for pattern, section in self.sections.items() if "language" in section]
