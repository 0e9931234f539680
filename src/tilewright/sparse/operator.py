"""The tuned sparse operator."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from operator import index
from typing import Any, cast

import numpy as np

from tilewright.core.program import Array, Launch
from tilewright.operators.linear import LinearOperator
from tilewright.operators.saving import Saved, write
from tilewright.operators.tracing import enrol, is_tracing
from tilewright.report.summary import KernelSummary
from tilewright.runtime import forks
from tilewright.runtime.arrays import adopt
from tilewright.runtime.device import Device, Executable
from tilewright.sparse import program, reference
from tilewright.sparse.graph.design import Design
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import transposed
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.problem import Matrix
from tilewright.sparse.summary import summarize
from tilewright.sparse.task import MAX_PADDING, SpmvTask
from tilewright.sparse.updating import Order, with_values
from tilewright.sparse.vectors import design_for, vectors_for
from tilewright.tuning.records import Result, ranked
from tilewright.tuning.task import Pruned
from tilewright.tuning.verify import Verifier

FAMILY = "sparse"
FORMAT_VERSION = 2
# A kernel for blocks of vectors is checked on fewer columns if the check would pass this many numbers.
_CHECKED_NUMBERS = 1 << 23


class SparseOperator(LinearOperator):
    """A matrix with the kernel chosen for it. Made by `tilewright.sparse.tune` and `tilewright.load`."""

    tuning: Result | None = None
    """The search behind it; None for a loaded or transposed operator."""

    def __init__(
        self, task: SpmvTask, design: Design | None, device: Device, order: Order | None = None
    ) -> None:
        """With no design, the heuristic picks. Raises `Pruned` if the design does not suit the matrix."""
        matrix = task.matrix
        super().__init__(device, (matrix.rows, matrix.columns), matrix.dtype)
        self._order, self._seed = order, task.seed
        self._max_padding = min(task.max_padding, MAX_PADDING)
        self._transpose: Callable[[], SparseOperator | None] = lambda: None
        self._changing = forks.reentrant_lock()
        self._retired: list[Executable] = []
        self._key = enrol(self)
        # It counts updates. An array is an input of compiled code, where a number would be compiled in.
        self._edition = np.zeros(1, np.int64)
        self._adopt(task, *(_guess(task) if design is None else (design, _launches(task, design))))

    def _adopt(self, task: SpmvTask, design: Design, launches: list[Launch]) -> None:
        programs = {ONE_VECTOR: self._verified(task, launches, ONE_VECTOR, self._device)}
        for vectors in self._prepared.keys() - {ONE_VECTOR}:
            programs[vectors] = self._verified(task, _launches(task, design, vectors), vectors, self._device)
        self._matrix, self._design = task.matrix, design
        self._kernels = [launch.kernel for launch in launches]
        self._bytes = sum(array.nbytes for array in _arrays(launches)) + sum(self.shape) * self.dtype.itemsize
        self._install(programs)

    def _verified(
        self, task: SpmvTask, launches: list[Launch], vectors: Vectors, device: Device
    ) -> Executable:
        """Checked on the matrix's own values. It takes the memory of the program it replaces, if it can."""
        old = self._prepared.get(vectors) if device is self._device else None
        prepared = old if old and device.reload(old, launches) else device.prepare(launches)
        count = vectors.columns
        if max(self.shape) * count > _CHECKED_NUMBERS:
            count = min(count, max(2, min(vectors.item, 4)))
        checks = reference.checks(task.planner.whole, self._seed, count)
        Verifier(device, checks).run(prepared, checks)
        return prepared

    def _task(self, matrix: Matrix) -> SpmvTask:
        """For a design that has already met the padding bound."""
        return SpmvTask(matrix, self._device.info, self._seed, float("inf"))

    def _holding(self, count: int, alignment: int) -> Vectors:
        return ONE_VECTOR if count == 1 else vectors_for(count, self.dtype, self._device.info, alignment)

    def _prepare(self, device: Device, vectors: Vectors) -> Executable:
        task = self._task(self._matrix)
        return self._verified(task, _launches(task, self._design, vectors), vectors, device)

    def _in_pytorch(self, x: Any, out: Any, alpha: Any, beta: Any) -> Any:
        from tilewright.sparse.pytorch import call

        return call(self, x, out, alpha, beta)

    @property
    def nnz(self) -> int:
        """Stored entries, after duplicates are added."""
        return self._matrix.nnz

    @property
    def design(self) -> Design:
        """It prints as its graph, and `tune` takes it or that text as `design=`."""
        return self._design

    @property
    def T(self) -> "SparseOperator":
        """The transpose, made at first use with no search. New values for either reach both."""
        if is_tracing():
            from tilewright.sparse.pytorch import make_transpose

            make_transpose(index(self._key))
            return cast(SparseOperator, self._transpose())
        with self._changing:
            if (other := self._transpose()) is None:
                task = self._task(transposed(self._matrix))
                alike = task.matrix.same_structure(self._matrix)
                if not alike:
                    task.max_padding = self._max_padding
                made = other = SparseOperator(task, self._design if alike else None, self._device)
                made._changing = self._changing
                # Weak one way, so that device memory goes as soon as the user drops the pair.
                self._transpose, made._transpose = (lambda: made), weakref.ref(self)
            return other

    def rmatvec(self, x: Any) -> Any:
        """`A^H @ x`, as SciPy's `lsqr`, `bicg` and `svds` need it."""
        if self.dtype.kind != "c":
            return self.T.matvec(x)
        if hasattr(x, "conj"):
            return self.T.matvec(x.conj()).conj()
        view, restore = adopt(x, "x")
        return restore(self.rmatvec(view))

    rmatmat = rmatvec

    def update_values(self, data: Any) -> None:
        """Takes new values for the same entries, with no new search.

        `data` is in the order of the `data` of the matrix that was tuned, or is a sparse matrix.
        """
        with self._changing:
            matrix = with_values(self._matrix, self._order, data)
            changes = [(self, matrix)]
            if (other := self._transpose()) is not None:
                changes.append((other, transposed(matrix)))
            before = [(each, each._matrix) for each, _ in changes]
            try:
                for each, new in changes:
                    each._revalue(new)
            except BaseException:
                for each, old in before:
                    each._revalue(old)
                raise
            for each, _ in changes:
                each._edition = each._edition + 1

    def _revalue(self, matrix: Matrix) -> None:
        task = self._task(matrix)
        design = _fitting(self._design, self.tuning, task.planner.value_forms)
        launches = _launches(task, design)
        if design != self._design and self._device.info.kind == "cuda":
            self._retire()
        self._adopt(task, design, launches)

    def _retire(self) -> None:
        """A captured graph may still run the old kernels: it gets NaNs, not old values or freed memory."""
        task = self._task(self._matrix)
        for vectors, old in self._prepared.items():
            launches = _launches(task, self._design, vectors)
            for dictionary in (array for array in _arrays(launches) if array.dtype == self.dtype):
                dictionary.fill(np.nan)
            self._device.reload(old, launches)
            self._retired.append(old)
        # So that torch.compile captures its graphs again.
        self._key = enrol(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the matrix and the design, for `tilewright.load`."""
        matrix, info = self._matrix, self._device.info
        facts = {
            "shape": self.shape,
            "device": info.name,
            "threads": info.threads,
            "design": self._design.line,
            "tuned_as_csr": self._order == Order(),
        }
        arrays = {"indptr": matrix.indptr, "indices": matrix.indices, "values": matrix.values}
        write(path, Saved(FAMILY, facts, arrays, version=FORMAT_VERSION))

    def export(self, folder: str | os.PathLike[str], name: str = "spmv", *, vectors: int = 1) -> None:
        """Writes it as C or CUDA that needs no Python: `name`.h, sources, data, an example and a Makefile.

        With `vectors`, the exported call takes a block of that many.
        """
        from tilewright.operators import export
        from tilewright.sparse.exporting import ALIGNED, package, vector_count

        count = vector_count(vectors)
        export.check(folder, name, self._device.info)
        with self._changing:
            # This verifies a kernel for blocks that no call has used yet.
            self._block_program(count, ALIGNED)
            task, design = self._task(self._matrix), self._design
        launches = _launches(task, design, self._holding(count, ALIGNED))
        export.write(folder, name, package(task, design, launches, count))

    def _summary(self) -> KernelSummary:
        return summarize(self._matrix, self.design, self._kernels, self._bytes, self._device.info)

    def _repr_html_(self) -> str:
        from tilewright.report.html import card

        return card(self._summary(), self.tuning)

    def __repr__(self) -> str:
        return f"<tilewright sparse operator: {self._matrix}, on {self._device.info}>"


def _fitting(design: Design, tuning: Result | None, forms: list[str]) -> Design:
    """The design if it can store the values, else the fastest measured one that can, else it made plain."""
    measured = (parse(trial.design, design.execution) for trial in ranked(tuning.trials if tuning else ()))
    fits = (each for each in chain([design], measured) if each.value_forms <= set(forms))
    return next(fits, design.with_values("plain"))


def _launches(task: SpmvTask, design: Design, vectors: Vectors = ONE_VECTOR) -> list[Launch]:
    """A block of vectors has a design of its own, which stores no values only if this one does not."""
    if vectors != ONE_VECTOR:
        values = "single" if design.value_forms == {"single"} else "plain"
        design = design_for(vectors, task.structure, task.device, values)
    if reason := task.design_prune_reason(design):
        raise Pruned(reason)
    return program.launches(task.planner.plan(design, task.device, vectors))


def _arrays(launches: list[Launch]) -> list[Array]:
    return [each for launch in launches for each in launch.args if isinstance(each, np.ndarray)]


def _guess(task: SpmvTask) -> tuple[Design, list[Launch]]:
    """The first of the heuristic's choices that suits. If the padding bound rules all out, it gives way."""
    for design in map(task.design, task.priors()):
        with suppress(Pruned):
            return design, _launches(task, design)
    design = next(task.design(config) for config in task.priors() if config["skeleton"] == "fitted")
    return design, _launches(SpmvTask(task.matrix, task.device, max_padding=float("inf")), design)
