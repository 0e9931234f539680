"""The tuned sparse operator."""

import os
import weakref
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import replace
from operator import index
from typing import Any, cast

import numpy as np

from tilewright.core.dtypes import DType, dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Launch, Program, source_of
from tilewright.core.signature import Access, ArrayParameter, ScalarParameter, Signature
from tilewright.operators import export, saving
from tilewright.operators.binding import MAX_ALIGNMENT, CallShape, WrongDType
from tilewright.operators.dispatch import Dispatch, Specialization
from tilewright.operators.operator import Operator
from tilewright.operators.scalars import checked_number
from tilewright.operators.sequence import CallSequence
from tilewright.operators.tracing import is_tracing, untraced
from tilewright.report.summary import KernelSummary
from tilewright.runtime import forks
from tilewright.runtime.arrays import as_array, library_of, returned_as
from tilewright.runtime.device import Device, Executable, LoadedProgram
from tilewright.sparse import exporting, reference, scattering
from tilewright.sparse.algebra import MatrixAlgebra
from tilewright.sparse.choosing import heuristic_design, launches_for
from tilewright.sparse.graph.design import Design
from tilewright.sparse.intake import DTYPES, transposed
from tilewright.sparse.new_values import NewValues
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.problem import Matrix
from tilewright.sparse.reordering import Reordering, reordering_of
from tilewright.sparse.spmm.calls import BlockCalls, needs_pytorch
from tilewright.sparse.spmm.operator import MAX_COLUMNS
from tilewright.sparse.spmm.searching import saved_choices
from tilewright.sparse.summary import bytes_moved, flag_place, summarize
from tilewright.sparse.task import MAX_PADDING, SpmvTask
from tilewright.sparse.updating import Order
from tilewright.sparse.vectors import MAX_VECTORS, vectors_for
from tilewright.tuning.verify import Verifier

FORMAT_VERSION = 2
# A kernel for blocks of vectors is checked on fewer columns if the check would pass this many numbers.
_CHECKED_NUMBERS = 1 << 23


