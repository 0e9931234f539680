"""The interface of a GEMM engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from tilewright.core.program import Kernel, Launch
from tilewright.gemm.engines.case import Case, Tile, Variant
from tilewright.gemm.epilogues.epilogue import AXES
from tilewright.gemm.problem import Problem
from tilewright.runtime.device import DeviceInfo

KERNELS = Path(__file__).parents[1] / "kernels"


class Engine(ABC):
    """One kernel source, for one problem on one device."""

    name: ClassVar[str]
    """Its word in a description."""
    defaults: ClassVar[Mapping[str, int]]
    """Its options, in the order of a description, each with the default that a description omits."""

    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        self.problem, self.device = problem, device

    @property
    def _problem_macros(self) -> dict[str, int | str]:
        """Those of `arguments.h` and `quantized.h`."""
        problem, weights = self.problem, self.problem.weights
        extras = problem.whole_epilogue.extras if problem.whole_epilogue else ()
        macros: dict[str, int | str] = {
            "SCHEDULER": int(problem.scheduler),
            "EPILOGUE": int(problem.whole_epilogue is not None),
            "GATED": int(problem.gated),
            "EXTRAS": len(problem.extras),
            "EXTRA_AXES": sum(AXES.index(extra.axes) << 2 * i for i, extra in enumerate(extras)),
            "EXTRA_ONES": sum((extra.absent or 0) << i for i, extra in enumerate(extras)),
            "ACTIVATIONS": problem.activations.upper() or 0,
            "WEIGHT_BITS": weights.bits if weights else 0,
        }
        if weights:
            macros |= {"WEIGHT_GROUP": weights.group, "WEIGHT_ZEROS": int(weights.has_zeros)}
        return macros

    def _with_epilogue(self, kernel: Kernel) -> Kernel:
        if (epilogue := self.problem.whole_epilogue) is None:
            return kernel
        # Importing the printer takes longer than making a plain operator from the cache.
        from tilewright.gemm.epilogues.printing import source_with

        return replace(kernel, source=source_with(epilogue, self.device.kind, kernel.source))

    def case(
        self, variant: Variant, l1: Tile, l0_k: int, swizzle: tuple[int, int], /, **options: int
    ) -> Case:
        chosen = {**self.defaults, **options}
        given = tuple((name, chosen[name]) for name in self.defaults if chosen[name] != self.defaults[name])
        return Case(variant, l1, l0_k, swizzle, self.name, given)

    def changed(self, case: Case, /, **options: int) -> Case:
        return self.case(case.variant, case.l1, case.l0_k, case.swizzle, **self.options(case) | options)

    def options(self, case: Case) -> dict[str, int]:
        options = dict(self.defaults)
        options.update(case.options)
        return options

    @abstractmethod
    def serves(self) -> bool:
        """Whether the device can run it on these types."""

    @abstractmethod
    def cases(self, variant: Variant) -> Iterator[Case]:
        """Its share of the default space, before pruning."""

    def complete(self, bare: Case) -> Case:
        """A user's tiling, with the options that suit it."""
        return self.case(bare.variant, bare.l1, bare.l0_k, bare.swizzle)

    @abstractmethod
    def prune_reason(self, case: Case) -> str | None:
        """Why the case cannot run, or would be the same as another; None if it should be tried.

        Its tile and swizzle are positive, and its options may be any whole numbers. Pruned cases are counted
        by reason, so the text must not contain the case's own numbers.
        """

    @abstractmethod
    def estimate(self, case: Case) -> float:
        """Seconds, by a rough model. It orders the search, and picks the case when there is no search."""

    @abstractmethod
    def launches(self, case: Case) -> list[Launch]:
        """Each is called with A, B and C."""
