"""CUDA source to machine code, with NVRTC. Needs no GPU."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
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


def architecture_of(capability: int) -> str:
    # The suffix opens the instructions that Hopper alone has.
    return f"sm_{capability}" + "a" * (capability // 10 == 9)


@cache
def header_folders() -> tuple[str, ...]:
    """Of NVIDIA's wheels or toolkit, for such headers as cuda_fp16.h."""
    find = import_module("cuda.pathfinder").find_nvidia_header_directory
    return tuple(dict.fromkeys(filter(None, map(find, ("cudart", "nvcc", "cccl")))))


def translate(
    source: bytes, name: bytes, flags: Sequence[bytes], function: bytes = b""
) -> tuple[bytes | None, str]:
    """The machine code, or None if the source is refused, and the compiler's log.

    The mangled name of a C++ `function` follows the code after a NUL, where loaders ignore it.
    """
    program = _check(nvrtc.nvrtcCreateProgram(source, name, 0, [], []))
    try:
        if function:
            _check(nvrtc.nvrtcAddNameExpression(program, function))
        failed = nvrtc.nvrtcCompileProgram(program, len(flags), list(flags))[0]
        log = bytearray(_check(nvrtc.nvrtcGetProgramLogSize(program)))
        _check(nvrtc.nvrtcGetProgramLog(program, log))
        said = log.decode(errors="replace").strip("\0\n")
        if failed:
            return None, said
        binary = bytearray(_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, binary))
        if function:
            binary += b"\0" + _check(nvrtc.nvrtcGetLoweredName(program, function))
        return bytes(binary), said
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin(kernel: Kernel, architecture: str) -> bytes:
    """Machine code for an architecture such as `sm_90`."""
    flags = [f"--gpu-architecture={architecture}", "--std=c++17", *kernel.flags]
    function = kernel.entry * kernel.mangled
    # A user's kernel may include NVIDIA's headers.
    flags += [f"-I{folder}" for folder in header_folders()] if function else []

    def build() -> bytes:
        binary, log = translate(
            kernel.source.encode(), b"kernel.cu", [*map(str.encode, flags)], function.encode()
        )
        if binary is None:
            raise CompileError(f"NVRTC failed: {log}")
        return binary

    return compiled([kernel.source, flags, f"nvrtc{function}", version()], build)[1]


def symbol(kernel: Kernel, binary: bytes) -> bytes:
    """The entry's name in what `cubin` gave."""
    return binary.rpartition(b"\0")[2] if kernel.mangled else kernel.entry.encode()
