"""The operator behind every preconditioner: a matrix, and a recipe that is applied to its present values."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer, Launch, Program
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.linalg import matrices
from tilewright.linalg.cycle import Cycle, Level
from tilewright.linalg.launches import Vectors, on_threads, side_by_side
from tilewright.linalg.reference import verify_elementwise, verify_smoothing
from tilewright.operators import saving
from tilewright.operators.binding import CallShape, WrongDType
from tilewright.operators.dispatch import Dispatch
from tilewright.operators.operator import Operator
from tilewright.runtime import affinity
from tilewright.runtime.arrays import as_array, library_of, returned_as
from tilewright.runtime.device import Device, Executable
from tilewright.sparse.intake import DTYPES, as_matrix
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.task import SpmvTask

FORMAT_VERSION = 1
KINDS = "jacobi", "block_jacobi", "chebyshev", "amg"
MAX_ORDER, MAX_LEVELS = 64, 32
# It leaves room for the sizes of the vectors.
_SINGLE_RANGE = 1e20
MAX_DENSE_ROWS = 1000
"""A coarsest level with more rows is only smoothed."""
_Base: Any = LinearOperator


@dataclass(frozen=True, eq=False)
class Recipe:
    kind: str
    order: int = 1
    """The size of the blocks, or the degree of the polynomial."""
    transfers: Sequence[tuple[Any, Any]] = ()
    """For each level of multigrid but the coarsest, its restriction and prolongation in CSR."""
    mixed_precision: bool = False
    """Whether the cycle runs in single precision, whatever the dtype."""


class Preconditioner(Operator, _Base):  # type: ignore[misc]
    """`M @ x` approximates the solution of `A @ y = x`. Made by `tilewright.linalg.jacobi` and its kin."""

    _noun = "the preconditioner"

    def __init__(
        self, source: Any, recipe: Recipe, device: Device, dtype: Any = None, coarse: Sequence[Any] = ()
    ) -> None:
        """`source` is a sparse operator, whose new values this follows, or a CSR array of its own.

        `coarse` are the matrices of the coarser levels for its present values, if they are known.
        """
        dtype, size = np.dtype(dtype or source.dtype), source.shape[0]
        parameters = (
            ArrayParameter("x", dtype_of(dtype), (size,)),
            ArrayParameter("out", dtype_of(dtype), (size,), Access.WRITE, optional=True),
        )
        Operator.__init__(self, Signature(parameters), device)
        _Base.__init__(self, dtype, (size, size))
        self._source, self._recipe = source, recipe
        self._variants: dict[tuple[Any, ...], Preconditioner] = {}
        self._transfers: list[SparseOperator] | None = None
        self._matrices: list[Any] = []
        """Of each level, if it takes products."""
        self._cycle: Cycle | None = None
        self._adjoint_made: Preconditioner | None = None
        self._version: object = None
        if isinstance(source, SparseOperator):
            source._followers.add(self)
        self._follow(coarse)

    def _follow(self, coarse: Sequence[Any] = ()) -> None:
        """Works out on the host all that depends on the values, if they are new."""
        version = self._source._version if isinstance(self._source, SparseOperator) else 0
        with self._lock:
            if version is self._version:
                return
            if self._is_diagonal:
                diagonal = self._source.diagonal().astype(self.dtype, copy=False)
                self._matrices, self._inverses = [], [matrices.inverse_of(diagonal, "jacobi")]
            elif self._recipe.kind == "block_jacobi":
                self._matrices, self._inverses = (
                    [],
                    [matrices.inverse_blocks(self._csr(), self._recipe.order)],
                )
            else:
                self._set_up_levels(coarse)
            self._programs, self._cycle, self._adjoint_made = {}, None, None
            self._version = version

    def _values_changed(self) -> None:
        self._forget_calls()

    def _set_up_levels(self, coarse: Sequence[Any]) -> None:
        transfers = self._recipe.transfers
        levels = [self._csr(), *(each.astype(self.dtype, copy=False) for each in coarse)]
        for restriction, prolongation in transfers[len(coarse) :]:
            levels.append(matrices.galerkin(restriction, levels[-1], prolongation))
        smoothed = levels[:-1] if transfers and levels[-1].shape[0] <= MAX_DENSE_ROWS else levels
        self._inverses = on_threads(lambda pair: self._inverse(*pair), enumerate(smoothed))
        self._matrices = levels

    def _inverse(self, depth: int, csr: Any) -> Array:
        """Of a level's diagonal."""
        diagonal = csr.diagonal()
        if depth:
            # Aggregation can leave a coarse unknown that nothing depends on.
            diagonal[diagonal == 0] = 1
        inverse = matrices.inverse_of(diagonal, self._recipe.kind)
        matrices.require_finite(csr.data)
        if self._cycle_dtype != self.dtype and np.any(abs(np.log(abs(inverse))) > np.log(_SINGLE_RANGE)):
            raise InputError(
                f"mixed_precision needs a diagonal between {1 / _SINGLE_RANGE:g} and {_SINGLE_RANGE:g}; "
                "scale the matrix, or leave the option out"
            )
        return inverse

    def _scaled_inverse(self, depth: int) -> Array:
        inverse = self._inverses[depth]
        return (inverse / matrices.spectral_bound(self._matrices[depth], inverse)).astype(self._cycle_dtype)

    @property
    def _cycle_dtype(self) -> np.dtype[Any]:
        single = np.complex64 if self.dtype.kind == "c" else np.float32
        return np.dtype(single if self._recipe.mixed_precision else self.dtype)

    def _csr(self) -> Any:
        source = self._source
        if isinstance(source, SparseOperator):
            source = source._matrix.as_scipy()
        return source.astype(self.dtype, copy=False)

    @property
    def _is_diagonal(self) -> bool:
        return self._recipe.kind == "jacobi"

    def _diagonal(self) -> Array:
        self._follow()
        return self._inverses[0]

    def _operators(self, csrs: Sequence[Any]) -> list[SparseOperator]:
        info, entries = self._device.info, sum(each.nnz for each in self._matrices)
        entries += sum(each.nnz for pair in self._recipe.transfers for each in pair)

        def made(csr: Any) -> SparseOperator:
            task = SpmvTask(as_matrix(csr, self._cycle_dtype), info)
            task.is_evicted = info.kind != "cpu" and entries * self.dtype.itemsize > info.cache_bytes
            return SparseOperator(task, None, self._device)

        return side_by_side(self._device, made, csrs)

    def _made_cycle(self) -> Cycle:
        """Its operators are packed and compiled only now, when it is clear which device is to run them."""
        source, recipe, count = self._source, self._recipe, len(self._inverses)
        is_ready = isinstance(source, SparseOperator) and (source.dtype, source.device) == (
            self._cycle_dtype,
            self.device,
        )
        wanted = self._matrices[is_ready:count]
        if count < len(self._matrices):
            dense = self._matrices[-1].toarray()
            rtol = len(dense) * np.finfo(self._cycle_dtype).eps
            wanted.append(
                sp.csr_array(np.linalg.pinv(dense.astype(np.result_type(dense, np.float64)), rtol=rtol))
            )
        transfers = [each for pair in recipe.transfers for each in pair] if self._transfers is None else []
        # The bounds on the eigenvalues take about as long as the operators.
        with ThreadPoolExecutor(initializer=affinity.unpin) as threads:
            inverses = threads.map(self._scaled_inverse, range(count))
            made = self._operators([*transfers, *wanted])
        self._transfers = self._transfers or made[: len(transfers)]
        own = [source, *made[len(transfers) :]] if is_ready else made[len(transfers) :]
        levels = [
            Level(own[depth], inverse, *self._transfers[2 * depth : 2 * depth + 2])
            for depth, inverse in enumerate(inverses)
        ]
        return Cycle(levels, recipe.order, self.dtype, own[count] if len(own) > count else None)

    def _launches(self, launches_of: Callable[[SparseOperator], Sequence[Launch]]) -> list[Launch]:
        self._follow()
        if not self._matrices:
            inverse, vectors = self._inverses[0], Vectors(self.shape[0], self.dtype, self._device.info)
            return [vectors.elementwise("solve_blocks", (*[inverse] * 4, 0.0, 0.0), SIZE=self._recipe.order)]
        with self._lock:
            self._cycle = self._cycle or self._made_cycle()
            return self._cycle.launches(self._device.info, launches_of)

    def _build(self, key: None) -> Program:
        return Program(self._signature, self._launches(lambda op: op._build(ONE_VECTOR).launches))

    def _load(self, key: None, device: Device) -> Executable:
        """It shares the packed matrices of its operators."""

        def launches_of(op: SparseOperator) -> Sequence[Launch]:
            program: Any = op._loaded(ONE_VECTOR, op._device if device.reads_host_memory else device)
            return program.launches  # type: ignore[no-any-return]

        launches = self._launches(launches_of)
        arrays = (arg for each in launches for arg in each.args if isinstance(arg, Buffer | np.ndarray))
        self._bytes = sum(each.nbytes for each in arrays)
        own = {each.kernel for each in launches if each.kernel.entry == "elementwise"}
        checks = [
            partial(verify_elementwise, each, self._cycle_dtype, self.dtype, self._device) for each in own
        ]
        fused = self._cycle.fused(device.info) if self._cycle else []
        checks += [partial(verify_smoothing, op, outer) for op, outer in fused]
        side_by_side(device, lambda check: check(), checks)
        return device.prepare(launches)

    def _dispatch_for(self, shape: CallShape) -> Dispatch:
        self._follow()
        return super()._dispatch_for(shape._replace(sizes={}))

    def _variant(self, dtype: np.dtype[Any], device: Device) -> "Preconditioner":
        """The same recipe for a solve in another dtype or on another device."""
        if (dtype, device.info) == (self.dtype, self._device.info):
            return self
        if (key := (dtype, device.info)) not in self._variants:
            self._follow()
            self._variants[key] = Preconditioner(
                self._source, self._recipe, device, dtype, self._matrices[1:]
            )
        return self._variants[key]

    def __call__(self, x: Any, out: Any = None) -> Any:
        """`M @ x`, into `out` if that is given for a vector."""
        if out is None and len(getattr(x, "shape", ())) == 2:
            return self._by_columns(x)
        return self._call((x, out))

    def __matmul__(self, x: Any) -> Any:
        """For a vector, or a block with a vector in each column. x is widened as SciPy widens it."""
        if isinstance(x, LinearOperator):
            return _Base.dot(self, x)
        if sp.issparse(x):
            raise InputError("x is sparse, and a preconditioner takes dense vectors; pass x.toarray()")
        try:
            return self(x)
        except WrongDType:
            array = as_array(x, "x")
            library, dtype = (
                library_of(array),
                np.result_type(self.dtype, dtype_of(array.dtype).numpy or object),
            )
            if library is None or dtype not in DTYPES:
                raise
            return returned_as(x, self._variant(dtype, self._device)(library.cast(array, dtype_of(dtype))))

    def _by_columns(self, given: Any) -> Any:
        block = np.asarray(given) if isinstance(given, np.ndarray) else given
        library = library_of(block)
        if library is None or block.shape[0] != self.shape[0]:
            raise InputError(
                f"x has shape {tuple(block.shape)}, and {self._noun} needs an array of {self.shape[0]} rows"
            )
        columns = [self @ block[:, k] for k in range(block.shape[1])]
        dtype = dtype_of(columns[0].dtype if columns else self.dtype)
        result = library.allocator(block, tuple(block.shape), dtype, False)(block)
        for k, column in enumerate(columns):
            library.assign(result[:, k], column)
        return result

    def matvec(self, x: Any) -> Any:
        """`M @ x`, as SciPy's and CuPy's solvers call it."""
        return self @ x

    matmat = _matvec = _matmat = matvec

    def _present_adjoint(self) -> "Preconditioner":
        """For the matrix's present values. SciPy's `H` comes here on every call, through `rmatvec`."""
        self._follow()
        if self._adjoint_made is None:
            if matrices.is_hermitian(csr := self._csr()) and not self._recipe.transfers:
                return self
            transfers = [(matrices.adjoint_of(p), matrices.adjoint_of(r)) for r, p in self._recipe.transfers]
            recipe = replace(self._recipe, transfers=transfers)
            self._adjoint_made = Preconditioner(matrices.adjoint_of(csr), recipe, self._device)
        return self._adjoint_made

    def rmatvec(self, x: Any) -> Any:
        """`M^H @ x`, as SciPy's `bicg` needs it."""
        return self._present_adjoint() @ x

    rmatmat = _rmatvec = _rmatmat = rmatvec

    def _saved(self) -> saving.Saved:
        facts, arrays = saved_recipe(self._recipe, self._csr())
        return saving.Saved(
            "preconditioner", facts | saving.device_facts(self._device), arrays, version=FORMAT_VERSION
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """One that is pickled along with its operator goes on following that."""
        if not isinstance(self._source, SparseOperator):
            return super().__reduce__()
        facts, arrays = saved_recipe(self._recipe)
        facts |= {"operator": self._source, "dtype": self.dtype.name, **saving.device_facts(self._device)}
        return saving.Saved("preconditioner", facts, arrays, version=FORMAT_VERSION).reduced()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        function, arguments = self.__reduce__()
        return function(*deepcopy(arguments, memo))

    def __repr__(self) -> str:
        return f"<tilewright {described(self._recipe)} of {self.shape[0]:,} rows, on {self.device}>"


def described(recipe: Recipe) -> str:
    details = {
        "block_jacobi": f"size={recipe.order}",
        "chebyshev": f"degree={recipe.order}",
        "amg": f"degree={recipe.order}, {len(recipe.transfers) + 1} levels",
    }
    if recipe.mixed_precision:
        details["amg"] += ", mixed precision"
    return f"{recipe.kind}({details[recipe.kind]})" if recipe.kind in details else recipe.kind


def saved_recipe(recipe: Recipe, *first: Any) -> tuple[dict[str, Any], dict[str, Array]]:
    """Facts and arrays. Any `first` matrices and then the transfers are stored end to end."""
    listed = [*first, *(each for pair in recipe.transfers for each in pair)]
    facts = {"kind": recipe.kind, "order": recipe.order, "shapes": [list(each.shape) for each in listed]}
    facts["mixed_precision"] = recipe.mixed_precision
    parts = ("indptr", "indices", "data") if listed else ()
    arrays = {f"listed_{part}": np.concatenate([getattr(each, part) for each in listed]) for part in parts}
    return facts, arrays
