"""The tuned sparse operator."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.errors import DeviceMissingError, InputError
from tilewright.operators.linear import LinearOperator
from tilewright.operators.saving import Saved, write
from tilewright.runtime.device import Device, Program
from tilewright.runtime.registry import open_device, parse_name
from tilewright.sparse import candidate
from tilewright.sparse.design import Design, Vector
from tilewright.sparse.intake import from_arrays
from tilewright.sparse.matrix import Matrix
from tilewright.sparse.task import SpmvTask
from tilewright.tuning.records import Result
from tilewright.tuning.task import Pruned
from tilewright.tuning.verify import Verifier

FAMILY = "sparse"


class SparseOperator(LinearOperator):
    """A matrix with the kernel chosen for it. Made by `tilewright.sparse.tune` and `tilewright.load`."""

    tuning: Result | None = None
    """The search behind it; None for a loaded operator."""

    def __init__(self, matrix: Matrix, design: Design | None, device: Device, seed: int = 0) -> None:
        """With no design, the heuristic picks. The kernel is verified here, on this matrix's own values."""
        task = SpmvTask(matrix, device.info, seed)
        self._matrix = matrix
        self._design = design or task.heuristic()
        program = self._prepare(device, task)
        checks = task.checks()
        Verifier(device, checks).run(program, checks)
        super().__init__(device, program, (matrix.rows, matrix.columns), matrix.dtype)

    def _prepare(self, device: Device, task: SpmvTask | None = None) -> Program:
        matrix = self._matrix
        layout = (task or SpmvTask(matrix, device.info)).layout(self._design)
        self._bytes = layout.nbytes + (matrix.rows + matrix.columns) * matrix.dtype.itemsize
        return device.prepare(candidate.launches(matrix, self._design, layout, device.info))

    @property
    def nnz(self) -> int:
        """Stored entries, after duplicates are added."""
        return self._matrix.nnz

    @property
    def design(self) -> Design:
        """Print it for a description in words."""
        return self._design

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the matrix and the design, for `tilewright.load`."""
        matrix, info = self._matrix, self._device.info
        facts = {
            "shape": self.shape,
            "device": info.name,
            "threads": info.units if info.kind == "cpu" else None,
            "design": self._design.to_json(),
        }
        arrays = {"indptr": matrix.indptr, "indices": matrix.indices, "values": matrix.values}
        write(path, Saved(FAMILY, facts, arrays))

    def __repr__(self) -> str:
        return f"<tilewright sparse operator: {self._matrix}, on {self._device.info}>"


def restore(saved: Saved, device: Any, threads: int | None) -> SparseOperator:
    """A design that the device cannot run gives way to the heuristic."""
    with saved.parsing():
        design = Design.from_json(saved.facts["design"])
        name, saved_threads = str(saved.facts["device"]), saved.facts["threads"]
        parse_name(name)
        rows, columns = map(int, saved.facts["shape"])
        if saved.arrays["values"].dtype not in (np.float32, np.float64):
            raise InputError("its values are not float32 or float64")
        matrix = from_arrays((rows, columns), *(saved.arrays[key] for key in ("indptr", "indices", "values")))
        saved_threads = saved_threads and int(saved_threads)
    if device is None and threads is None:
        try:
            target = open_device(name)
        except DeviceMissingError as error:
            raise DeviceMissingError(f"{error}; or load it with device='cpu'") from error
    else:
        target = open_device(device, threads)
    if target.info.kind == "cpu" and isinstance(design.execution, Vector):
        if threads is None and saved_threads:
            target = open_device("cpu", max(1, min(saved_threads, target.info.units)))
        # A design that used every thread goes on doing so.
        used = design.execution.threads
        used = target.info.units if used == saved_threads != 1 else min(used, target.info.units)
        design = replace(design, execution=replace(design.execution, threads=used))
    try:
        return SparseOperator(
            matrix, None if SpmvTask(matrix, target.info).misfit(design) else design, target
        )
    except Pruned:
        return SparseOperator(matrix, None, target)
