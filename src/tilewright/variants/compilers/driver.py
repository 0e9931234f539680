"""An OpenCL driver's own compiler."""

import os
import re
import tempfile
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import psutil

from tilewright.core.errors import InputError
from tilewright.runtime.registry import open_device
from tilewright.variants.compilers import logs, safe_options
from tilewright.variants.compilers.base import Compilation, Compiler, Description, Job, as_directives
from tilewright.variants.compilers.installation import stamp

_LABEL = re.compile(rb'#line (\d+) "(tw\d+)"')
# The variables through which PoCL, AMD, Intel, Mesa and PyOpenCL add flags to every build.
_BUILD_VARIABLE = re.compile(r"BUILD_(FLAGS|OPTIONS)|^IGC_|^(CLOVER|RUSTICL)_")


def _loaded_libraries() -> list[str]:
    """The shared libraries in this process. macOS does not list them."""
    process = psutil.Process()
    mapped = process.memory_maps() if hasattr(process, "memory_maps") else []
    return [each.path for each in mapped if ".so" in each.path]


def _relabelled(log: str, name: str, source: bytes) -> str:
    """Applies our `#line` directives to the log of a driver that ignores them and calls the source `name`."""
    lines = source.split(b"\n")

    def relabel(found: re.Match[str]) -> str:
        for distance, line in enumerate(reversed(lines[: int(found[1]) - 1])):
            if label := _LABEL.fullmatch(line):
                return f"{label[2].decode()}:{int(label[1]) + distance}"
        return found[0]

    return re.sub(rf"{re.escape(name)}:(\d+)", relabel, log)


@dataclass(frozen=True)
class Driver(Compiler):
    cl_std: str | None
    language = "opencl"
    lists_files = False
    # A driver maps its device's memory into the process.
    has_memory_limit = False

    def first_unsafe(self, options: Sequence[str]) -> str | None:
        # A driver takes its options as one string, so one of them may hold several flags.
        words = [word for option in options for word in option.split(" ") if word]
        return safe_options.first_unsafe(words, safe_options.OPENCL_DRIVER)

    def reads(self, files: Iterable[bytes]) -> bool:
        return False

    @property
    @abstractmethod
    def name(self) -> str:
        """As `--compiler` takes it."""

    @abstractmethod
    def device(self) -> tuple[str, str]:
        """Its model, and the driver's version."""

    @abstractmethod
    def build(self, source: bytes, options: str) -> tuple[bool, str]:
        """Whether it failed, and the log."""

    @cached_property
    def _source_name(self) -> str | None:
        """What its log calls the source, if it takes no notice of `#line`, as NVIDIA's does not."""
        log = self.build(b'#line 900 "tw0"\nint f(void) { return tw_here; }\n', "")[1]
        found = re.search(r"(\S+?):2:.*tw_here", log)
        return found and found[1]

    def describe(self) -> Description:
        model, version = self.device()
        if refusals := self.compile(
            Job("empty.cl", source=b"kernel void empty(global int *x) { *x = 0; }")
        ).verdict:
            raise InputError(f"cannot use {model}: {refusals[0].message}")
        variables = sorted(each for each in os.environ.items() if _BUILD_VARIABLE.search(each[0]))
        identity = f"{model} {version} {self.cl_std} {self.options} {variables}"
        # There is no telling which libraries are the driver's, so all of them count as its installation.
        return Description(f"{self.name} ({model})", identity, stamp(_loaded_libraries()))

    def compile(self, job: Job) -> Compilation:
        # Drivers split their options at spaces, each with its own idea of quotes, so macros go in the source.
        macros = os.fsencode(as_directives(job.macros))
        options = [*([f"-cl-std={self.cl_std}"] if self.cl_std else []), *self.options]
        source = macros + (job.source or b"").replace(b"\0", b" ")
        failed, log = self.build(source, " ".join(options))
        if log.strip() and self._source_name:
            log = _relabelled(log, self._source_name, source)
        return Compilation(tuple(logs.diagnostics(log, failed, job)))

    @property
    def choice(self) -> list[str]:
        return [f"--compiler={self.name}", *([f"--cl-std={self.cl_std}"] if self.cl_std else [])]


@dataclass(frozen=True)
class LocalDriver(Driver):
    index: int

    @property
    def name(self) -> str:
        return f"opencl:{self.index}"

    @cached_property
    def _context(self) -> Any:
        # The drivers' caches would fill with kernels that never run.
        os.environ.update(POCL_CACHE_DIR=tempfile.gettempdir(), POCL_KERNEL_CACHE="0", CUDA_CACHE_DISABLE="1")
        return open_device(self.name).stream.context

    def device(self) -> tuple[str, str]:
        (native,) = self._context.devices
        return native.name.strip(), f"{native.platform.version} {native.driver_version}"

    def build(self, source: bytes, options: str) -> tuple[bool, str]:
        context, cl = self._context, import_module("pyopencl")
        try:
            with warnings.catch_warnings(action="ignore"):
                program = cl.Program(context, source).build(options, cache_dir=False)
        except cl.Error as error:
            # The log comes after the name of the device.
            return True, str(error).split(">:\n", 1)[-1]
        return False, program.get_build_info(context.devices[0], cl.program_build_info.LOG)
