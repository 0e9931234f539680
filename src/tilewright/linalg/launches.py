"""The launches of the kernels in `kernels/`, for vectors of one size and type on one device."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilewright.core.integers import ceil_div, floor_pow2
from tilewright.core.program import Launch
from tilewright.linalg.methods import Pass
from tilewright.linalg.state import STATE_BYTES
from tilewright.runtime import affinity, host
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.sources import read_kernel

T = TypeVar("T")
U = TypeVar("U")
MAX_SUMS = 4
"""Of one pass, and so the columns in a group of GMRES's basis."""
_KERNELS = Path(__file__).parent / "kernels"
_CHUNK = 1024
# Fewer elements than this are not worth waking a thread for.
_ELEMENTS_A_THREAD = 2000
_BLOCKS_A_UNIT = 4
ELEMENT_FLAGS = {"FROM_ZERO": 0, "CONTINUES": 0, "IS_CONTINUED": 0, "ENDS": 0, "KEEPS_B": 0, "SIZE": 1}


@dataclass(frozen=True)
class Vectors:
    size: int
    dtype: np.dtype[Any]
    device: DeviceInfo

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def real(self) -> np.dtype[Any]:
        """The type of all arithmetic."""
        return np.dtype(np.float64 if self.device.float64 else np.float32)

    @property
    def scalar_bytes(self) -> int:
        return self.real.itemsize * (2 if self.dtype.kind == "c" else 1)

    @property
    def blocks(self) -> int:
        """A pass has a partial sum from each."""
        if self._on_cpu:
            return ceil_div(self.size, _CHUNK)
        return min(ceil_div(self.size, self.block), _BLOCKS_A_UNIT * self.device.units)

    @property
    def _on_cpu(self) -> bool:
        return self.device.kind == "cpu"

    @property
    def block(self) -> int:
        """Without shuffles, one thread adds up the sums of the whole block."""
        return min(512 if self.device.capability else 64, floor_pow2(self.device.block_threads))

    @property
    def terms(self) -> int:
        """As in `sums.h`."""
        return self.block // 32 if self.device.capability else self.block

    @property
    def _threads(self) -> int:
        return max(1, min(self.device.units, self.size // _ELEMENTS_A_THREAD))

    def _macros(self) -> dict[str, int | str]:
        macros: dict[str, int | str] = {
            "REAL": C_TYPES[self.real.char],
            "COMPLEX": int(self.dtype.kind == "c"),
        }
        macros["STORED"] = C_TYPES[self.dtype.char.lower()]
        if not self._on_cpu:
            macros |= {"REAL_BYTES": self.real.itemsize, "CAPABILITY": self.device.capability}
            macros |= {"BLOCK": self.block, "OVERLAP": int(self.device.can_overlap)}
        return macros

    def pass_macros(self, preconditioner: int) -> dict[str, int | str]:
        epsilon = repr(float(np.finfo(self.dtype).eps))
        return self._macros() | {"PRECONDITIONER": preconditioner, "EPSILON": epsilon}

    def of_pass(
        self,
        this: Pass,
        reads: int,
        preconditioner: int,
        groups: int,
        records: Sequence[Any],
        vectors: Sequence[Any],
        backward: bool = False,
        size: int | None = None,
    ) -> Launch:
        """`reads` are the sums of the pass before. `records` and `vectors` are as `passes.h` lists them."""
        macros = self.pass_macros(preconditioner)
        macros |= {"PASS": this.name, "READS": reads, "SUMS": this.sums}
        macros |= {"COLLECTS": int(this.by_groups and not this.has_elements), "COMBINES": int(this.combines)}
        groups = groups if this.by_groups else 1
        args = *records, (size or self.size) if this.has_elements else 0, self.blocks, groups, *vectors
        codes = "PPiii" + "P" * (len(vectors) - 1) + "i"
        if self._on_cpu:
            kernel = read_kernel(_KERNELS / "pass.c", "pass", codes + "i", macros | {"CHUNK": _CHUNK})
            return Launch(kernel, (*args, self._threads))
        shared_bytes = STATE_BYTES + MAX_SUMS * self.terms * self.scalar_bytes
        macros |= {"SHARED_BYTES": shared_bytes, "BACKWARD": int(backward)}
        kernel = read_kernel(_KERNELS / "pass.cu", "pass", codes, macros)
        blocks = groups * (self.blocks if this.has_elements else 1)
        return Launch(kernel, args, blocks, self.block, shared_bytes, self.device.can_overlap)

    def elementwise(self, element: str, args: Sequence[Any], outer: Any = None, **flags: int) -> Launch:
        """`args` are those of `elements.h`, and may stop before the ones that a call gives.

        `outer` is the dtype of `b` and `out`, if it is not that of the others.
        """
        macros = self._macros() | ELEMENT_FLAGS | {name: int(each) for name, each in flags.items()}
        macros |= {"ELEMENT": element, "OUTER": C_TYPES[np.dtype(outer or self.dtype).char.lower()]}
        codes = "iPPPP" + self.real.char * 2 + "PP"
        if self._on_cpu:
            kernel = read_kernel(_KERNELS / "elementwise.c", "elementwise", "i" + codes, macros)
            return Launch(kernel, (self._threads, self.size, *args))
        kernel = read_kernel(_KERNELS / "elementwise.cu", "elementwise", codes, macros)
        blocks = ceil_div(self.size, self.block)
        return Launch(kernel, (self.size, *args), blocks, self.block, overlap=self.device.can_overlap)


def on_threads(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """For work that spends its time outside Python."""
    with ThreadPoolExecutor(host.cores(), initializer=affinity.unpin) as threads:
        return list(threads.map(function, items))


def side_by_side(device: Device, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """For work that compiles. Not every OpenCL driver can do that on several threads."""
    return list(map(function, items)) if device.info.kind == "opencl" else on_threads(function, items)
