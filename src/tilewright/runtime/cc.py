"""The system's C compiler, which compiles C++ too."""

import errno
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from tilewright.core.errors import CompileError, DeviceMissingError, StoreError
from tilewright.core.program import Kernel
from tilewright.runtime import fingerprints
from tilewright.runtime.cache import compiled, digest

NATIVE = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
# No fast-math, even if CC asks for it: infinities and NaNs must go where IEEE sends them. Nothing reads errno
# or the exception flags, which would keep loops with a square root or a select from being vectorized.
_MATH = ("-fno-fast-math", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
# Our kernels use OpenMP's hints for vectors, and never its threads or its runtime library.
FLAGS = ("-std=gnu11", "-O2", NATIVE, *_MATH, "-fopenmp-simd", "-fPIC")
MAX_PREPROCESSING_SECONDS = 60
# These change which files and programs the compiler finds.
_ENVIRONMENT = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "SDKROOT",
)
# Options with which the compiler reads nothing that its preprocessed text does not show.
_SHOWN_BY_PREPROCESSING = re.compile(
    r"-[DUIOgmw].*|-i(nclude|macros|system|quote|dirafter).*|-std=.*|--param=.*|-pedantic|-pthread|-pipe"
    r"|-W(?![alp],).*|-f(?!.*(profile|branch-prob|plugin|list)).*|-l(m|dl|rt|pthread|stdc\+\+)",
    re.DOTALL,
)
_TAKES_A_WORD = re.compile(r"-[DUI]|-i(nclude|macros|system|quote|dirafter)|--param")
# In preprocessed text: a file that the assembler reads, or a precompiled header.
_READS_UNSEEN = re.compile(rb"\.(incbin|include)\b|#pragma GCC pch_preprocess")
_SHARED_LIBRARY = re.compile(r"\.(so|dylib)[.\d]*$")
_FIXED_CLOCK = tuple(f'-D{name}=""' for name in ("__DATE__", "__TIME__", "__TIMESTAMP__"))
_NO_ROOM = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
_HOW_TO_GET = "install GCC or Clang (on Debian: apt install gcc), or name one in CC"


def program() -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get("CC", "")) or ["cc"])
    except ValueError as error:
        raise DeviceMissingError(f"cannot make a command of CC ({error}); {_HOW_TO_GET}") from error


def _command() -> tuple[str, ...]:
    return *program(), *FLAGS


def identity() -> str:
    """Changes with the compiler's release, its options, its target, and any script that wraps it."""
    command = _command()
    programs = _programs(command)
    return digest(command, programs, _predefined(command, programs))


def _programs(command: tuple[str, ...]) -> tuple[str, ...]:
    """Of each word that names a program or a file, as both words do in `sh wrapper.sh`."""
    paths = (shutil.which(word) or word for word in command if not word.startswith("-"))
    return tuple(fingerprints.of_program(path) for path in paths if os.path.isfile(path))


@cache
def _predefined(command: tuple[str, ...], programs: tuple[str, ...]) -> str:
    """The compiler's own macros, which spell out its version and the instructions it will use."""
    try:
        done = subprocess.run([*command, "-dM", "-E", "-x", "c", "-"], input=b"", capture_output=True)
    except OSError as error:
        raise DeviceMissingError(
            f"cannot run the C compiler {command[0]!r}: {error.strerror}; {_HOW_TO_GET}"
        ) from error
    if done.returncode:
        cause = next(iter(_text(done.stderr).splitlines()), f"exit status {done.returncode}")
        raise DeviceMissingError(f"the C compiler {command[0]!r} does not work ({cause}); {_HOW_TO_GET}")
    return "\n".join(sorted(_text(done.stdout).splitlines()))


def _text(output: bytes) -> str:
    return output.decode(errors="replace").strip()


def _defines(macro: str) -> bool:
    command = _command()
    return f"#define {macro} " in _predefined(command, _programs(command))


def vector_bytes() -> int:
    return 64 if _defines("__AVX512F__") else 32 if _defines("__AVX2__") else 16


def has_vnni() -> bool:
    """For the widest vectors."""
    return _defines("__AVX512VNNI__" if vector_bytes() == 64 else "__AVXVNNI__")


def shared_library(kernel: Kernel) -> Path:
    """Compiles the kernel, or finds it in the cache.

    The library is followed by a NUL and the list of headers that the compiler read, which loaders ignore.
    """
    environment = [os.environ.get(name) for name in _ENVIRONMENT]
    key = [kernel.source, kernel.flags, identity(), environment, kernel.fingerprint]

    def build() -> bytes:
        library, read = _compile(kernel)
        # A user's kernel must stay the one that was verified, so only its fingerprint may replace it.
        listed = [] if kernel.reads_files else fingerprints.stamps(read)
        return b"\0".join([library, json.dumps(listed).encode()])

    def is_current(stored: bytes) -> bool:
        listed = json.loads(stored.rpartition(b"\0")[2])
        return bool(listed == fingerprints.stamps([path for path, *_ in listed]))

    checked_build = partial(fingerprints.build_unchanged, kernel, build, fingerprint)
    return compiled(key, checked_build, is_current, kernel.entry or "a library")[0]


