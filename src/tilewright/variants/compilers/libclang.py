"""Clang's front end as a library, which saves the 50 ms that the program takes to start."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_uint, c_void_p
from typing import Any

from tilewright.variants.compilers.base import Compilation, Diagnostic, Job
from tilewright.variants.compilers.dependencies import headers_among

_WARNING = 2


class _String(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("flags", c_uint))


class _Location(ctypes.Structure):
    _fields_ = (("data", c_void_p * 2), ("offset", c_uint))


_Visitor = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "createIndex": (c_void_p, c_uint, c_uint),
    "parseTranslationUnit": (
        c_void_p,
        c_void_p,
        c_char_p,
        POINTER(c_char_p),
        c_uint,
        c_void_p,
        c_uint,
        c_uint,
    ),
    "disposeTranslationUnit": (None, c_void_p),
    "getNumDiagnostics": (c_uint, c_void_p),
    "getDiagnostic": (c_void_p, c_void_p, c_uint),
    "getDiagnosticSeverity": (c_uint, c_void_p),
    "getDiagnosticSpelling": (_String, c_void_p),
    "getDiagnosticLocation": (_Location, c_void_p),
    "getFileLocation": (None, _Location, c_void_p, c_void_p, c_void_p, c_void_p),
    "getLocationForOffset": (_Location, c_void_p, c_void_p, c_uint),
    "getPresumedLocation": (None, _Location, c_void_p, c_void_p, c_void_p),
    "getInclusions": (None, c_void_p, _Visitor, c_void_p),
    "getFileName": (_String, c_void_p),
    "getCString": (c_char_p, _String),
    "disposeString": (None, _String),
}


class Libclang:
    def __init__(self, path: str) -> None:
        # It would start a thread for each file, and carry on in a damaged state after a crash.
        os.environ.update(LIBCLANG_NOTHREADS="1", LIBCLANG_DISABLE_CRASH_RECOVERY="1")
        self._library = ctypes.CDLL(path)
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(self._library, f"clang_{name}")
            function.restype, function.argtypes = result, parameters
        self._index = self._library.clang_createIndex(0, 0)

    def _text(self, string: _String) -> str:
        text = os.fsdecode(self._library.clang_getCString(string) or b"")
        self._library.clang_disposeString(string)
        return text

    def _location(self, unit: int, diagnostic: int) -> tuple[str, int]:
        """The path and line as the `clang` program prints them, following macro arguments and `#line`."""
        library, file, offset, name, line = self._library, c_void_p(), c_uint(), _String(), c_uint()
        library.clang_getFileLocation(
            library.clang_getDiagnosticLocation(diagnostic), byref(file), None, None, byref(offset)
        )
        library.clang_getPresumedLocation(
            library.clang_getLocationForOffset(unit, file, offset), byref(name), byref(line), None
        )
        return self._text(name), line.value

    def _files(self, unit: int) -> list[str]:
        files: list[int] = []
        self._library.clang_getInclusions(unit, _Visitor(lambda file, *_: files.append(file)), None)
        return [self._text(self._library.clang_getFileName(file)) for file in set(files)]

    def parse(self, source: str, job: Job, arguments: Sequence[str]) -> Compilation | None:
        """None if it could not start on the file."""
        library, listed = self._library, (c_char_p * len(arguments))(*map(os.fsencode, arguments))
        unit = library.clang_parseTranslationUnit(
            self._index, os.fsencode(source), listed, len(listed), None, 0, 0
        )
        if not unit:
            return None
        found = []
        for number in range(library.clang_getNumDiagnostics(unit)):
            diagnostic = library.clang_getDiagnostic(unit, number)
            severity = library.clang_getDiagnosticSeverity(diagnostic)
            if severity > _WARNING or (severity == _WARNING and job.warnings):
                message = self._text(library.clang_getDiagnosticSpelling(diagnostic))
                location = job.location(*self._location(unit, diagnostic))
                found.append(Diagnostic(*location, message, "warning" if severity == _WARNING else "error"))
        read = headers_among(self._files(unit), source)
        library.clang_disposeTranslationUnit(unit)
        return Compilation(tuple(found), read)
