"""From one of TVM's target strings to a device's name."""

import platform
import re
from collections.abc import Mapping

from tilewright.core.errors import InputError, UnsupportedError

_KINDS = {
    "llvm": "cpu",
    "c": "cpu",
    "cpu": "cpu",
    "stackvm": "cpu",
    "cuda": "cuda",
    "gpu": "cuda",
    "nvptx": "cuda",
}
_KINDS |= {"opencl": "opencl", "cl": "opencl"}
LACKING = ("metal", "rocm", "vulkan", "webgpu", "hexagon", "opengl", "sdaccel", "aocl", "ext_dev")


def target_text(target: object) -> str:
    """TVM also takes a dictionary, or the tag of a board."""
    text = str(target.get("kind") if isinstance(target, Mapping) else target).strip().lower()
    return "cuda" if text.startswith("nvidia/") else text


def device_of(target: object) -> tuple[str, int | None]:
    """The kind, and any index. Options such as -mcpu are left out: the code is for this machine."""
    text = target_text(target)
    match = re.match(r"(\w+)(?::([0-9]{1,9}))?(\s|$)", text)
    if match and match[1] in LACKING:
        raise UnsupportedError(f'the target {match[1]} is not supported; use "llvm", "cuda" or "opencl"')
    if not match or match[1] not in _KINDS:
        raise InputError(
            f'unknown target {target!r}; use "llvm", "c", "cpu", "cuda", "cuda:N", "opencl" or "opencl:N"'
        )
    triple = re.search(r"-(?:mtriple|target)=(\w+)", text)
    if triple and triple[1] != platform.machine().lower():
        raise UnsupportedError(
            f"compiling for another machine ({triple[1]}) is not supported; leave out {triple[0]}"
        )
    return _KINDS[match[1]], int(match[2]) if match[2] else None
