"""An operator as stand-alone C or CUDA: a family describes it as a `Package`, and `write` does the rest."""

import os
import re

from tilewright.core.errors import InputError
from tilewright.operators.export import folder as folders
from tilewright.operators.export.package import Package
from tilewright.operators.export.sources import files_of, names_of
from tilewright.runtime.device import DeviceInfo

# These would clash with the example, with CUDA's headers, or with atomic_load and sem_destroy.
_TAKEN = "example", "cuda", "cuda_runtime", "atomic", "sem"


def check(folder: str | os.PathLike[str], name: str, device: DeviceInfo) -> None:
    """Finds out before a long search that an export would be refused."""
    if device.kind == "opencl":
        raise InputError(
            f"cannot export an operator on {device.name}: exports are C or CUDA; tune it with device='cpu' "
            "or 'cuda', or save it and load it there"
        )
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(
            f"cannot name an export {name!r}: its C functions start with the name, so use up to 64 ASCII "
            "letters, digits and underscores, starting with a letter"
        )
    if name.lower() in _TAKEN:
        raise InputError(f"cannot name an export {name!r}: its files or functions would clash; use another")
    folders.check(folder, name, names_of(name))


def write(folder: str | os.PathLike[str], name: str, package: Package) -> None:
    """`check` comes first, before the work of making the package."""
    folders.publish(folder, name, files_of(package, name))
