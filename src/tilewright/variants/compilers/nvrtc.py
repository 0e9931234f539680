"""NVRTC, through to machine code, so that a kernel that needs too much shared memory fails too."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

from tilewright.errors import InputError
from tilewright.runtime.registry import backend
from tilewright.variants.compilers import logs
from tilewright.variants.compilers.base import Compiler, Description, Diagnostic, Job
from tilewright.variants.preprocessor.tokens import BOM


def checked_architecture(name: str) -> str:
    if not (match := re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d[af]?)", name.lower())):
        raise InputError(f"unknown architecture {name!r}; use a name such as sm_80 or sm_90a")
    return f"sm_{match[1]}{match[2]}"


@dataclass(frozen=True)
class Nvrtc(Compiler):
    architecture: str
    language = "cuda"

    @cached_property
    def _system_folders(self) -> tuple[str, ...]:
        return tuple(import_module("tilewright.runtime.nvrtc").header_folders())

    def reads(self, files: Iterable[bytes]) -> bool:
        return not any(data.startswith(BOM) for data in files)

    def describe(self) -> Description:
        backend("cuda")
        label = "NVRTC {}.{} for {}".format(
            *import_module("tilewright.runtime.nvrtc").version(), self.architecture
        )
        if refusals := self.compile(Job("empty.cu", source=b"\n")):
            raise InputError(f"cannot use {label}: {refusals[0].message}")
        return Description(label, f"{label} {self.options}", self._system_folders)

    def compile(self, job: Job) -> list[Diagnostic]:
        # Its cache is the driver's, which would fill with kernels that never run, and hide their warnings.
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        flags = [f"--gpu-architecture={self.architecture}", *self.options, *job.flags]
        flags += [f"-I{folder}" for folder in self._system_folders]
        # It would take a NUL for the end of the file.
        source = Path(job.file()).read_bytes().replace(b"\0", b" ")
        binary, log = import_module("tilewright.runtime.nvrtc").translate(
            source, os.fsencode(job.file()), [*map(os.fsencode, flags)]
        )
        return logs.diagnostics(log, binary is None, job)

    def command(self, job: Job) -> list[str]:
        return self.through_tilewright(job, f"--arch={self.architecture}")
