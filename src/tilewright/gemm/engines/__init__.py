"""The GEMM engines: each is one kernel source, with its default cases, pruning rules and time model."""

from tilewright.gemm.engines.case import MAX_TILE, Case
from tilewright.gemm.engines.cpu.engine import Cpu
from tilewright.gemm.engines.engine import Engine
from tilewright.gemm.engines.mma import Mma
from tilewright.gemm.engines.simt import Simt
from tilewright.gemm.engines.wgmma import Wgmma
from tilewright.gemm.problem import Problem
from tilewright.runtime.device import DeviceInfo

# The fastest first.
_ENGINES: tuple[type[Engine], ...] = (Wgmma, Mma, Simt, Cpu)


class Engines:
    """The engines that can run one problem on one device."""

    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        self.problem = problem
        every = (engine(problem, device) for engine in _ENGINES)
        self.by_name = {engine.name: engine for engine in every if engine.serves()}

    def of(self, case: Case) -> Engine:
        return self.by_name[case.engine]

    def complete(self, bare: Case) -> Case:
        """A user's tiling, on the fastest engine that can run it, or else on the most general engine."""
        if _malformed(bare):
            return bare
        cases = [engine.complete(bare) for engine in self.by_name.values()]
        return next((case for case in cases if not self.prune_reason(case)), cases[-1])

    def prune_reason(self, case: Case) -> str | None:
        if reason := _malformed(case):
            return reason
        if not self.problem.may_repack(*case.variant.repacks):
            return "neither quantized weights nor an A that is to be quantized is repacked"
        if (engine := self.by_name.get(case.engine)) is None:
            return "the device has no such kernel for these types"
        if case != engine.changed(case):
            names = ", ".join(engine.defaults)
            return f"the further parameters are, in order and where not the default: {names}"
        return engine.prune_reason(case)


def _malformed(case: Case) -> str | None:
    if not all(1 <= size <= MAX_TILE for size in (*case.l1, case.l0_k, case.swizzle[0])):
        return f"a tile's sides and a swizzle's band must be from 1 to {MAX_TILE:,}"
    return "L0's k is more than L1's" if case.l0_k > case.l1.k else None
