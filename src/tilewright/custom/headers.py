"""The files that a user's kernel reads besides its own source, and knowing when they have changed."""

import math
import re
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module

from tilewright.core.errors import DeviceMissingError
from tilewright.core.program import Kernel
from tilewright.runtime import affinity, cc, host, registry
from tilewright.runtime.cpu import with_trampoline
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.fingerprints import REFUSED, SourceChanged
from tilewright.tuning.measurement.pool import COMPILE_SECONDS
from tilewright.tuning.measurement.worker import Crashed, Hung, Worker

# No macro can write a directive, so a source that reads a file spells out one of these. A comment may stand
# between the # and the word.
_READS_A_FILE = re.compile(
    r"(#|%:|\?\?=|\*/)\s*(include|import|embed)|__has_(include|embed)|incbin|\.include"
)
_NAMES_A_HEADER = re.compile("include|imacros")


def may_read_files(language: str, source: str, options: Iterable[str]) -> bool:
    """It errs towards True, which costs only time."""
    options = list(options)
    if language in ("c", "c++") and cc.reads_more_than_headers(options):
        return True
    spliced = re.sub(r"\\[ \t]*(\r\n?|\n)", "", source)
    return bool(_READS_A_FILE.search(spliced)) or any(map(_NAMES_A_HEADER.search, options))


class Headers:
    """Pins each candidate of a search to its headers as they were when it was first fingerprinted."""

    def __init__(self, device: DeviceInfo, compiled_here: bool) -> None:
        self._device, self._worker = device, Worker(registry.open_device, device.name)
        self.compiler_checks = compiled_here and device.kind != "opencl"
        """Whether the process that builds a candidate gets the same fingerprints, and so checks them itself.

        Another machine may have other system headers, and OpenCL's fingerprints depend on earlier builds.
        """
        self._fingerprints: dict[Kernel, str] = {}
        self._is_repeatable: bool | None = None
        """Whether the compiler gives one fingerprint twice, as it may not with link-time optimisation."""
        self._search = uuid.uuid4().hex
        """Used where there are no fingerprints, so that nothing is reused by another search."""

    @cached_property
    def _compiler(self) -> Callable[[Kernel], str] | None:
        """The function that fingerprints a kernel. None if the device's compiler is only on a cluster."""
        device = self._device
        with suppress(DeviceMissingError, ImportError):
            if device.kind == "cpu":
                return lambda kernel: cc.fingerprint(with_trampoline(kernel))
            if device.kind == "cuda":
                nvrtc = import_module("tilewright.runtime.nvrtc")
                nvrtc.version()
                return partial(nvrtc.fingerprint, architecture=nvrtc.architecture_of(device.capability))
            if registry.open_device(device.name).info.identity == device.identity:
                return self._from_driver
        return None

    def _from_driver(self, kernel: Kernel) -> str:
        try:
            return str(self._worker.call("fingerprint", kernel, timeout=COMPILE_SECONDS, deadline=math.inf))
        except (Crashed, Hung):
            return REFUSED

    def close(self) -> None:
        self._worker.stop()

    def fingerprint(self, kernel: Kernel) -> str:
        """A stored trial is reused only while this is unchanged. Empty if the kernel reads no file."""
        if not kernel.reads_files:
            return ""
        if kernel not in self._fingerprints:
            self._fingerprints[kernel] = self._new_fingerprint(kernel)
        return self._fingerprints[kernel]

    def _new_fingerprint(self, kernel: Kernel) -> str:
        if self._compiler is None or self._is_repeatable is False:
            return self._search
        fingerprint = self._compiler(kernel)
        if self._is_repeatable is None and fingerprint != REFUSED:
            self._is_repeatable = fingerprint == self._compiler(kernel)
        return self._search if self._is_repeatable is False else fingerprint

    def read_ahead(self, kernels: list[Kernel]) -> None:
        """Finds many fingerprints at once."""
        threads = 1 if self._device.kind == "opencl" else host.cores()
        with ThreadPoolExecutor(threads, initializer=affinity.unpin) as pool:
            list(pool.map(self.fingerprint, [kernel for kernel in kernels if kernel.reads_files]))

    def tied(self, kernel: Kernel) -> Kernel:
        """The kernel as it is to be compiled, so that no binary of other headers can stand in for it."""
        if not (fingerprint := self.fingerprint(kernel)):
            return kernel
        if fingerprint not in (self._search, REFUSED) and self.compiler_checks:
            return replace(kernel, fingerprint=fingerprint)
        return replace(kernel, source=f"{kernel.source}\n// Search {self._search}\n")

    def require_unchanged(self, kernel: Kernel) -> None:
        if (before := self.fingerprint(kernel)) in ("", self._search):
            return
        assert self._compiler is not None
        if self._compiler(kernel) != before:
            raise SourceChanged.of(kernel.entry)
