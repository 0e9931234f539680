"""NVRTC, through to machine code, so that a kernel that needs too much shared memory fails too."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

from tilewright.core.errors import InputError
from tilewright.runtime.registry import backend
from tilewright.variants.compilers import logs, safe_options
from tilewright.variants.compilers.base import Compilation, Compiler, Description, Job
from tilewright.variants.compilers.installation import files_under, stamp
from tilewright.variants.preprocessor.tokens import BOM


def checked_architecture(name: str) -> str:
    if not (match := re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d[af]?)", name.lower())):
        raise InputError(f"unknown architecture {name!r}; use a name such as sm_80 or sm_90a")
    return f"sm_{match[1]}{match[2]}"


@dataclass(frozen=True)
class Nvrtc(Compiler):
    architecture: str
    language = "cuda"
    lists_files = False

    @cached_property
    def _system_folders(self) -> tuple[str, ...]:
        return tuple(import_module("tilewright.runtime.nvrtc").header_folders())

    def first_unsafe(self, options: Sequence[str]) -> str | None:
        return safe_options.first_unsafe(options, safe_options.NVRTC)

    def reads(self, files: Iterable[bytes]) -> bool:
        return not any(data.startswith(BOM) for data in files)

    def describe(self) -> Description:
        backend("cuda")
        nvrtc = import_module("tilewright.runtime.nvrtc")
        label = "NVRTC {}.{} for {}".format(*nvrtc.version(), self.architecture)
        if refusals := self.compile(Job("empty.cu", source=b"\n")).verdict:
            raise InputError(f"cannot use {label}: {refusals[0].message}")
        headers = stamp(files_under(self._system_folders))
        return Description(label, f"{label} {nvrtc.identity()} {self.options}", headers, self._system_folders)

    def compile(self, job: Job) -> Compilation:
        # Its cache is the driver's, which would fill with kernels that never run, and hide their warnings.
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        flags = [f"--gpu-architecture={self.architecture}", *self.options, *job.flags]
        flags += [f"-I{folder}" for folder in self._system_folders]
        # It would take a NUL for the end of the file.
        path = job.file()
        source = Path(path).read_bytes().replace(b"\0", b" ")
        binary, log = import_module("tilewright.runtime.nvrtc").translate(
            source, os.fsencode(path), [*map(os.fsencode, flags)]
        )
        return Compilation(tuple(logs.diagnostics(log, binary is None, job)))

    @property
    def choice(self) -> list[str]:
        return [f"--arch={self.architecture}"]
