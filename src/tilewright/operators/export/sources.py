"""From a package to the contents of its files. The templates write all the C."""

import re
import shlex
import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import jinja2
import numpy as np

from tilewright.core.dtypes import DTYPES
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Kernel, Passed, Scratch
from tilewright.operators.export.folder import Files
from tilewright.operators.export.package import Package
from tilewright.runtime import cc
from tilewright.runtime.cache import digest
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.sources import PRELUDES, read_source
from tilewright.runtime.templates import environment_for

# That of a GPU's allocations, which the launches count on.
_ALIGNED = 256
_FOR_THE_LINKER = re.compile(r"-fopenmp|-pthread|-[lL].+|-Wl,.+|[^-].*\.(a|o|so[.\d]*)", re.DOTALL)


class _Arena:
    """Arrays or scratch, each once, in one allocation."""

    def __init__(self, first_bytes: int, items: Iterable[Array | Scratch]) -> None:
        self._offsets: dict[int, int] = {}
        self.nbytes = first_bytes
        for key, item in {id(item): item for item in items}.items():
            self._offsets[key] = self.nbytes + -self.nbytes % _ALIGNED
            self.nbytes = self._offsets[key] + item.nbytes

    def __contains__(self, item: object) -> bool:
        return id(item) in self._offsets

    def at(self, item: object) -> int:
        return self._offsets[id(item)]


class _DataFile(_Arena):
    """Only the source that is written with it can read it: that has its offsets, size and checksum."""

    def __init__(self, name: str, items: Iterable[object]) -> None:
        heading = f"Tilewright export: {name}\n".encode()
        arrays = {id(item): item for item in items if isinstance(item, np.ndarray)}.values()
        super().__init__(len(heading), arrays)
        self.pieces: list[bytes | memoryview] = [heading]
        end = len(heading)
        for array in arrays:
            self.pieces += [bytes(self.at(array) - end), array.ravel().view(np.uint8).data]
            end = self.at(array) + array.nbytes
        self.checksum = 0
        for piece in self.pieces:
            self.checksum = zlib.crc32(piece, self.checksum)


def names_of(name: str) -> Files:
    """Those of every export, with nothing in them yet."""
    written = dict.fromkeys([*_common_sources(name), f"{name}.bin", "example.bin"], ())
    return {**written, **dict.fromkeys([f"lib{name}.a", "example"])}


def files_of(package: Package, name: str) -> Files:
    cuda, example = package.device.kind == "cuda", package.example
    launches = [launch for each in package.routines for launch in each.launches if all(launch.grid)]
    arguments = [argument for launch in launches for argument in launch.args]
    # A source may hold the kernels of several launches.
    units: dict[Kernel, dict[Kernel, None]] = {}
    for kernel in (launch.kernel for launch in launches):
        units.setdefault(replace(kernel, entry="", codes=""), {})[kernel] = None
    stems = {f"{name}_kernel_{number}": list(kernels) for number, kernels in enumerate(units.values())}
    architecture = _nvrtc().architecture_of(package.device.capability) if cuda else ""
    cubins = {stem: _cubin(stems[stem][0], architecture) for stem in stems if cuda}
    data = _DataFile(name, [*arguments, *cubins.values()])
    stored = [*example.inputs.values(), example.expected, example.bound, example.places]
    example_data = _DataFile("example", stored + [call.initial for call in example.calls])
    team = read_source(PRELUDES / "team.c")
    context = {
        **package.facts,
        "name": name,
        "NAME": name.upper(),
        "package": package,
        "example": example,
        "cuda": cuda,
        "stems": stems,
        "architecture": architecture,
        "cubins": cubins,
        "symbols": {
            kernel: f"{stem}_{_identifier(kernel.entry)}" for stem in stems for kernel in stems[stem]
        },
        "names_in_cubins": {
            kernel: _nvrtc().symbol(kernel, cubins[stem].tobytes()).decode()
            for stem in cubins
            for kernel in stems[stem]
        },
        "libraries": [] if cuda else _link_options(launch.kernel for launch in launches),
        "launches": launches,
        "data": data,
        "example_data": example_data,
        "scratch": _Arena(package.spare_bytes, (each for each in arguments if isinstance(each, Scratch))),
        "is_passed": lambda argument: isinstance(argument, Passed),
        "c_types": C_TYPES,
        "dtypes": DTYPES,
        "compiler": () if cuda else cc.program(),
        "flags": cc.FLAGS,
        "native": [cc.NATIVE],
        "team": team,
        "run_team": f"tilewright_team_{digest(team)[:8]}",
    }

    def rendered(template: str, **more: object) -> list[bytes]:
        return [
            _templates()
            .get_template(f"{template}.j2")
            .render(context, **more)
            .encode(errors="surrogateescape")
        ]

    files = {file: rendered(template) for file, template in _common_sources(name).items()}
    suffix = "cu" if cuda else "c"
    files |= {f"{stem}.{suffix}": rendered(f"kernel.{suffix}", kernels=stems[stem]) for stem in stems}
    if not cuda:
        files[f"{name}_team.c"] = rendered("team.c")
    objects = {f"{Path(file).stem}.o": None for file in files if file.endswith((".c", ".cu"))}
    return {
        **names_of(name),
        **objects,
        **files,
        f"{name}.bin": data.pieces,
        "example.bin": example_data.pieces,
    }


def _identifier(entry: str) -> str:
    """Of a C++ name, such as that of a template's instance."""
    return re.sub(r"\W+", "_", entry, flags=re.ASCII)


def _link_options(kernels: Iterable[Kernel]) -> list[str]:
    """Those of a user's options that a program needs when it is linked with the kernels."""
    options = (option for kernel in kernels for option in kernel.options)
    return list(dict.fromkeys(filter(_FOR_THE_LINKER.fullmatch, options)))


def _cubin(kernel: Kernel, architecture: str) -> Array:
    """The code that was timed and verified. Even nvcc of the same release makes other code of the source."""
    return np.frombuffer(_nvrtc().cubin(kernel, architecture), np.uint8)


def _nvrtc() -> ModuleType:
    return import_module("tilewright.runtime.nvrtc")


def _common_sources(name: str) -> dict[str, str]:
    """Each one's template."""
    same = {file: file for file in ("example.c", "Makefile", "README.md")}
    return {f"{name}.h": "header.h", f"{name}.c": "library.c", **same}


def _for_make(words: Iterable[str]) -> str:
    """A variable's value, from which the shell gets these very words."""
    text = shlex.join(words)
    if not text.isprintable() or "\\#" in text:
        raise InputError(f"a Makefile cannot hold the command {text!r}; set CC to a plainer one")
    return text.replace("$", "$$").replace("#", "\\#")


@cache
def _templates() -> jinja2.Environment:
    environment = environment_for(
        Path(__file__).parent / "templates", lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["for_make"] = _for_make
    return environment
