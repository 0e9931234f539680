"""The tuned sparse operator."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.operators.linear import LinearOperator
from tilewright.operators.saving import Saved, write
from tilewright.runtime.device import Device, Program
from tilewright.runtime.kernel import Launch
from tilewright.sparse import program, reference
from tilewright.sparse.graph.design import Design
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import transposed
from tilewright.sparse.matrix import Matrix
from tilewright.sparse.packing.plan import ONE_VECTOR, Planner
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.task import SpmvTask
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
        self._transpose: Callable[[], SparseOperator | None] = lambda: None
        self._changing = threading.RLock()
        self._adopt(task, *(_guess(task) if design is None else (design, _launches(task, design))))

    def _adopt(self, task: SpmvTask, design: Design, launches: list[Launch]) -> None:
        """Every kernel is verified here or in `_prepare`, on the matrix's own values."""
        prepared = self._reload(ONE_VECTOR, launches)
        checks = task.checks()
        Verifier(self._device, checks).run(prepared, checks)
        self._matrix, self._design = task.matrix, design
        packed = sum(
            each.nbytes for launch in launches for each in launch.args if isinstance(each, np.ndarray)
        )
        self._bytes = packed + sum(self.shape) * self.dtype.itemsize
        programs = {ONE_VECTOR: prepared}
        for vectors in self._prepared.keys() - {ONE_VECTOR}:
            programs[vectors] = self._prepare(self._device, vectors)
        self._install(programs)

    def _reload(self, vectors: Vectors, launches: list[Launch]) -> Program:
        """In the memory of the program that it replaces if possible, so that captured graphs stay right."""
        old = self._prepared.get(vectors)
        return old if old and self._device.reload(old, launches) else self._device.prepare(launches)

    def _holding(self, count: int, alignment: int) -> Vectors:
        return ONE_VECTOR if count == 1 else vectors_for(count, self.dtype, self._device.info, alignment)

    def _prepare(self, device: Device, vectors: Vectors) -> Program:
        task = SpmvTask(self._matrix, device.info, max_padding=float("inf"))
        if vectors == ONE_VECTOR:
            return device.prepare(_launches(task, self._design))
        single = "single" in task.planner.value_forms
        design = design_for(vectors, task.structure, device.info, "single" if single else "plain")
        launches = _launches(task, design, vectors)
        prepared = self._reload(vectors, launches) if device is self._device else device.prepare(launches)
        count = (
            vectors.columns
            if max(self.shape) * vectors.columns <= _CHECKED_NUMBERS
            else max(2, min(vectors.item, 4))
        )
        checks = reference.checks(task.planner.whole, self._seed, count)
        Verifier(device, checks).run(prepared, checks)
        return prepared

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
        with self._changing:
            if (other := self._transpose()) is None:
                matrix = transposed(self._matrix)
                alike = matrix.same_structure(self._matrix)
                task = SpmvTask(matrix, self._device.info, self._seed)
                if alike:
                    task.max_padding = float("inf")
                made = other = SparseOperator(task, self._design if alike else None, self._device)
                # Weak one way, so that device memory goes as soon as the user drops the pair.
                self._transpose, made._transpose = (lambda: made), weakref.ref(self)
            return other

    def rmatvec(self, x: Any) -> Any:
        """`A^H @ x`, as SciPy's `lsqr`, `bicg` and `svds` need it."""
        return self.T.matvec(x.conj()).conj() if self.dtype.kind == "c" else self.T.matvec(x)

    def update_values(self, data: Any) -> None:
        """Takes new values for the same entries, with no new search.

        `data` is in the order of the `data` of the matrix that was tuned, or is a sparse matrix.
        """
        with self._changing:
            self._revalue(with_values(self._matrix, self._order, data))
            if (other := self._transpose()) is not None:
                other._revalue(transposed(self._matrix))

    def _revalue(self, matrix: Matrix) -> None:
        task = SpmvTask(matrix, self._device.info, self._seed, float("inf"))
        design = fitting(self._design, self.tuning, task.planner)
        self._adopt(task, design, _launches(task, design))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the matrix and the design, for `tilewright.load`."""
        matrix, info = self._matrix, self._device.info
        facts = {
            "shape": self.shape,
            "device": info.name,
            "threads": info.units if info.kind == "cpu" else None,
            "design": self._design.line,
            "tuned_as_csr": self._order == Order(),
        }
        arrays = {"indptr": matrix.indptr, "indices": matrix.indices, "values": matrix.values}
        write(path, Saved(FAMILY, facts, arrays, version=FORMAT_VERSION))

    def __repr__(self) -> str:
        return f"<tilewright sparse operator: {self._matrix}, on {self._device.info}>"


def fitting(design: Design, tuning: Result | None, planner: Planner) -> Design:
    """The design if it can store the values, else the fastest measured one that can, else it made plain."""
    measured = (parse(trial.design, design.execution) for trial in ranked(tuning.trials if tuning else ()))
    forms = {"plain", *planner.value_forms} if design.value_forms != {"plain"} else {"plain"}
    if design.value_forms <= forms:
        return design
    return next((each for each in measured if each.value_forms <= forms), design.with_values("plain"))


def _launches(task: SpmvTask, design: Design, vectors: Vectors = ONE_VECTOR) -> list[Launch]:
    if reason := task.misfit(design):
        raise Pruned(reason)
    return program.launches(task.planner.plan(design, task.device, vectors))


def _guess(task: SpmvTask) -> tuple[Design, list[Launch]]:
    """The first of the heuristic's choices that suits. If the padding bound rules all out, it gives way."""
    for design in task.guesses():
        with suppress(Pruned):
            return design, _launches(task, design)
    design = next(task.design(config) for config in task.priors() if config["skeleton"] == "fitted")
    return design, _launches(SpmvTask(task.matrix, task.device, max_padding=float("inf")), design)
