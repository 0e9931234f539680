"""What the operator for a dense product takes."""

from tilewright.core.dtypes import BY_SHORT_NAME, DTYPES, dtype_of
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.gemm.operand import FLOATS, Operand, Shape
from tilewright.gemm.problem import Problem, Scheduler
from tilewright.runtime.device import DeviceInfo

ALIGNED = 16
"""What the CUDA kernels' widest loads and stores ask of an address."""


def signature_of(problem: Problem, least_m: int | None, device: DeviceInfo) -> Signature:
    """a, b, any `group_ends`, the extras, and out. With `least_m`, a call gives m."""
    m: int | str = problem.m if least_m is None else "m"
    groups = (problem.groups,) if problem.scheduler in (Scheduler.SLICED, Scheduler.BATCHED) else ()
    batch = groups if problem.scheduler == Scheduler.BATCHED else ()
    a, b, c = problem.shapes
    of_b = matrix_parameter("b", problem.b, (*groups, *b), device)
    if weights := problem.weights:
        packed_by = f"tilewright.gemm.quantize, for {weights.operand} and {weights.dtype},"
        shape = *groups, *weights.shape(b)
        of_b = ArrayParameter(
            "b", DTYPES["uint8"], shape, alignment=max(of_b.alignment, 4), packed_by=packed_by
        )
    ends = ArrayParameter("group_ends", DTYPES["int32"], groups, other_dtypes=(DTYPES["int64"],))
    first, *others = (BY_SHORT_NAME[name] for name in FLOATS)
    extras = (
        ArrayParameter(
            extra.name,
            first,
            problem.shape_of(extra, m),
            optional=extra.absent is not None,
            other_dtypes=tuple(others),
        )
        for extra in problem.extras
    )
    parameters = (
        matrix_parameter("a", problem.given[0], (*batch, m, a[1]), device),
        of_b,
        *([ends] if problem.scheduler == Scheduler.SLICED else []),
        *extras,
        matrix_parameter("out", problem.c, (*batch, m, c[1]), device, Access.WRITE),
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
