"""What a tuning command's options ask it to write."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.operators.export.folder import replaceable
from tilewright.operators.export.sources import names_of
from tilewright.report.html import write_page
from tilewright.report.section import Section
from tilewright.report.t4 import write_t4
from tilewright.runtime.files import user_path


@dataclass(frozen=True)
class Outputs:
    """The runner writes the first three. A command writes the others, which differ by family."""

    as_json: bool
    t4: Path | None
    report: Path | None
    csv: Path | None = None
    save: Path | None = None
    export: Path | None = None

    @property
    def files(self) -> list[Path | None]:
        """For `check_outputs`. An export's are found by `export_files`."""
        return [self.csv, self.save, self.t4, self.report]

    def write(self, sections: Sequence[Section]) -> None:
        if self.t4 and sections:
            write_t4(self.t4, sections[0].result)
        if self.report and sections:
            write_page(self.report, sections)


def terminal_width() -> int:
    """Where printed results wrap."""
    return shutil.get_terminal_size((120, 0)).columns


def export_files(folder: Path, name: str) -> list[Path]:
    """The files that an export writes, and those of an earlier export that it would remove."""
    files = names_of(name)
    return [folder / file for file in (*files, *replaceable(user_path(folder), name, files))]


def in_new_folders(paths: Iterable[Path]) -> list[Path]:
    """What writing these creates in folders that exist: each file, or else the outermost new folder of it."""
    found = []
    for path in paths:
        real = Path(os.path.realpath(user_path(path).parent), path.name)
        found.append(next(each for each in (real, *real.parents) if os.path.exists(each.parent)))
    return list(dict.fromkeys(found))
