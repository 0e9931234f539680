"""`tilewright.SourceKernel`: a user's C, C++, CUDA or OpenCL, and how to launch it."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import FileError, InputError
from tilewright.core.program import Extents, Kernel, Launch
from tilewright.custom.declaration import declared
from tilewright.custom.headers import may_read_files
from tilewright.custom.options import checked_options, options_by_config
from tilewright.custom.pragmas import with_expanded_unrolls
from tilewright.runtime import cc
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.files import reading, user_path
from tilewright.runtime.sources import read_source
from tilewright.tuning.space import Config
from tilewright.tuning.space.formulas import formula

KINDS = {"c": "cpu", "c++": "cpu", "cuda": "cuda", "opencl": "opencl"}
"""The device of each language."""
_SUFFIXES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".cu": "cuda", ".cl": "opencl"}
# The last keeps a kernel that is named as a function of the C library is from calling that one.
_C_OPTIONS = (
    "-O3",
    "-fopenmp",
    "-Werror=implicit-function-declaration",
    "-Werror=int-conversion",
    "-fno-semantic-interposition",
)
# Hidden, or all of a process's candidates would share the static variables of templates and inline functions.
_CPP_OPTIONS = "-O3", "-fopenmp", "-std=gnu++17", "-fvisibility=hidden"
_QUOTED_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*")([^"\r\n]+)"', re.MULTILINE)
MAX_SOURCE_BYTES = 16 << 20
# A byte order mark, which is not UTF-8 and so is escaped, or the zero byte of a first ASCII character.
_UTF16 = re.compile("[\udcfe\udcff]{2}|.?\0", re.DOTALL)
_MAX_BLOCKS = 2**31 - 1, 65535, 65535
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)

_ExtentsOf = Callable[[Mapping[str, Any]], Extents]
"""Of a configuration's values and the call's numbers, by name."""


class Geometry(NamedTuple):
    """What a launch needs besides its kernel."""

    grid: Extents
    block: Extents
    shared_bytes: int
    local_bytes: tuple[tuple[int, int], ...]

    def launch(self, kernel: Kernel) -> Launch:
        return Launch(kernel, (), self.grid, self.block, self.shared_bytes, local_bytes=self.local_bytes)


class SourceKernel:
    """A kernel whose parameters arrive as macros.

    Args:
        source: Its text or bytes, or the `Path` of its file, in any encoding that the compiler takes.
        entry: The function to call. In C++ and CUDA it need not be `extern "C"`, and may be such as
            `scale<TILE>`.
        language: `c`, `c++`, `cuda` or `opencl`. By default that of the file's suffix, or else C.
        grid, block: On a GPU, the blocks and the threads of each: a count, or up to three. Each may be a
            function, or an expression in a string, of the parameters and of the entry's numbers, by name.
        shared_bytes: On CUDA, a block's dynamic shared memory, given in the same ways. On OpenCL, the
            bytes of each `__local` argument, or a dict of them by name. Calls leave those arguments out.
        options: For the compiler: strings, in which `{NAME}` stands for a parameter's value, or a function
            of the parameters that returns them.

    Example:
        kernel = tw.SourceKernel(Path("scale.cu"), "scale", grid="ceil(n / BLOCK)", block="BLOCK")
        result = tw.tune(kernel, {"BLOCK": [128, 256]}, args=[y, x, n], expected={"y": 2 * x})
    """

    def __init__(
        self,
        source: str | bytes | os.PathLike[str],
        entry: str,
        language: str | None = None,
        grid: Any = None,
        block: Any = None,
        *,
        shared_bytes: Any = 0,
        options: Sequence[str] | Callable[..., Sequence[str]] = (),
    ) -> None:
        path = None if isinstance(source, str | bytes) else user_path(source).absolute()
        text = _text_of(source).removeprefix("\ufeff")
        # GCC takes a stray NUL for a space, where NVRTC and OpenCL would end the source at it.
        self.source = text.replace("\0", " ")
        self.language = str(language or _SUFFIXES.get(path.suffix.lower() if path else "", "c")).lower()
        self.language = {"cpp": "c++", "cxx": "c++"}.get(self.language, self.language)
        self.entry, self.grid, self.block, self.shared_bytes = entry, grid, block, shared_bytes
        if self.language not in KINDS:
            raise InputError(f"unknown language {language!r}; use c, c++, cuda or opencl")
        if _UTF16.match(text):
            raise InputError(
                f"{path or 'the source'} seems to be UTF-16, which compilers do not read; save it as UTF-8"
            )
        if not re.search(r"[{#]", self.source):
            raise InputError(
                f"the source has no function: {self.source!r:.60}; give a file as a pathlib.Path"
            )
        pattern = r"[\w:]+(<[^\n]*>)?" if self.language in ("c++", "cuda") else _IDENTIFIER
        if not isinstance(entry, str) or not re.fullmatch(pattern, entry):
            raise InputError(f"entry must be the name of a function, not {entry!r}")
        self.options = options if callable(options) else checked_options(options)
        if (grid is None, block is None) != (self._is_for_cpu,) * 2:
            raise InputError("a CUDA or OpenCL kernel needs grid and block, and a C kernel takes neither")
        self._name = re.sub(r"[^\w.+-]", "_", path.name if path else "kernel", flags=re.ASCII)
        self._parameters = declared(self.source, entry)
        """Those that a call gives."""
        self._locals: dict[str, int] = {}
        """The position of each `__local` argument among all the entry's, by name."""
        if self.language == "opencl" and self._parameters:
            self._locals = {each.name: place for place, each in enumerate(self._parameters) if each.is_local}
            self._parameters = [each for each in self._parameters if not each.is_local]
        self._check_shared_bytes()
        self._path, self._folder = path, path.parent if path else Path.cwd()

    @property
    def _is_for_cpu(self) -> bool:
        return KINDS[self.language] == "cpu"

    def _check_shared_bytes(self) -> None:
        given, names = self.shared_bytes, ", ".join(self._locals)
        if not self._locals:
            if isinstance(given, Mapping) or (given and self.language != "cuda"):
                raise InputError(
                    "shared_bytes is for CUDA, as one size, or for an OpenCL entry whose plain declaration "
                    "has __local arguments"
                )
        elif not given or (isinstance(given, Mapping) and given.keys() != self._locals.keys()):
            raise InputError(
                f"{self.entry} has the __local arguments {names}; give their bytes in shared_bytes, as one "
                "size for each or as a dict by name"
            )

    def _as_saved_now(self) -> "SourceKernel":
        """Its file is read again for each search, as its headers are. A file that is gone stays as it was."""
        if self._path is None or not self._path.is_file():
            return self
        launching = self.language, self.grid, self.block
        return SourceKernel(
            self._path, self.entry, *launching, shared_bytes=self.shared_bytes, options=self.options
        )

    def __repr__(self) -> str:
        return f"SourceKernel({self.entry}, {self.language})"


