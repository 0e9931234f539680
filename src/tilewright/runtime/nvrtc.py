"""CUDA source to machine code, with NVRTC. Needs no GPU."""

import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from tilewright.core.errors import CompileError, DeviceMissingError
from tilewright.core.program import Kernel
from tilewright.runtime import fingerprints
from tilewright.runtime.cache import compiled, digest

# In preprocessed text: blank lines, the folders that headers are installed in, and __TIME__.
_INCIDENTAL = re.compile(rb'^(#line .*)?\n|"\d\d:\d\d:\d\d"', re.MULTILINE)
_RUNTIME_VERSION = re.compile(rb"#define\s+CUDART_VERSION\s+(\d+)")


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[-1]


def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceMissingError(
            "cannot use CUDA: NVRTC is not installed; install Tilewright with its extra [cuda] or [cuda12]"
        ) from error
    return major, minor


@cache
def identity() -> str:
    """Changes with every release, also one that keeps the version's two numbers."""
    numbers = version()
    library = import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
    return digest(numbers, library and fingerprints.of_program(library))


def architecture_of(capability: int) -> str:
    # The suffix opens the instructions that Hopper alone has.
    return f"sm_{capability}" + "a" * (capability // 10 == 9)


def supports(capability: int) -> bool:
    """Whether this NVRTC compiles for a compute capability, such as 90. Each major release drops some."""
    version()
    return capability in _check(nvrtc.nvrtcGetSupportedArchs())


@cache
def header_folders() -> tuple[str, ...]:
    """Of NVIDIA's wheels or toolkit, for such headers as cuda_fp16.h.

    A toolkit of another major release is passed over: its headers do not mix with those of the wheels.
    """
    find = import_module("cuda.pathfinder").find_nvidia_header_directory
    found = dict.fromkeys(filter(None, map(find, ("cudart", "nvcc", "cccl"))))
    return tuple(folder for folder in found if _major_release(Path(folder)) in (None, version()[0]))


def _major_release(folder: Path) -> int | None:
    """By the runtime's header, which is in the folder or, for CCCL's, above it. None if there is none."""
    for header in folder / "cuda_runtime_api.h", folder.parent / "cuda_runtime_api.h":
        if header.is_file() and (defined := _RUNTIME_VERSION.search(header.read_bytes())):
            return int(defined[1]) // 1000
    return None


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
    key = [kernel.source, _flags(kernel, architecture), _function(kernel), identity(), kernel.fingerprint]
    build, check = partial(_compile, kernel, architecture), partial(fingerprint, architecture=architecture)
    return compiled(key, partial(fingerprints.build_unchanged, kernel, build, check), name=kernel.entry)[1]


def fingerprint(kernel: Kernel, architecture: str) -> str:
    """See `fingerprints`.

    NVRTC's front end will write the preprocessed text, which is several times as quick as compiling. That is
    not a documented option, so the machine code stands in wherever no text comes of it.
    """
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder, suppress(CompileError):
        output = Path(folder, "kernel.ii")
        options = "-w", "-Xcudafe=--preprocess", f"-Xcudafe=--output={output}"
        _, errors = _translate(kernel.with_options(*options), architecture)
        if output.exists() and (text := output.read_bytes()):
            return fingerprints.of_bytes(_INCIDENTAL.sub(b"", text) + errors.encode())
        return fingerprints.of_bytes(_compile(kernel, architecture))
    return fingerprints.REFUSED


def _function(kernel: Kernel) -> str:
    return kernel.entry if kernel.mangled else ""


def _flags(kernel: Kernel, architecture: str) -> list[str]:
    flags = [f"--gpu-architecture={architecture}", "--std=c++17", *kernel.flags]
    # A user's kernel may include NVIDIA's headers.
    return flags + [f"-I{folder}" for folder in (header_folders() if kernel.reads_files else ())]


def _translate(kernel: Kernel, architecture: str) -> tuple[bytes | None, str]:
    # Headers beside the source hide those of the options' folders, so it is said to be where there are none.
    name = b"/dev/fd/kernel.cu" if kernel.reads_files else b"kernel.cu"
    flags = [os.fsencode(flag) for flag in _flags(kernel, architecture)]
    return translate(kernel.source_bytes, name, flags, _function(kernel).encode())


def _compile(kernel: Kernel, architecture: str) -> bytes:
    binary, log = _translate(kernel, architecture)
    if binary is None:
        raise CompileError(f"NVRTC failed: {log}")
    return binary


def symbol(kernel: Kernel, binary: bytes) -> bytes:
    """The entry's name in what `cubin` gave."""
    return binary.rpartition(b"\0")[2] if kernel.mangled else kernel.entry.encode()
