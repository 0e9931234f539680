"""What a folder holds: kernels, headers, and whatever else might be a kernel."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

_LANGUAGES = {".c": "c", ".cu": "cuda", ".cl": "opencl", ".opencl": "opencl"}
_HEADERS = {".h", ".hh", ".hpp", ".hxx", ".cuh", ".clh", ".inc", ".inl"}
_OTHER_SOURCES = {
    *(".ocl", ".clc", ".clcpp", ".cuda", ".kernel"),
    *(".cpp", ".cc", ".cxx", ".c++", ".hip", ".sycl", ".ispc"),
    *(".metal", ".comp", ".glsl", ".hlsl", ".wgsl"),
}
_MAX_NAMES_SEARCHED = 5_000
_HIDDEN, _LINK = "hidden", "link to a folder"


@dataclass(frozen=True)
class Entry:
    path: str
    is_folder: bool = False
    passed_over: str = ""
    """Why it is not checked or searched (it is hidden, or a link); otherwise empty."""
    error: str = ""


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def language_of(path: str) -> str | None:
    return _LANGUAGES.get(_suffix(path))


def is_header(path: str) -> bool:
    return _suffix(path) in _HEADERS


def is_other_source(path: str) -> bool:
    """In a language that is not checked, or a kernel with a second ending, such as `k.cu.in`."""
    *inner, last = [suffix.lower() for suffix in PurePath(path).suffixes] or [""]
    is_wrapped = bool(inner) and inner[-1] in _LANGUAGES and last not in (".o", ".d", ".obj")
    return last in _OTHER_SOURCES or is_wrapped


def is_source(path: str) -> bool:
    """Of any kind: a kernel, a header, or a file in another language."""
    return bool(language_of(path)) or is_header(path) or is_other_source(path)


def _might_hold_sources(folder: str) -> bool:
    """True also for a folder that is too large to search quickly."""
    names = (name for _, inner, files in os.walk(folder) for name in (*files, *inner))
    return any(
        count > _MAX_NAMES_SEARCHED or language_of(name) or is_other_source(name)
        for count, name in enumerate(names)
    )


def walk(given: str) -> Iterator[Entry]:
    """The files under a folder, and those subfolders that are not searched but might hold kernels."""
    errors: list[OSError] = []
    for folder, inner, names in os.walk(given, onerror=errors.append):
        for name in sorted(names):
            yield Entry(os.path.join(folder, name), passed_over=_HIDDEN if name.startswith(".") else "")
        entered = []
        for name in sorted(inner):
            path = os.path.join(folder, name)
            if not name.startswith(".") and not os.path.islink(path):
                entered.append(name)
            elif name != ".git" and _might_hold_sources(path):
                yield Entry(path, is_folder=True, passed_over=_HIDDEN if name.startswith(".") else _LINK)
        inner[:] = entered
    for error in errors:
        yield Entry(error.filename, is_folder=True, error=error.strerror or str(error))
