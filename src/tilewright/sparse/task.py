"""A sparse product as a task for the tuner."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.errors import InputError
from tilewright.runtime import host
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.kernel import Kernel, Launch
from tilewright.sparse import candidate, reference
from tilewright.sparse.design import Design, EqualNonzeros, EqualRows, Simt
from tilewright.sparse.matrix import Matrix
from tilewright.sparse.packing.layout import Layout, pack
from tilewright.sparse.space import design_of, space_and_priors
from tilewright.tuning.space import Config, Union
from tilewright.tuning.task import Pruned, Task
from tilewright.tuning.verify import Check

# Stored entries a real one. A small matrix is bound by latency and can afford more; the spare
# entries are few enough to fit a cache.
_MAX_PADDING, _MAX_SMALL_PADDING, _SPARE_ENTRIES = 1.3, 4.0, 2_000_000


@dataclass
class SpmvTask(Task):
    matrix: Matrix
    device: DeviceInfo
    seed: int = 0
    _packed: tuple[object, Layout] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.matrix.dtype.itemsize == 8 and not self.device.float64:
            raise InputError(f"{self.device} has no float64; pass dtype='float32', or use another device")
        size = self.matrix.nnz + 4 * (self.matrix.rows + self.matrix.columns)
        self.title = f"spmv {self.matrix}"
        # OpenCL drivers compile slowly, and finish doing so at the first launch.
        self.timeout = (20.0 if self.device.kind == "opencl" else 3.0) + size * 2e-7
        self.cold_build = 1.5 if self.device.kind == "opencl" else 0.5
        # A compiler takes some 50 MB, and most neighbouring designs share a kernel.
        self.compilers = 4
        self.handover = 0.1 + size * 1.5e-8

    @property
    def threads(self) -> int:
        return self.device.units if self.device.kind == "cpu" else host.default_threads()

    def identity(self) -> tuple[str, str]:
        return self.matrix.structure_digest(), candidate.source_digest()

    def space(self) -> Union:
        return space_and_priors(self.matrix, self.device)[0]

    def priors(self) -> Sequence[Config]:
        return space_and_priors(self.matrix, self.device)[1]

    def prune(self, config: Config) -> str | None:
        return self.misfit(design_of(config))

    def misfit(self, design: Design) -> str | None:
        """Why the device cannot run a design, if it cannot."""
        if isinstance(design.execution, Simt) == (self.device.kind == "cpu"):
            return f"it is not a design for {self.device.kind}"
        if isinstance(design.execution, Simt):
            if design.execution.block > self.device.block_threads:
                return f"a block holds at most {self.device.block_threads} threads"
            tile = design.split.count if isinstance(design.split, EqualNonzeros) else 0
            needed = (tile * 37 // 32 + 2 * design.execution.block) * self.matrix.dtype.itemsize
            if needed > self.device.shared_bytes:
                return f"it needs {needed:,} bytes of shared memory, more than a block has"
        return None

    def kernels(self, config: Config) -> Sequence[Kernel]:
        return candidate.kernels(self.matrix, design_of(config), self.device)

    def build(self, config: Config) -> Sequence[Launch]:
        design = design_of(config)
        return candidate.launches(self.matrix, design, self.layout(design), self.device)

    def layout(self, design: Design) -> Layout:
        """The last one is kept, since neighbouring designs often differ only in their kernel."""
        # Equal rows to each block is the one split that depends on the execution.
        execution = design.execution if design.split == EqualRows() else None
        tag = design.arrangement, design.storage, design.split, design.reduction, execution
        if self._packed is None or self._packed[0] != tag:
            self._packed = None
            spare = 1 + _SPARE_ENTRIES / max(self.matrix.nnz, 1)
            bound = min(max(_MAX_PADDING, spare), _MAX_SMALL_PADDING)
            self._packed = tag, pack(self.matrix, design, self.threads, bound)
        return self._packed[1]

    def heuristic(self) -> Design:
        """The first prior that fits the device and the padding bound."""
        *hopefuls, unpadded = map(design_of, self.priors())
        for design in hopefuls:
            try:
                if not self.misfit(design) and self.layout(design):
                    return design
            except Pruned:
                continue
        return unpadded

    def checks(self) -> Sequence[Check]:
        return reference.checks(self.matrix, self.seed, self.threads)
