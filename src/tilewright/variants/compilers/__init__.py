"""The compilers that variants are checked with."""

import re
from dataclasses import dataclass

from tilewright.core.errors import InputError
from tilewright.variants.compilers.adb import AndroidDriver
from tilewright.variants.compilers.base import Compiler
from tilewright.variants.compilers.cc import CCompiler
from tilewright.variants.compilers.clang import Clang
from tilewright.variants.compilers.driver import LocalDriver
from tilewright.variants.compilers.nvrtc import Nvrtc

DEFAULTS = {"c": ("cc",), "cuda": ("nvrtc",), "opencl": ("clang", "opencl")}
"""For each language, in order of preference."""
_NAME = re.compile(r"cc|clang|nvrtc|opencl(:\d{1,9})?|adb(:.*)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Target:
    """What a compiler is to build for."""

    architectures: tuple[str, ...] = ("sm_80",)
    cl_std: str | None = None
    extensions: tuple[str, ...] | None = None
    options: tuple[str, ...] = ()


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"unknown compiler {name!r}; use cc, clang, nvrtc, opencl[:N] or adb[:SERIAL]")
    kind, colon, which = name.partition(":")
    return kind.lower() + colon + which


def named(name: str, language: str, target: Target) -> list[Compiler]:
    """The compilers that a name stands for: one for each architecture, and none if not for the language."""
    kind, _, which = name.partition(":")
    match kind, language:
        case "cc", "c":
            return [CCompiler(target.options)]
        case "clang", "c":
            return [CCompiler(target.options, is_clang=True)]
        case "clang", "opencl":
            return [Clang(target.options, target.cl_std or "CL1.2", target.extensions)]
        case "nvrtc", "cuda":
            return [Nvrtc(target.options, architecture) for architecture in target.architectures]
        case "opencl", "opencl":
            return [LocalDriver(target.options, target.cl_std, int(which or 0))]
        case "adb", "opencl":
            return [AndroidDriver(target.options, target.cl_std, which)]
    return []
