"""What the operator for a dense product takes."""

from tilewright.core.dtypes import BY_SHORT_NAME, dtype_of
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.gemm.operand import FLOATS, Operand, Shape
from tilewright.gemm.problem import Form, Problem
from tilewright.runtime.device import DeviceInfo

ALIGNED = 16
"""What the CUDA kernels' widest loads and stores ask of an address."""
VECTOR_NAMES = {Form.GELU: ("bias",), Form.SCALED: ("scale", "per_token_scale"), Form.SLICED: ("group_ends",)}
"""Of the kernels' `first` and `second`."""


def signature_of(problem: Problem, least_m: int | None, device: DeviceInfo) -> Signature:
    """a, b, any vectors, and out. With `least_m`, a call gives m."""
    m: int | str = problem.m if least_m is None else "m"
    groups = (problem.groups,) if problem.form == Form.SLICED else ()
    a, b, c = problem.shapes
    lengths = (problem.groups,) if problem.grouped else (problem.n, m)
    types = ("int32", "int64") if problem.grouped else FLOATS
    first, *others = (BY_SHORT_NAME[name] for name in types)
    vectors = [
        ArrayParameter(name, first, (length,), optional=not problem.grouped, other_dtypes=tuple(others))
        for name, length in zip(VECTOR_NAMES.get(problem.form, ()), lengths, strict=False)
    ]
    parameters = (
        matrix_parameter("a", problem.a, (m, a[1]), device),
        matrix_parameter("b", problem.b, (*groups, *b), device),
        *vectors,
        matrix_parameter("out", problem.c, (m, c[1]), device, Access.WRITE),
    )
    return Signature(parameters, limits={} if least_m is None else {"m": range(least_m, problem.m + 1)})


def matrix_parameter(
    name: str,
    operand: Operand,
    shape: tuple[int | str, ...],
    device: DeviceInfo,
    access: Access = Access.READ,
) -> ArrayParameter:
    packed_by = ""
    if operand.blocked:
        sizes: Shape = int(shape[-2]), int(shape[-1])
        shape = (*shape[:-2], *operand.storage(sizes).shape)
        packed_by = f"tilewright.gemm.pack(matrix, {str(operand).partition(':')[2]!r})"
    return ArrayParameter(
        name,
        dtype_of(operand.numpy),
        shape,
        access,
        optional=access is Access.WRITE,
        transposed=not operand.blocked and not operand.by_row,
        alignment=ALIGNED if device.kind == "cuda" else 1,
        packed_by=packed_by,
    )
