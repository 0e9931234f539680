"""The system's C compiler."""

import errno
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tilewright.errors import CompileError, DeviceMissingError, StoreError
from tilewright.runtime.cache import compiled

NATIVE = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
# No fast-math: infinities and NaNs must go where IEEE sends them. Nothing reads errno or the exception
# flags, which would keep loops with a square root or a select from being vectorized.
_MATH = ("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
FLAGS = ("-std=gnu11", "-O2", NATIVE, *_MATH, "-fopenmp", "-fPIC")
_NO_ROOM = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
_HOW_TO_GET = "install GCC, or Clang with OpenMP (on Debian: apt install gcc), or name one in CC"


def program() -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get("CC", "")) or ["cc"])
    except ValueError as error:
        raise DeviceMissingError(f"cannot make a command of CC ({error}); {_HOW_TO_GET}") from error


def _command() -> tuple[str, ...]:
    return *program(), *FLAGS


def _run(command: Sequence[str], source: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")


@cache
def _predefined(command: tuple[str, ...]) -> str:
    """The compiler's own macros, which spell out its version and the instructions it will use."""
    try:
        done = _run([*command, "-dM", "-E", "-x", "c", "-"], "#include <omp.h>\n")
    except OSError as error:
        raise DeviceMissingError(
            f"cannot run the C compiler {command[0]!r}: {error.strerror}; {_HOW_TO_GET}"
        ) from error
    if done.returncode:
        cause = next(iter(done.stderr.strip().splitlines()), f"exit status {done.returncode}")
        raise DeviceMissingError(f"the C compiler {command[0]!r} does not work ({cause}); {_HOW_TO_GET}")
    return "\n".join(sorted(done.stdout.splitlines()))


def vector_bytes() -> int:
    macros = _predefined(_command())
    return 64 if "#define __AVX512F__ " in macros else 32 if "#define __AVX2__ " in macros else 16


def has_vnni() -> bool:
    """For the widest vectors."""
    name = "__AVX512VNNI__" if vector_bytes() == 64 else "__AVXVNNI__"
    return f"#define {name} " in _predefined(_command())


def shared_library(source: str, flags: Sequence[str]) -> Path:
    command = _command()

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            output = Path(folder) / "kernel.so"
            done = _run([*command, *flags, "-shared", "-o", str(output), "-x", "c", "-", "-lm"], source)
            if done.returncode:
                # Not a CompileError, which would be held against the kernel.
                for cause in (cause for cause in _NO_ROOM if cause in done.stderr):
                    raise StoreError(f"cannot compile in {folder}: {cause}; make room, or set TMPDIR")
                raise CompileError(f"{command[0]} failed: {done.stderr.strip()}")
            return output.read_bytes()

    return compiled([source, flags, command, _predefined(command)], build)[0]