def _run(kernel: Kernel, *options: str, timeout: float | None = None) -> subprocess.CompletedProcess[bytes]:
    # For a source called "-", the current folder's headers would hide those of every folder in the options.
    name = "/dev/fd/0" if kernel.reads_files else "-"
    # Libraries among the flags must follow the source, or the linker finds no use for them.
    ours = [word for word in _command() if not (kernel.mangled and word.startswith("-std="))]
    command = [*ours, *options, "-x", "c++" if kernel.mangled else "c", name, "-x", "none", *kernel.flags]
    done = subprocess.run(command, input=kernel.source_bytes, capture_output=True, timeout=timeout)
    if done.returncode and kernel.mangled and re.search(rb"cannot execute\W+cc1plus", done.stderr):
        raise DeviceMissingError(f"{program()[0]} cannot compile C++; install g++, or name Clang in CC")
    return done


def _compile(kernel: Kernel) -> tuple[bytes, list[str]]:
    """The shared library, and the files that went into it: our kernels' headers, or a user's libraries."""
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        output, rule = Path(folder, "kernel.so"), Path(folder, "kernel.d")
        listing = ["-Wl,-t"] if kernel.reads_files else ["-MD", "-MF", str(rule)]
        done = _run(kernel.with_options("-lm"), "-shared", "-o", str(output), *listing)
        if done.returncode:
            # Not a CompileError, which would be held against the kernel.
            for cause in (cause for cause in _NO_ROOM if cause in _text(done.stderr)):
                raise StoreError(f"cannot compile in {folder}: {cause}; make room, or set TMPDIR")
            raise CompileError(f"{program()[0]} failed: {_text(done.stderr)}")
        read = prerequisites(rule.read_bytes()) if rule.exists() else os.fsdecode(done.stdout).splitlines()
        return output.read_bytes(), read


def prerequisites(rules: bytes) -> list[str]:
    """The files in the first rule of a Makefile, as a compiler writes one."""
    rule = os.fsdecode(rules).replace("\\\n", " ").partition("\n")[0]
    words = re.findall(r"(?:\\ |[^ ])+", rule.partition(": ")[2])
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def included_files(kernel: Kernel, system: bool) -> list[str]:
    """What the C preprocessor reads for the kernel, passing over headers that it cannot find."""
    listing = "-M" if system else "-MM"
    with suppress(subprocess.TimeoutExpired):
        return prerequisites(_run(kernel, listing, "-MG", timeout=MAX_PREPROCESSING_SECONDS).stdout)
    return []


def preprocessor_options(options: Sequence[str]) -> list[str]:
    """Those that define macros or find headers, from the options of any C-like compiler."""
    kept, words = [], iter(options)
    for word in words:
        if _TAKES_A_WORD.match(word):
            kept += [word, next(words, "")] if _TAKES_A_WORD.fullmatch(word) else [word]
    return kept


def reads_more_than_headers(options: Sequence[str]) -> bool:
    """Whether the options may name a library, another source, a profile or a file of more options."""
    words = iter(options)
    for word in words:
        if _TAKES_A_WORD.fullmatch(word):
            next(words, None)
        elif not _SHOWN_BY_PREPROCESSING.fullmatch(word):
            return True
    return False


def fingerprint(kernel: Kernel) -> str:
    """See `fingerprints`. Where the assembler or the linker reads files too, it takes a whole compilation."""
    timeless = kernel.with_options("-w", *_FIXED_CLOCK)
    with suppress(CompileError, subprocess.TimeoutExpired):
        # -dD keeps the definitions of macros, which Clang leaves unexpanded in pragmas.
        done = _run(timeless, "-E", "-P", "-dD", "-fpch-preprocess", timeout=MAX_PREPROCESSING_SECONDS)
        if done.returncode:
            return fingerprints.REFUSED
        if reads_more_than_headers(kernel.options) or _READS_UNSEEN.search(done.stdout):
            library, linked = _compile(timeless)
            # Shared libraries are not copied into it.
            shared = [path for path in linked if _SHARED_LIBRARY.search(path) and os.path.isfile(path)]
            return digest(fingerprints.of_bytes(library), [*map(fingerprints.of_program, shared)])
        return fingerprints.of_bytes(done.stdout)
    return fingerprints.REFUSED
