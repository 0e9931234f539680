"""Every file that a check reads or could be asked to read, none of which an output may replace."""

import os
from collections.abc import Iterator
from contextlib import suppress

from tilewright.errors import FileError
from tilewright.variants.compilers.dependencies import forced_includes, named_paths
from tilewright.variants.preprocessor.headers import reachable
from tilewright.variants.preprocessor.snapshot import Snapshot
from tilewright.variants.subjects import Selection, Subject

_PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH")


def read_forced_includes(subject: Subject) -> None:
    """Raises `FileError` if a flag such as `-include` would send the compiler to a pipe or a device."""
    options = subject.settings.target.options
    if names := forced_includes(options):
        folders = [*subject.settings.folders, *filter(os.path.isdir, named_paths(options))]
        paths = [os.path.join(folder, name) for name in names for folder in ("", *folders)]
        list(reachable(paths, folders, Snapshot()))


def possible_inputs(selection: Selection) -> Iterator[str]:
    """The sources, checked or not, their configurations, and what they include in any branch."""
    yield from selection.configs
    yield from selection.headers
    yield from selection.skipped_others
    yield from (each.path for each in selection.left_out)
    settings = [subject.settings for subject in selection.subjects] + list(selection.skipped.values())
    named = list(dict.fromkeys(path for each in settings for path in named_paths(each.target.options)))
    folders = [folder for each in settings for folder in each.folders]
    folders += (folder for name in _PATH_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep))
    folders = list(dict.fromkeys([*folders, *filter(os.path.isdir, named)]))
    for path in {*(subject.path for subject in selection.subjects), *selection.skipped, *named}:
        yield path
        snapshot = Snapshot()
        # A file that cannot be read is reported by the check itself.
        with suppress(FileError):
            list(reachable([path], folders, snapshot))
        yield from snapshot.looked_at
