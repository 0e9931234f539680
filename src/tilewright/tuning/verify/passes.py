"""Remembers in the cache that a program has passed its checks, so that another process need not run them."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace

import numpy as np

from tilewright.core.program import Launch
from tilewright.runtime import cache
from tilewright.runtime.device import Device
from tilewright.runtime.fingerprints import of_bytes
from tilewright.tuning.verify import Check, Verifier
from tilewright.tuning.versions import code_digest


class CheckedProgram:
    """Launches on a device, for a family whose checks follow from its own code and a few facts.

    A pass counts only for the very binaries that were loaded, the same launches and constants, the same model
    of device and the same code of ours. Where a driver hides its binaries, every check is run.
    """

    def __init__(self, device: Device, launches: Sequence[Launch], family: str) -> None:
        with cache.recording() as used:
            self.loaded = device.prepare(launches)
        kernels = {launch.kernel for launch in launches if all(launch.grid)}
        # The runtime's own libraries are among them too, the first time that a process needs one.
        sources = tuple(kernel.source for kernel in kernels)
        binaries = sorted(of_bytes(binary) for key, binary in used if str(key[0]).startswith(sources))
        self._identity = None
        if len(binaries) == len(kernels):
            code = code_digest(family, "core", "tuning/verify")
            model = repr(replace(device.info, name=""))
            self._identity = cache.digest(binaries, [*map(_outline, launches)], model, code)

    def verify(self, facts: object, checks: Callable[[], Sequence[Check]]) -> None:
        """Raises `WrongResult` unless the checks pass, or have before. `repr(facts)` determines them."""
        key = ["passed", self._identity, repr(facts)]
        if self._identity and cache.recall(key) is not None:
            return
        made = checks()
        Verifier(self.loaded.device, made).run(self.loaded, made)
        if self._identity:
            cache.keep_if_possible(key, b"")


def _outline(launch: Launch) -> str:
    args = [of_bytes(arg.tobytes()) if isinstance(arg, np.ndarray) else arg for arg in launch.args]
    kernel = replace(launch.kernel, source=of_bytes(launch.kernel.source_bytes))
    parts = {each.name: getattr(launch, each.name) for each in fields(launch)}
    return repr(parts | {"kernel": kernel, "args": args})
