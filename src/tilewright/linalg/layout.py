"""A method's vectors, and its phases as launches over them, whether in a device's buffers or in scratch."""

from collections.abc import Callable
from typing import Any

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.program import Buffer, Launch
from tilewright.linalg.launches import MAX_SUMS, Vectors
from tilewright.linalg.methods import LOAD, STORE, Method, Pass, Phase, Product
from tilewright.linalg.state import STATE_BYTES
from tilewright.runtime import host

NONE, DIAGONAL, APART = range(3)
"""How a preconditioner is applied, as in `state.h`."""
_VECTORS = "b", "x", "r", "p", "q", "y", "z", "t", "shadow", "diagonal", "basis", "small"
# Columns of the basis start on whole cache lines, and an odd number of lines apart, so not all in one set.
_LINE = 16
# A GPU is given iterations for about this long, so that looking at the state costs little beside them.
_BATCH_SECONDS, _MAX_BATCH = 4e-4, 32


def steps_of(phase: Phase, preconditioner: int) -> Phase:
    """Without the preconditioner's products, unless other kernels apply it."""
    return tuple(
        each for each in phase if preconditioner == APART or isinstance(each, Pass) or each.operator != "M"
    )


class Layout:
    def __init__(
        self,
        method: Method,
        vectors: Vectors,
        preconditioner: int,
        restart: int,
        allocate: Callable[[int], Any],
        diagonal: Any = None,
    ) -> None:
        """`allocate` gives so many bytes. `diagonal` is a constant to use for the vector of that name."""
        self.method, self.vectors, self.preconditioner, self.restart = (
            method,
            vectors,
            preconditioner,
            restart,
        )
        self.stride, self.groups = round_up(vectors.size, _LINE) | _LINE, ceil_div(restart, MAX_SUMS)
        own = {name: allocate(nbytes) for name, nbytes in self._sizes(method).items()}
        self.aliases = {name: plain for name, plain in method.preconditioned.items() if name not in own}
        self.memory = own | {name: own[plain] for name, plain in self.aliases.items()}
        if preconditioner == DIAGONAL:
            self.memory["diagonal"] = allocate(vectors.nbytes) if diagonal is None else diagonal
        self.record = allocate(STATE_BYTES)
        """The state between phases."""
        partials = max(self.groups, 1) * MAX_SUMS * vectors.blocks * vectors.scalar_bytes
        self._records = [allocate(STATE_BYTES + partials) for _ in range(2)]
        phases = {"load": LOAD, "store": STORE, "iteration": method.iteration, "finish": method.finish}
        phases |= {"restart": method.restart, "begin": method.begin}
        if preconditioner == APART and method.iteration_apart:
            phases |= {"begin": (), "iteration": method.iteration_apart}
        self.phases = {name: self._steps(phase) for name, phase in phases.items()}
        self.copy = vectors.elementwise("copy", (*[self.record] * 4, 0.0, 0.0))
        """A call adds its source and its target."""

    def batch(self, launches: int, constant_bytes: int) -> int:
        """How many iterations to queue at once, if one has so many launches and reads such matrices.

        Those past the last are wasted, so the batches of a cycle of GMRES are of one size.
        """
        moved, restart = constant_bytes + (10 + self.restart) * self.vectors.nbytes, self.restart
        seconds = launches * self.vectors.device.rough_seconds(moved / launches)
        batch = max(1, min(int(_BATCH_SECONDS / seconds), _MAX_BATCH))
        return ceil_div(restart, ceil_div(restart, batch)) if restart else batch

    def adding_up(self, terms: Buffer, replaced: Launch) -> Launch:
        """In place of cg's pass for the curvature, if the product leaves the terms of its sum."""
        vectors = *[self.record] * (len(_VECTORS) - 1), terms, self.stride
        count, records = terms.nbytes // self.vectors.real.itemsize, replaced.args[:2]
        return self.vectors.of_pass(Pass("cg_add_up", 1), 0, NONE, 0, records, vectors, size=count)

    def _sizes(self, method: Method) -> dict[str, int]:
        vectors, names, restart = self.vectors, ["b", "x", "r", "p", "q", *method.vectors], self.restart
        if self.preconditioner == APART or (self.preconditioner == DIAGONAL and method.stores_scaled):
            names += method.preconditioned
        sizes = dict.fromkeys(names, vectors.nbytes)
        if "basis" in sizes:
            sizes["basis"] = restart * self.stride * vectors.dtype.itemsize
            sizes["small"] = (restart + 4) * (restart + MAX_SUMS) * vectors.scalar_bytes
        if vectors.device.kind == "cpu":
            host.require_memory(sum(sizes.values()), f"the vectors of {method.name}")
        return sizes

    def _steps(self, phase: Phase) -> list[Launch | Product]:
        """The passes hand their records on in a chain, which starts and ends at `record`."""
        kept = steps_of(phase, self.preconditioner)
        count = sum(isinstance(each, Pass) for each in kept)
        records = [self.record, *(self._records[k % 2] for k in range(count - 1)), self.record]
        vectors = *(self.memory.get(name, self.record) for name in _VECTORS), self.stride
        steps, reads, backward = list[Launch | Product](), 0, False
        for each in kept:
            if isinstance(each, Product):
                steps.append(each)
                backward = True
                continue
            # The common passes are the same for every preconditioner, and so are compiled once.
            preconditioner = NONE if each in (*LOAD, *STORE) else self.preconditioner
            steps.append(
                self.vectors.of_pass(each, reads, preconditioner, self.groups, records[:2], vectors, backward)
            )
            records, reads = records[1:], each.sums
            backward ^= each.has_elements
        return steps
