"""From the paths that a user gives to the files to check, each with its settings."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from tilewright.core.errors import FileError
from tilewright.variants import folders
from tilewright.variants.builds import BuildFile, with_builds
from tilewright.variants.compilers.base import Compiler
from tilewright.variants.config import Config, matches, nearest
from tilewright.variants.paths import as_operand
from tilewright.variants.records import LeftOut, Unchecked
from tilewright.variants.settings import Settings


@dataclass(frozen=True)
class SelectedFile:
    path: str
    language: str
    settings: Settings
    found_config: str = ""
    """The path of its configuration, if that was found by search and not given with `--config`."""
    found_options: tuple[tuple[str, ...], ...] = ()
    """The lists of options in that configuration."""

    def check_options(self, compiler: Compiler, name: str) -> None:
        """A configuration that came with the files must not make a compiler run or write anything."""
        for options in self.found_options:
            if (flag := compiler.first_unsafe(options)) is not None:
                raise FileError(
                    f"cannot use {self.found_config}: it passes {flag!r} to {name}, and a configuration that "
                    "is found by itself may pass only flags that are known not to run or write anything. "
                    f"If you trust it, give --config {shlex.quote(self.found_config)}; or move the flag to "
                    "--option on the command line, or a macro to [define]"
                )


@dataclass
class Selection:
    files: list[SelectedFile] = field(default_factory=list)
    skipped: dict[str, Settings] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    unreadable: list[Unchecked] = field(default_factory=list)
    """Folders that could not be listed."""
    headers: list[str] = field(default_factory=list)
    """Headers in the folders, which are checked only through the files that include them."""
    skipped_others: list[str] = field(default_factory=list)
    """Skipped files that would otherwise be in `headers` or `left_out`."""
    configs: set[str] = field(default_factory=set)


def _plain(path: str) -> str:
    return as_operand(path.removeprefix("./").lstrip("/") if path.startswith("./") else path)


def _refuse_phones(settings: Settings, found_config: str) -> None:
    if any(name.startswith("adb") for name in settings.compilers):
        raise FileError(
            f"cannot use {found_config}: the compiler adb installs and runs a program on a phone, which a "
            "configuration that is found by itself may not ask for. If you trust it, give "
            f"--config {shlex.quote(found_config)}; or give --adb on the command line"
        )


def select(
    paths: Sequence[str], config: str | None, skips: Sequence[str], overrides: Mapping[str, Any], exact: bool
) -> Selection:
    """The files to check among some files and folders, and what else was found there."""
    read, above = cache(Config.read), cache(lambda folder, given: nearest(os.path.join(folder, "_"), given))
    build_files: list[BuildFile] = []

    @cache
    def read_builds(path: str) -> BuildFile:
        build_files.append(BuildFile(path))
        return build_files[-1]

    selection = Selection(configs={config} if config else set())
    found: dict[str, list[SelectedFile]] = {}
    for given in paths:
        if not (is_folder := os.path.isdir(given)) and not os.path.isfile(given):
            raise FileError(
                f"cannot read {given}: "
                + ("it is not a file" if os.path.exists(given) else "there is no such file or folder")
            )
        for entry in folders.walk(given) if is_folder else [folders.Entry(given)]:
            path = _plain(entry.path)
            config_path = config or above(os.path.dirname(path), given)
            selection.configs.update([config_path] if config_path else [])
            chosen = read(None if exact else config_path)
            usual = folders.language_of(path)
            is_kernel = not entry.is_folder and bool(
                usual or not is_folder or matches(path, os.path.dirname(chosen.path), chosen.gives_languages)
            )
            if not (is_kernel or entry.is_folder or folders.is_header(path) or folders.is_other_source(path)):
                continue
            is_skipped = (
                chosen.skips_file(path)
                or matches(path, given if is_folder else os.path.dirname(path), skips)
                or any(fnmatchcase(path, skip) for skip in skips)
            )
            if is_skipped and is_kernel and not entry.passed_over:
                selection.skipped[path] = chosen.common.updated(
                    {key: overrides[key] for key in ("include", "options", "prelude") if key in overrides}
                )
            elif is_skipped:
                selection.skipped_others.append(path)
            elif entry.error:
                selection.unreadable.append(Unchecked(path, f"cannot read the folder: {entry.error}"))
            elif entry.passed_over:
                selection.left_out.append(LeftOut(path, entry.passed_over))
            elif is_kernel:
                files = _per_language(path, chosen, config is None, overrides, exact, read_builds)
                found.setdefault(os.path.realpath(path), files)
            elif folders.is_header(path):
                selection.headers.append(path)
            else:
                selection.left_out.append(LeftOut(path, "not .cl, .opencl, .cu or .c"))
    selection.files = [selected for each in found.values() for selected in each]
    # A configuration's builds may be meant for other files, but those that were asked for now are not.
    for path in Settings().updated({"builds": overrides.get("builds", ())}).build_files if found else ():
        if not any(os.path.samefile(path, each.path) and each.is_used for each in build_files):
            raise FileError(f"cannot use {path}: it has no build of any file that is checked")
    return selection


def _per_language(
    path: str,
    config: Config,
    was_found: bool,
    overrides: Mapping[str, Any],
    exact: bool,
    read_builds: Callable[[str], BuildFile],
) -> list[SelectedFile]:
    """The file with its settings, once for each of its languages."""
    configured = config.settings(path)
    settings = replace(configured.updated(overrides), exact=exact)
    if builds := [build for each in settings.build_files for build in read_builds(each).of(path)]:
        settings = with_builds(settings, path, builds)
    usual = folders.language_of(path)
    if not (languages := settings.languages or ([usual] if usual else [])):
        raise FileError(f"the name of {path} does not end in .cl, .opencl, .cu or .c; give its --language")
    if not was_found:
        return [SelectedFile(path, language, settings) for language in languages]
    if "compiler" not in overrides:
        _refuse_phones(settings, config.path)
    return [
        SelectedFile(path, language, settings, config.path, configured.option_lists) for language in languages
    ]