def _text_of(source: str | bytes | os.PathLike[str]) -> str:
    """Bytes that are not UTF-8 are escaped, and reach the compiler as they were."""
    if isinstance(source, str):
        return source
    if not isinstance(source, bytes):
        with reading(path := source) as file:
            source = file.read(MAX_SOURCE_BYTES + 1)
        if len(source) > MAX_SOURCE_BYTES:
            raise FileError(f"cannot read {path}: it is over the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    return source.decode(errors="surrogateescape")


class Recipe:
    """A source kernel for one space and one signature."""

    def __init__(self, kernel: SourceKernel, names: Collection[str], signature: str) -> None:
        self.kernel, self._signature, self.parameters = kernel, signature, kernel._parameters
        for name in names:
            if not _IDENTIFIER.fullmatch(name):
                raise InputError(f"the parameter {name!r} cannot be a macro; name it as in C")
        self.numbers = {
            each.name: place
            for place, each in enumerate(self.parameters or ())
            if signature[place] != "P" and each.name not in names
        }
        """The places of the entry's scalars, by name."""
        self.numbers_used: set[str] = set()
        listed, shared = list(names), kernel.shared_bytes
        self._grid = self._extents(1 if kernel.grid is None else kernel.grid, "grid", listed)
        self._block = self._extents(1 if kernel.block is None else kernel.block, "block", listed)
        self._shared_bytes = self._extents(0 if kernel._locals else shared or 0, "shared_bytes", listed)
        self._local_bytes = {
            place: self._extents(
                shared[name] if isinstance(shared, Mapping) else shared, "shared_bytes", listed
            )
            for name, place in kernel._locals.items()
        }
        self.options = options_by_config(kernel.options, listed)
        """The user's own, for a configuration."""
        self._source = _with_own_headers_first(kernel) if kernel.language == "opencl" else kernel.source
        self._prologue: Sequence[str] = ()
        if kernel._is_for_cpu:
            self._prologue, self._source = with_expanded_unrolls(self._source)
        self._reads_files = may_read_files(kernel.language, kernel.source, ())

    def identity(self) -> list[object]:
        """Options that a function gives are in each trial's design instead."""
        kernel = self.kernel
        options = None if callable(kernel.options) else kernel.options
        return [kernel.source, kernel.entry, kernel.language, options, self._signature]

    def _extents(self, given: Any, what: str, names: list[str]) -> _ExtentsOf:
        parts = list(given) if isinstance(given, list | tuple) else [given]
        formulas = [
            each if isinstance(each, Real) else formula(each, what, [*names, *self.numbers]) for each in parts
        ]
        self.numbers_used |= {n for each in formulas for n in getattr(each, "names", ()) if n in self.numbers}

        def extents(values: Mapping[str, Any]) -> Extents:
            found = [each(values) if callable(each) else each for each in formulas]
            counts: list[Any] = [
                c for each in found for c in (each if isinstance(each, list | tuple) else [each])
            ]
            if not 1 <= len(counts) <= 3 or not all(map(_is_count, counts)):
                raise InputError(
                    f"{what} must be one to three whole numbers, and is {counts} for {dict(values)}"
                )
            return (*map(int, counts), 1, 1)[:3]

        return extents

    def text(self, config: Config) -> str:
        # Sorted, so that listing the parameters in another order gives the same fingerprint.
        defines = (f"#define {name} {_macro(name, config[name])}" for name in sorted(config))
        undefines = (f"#undef {name}" for name in sorted(config) if self.kernel._is_for_cpu)
        epilogue = self._cpp_entry() if self.kernel.language == "c++" else []
        start = [*defines, *self._prologue, f'#line 1 "{self.kernel._name}"']
        return "\n".join([*start, self._source, "", *epilogue, *undefines])

    def _cpp_entry(self) -> list[str]:
        codes = list(enumerate(self._signature))
        parameters = (f"{C_TYPES[code]} tw_{place}" for place, code in codes)
        arguments = (f"tw_pointer{{tw_{place}}}" if code == "P" else f"tw_{place}" for place, code in codes)
        return [
            f"#define TW_CPP_ENTRY {self.kernel.entry}",
            f"#define TW_CPP_PARAMETERS {', '.join(parameters)}",
            f"#define TW_CPP_ARGUMENTS {', '.join(arguments)}",
            read_source(Path(__file__).with_name("kernels") / "cpp_entry.h"),
        ]

    def compilable(self, config: Config) -> Kernel:
        """One configuration, for the compiler."""
        kernel, own = self.kernel, self.options(config)
        values = " ".join(_macro(name, value) for name, value in config.items())
        reads_files = self._reads_files or may_read_files(kernel.language, values, own)
        options = _options(kernel, own, reads_files)
        entry = "tw_entry" if kernel.language == "c++" else kernel.entry
        mangled = kernel.language in ("c++", "cuda")
        return Kernel(self.text(config), entry, self._signature, (), options, mangled, reads_files)

    def geometry(self, config: Config, args: Sequence[Any]) -> Geometry:
        """For a call's arguments."""
        values = config | {name: np.asarray(args[self.numbers[name]]).item() for name in self.numbers_used}
        local_bytes = tuple((place, size(values)[0]) for place, size in self._local_bytes.items())
        return Geometry(self._grid(values), self._block(values), self._shared_bytes(values)[0], local_bytes)

    def launch(self, config: Config, args: Sequence[Any]) -> Launch:
        return self.geometry(config, args).launch(self.compilable(config))


def _options(kernel: SourceKernel, own: Sequence[str], reads_files: bool) -> tuple[str, ...]:
    """Headers are found beside the source, then where the user's options say, then in the current folder."""
    first: list[str] = [*{"c": _C_OPTIONS, "c++": _CPP_OPTIONS}.get(kernel.language, ())]
    last = ["-lstdc++"] if kernel.language == "c++" else []
    if kernel._is_for_cpu and "-Ofast" in own:
        # GCC would let the -fno-fast-math of our own flags overrule it.
        first.append("-ffast-math")
    if reads_files:
        # OpenCL takes its options as one line.
        if kernel.language == "opencl" and not str(kernel._folder).isprintable():
            raise InputError(
                f"OpenCL cannot find headers in {str(kernel._folder)!r}; give the folder a UTF-8 name"
            )
        quoted = kernel.language == "opencl" and " " in str(kernel._folder)
        first.append(f'-I"{kernel._folder}"' if quoted else f"-I{kernel._folder}")
        last.append("-idirafter." if kernel._is_for_cpu else "-I.")
    return *first, *own, *last


def _with_own_headers_first(kernel: SourceKernel) -> str:
    """OpenCL looks in the current folder first, so a header that one there would hide gets its path."""

    def qualified(match: re.Match[str]) -> str:
        beside = kernel._folder / match[2]
        hidden = (
            os.path.isfile(beside) and os.path.isfile(match[2]) and not os.path.samefile(beside, match[2])
        )
        return f'{match[1]}{beside}"' if hidden else match[0]

    return _QUOTED_INCLUDE.sub(qualified, kernel.source)


def included_files(kernel: SourceKernel, config: Config, system: bool = True) -> list[Path]:
    """The headers of one configuration, as the C preprocessor finds them, and the files that options name."""
    defines = "".join(f"#define {name} {_macro(name, value)}\n" for name, value in config.items())
    own = options_by_config(kernel.options, config)(config)
    options = f"-I{kernel._folder}", *cc.preprocessor_options(own), "-idirafter."
    unit = Kernel(defines + kernel.source, "", "", (), options, kernel.language == "c++", reads_files=True)
    return [Path(name) for name in [*cc.included_files(unit, system), *own] if os.path.isfile(name)]


def prune_reason(launch: Launch, device: DeviceInfo) -> str | None:
    """Why the device would refuse it."""
    if (threads := math.prod(launch.block)) > device.block_threads or not threads:
        return f"a block of {threads} threads is not within the device's 1 to {device.block_threads}"
    if launch.shared_bytes > device.dynamic_shared_bytes:
        return f"{launch.shared_bytes} shared bytes are over the device's {device.dynamic_shared_bytes}"
    if (local_bytes := sum(size for _, size in launch.local_bytes)) > device.shared_bytes:
        return f"{local_bytes} local bytes are over the device's {device.shared_bytes}"
    if device.kind == "cuda" and (launch.block[2] > 64 or any(map(int.__gt__, launch.grid, _MAX_BLOCKS))):
        return f"a grid of {launch.grid} blocks of {launch.block} threads is past the device's limits"
    return None


def _is_count(value: Any) -> bool:
    return isinstance(value, Real) and float(value).is_integer() and float(value) >= 0


def _macro(name: str, value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(_macro(name, each) for each in value)
    text = "" if value is None else str(int(value) if isinstance(value, bool) else value)
    if re.search(r"[\n\r\0]|\\\s*$|/\*", text):
        raise InputError(
            f"the value {value!r} of {name} cannot be a macro; keep it to one line, with no comment"
        )
    return text
