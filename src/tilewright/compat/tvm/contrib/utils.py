"""`tvm.contrib.utils`."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Self

from tilewright.compat.lacking import missing_names

__getattr__ = missing_names("tvm.contrib.utils")


class TempDirectory:
    """A folder that goes when this object does."""

    def __init__(self) -> None:
        self.temp_dir = tempfile.mkdtemp(prefix="tilewright-")
        self.path = Path(self.temp_dir)
        self.remove = weakref.finalize(self, shutil.rmtree, self.temp_dir, ignore_errors=True)

    def relpath(self, name: str) -> str:
        return str(self.path / name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()


tempdir = TempDirectory
