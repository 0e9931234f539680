"""A sparse operator as a package to export."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Launch
from tilewright.operators.export.package import Example, ExampleCall, Package, Routine
from tilewright.sparse import reference, scattering
from tilewright.sparse.graph.design import Design
from tilewright.sparse.problem import Matrix
from tilewright.sparse.task import SpmvTask
from tilewright.sparse.vectors import MAX_VECTORS
from tilewright.tuning.verify import Output

ALIGNED = 16
"""What an exported product with a block asks of addresses on a GPU."""


def vector_count(vectors: object) -> int:
    if isinstance(vectors, bool) or not isinstance(vectors, Integral) or int(vectors) < 1:
        raise InputError(f"vectors must be a whole number, 1 or more, not {vectors!r}")
    return int(vectors)


def package(
    task: SpmvTask,
    design: Design,
    launches: Sequence[Launch],
    vectors: int,
    pack: Callable[[Matrix], Sequence[Launch]] | None = None,
) -> Package:
    """With `pack`, which gives those launches for any values, the library can take new ones."""
    matrix, block = task.matrix, vectors > 1
    real, is_complex = np.dtype(matrix.dtype.char.lower()), matrix.dtype.kind == "c"
    on_gpu = ALIGNED if block else matrix.dtype.itemsize
    facts = {
        "matrix": matrix,
        "real": real,
        "complex": is_complex,
        "vectors": vectors,
        "most_vectors": MAX_VECTORS,
        "alignment": real.itemsize if task.device.kind == "cpu" else on_gpu,
    }
    signature = "PP" + real.char * (4 if is_complex else 2) + "ii" * block
    routine = Routine(f"the kernel for blocks of {vectors}" if block else design.line, signature, launches)
    title = f"a sparse matrix ({matrix}) times {f'{vectors} vectors' if block else 'a vector'}"
    routines = [routine]
    if pack:
        if not 0 < matrix.nnz <= scattering.MAX_ENTRIES:
            raise InputError(f"an updatable export needs from 1 to {scattering.MAX_ENTRIES:,} entries")
        probe = replace(matrix, values=scattering.probe_values(matrix.nnz, matrix.dtype))
        maps = scattering.maps_of(launches, pack, probe)
        routines.append(Routine("new values", "P", scattering.launches_of(*maps, matrix.dtype, task.device)))
    return Package(title, task.device, "linear", facts, routines, _example(task, vectors))


def _example(task: SpmvTask, vectors: int) -> Example:
    """The checks that the operator itself passed, which share x and what is expected."""
    calls = []
    for x, y, *numbers in reference.checks(task.planner.whole, task.seed, vectors):
        assert isinstance(x, np.ndarray)
        assert isinstance(y, Output)
        with np.errstate(over="ignore"):
            initial = y.initial.astype(y.dtype) if isinstance(y.initial, np.ndarray) else None
        factors = tuple(number for number in numbers if isinstance(number, float))
        calls.append(ExampleCall(factors, y.size, y.scale, initial))
        example = Example({"x": x}, [("y", y.dtype, y.size)], calls, y.expected, y.bound)
    return example
