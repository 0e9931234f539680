"""CUDA source to machine code, with NVRTC. Needs no GPU."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc

from tilewright.errors import CompileError, DeviceMissingError
from tilewright.runtime.cache import compiled
from tilewright.runtime.kernel import Kernel


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[-1]


def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceMissingError(
            "cannot use CUDA: NVRTC is not installed; install Tilewright with its extra [cuda]"
        ) from error
    return major, minor


def translate(source: bytes, name: bytes, flags: Sequence[bytes]) -> tuple[bytes | None, str]:
    """The machine code, or None if the source is refused, and the compiler's log."""
    program = _check(nvrtc.nvrtcCreateProgram(source, name, 0, [], []))
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(flags), list(flags))[0]
        log = bytearray(_check(nvrtc.nvrtcGetProgramLogSize(program)))
        _check(nvrtc.nvrtcGetProgramLog(program, log))
        said = log.decode(errors="replace").strip("\0\n")
        if failed:
            return None, said
        binary = bytearray(_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), said
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin(kernel: Kernel, architecture: str) -> bytes:
    """Machine code for an architecture such as `sm_90`."""
    flags = [f"--gpu-architecture={architecture}", "--std=c++17", *kernel.flags]

    def build() -> bytes:
        binary, log = translate(kernel.source.encode(), b"kernel.cu", [flag.encode() for flag in flags])
        if binary is None:
            raise CompileError(f"NVRTC failed: {log}")
        return binary

    return compiled([kernel.source, flags, "nvrtc", version()], build)[1]
