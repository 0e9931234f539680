"""What a family hands to a device: kernels, launches of them, and whole programs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from tilewright.core.signature import Signature

Array = NDArray[Any]
Extents = tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """One entry point of a source text, with its compile-time parameters.

    `codes` has one `struct` code a parameter: P for a pointer, and such as i, q, f or d for a number.
    On CUDA the last may be a structure, such as `48s`.
    """

    source: str
    entry: str
    codes: str
    macros: tuple[tuple[str, int | str], ...] = ()
    options: tuple[str, ...] = ()
    """For its compiler."""
    mangled: bool = False
    """Whether it is a user's C++. On CUDA the entry is then any name, such as a template's instance."""
    reads_files: bool = False
    """Whether compiling it may read a user's headers or libraries, which can change unseen."""
    fingerprint: str = ""
    """Ties it to those files as they were; see `fingerprints`. With none, its source must be unique."""

    @property
    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.macros] + list(self.options)

    @property
    def source_bytes(self) -> bytes:
        """What the compiler gets. In `source`, a user's bytes that are not UTF-8 are escaped."""
        return self.source.encode(errors="surrogateescape")

    def with_options(self, *options: str) -> "Kernel":
        return replace(self, options=(*self.options, *options))


@dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory, freed when the last reference goes. Programs take its `handle`."""

    handle: Any
    nbytes: int
    owner: Any = None


@dataclass(frozen=True)
class Scratch:
    """Working memory that starts as zeros, is kept between calls, and is never shared by calls in flight."""

    nbytes: int


@dataclass(frozen=True)
class Passed:
    """Among a launch's own arguments, the call's argument at this position."""

    position: int


@dataclass(frozen=True)
class TensorMap:
    """A tensor of two to five axes as Hopper's TMA takes it, box by box. The first is contiguous.

    Its strides and its address are multiples of 16 bytes. In shared memory a box has the swizzle of its
    width, which is 32, 64 or 128 bytes.
    """

    parameter: int
    """The position of the kernel's parameter that points to it."""
    itemsize: int
    sizes: Extents
    strides: Extents
    """In elements, for all the axes but the first."""
    box: Extents
    lines_parameter: int | None = None
    """An int parameter that gives the second axis its size, call by call."""


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel with its leading arguments. The arguments of each call follow these, if it takes more.

    Arrays are constant data that the device keeps. `blocks` and `threads` are each a count, or the
    counts along x, y and z. The CPU ignores them.

    On CUDA a block gets `shared_bytes` of dynamic shared memory. With `overlap` the kernel may start
    before the one ahead of it has ended, and must wait as `simt.h` says. Each of `maps` is encoded
    at every call, and passed by value ahead of the kernel's other parameters.
    """

    kernel: Kernel
    args: tuple[Array | Buffer | Scratch | Passed | int | float, ...]
    blocks: int | Extents = 1
    threads: int | Extents = 1
    shared_bytes: int = 0
    overlap: bool = False
    maps: tuple[TensorMap, ...] = ()
    local_bytes: tuple[tuple[int, int], ...] = ()
    """On OpenCL, the position and size of each `__local` parameter, which the kernel's `codes` omit."""
    cooperative: bool = False
    """On CUDA, whether all blocks must run at the same time. If they cannot, the launch fails."""

    @property
    def grid(self) -> Extents:
        return self.blocks if isinstance(self.blocks, tuple) else (self.blocks, 1, 1)

    @property
    def block(self) -> Extents:
        return self.threads if isinstance(self.threads, tuple) else (self.threads, 1, 1)


@dataclass(frozen=True, eq=False)
class Program:
    """Launches that run in turn, with their packed constants and scratch, and what a call gives them."""

    signature: Signature
    launches: Sequence[Launch]

    @property
    def scratch_bytes(self) -> int:
        found = {id(arg): arg for launch in self.launches for arg in launch.args if isinstance(arg, Scratch)}
        return sum(each.nbytes for each in found.values())


def source_of(kernels: Iterable[Kernel]) -> str:
    """Each distinct source, below the names of its entries and the definitions of its macros."""
    entries: dict[tuple[str, tuple[tuple[str, int | str], ...]], list[str]] = {}
    for kernel in kernels:
        entries.setdefault((kernel.source, kernel.macros), []).append(kernel.entry)
    texts = []
    for (source, macros), names in entries.items():
        defines = (f"#define {name} {value}" for name, value in macros)
        texts.append("\n".join([f"// Entry: {', '.join(dict.fromkeys(names))}", *defines, "", source]))
    return "\n".join(texts)
