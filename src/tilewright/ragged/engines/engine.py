"""The interface of an engine, which proposes designs and turns one into a launch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from tilewright.core.integers import floor_pow2
from tilewright.core.program import Kernel, Launch
from tilewright.ragged.engines.tables import Tables
from tilewright.ragged.foreign import FLOATS
from tilewright.ragged.problem import FACTORS, Problem
from tilewright.ragged.space.classes import Class, Geometry
from tilewright.ragged.space.design import Design, Pins, Tiling
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.templates import kernel_template

KERNELS = Path(__file__).parents[1] / "kernels"
MAX_SPLITS, MAX_VECTORS = 1024, 8
# A smaller matrix stays in the L1 cache anyway, so its outputs gain nothing from being bundled.
_SHARED_ELEMENTS = 1024
_TYPE_CODES = {dtype: name.upper() for name, dtype in FLOATS.items()}

Macros = dict[str, int | str]


class Engine(ABC):
    """For one problem's classes on one device. Its kernels also serve any part of that problem."""

    name: ClassVar[str]

    def __init__(
        self, problem: Problem, geometries: Sequence[Geometry], device: DeviceInfo, pins: Pins
    ) -> None:
        self.geometries, self.device, self.pins = geometries, device, pins
        self.itemsize, self.x_itemsize, _ = (dtype.itemsize for dtype in problem.dtypes)
        self.real = problem.real
        self.cost = sum(geometry.cost for geometry in geometries)
        types = zip(("A_TYPE", "X_TYPE", "Y_TYPE"), problem.dtypes, strict=True)
        factors = zip(FACTORS, problem.factors, strict=True)
        self._macros: Macros = {
            **{name: _TYPE_CODES[dtype] for name, dtype in types},
            **{name.upper(): factor.hex() for name, factor in factors if isinstance(factor, float)},
            "REAL": "double" if self.real.itemsize == 8 else "float",
            "REAL_BYTES": self.real.itemsize,
            "IN_PLACE": int(problem.y_in is None),
        }

    @abstractmethod
    def guesses(self) -> list[Design]:
        """Promising designs, the likeliest first."""

    @abstractmethod
    def tilings(self, geometry: Geometry) -> list[Tiling]:
        """All that are worth trying for a class."""

    @abstractmethod
    def thread_counts(self) -> list[int]: ...

    @abstractmethod
    def prune_reason(self, design: Design) -> str | None:
        """Why a design cannot run."""

    @abstractmethod
    def kernel(self, design: Design) -> Kernel: ...

    @abstractmethod
    def tables(self, design: Design, problem: Problem, classes: Sequence[Class]) -> Tables: ...

    @abstractmethod
    def launch(self, design: Design, tables: Tables, sizes: tuple[int, int]) -> Launch:
        """`sizes` are of A's and X's buffers. After its arguments come the tables, A, X, Y and any Y_in."""

    def bundle_sizes(self, geometry: Geometry) -> list[int]:
        """How many outputs with the same matrix to compute together, the most promising count first."""
        if self.pins.name == "shared":
            return [min(max(floor_pow2(geometry.sharing), 2), 4)]
        large = geometry.height.mean * geometry.width.mean >= _SHARED_ELEMENTS
        if self.pins.name or not large or geometry.sharing < 1.2:
            return [1]
        return sorted((1, 2, 4), key=lambda vectors: (vectors > geometry.sharing, -vectors))

    def name_of(self, geometry: Geometry, size: int, splits: int, vectors: int) -> str:
        facts = {
            "shared": vectors > 1,
            "split": splits > 1,
            "scale": geometry.width.most == 1 and geometry.terms.most == 1,
            "dot": geometry.height.most == 1 and size > 1,
            "group": size > 1,
        }
        return self.pins.name or next((name for name, holds in facts.items() if holds), "thread")

    def _shared_prune_reason(self, tiling: Tiling) -> str | None:
        limits = {"size": 1024, "splits": MAX_SPLITS, "terms": 1 << 20, "vectors": MAX_VECTORS}
        for key, most in limits.items():
            if (value := tiling.parameters[key]) != min(floor_pow2(value), most):
                return f"{key} must be a power of two up to {most}"
        return "fixed must be 0 or 1" if tiling.fixed > 1 else None

    def _rendered(
        self, design: Design, signature: str, macros: Macros, own: Sequence[Macros], **rest: int
    ) -> Kernel:
        classes = [
            {
                "SIZE": tiling.size,
                "ROWS": tiling.rows,
                "BESIDE": tiling.beside,
                "TERM_WAYS": tiling.terms,
                "SPLITS": tiling.splits,
                "VECTORS": tiling.vectors,
                "HEIGHT": geometry.height.only if tiling.fixed else 0,
                "WIDTH": geometry.width.only if tiling.fixed else 0,
                "TERMS": geometry.terms.only if tiling.fixed else 0,
                **extra,
            }
            for geometry, tiling, extra in zip(self.geometries, design.tilings, own, strict=True)
        ]
        source = kernel_template(KERNELS / f"{self.name}.j2").render(classes=classes, **rest)
        signature += "PPPP" if self._macros["IN_PLACE"] else "PPPPP"
        return Kernel(source, "gemv", signature, tuple(sorted((self._macros | macros).items())))
