"""Clang's front end for OpenCL C, imitating a device that need not be here."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tilewright.core.errors import DeviceMissingError, InputError
from tilewright.runtime import cache
from tilewright.variants.compilers import dependencies, vendors
from tilewright.variants.compilers.base import Compilation, Compiler, Description, Diagnostic, Job, must_run
from tilewright.variants.compilers.installation import describe_program, stamp
from tilewright.variants.compilers.libclang import Libclang

_ADVICE = "install Clang 14 or newer (on Debian: apt install clang), or name one in CLANG"
_CHECK_OPTIONS = "check its options and extensions"
_IMAGE_FEATURES = ["__opencl_c_images", "__opencl_c_read_write_images"]
_ALWAYS = ["cl_khr_byte_addressable_store", *_IMAGE_FEATURES] + [
    f"cl_khr_{space}_int32_{kind}_atomics" for space in ("global", "local") for kind in ("base", "extended")
]
# OpenCL 3.0 has a feature beside each extension, and Clang wants both or neither.
_GROUPS = {
    "fp16": ["cl_khr_fp16"],
    "fp64": ["cl_khr_fp64", "__opencl_c_fp64"],
    "images": [
        "cl_khr_depth_images",
        "cl_khr_3d_image_writes",
        "__opencl_c_3d_image_writes",
    ],
    "subgroups": [
        "cl_khr_subgroups",
        "__opencl_c_subgroups",
        "cl_intel_subgroups",
        "cl_intel_subgroups_short",
    ],
}
_GROUP_OF = {"cl_khr_fp64": "fp64", "__opencl_c_fp64": "fp64", "__opencl_c_images": "images"}
_IMAGE_TYPES = ("1d", "1d_buffer", "1d_array", "2d", "2d_array", "3d")


@contextmanager
def _blaming_options() -> Iterator[None]:
    """If Clang is installed but rejects its options, that is bad input, and no reason to try a driver."""
    try:
        yield
    except DeviceMissingError as error:
        raise InputError(str(error)) from error


def find_clang() -> str:
    named = (
        [os.environ["CLANG"]]
        if os.environ.get("CLANG")
        else ["clang", *(f"clang-{n}" for n in range(30, 13, -1))]
    )
    if found := next(filter(shutil.which, named), None):
        return found
    raise DeviceMissingError(f"cannot find {named[0]}; {_ADVICE}")


def checked_version(version: str) -> str:
    if not (match := re.fullmatch(r"(?:CL)?(1\.[012]|[23]\.0)", version, re.IGNORECASE)):
        raise InputError(f"unknown OpenCL version {version!r}; use 1.0, 1.1, 1.2, 2.0 or 3.0")
    return f"CL{match[1]}"


def checked_extension(name: str) -> str:
    if name.lower() not in (*_GROUPS, "none") and not re.fullmatch(r"(cl|__opencl_c)_\w+", name, re.ASCII):
        raise InputError(
            f"unknown extension {name!r}; use {', '.join(_GROUPS)}, none, or a name such as cl_khr_fp16"
        )
    return name.lower()


@dataclass(frozen=True)
class Clang(Compiler):
    cl_std: str
    extensions: tuple[str, ...] | None
    """None enables all that Clang knows."""
    language = "opencl"

    @property
    def checks_by_function(self) -> bool:
        return not self.options

    def imitates(self, name: str, is_defined: bool) -> bool:
        if vendors.is_optional_feature(name):
            return self.extensions is None
        return not is_defined and vendors.may_name_a_device(name)

    def cannot_check(self, diagnostic: Diagnostic, imitated: Sequence[str]) -> bool:
        return vendors.is_beyond_clang(diagnostic, self.extensions, imitated)

    @property
    def _named(self) -> list[str]:
        """Flags that define the extensions which the user named, since Clang ignores those it lacks."""
        return [f"-D{name}=1" for name in self.extensions or () if name not in (*_GROUPS, "none")]

    @property
    def _enabled(self) -> list[str]:
        listed = (name for name in self.extensions or () if name != "none")
        groups = (_GROUPS.get(_GROUP_OF.get(name, name), [name]) for name in listed)
        return [*_ALWAYS, *(name for group in groups for name in group)]

    @property
    def _device(self) -> list[str]:
        """The flags that imitate the device. A driver would define `__OPENCL_VERSION__`; Clang does not."""
        version = f"-D__OPENCL_VERSION__={self.cl_std[2]}{self.cl_std[4]}0"
        flags = ["-x", "cl", "-target", "spir64", f"-cl-std={self.cl_std}", version, "-cl-no-stdinc"]
        flags += self.options
        if self.extensions is not None:
            flags += "-Xclang", "-cl-ext=" + ",+".join(["-all", *self._enabled])
        return flags

    @property
    def _no_images(self) -> list[str]:
        """Flags that remove images. Clang's header needs them, so their types are renamed afterwards."""
        if self.extensions is None or {"images", "__opencl_c_images"} & {*self.extensions}:
            return []
        return [
            *(f"-U{name}" for name in ("__IMAGE_SUPPORT__", *_IMAGE_FEATURES)),
            *(f"-Dimage{kind}_t=image{kind}_t_without_image_support" for kind in _IMAGE_TYPES),
        ]

    @property
    def _withheld(self) -> list[str]:
        """Extensions to undefine: from OpenCL 2.0, Clang's header enables some whatever the options say."""
        if self.extensions is None or self.cl_std < "CL2.0":
            return []
        base = (self._resources / "include" / "opencl-c-base.h").read_text(encoding="utf-8")
        wanted = (*self._enabled, *(["cl_khr_subgroup_"] if "subgroups" in self.extensions else []))
        names = re.findall(r"^#define (cl_\w+|__opencl_c_integer_dot_product\w+) 1$", base, re.MULTILINE)
        return [name for name in names if not name.replace("__opencl_c_", "cl_khr_").startswith(wanted)]

    @cached_property
    def _resources(self) -> Path:
        return Path(must_run([find_clang(), "-print-resource-dir"], _ADVICE).stdout.strip())

    @cached_property
    def _library_paths(self) -> list[Path]:
        """The copies of libclang that are installed with the program, and so have its version."""
        folders = self._resources.parents[1], *self._resources.parents[2].glob("lib64")
        patterns = "libclang.*", "libclang-[0-9]*"
        return [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]

    @cached_property
    def _library(self) -> Libclang | None:
        for path in self._library_paths:
            with suppress(OSError):
                return Libclang(str(path))
        return None

    @cached_property
    def _own_headers(self) -> frozenset[str]:
        """The headers in the precompiled built-ins."""
        headers = [self._resources / "include" / name for name in ("opencl-c.h", "opencl-c-base.h")]
        return frozenset(map(os.path.realpath, [*headers, Path(tempfile.gettempdir(), "builtins.h")]))

    @cached_property
    def _description(self) -> Description:
        header = self._resources / "include" / "opencl-c.h"
        if not header.is_file():
            raise DeviceMissingError(f"cannot find {header}; {_ADVICE}")
        with _blaming_options():
            program = describe_program([find_clang(), *self._device], _CHECK_OPTIONS)
        files = map(str, [*header.parent.glob("opencl-c*.h"), *self._library_paths])
        return program._replace(
            label=f"{program.label} as OpenCL {self.cl_std[2:]}",
            identity=f"{program.identity} {self._device} {self._no_images} {self._withheld} {self._named}",
            installation=program.installation + stamp(files),
        )

    @cached_property
    def _builtins(self) -> str:
        """The header that drivers use, precompiled. Clang's quicker table lacks the vendors' built-ins."""
        path, header = Path(tempfile.gettempdir(), "builtins.pch"), self._resources / "include" / "opencl-c.h"
        if withheld := "".join(f"#undef {name}\n" for name in self._withheld):
            text = f'#include "{header.with_name("opencl-c-base.h")}"\n{withheld}#include "{header}"\n'
            header = path.with_suffix(".h")
            header.write_bytes(os.fsencode(text))

        def build() -> bytes:
            output = ["-Xclang", "-emit-pch", "-Xclang", "-o", "-Xclang", str(path)]
            with _blaming_options():
                must_run([find_clang(), *self._device, "-fsyntax-only", *output, str(header)], _CHECK_OPTIONS)
            return path.read_bytes()

        if dependencies.has_hidden_includes(self.options):
            # It then holds the user's headers too.
            build()
        else:
            path.write_bytes(cache.compiled(["OpenCL built-ins", self._description], build)[1])
        return str(path)

    def describe(self) -> Description:
        _ = self._builtins
        return self._description

    def compile(self, job: Job) -> Compilation:
        # The user's macros come after the built-ins, as they would if the file defined them.
        flags = [*self._device, "-include-pch", self._builtins, "-Xclang", "-fno-validate-pch"]
        flags += *self._named, *self._no_images, *job.flags
        flags += "-ferror-limit=0", "-fno-spell-checking", "-resource-dir", str(self._resources)
        flags += [] if job.warnings or self.options else ["-w"]
        source = job.file()
        if self._library is None or (done := self._library.parse(source, job, flags)) is None:
            done = dependencies.run_listing([find_clang(), *flags, "-fsyntax-only", source], source, job)
        return done if done.read is None else done._replace(read=done.read - self._own_headers)

    @property
    def choice(self) -> list[str]:
        listed = [] if self.extensions is None else [f"--extensions={','.join(self.extensions or ['none'])}"]
        return ["--compiler=clang", f"--cl-std={self.cl_std}", *listed]

    def command(self, job: Job) -> list[str]:
        if self._no_images or self._withheld or self._named:
            return self.through_tilewright(job)
        flags = [*self._device, "-include", "opencl-c.h", "-fsyntax-only"]
        if job.warnings:
            flags.append("-Werror")
        elif not self.options:
            flags.append("-w")
        return [find_clang(), *flags, *job.flags, job.path]