class SparseOperator(Operator, MatrixAlgebra, BlockCalls, NewValues):
    """A matrix with the kernel chosen for it. Made by `tilewright.sparse.tune` and `tilewright.load`."""

    # It has a program for one vector, and one for each kind of block that it has met, named by its `Vectors`.
    # Most blocks go to the kernels of its library instead.

    _differentiable = ("x",)
    _block_summary: KernelSummary | None = None
    """If it was tuned for blocks."""
    _may_have_better_order = True
    _reordering: Reordering
    """If it is another operator's matrix in a better order."""

    def __init__(
        self, task: SpmvTask, design: Design | None, device: Device, order: Order | None = None
    ) -> None:
        """With no design, the heuristic picks. Raises `Pruned` if the design does not suit the matrix."""
        matrix = task.matrix
        Operator.__init__(self, _signature_of(matrix), device)
        MatrixAlgebra.__init__(self, matrix.dtype, (matrix.rows, matrix.columns))
        BlockCalls.__init__(self)
        self._is_complex, self._nnz = matrix.dtype.kind == "c", matrix.nnz
        self._order, self._seed = order, task.seed
        self._max_padding = min(task.max_padding, MAX_PADDING)
        self._partner: Callable[[], SparseOperator | None] = lambda: None
        """Gives the transpose, once there is one."""
        self._wider: dict[str, SparseOperator] = {}
        """The same matrix in the dtypes that an x has called for."""
        self._reordered: Callable[[], SparseOperator | None] = lambda: None
        """Gives the same matrix in a better order, once a solver has asked for that."""
        self._changing = forks.reentrant_lock()
        # It counts updates. An array is an input of compiled code, where a number would be compiled in.
        self._version = np.zeros(1, np.int64)
        self._followers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Operators that are made from its values. Their `_values_changed` is called after an update."""
        self._mirrors: weakref.WeakSet[scattering.Mirror] = weakref.WeakSet()
        self._diagonal: scattering.Mirror | None = None
        """Once it has been asked for, so that Jacobi need not read the whole matrix back after an update."""
        self._adopt(
            task, *(heuristic_design(task) if design is None else (design, launches_for(task, design)))
        )

    def __call__(
        self, x: Any, out: Any = None, alpha: Any = 1.0, beta: Any = 0.0, *, values: Any = None
    ) -> Any:
        """Computes `alpha * A @ x + beta * out`. `op @ x` is the same with the defaults.

        Args:
            x: A vector, or a block of shape `(..., columns, k)` with a vector in each column.
            out: The array for the result.
            alpha, beta: The factors. With `beta=0`, what `out` held is ignored, NaNs included.
            values: Used in place of the matrix's own in this call, in the order of `tocsr().data`. They may
                have the leading axes of x.

        Returns:
            `out` if it is given, or else a new array of the same library as x.

        Example:
            op(x, out=y, alpha=-1, beta=1)  # y -= A @ x
        """
        if out is None and (type(beta) is not float or beta):
            _require_zero(beta, self._signature)
        if values is not None or getattr(x, "ndim", 1) > 1:
            if is_tracing() or needs_pytorch(x, values):
                return self._in_pytorch((x, out, alpha, beta, values))
            return self._multiply(x, out, alpha, beta, values)
        try:
            return self._call((x, out, alpha, beta))
        except WrongDType as error:
            return self._widened_call(x, out, alpha, beta, error)

    def _multiply(
        self, x: Any, out: Any, alpha: Any, beta: Any, values: Any = None, transposed: bool = False
    ) -> Any:
        """Any call, with no regard for gradients or autocast."""
        array, arguments = as_array(x, "x"), (x, out, alpha, beta)
        if values is not None:
            return self._multiply_with_values(array, arguments, as_array(values, "values"), transposed)
        chosen = self._product_operator(array, out, None) if len(array.shape) > 1 else None
        try:
            return (chosen or self)._call(arguments)
        except WrongDType as error:
            return self._widened_call(x, out, alpha, beta, error)

    @untraced
    def _widened_call(self, x: Any, out: Any, alpha: Any, beta: Any, error: WrongDType) -> Any:
        """Raises the error if it is not x whose dtype is amiss, or none will do."""
        array = as_array(x, "x")
        library, dtype = library_of(array), dtype_of(array.dtype)
        if library is None or dtype == dtype_of(self.dtype) or (wider := self._widened(dtype)) is None:
            raise error
        if dtype != dtype_of(wider.dtype):
            array = library.cast(array, dtype_of(wider.dtype))
        result = wider._multiply(array, out, alpha, beta)
        return returned_as(x, result) if out is None else result

    def bind(
        self, x: Any, out: Any = None, alpha: Any = 1.0, beta: Any = 0.0, *, values: Any = None
    ) -> CallSequence:
        if out is None:
            _require_zero(beta, self._signature)
        array, given = as_array(x, "x"), [] if values is None else [values]
        is_block = given or len(array.shape) > 1
        if is_block and (
            form := self._product_form(array, out, *[as_array(each, "values") for each in given])
        ):
            return self._block_operator(form, self).bind(x, out, alpha, beta, *given)
        return super().bind(x, out, alpha, beta)

    def _widened(self, of_x: DType) -> "SparseOperator | None":
        """The operator that computes in the dtype which SciPy would, if that is one of ours."""
        try:
            dtype = np.result_type(self.dtype, of_x.numpy or object)
        except TypeError:
            return None
        if dtype not in DTYPES or dtype == self.dtype:
            return self if dtype == self.dtype else None
        with self._changing:
            if dtype.name not in self._wider:
                self._wider[dtype.name] = self._derived(self._matrix.astype(dtype), None)
            return self._wider[dtype.name]

    def _in_better_order(self) -> "SparseOperator | None":
        """For a square matrix. It follows this one's values, and on a GPU lives only while it is in use."""
        with self._changing:
            if (other := self._reordered()) is not None or not self._may_have_better_order:
                return other
            if (found := reordering_of(self._held)) is None:
                self._may_have_better_order = False
                return None
            made = self._derived(found.applied(self._matrix), None)
            made._reordering = found
            self._reordered = (lambda: made) if self._device.reads_host_memory else weakref.ref(made)
            return made

    def _derived(self, matrix: Matrix, design: Design | None) -> "SparseOperator":
        task = self._task(matrix)
        if design is None:
            task.max_padding = self._max_padding
        made = SparseOperator(task, design, self._device)
        made._changing = self._changing
        return made

    def _specialize(self, shape: CallShape) -> Specialization:
        count, call = shape.sizes["k"], self._arguments()
        if count is None or count == 1:
            return Specialization(ONE_VECTOR, [call])
        vectors = vectors_for(count, self.dtype, self._device.info, shape.alignment) if count else None
        return Specialization(vectors, [[*call, count, first] for first in range(0, count, MAX_VECTORS)])

    def _on_buffers(self, x: Any, y: Any, count: int = 1) -> Dispatch:
        """`y = A x` for so many vectors at those handles, with no checks, for timing."""
        zero = self.dtype.type(0).item()
        numbers = [x, y, zero + 1, zero]
        chosen = self._product_operator(np.empty((0, count), self.dtype), None, None) or self
        return chosen._dispatch_for(CallShape((), (), numbers, {"k": count}, MAX_ALIGNMENT, self._device))

    def _build(self, key: Vectors) -> Program:
        return Program(self._signature, self._packed(key, self._matrix))

    def _load(self, key: Vectors, device: Device) -> Executable:
        task = self._task(self._matrix)
        return self._verified(task, launches_for(task, self._design, key), key, device)

    def _adopt(self, task: SpmvTask, design: Design, launches: list[Launch]) -> None:
        """Replaces every program.

        Those in other contexts of the device are made again when they are needed.
        """
        device = self._device
        programs = {ONE_VECTOR: self._verified(task, launches, ONE_VECTOR, device)}
        for vectors in self._own_programs().keys() - {ONE_VECTOR}:
            programs[vectors] = self._verified(task, launches_for(task, design, vectors), vectors, device)
        with self._lock:
            self._held, self._design = task.matrix, design
            self._read_values: Callable[[], Array] | None = None
            """Set while only the packed matrix has the latest values."""
            self._routes: dict[str, scattering.Route] = {}
            self._kernels = [launch.kernel for launch in launches]
            constants = scattering.constants_of(launches)
            self._flag_place = flag_place(design, constants)
            self._bytes_by_flag = [
                bytes_moved(task.matrix, design, constants, each) for each in (False, True)
            ]
            self._programs = {(vectors, device): each for vectors, each in programs.items()}
            self._forget_calls()
        for mirror in list(self._mirrors):
            device.synchronize()
            mirror.write(task.matrix.values)

    def _mirror(self, sources: Array) -> scattering.Mirror:
        """It gets all new values, for as long as the caller keeps it."""
        with self._changing:
            mirror = scattering.Mirror(sources, self.dtype, self._device)
            mirror.write(self._matrix.values)
            self._mirrors.add(mirror)
            for each in self._family():
                each._routes.clear()
            return mirror

    @property
    def _matrix(self) -> Matrix:
        """With its latest values, read back from the device if need be. `_held` may have older ones."""
        if (read := self._read_values) is not None:
            self._held = replace(self._held, values=read())
            self._read_values = None
        return self._held

    @property
    def _bytes(self) -> int:
        """What one product moves. On a GPU, new values may have changed which stored form it reads."""
        flag = np.zeros(1, np.int32)
        if self._flag_place is not None:
            launches = self._own_programs()[ONE_VECTOR].launches
            self._device.read(scattering.constants_of(launches)[self._flag_place], flag)
        return self._bytes_by_flag[bool(flag[0])]

    def _packed(self, vectors: Vectors, matrix: Matrix) -> list[Launch]:
        return launches_for(self._task(matrix), self._design, vectors)

    def _own_programs(self) -> dict[Any, Any]:
        return {vectors: each for (vectors, device), each in self._programs.items() if device is self._device}

    def _verified(
        self, task: SpmvTask, launches: list[Launch], vectors: Vectors, device: Device
    ) -> LoadedProgram:
        """Checked on the matrix's own values. It takes the memory of the program it replaces, if it can."""
        old = self._own_programs().get(vectors) if device is self._device else None
        loaded = old if old and old.reload(launches) else device.prepare(launches)
        self._verify(task, loaded, vectors)
        return loaded

    def _verify(self, task: SpmvTask, loaded: LoadedProgram, vectors: Vectors) -> None:
        count = vectors.columns
        if max(self.shape) * count > _CHECKED_NUMBERS:
            count = min(count, max(2, min(vectors.item, 4)))
        checks = reference.checks(task.planner.whole, self._seed, count)
        Verifier(loaded.device, checks).run(loaded, checks)

    def _task(self, matrix: Matrix) -> SpmvTask:
        """For a design that has already met the padding bound."""
        return SpmvTask(matrix, self._device.info, self._seed, float("inf"))

    def _in_pytorch(self, arguments: tuple[Any, ...]) -> Any:
        from tilewright.sparse.pytorch import call

        return call(self, *arguments)

    def _from_pytorch(self, arguments: tuple[Any, ...]) -> None:
        self._multiply(*arguments)

    @property
    def nnz(self) -> int:
        """Stored entries, after duplicates are added."""
        return self._nnz

    @property
    def design(self) -> Design:
        """The storage format and kernel that were chosen. `tune` takes it, or its text, as `design=`."""
        return self._design

    @property
    def source(self) -> str:
        """The C, CUDA or OpenCL of the product with one vector."""
        return source_of(self._kernels)

    def tocsr(self) -> Any:
        """A copy of the matrix, as SciPy's `csr_array`, with sorted rows and no duplicates."""
        return self._matrix.as_scipy(copy=True)

    def diagonal(self, k: int = 0) -> Any:
        """The k-th diagonal, as a NumPy array."""
        if k or not self.nnz:
            return self._matrix.as_scipy().diagonal(k)
        with self._changing:
            self._diagonal = self._diagonal or self._mirror(scattering.diagonal_sources(self._held))
            return self._diagonal.read()

    @property
    def T(self) -> "SparseOperator":
        """The transpose, made at first use with no search. New values for either reach both."""
        if is_tracing():
            from tilewright.sparse.pytorch import make_transpose

            make_transpose(index(self._key))
            return cast(SparseOperator, self._partner())
        with self._changing:
            if (other := self._partner()) is None:
                matrix = transposed(self._matrix)
                made = other = self._derived(
                    matrix, self._design if matrix.same_structure(self._matrix) else None
                )
                library = self._library
                if library.has_transpose:
                    made._library.learn_from(library.T)
                made._library.uses_store = library.uses_store
                # Weak one way, so that device memory goes as soon as the user drops the pair.
                self._partner, made._partner = (lambda: made), weakref.ref(self)
            return other

    def _transpose(self) -> "SparseOperator":
        return self.T

    def __reduce__(self) -> tuple[Any, ...]:
        """An operator and its transpose that are pickled together still share their values."""
        return (
            super().__reduce__()
            if (source := self._source_of_transpose()) is None
            else (getattr, (source, "T"))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy(self) if (source := self._source_of_transpose()) is None else deepcopy(source, memo).T

    def _source_of_transpose(self) -> "SparseOperator | None":
        return self._partner() if isinstance(self._partner, weakref.ref) else None

    def _saved(self) -> saving.Saved:
        matrix, order = self._matrix, self._order and self._order.format
        facts = {
            "shape": self.shape,
            **saving.device_facts(self._device),
            "design": self._design.line,
            "tuned_as_csr": order == "csr",
            "tuned_as_csc": order == "csc",
            "blocks": saved_choices(self._library),
        }
        arrays = {"indptr": matrix.indptr, "indices": matrix.indices, "values": matrix.values}
        return saving.Saved("sparse", facts, arrays, version=FORMAT_VERSION)

    def export(  # type: ignore[override]
        self, folder: str | os.PathLike[str], name: str = "spmv", *, vectors: int = 1, updatable: bool = False
    ) -> None:
        """Writes it as C or CUDA that needs no Python: `name`.h, sources, data, an example and a Makefile.

        Args:
            folder: Where the files go.
            name: What the C functions' names start with.
            vectors: How many vectors the exported call takes, as one block.
            updatable: Whether the library can be given new values too.

        Example:
            op.export("library", updatable=True)
        """
        count, device = exporting.vector_count(vectors), self._device
        export.check(folder, name, device.info)
        key = ONE_VECTOR if count == 1 else vectors_for(count, self.dtype, device.info)
        with self._changing:
            # This verifies a kernel for blocks that no call has used yet.
            self._loaded(key, device)
            task, design = self._task(self._matrix), self._design
        plain = task.plain_design(design) if updatable else design
        launches = launches_for(task, plain, key)
        if plain != design:
            self._verify(task, device.prepare(launches), key)
        pack = (lambda matrix: launches_for(self._task(matrix), plain, key)) if updatable else None
        export.write(folder, name, exporting.package(task, plain, launches, count, pack))

    def _summary(self) -> KernelSummary:
        return self._block_summary or summarize(
            self._matrix, self.design, self._kernels, self._bytes, self._device.info
        )

    def __repr__(self) -> str:
        return f"<tilewright sparse operator: {self._held}, on {self._device.info}>"


def _signature_of(matrix: Matrix) -> Signature:
    dtype = dtype_of(matrix.dtype)
    parameters = (
        ArrayParameter("x", dtype, (matrix.columns, "k")),
        ArrayParameter("out", dtype, (matrix.rows, "k"), Access.UPDATE, optional=True),
        ScalarParameter("alpha", dtype, 1.0),
        ScalarParameter("beta", dtype, 0.0),
    )
    return Signature(parameters, limits={"k": range(MAX_COLUMNS + 1)}, optional_axis="k")


def _require_zero(beta: Any, signature: Signature) -> None:
    parameter: Any = signature.parameters[3]
    if not is_tracing() and checked_number(parameter, beta) != 0:
        raise InputError("beta scales what `out` holds, and there is no `out`; pass one, or beta=0")
