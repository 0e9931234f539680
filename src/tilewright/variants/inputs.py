"""Every file that a check might read, so that no output overwrites one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tilewright.core.errors import FileError
from tilewright.runtime.files import user_path
from tilewright.variants.compilers.dependencies import forced_includes, named_paths
from tilewright.variants.folders import is_source
from tilewright.variants.preprocessor.headers import reachable
from tilewright.variants.preprocessor.snapshot import Snapshot
from tilewright.variants.selection import SelectedFile, Selection

_PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH")


def read_forced_includes(selected: SelectedFile) -> None:
    """Raises `FileError` if a flag such as `-include` would send the compiler to a pipe or a device."""
    options = selected.settings.target.options
    if names := forced_includes(options):
        folders = [*selected.settings.folders, *filter(os.path.isdir, named_paths(options))]
        paths = [os.path.join(folder, name) for name in names for folder in ("", *folders)]
        list(reachable(paths, folders, Snapshot()))


def sources_among(outputs: Iterable[Path], folders: Sequence[str]) -> Iterator[Path]:
    """The outputs that are sources or headers under the folders, even if hidden or behind a link."""
    for path in filter(os.path.isfile, map(user_path, outputs)):
        for spell in os.path.abspath, os.path.realpath:
            name = spell(str(path))
            if is_source(name) and any(Path(name).is_relative_to(spell(folder)) for folder in folders):
                yield path


def possible_inputs(selection: Selection) -> Iterator[str]:
    """The sources, checked or not, their configurations, and what they include in any branch."""
    yield from selection.configs
    yield from selection.headers
    yield from selection.skipped_others
    yield from (each.path for each in selection.left_out)
    settings = [selected.settings for selected in selection.files] + list(selection.skipped.values())
    named = list(dict.fromkeys(path for each in settings for path in named_paths(each.target.options)))
    folders = [folder for each in settings for folder in each.folders]
    folders += (folder for name in _PATH_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep))
    folders = list(dict.fromkeys([*folders, *filter(os.path.isdir, named)]))
    yield from (path for each in settings for path in each.build_files)
    preludes = (path for each in settings for path in each.prelude)
    for path in {*(selected.path for selected in selection.files), *selection.skipped, *named, *preludes}:
        yield path
        snapshot = Snapshot()
        # A file that cannot be read is reported by the check itself.
        with suppress(FileError):
            list(reachable([path], folders, snapshot))
        yield from snapshot.looked_at
