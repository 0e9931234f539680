import ctypes

import numpy as np
import pytest
from helpers.support import H100

from tilewright.gemm import reference
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.engines.engine import KERNELS
from tilewright.gemm.operand import Operand
from tilewright.gemm.problem import Problem
from tilewright.gemm.task import copies_to_rotate
from tilewright.runtime.cpu import load_library
from tilewright.runtime.sources import read_source
from tilewright.tuning.verify import WrongResult


def judged(problem, multiply):
    """The largest share of a bound in both checks."""
    worst = 0
    for call in reference.checks(problem, 0):
        a, b = (x if operand.by_row else x.T for x, operand in zip(call[:2], problem.operands, strict=False))
        c = multiply(a.astype(np.float32), b.astype(np.float32)).astype(problem.c.numpy)
        worst = max(worst, call.c.compare(c.ravel("C" if problem.c.by_row else "F")))
    return worst


def problem_of(m, n, k, dtype, layout="row"):
    return Problem(m, n, k, *(Operand(dtype, each) for each in (layout, "column", layout)))


def spoiled(value):
    def multiply(a, b):
        c = a @ b
        c[-1, -2] = value(c[-1, -2])
        return c

    return multiply


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("layout", ["row", "column"])
def test_the_checks_pass_numpy_and_catch_each_kind_of_fault(dtype, layout):
    problem = problem_of(300, 270, 90, dtype, layout)
    assert 0 < judged(problem, np.matmul) <= 1
    for fault in (
        spoiled(lambda right: np.nan),
        spoiled(lambda right: np.inf),
        spoiled(lambda right: right * 1.02 + 0.01),
        lambda a, b: np.roll(a @ b, 251, 0),
        lambda a, b: a[:, :-1] @ b[:-1],
    ):
        with pytest.raises(WrongResult, match="should be"):
            judged(problem, fault)


def finished(problem, call):
    """C by NumPy, from a call's arguments."""
    a, b = call.a.astype(np.float64), call.b.astype(np.float64)
    if Kind.of(problem) == Kind.LISTED:
        c = np.zeros(call.c.size)
        for *offsets, m, n, k in call.table.tolist():
            left, right, result = (each[at // 2 :] for each, at in zip((a, b, c), offsets, strict=True))
            result[: m * n] = (left[: m * k].reshape(m, k) @ right[: k * n].reshape(k, n)).ravel()
    elif Kind.of(problem) == Kind.SLICED:
        c = np.zeros(problem.shapes[2])
        for matrix, start, end in zip(b, [0, *call.table], call.table, strict=False):
            c[start:end] = a[start:end] @ matrix
    elif Kind.of(problem) == Kind.SCALED:
        c = a @ b * call.extras[0] * call.extras[1][:, None]
    else:
        x = a @ b + call.extras[0]
        c = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return c.astype(np.float16).ravel()


@pytest.mark.parametrize(
    ("kind", "faults"),
    [
        (Kind.GELU, {"extras": lambda bias: np.roll(bias, 1)}),
        (Kind.SCALED, {"extras": lambda scales: (np.roll(scales[0], 1), scales[1])}),
        (Kind.SCALED, {"extras": lambda scales: (scales[0], scales[1] * 1.01)}),
        (Kind.SLICED, {"table": lambda ends: ends - [0, 1, 0, 0], "b": lambda b: b[[1, 0, 2, 3]]}),
        (Kind.LISTED, {"table": lambda table: np.c_[table[:, :1], table[::-1, 1], table[:, 2:]]}),
    ],
)
def test_the_checks_catch_a_wrong_bias_scale_or_group(kind, faults):
    inputs, groups = (
        Operand("int8" if kind == Kind.SCALED else "fp16", "row"),
        4 if kind in (Kind.SLICED, Kind.LISTED) else 1,
    )
    problem = kind.problem((60, 50, 96), (inputs, inputs, Operand("fp16", "row")), groups)
    call = reference.checks(problem, 0)[0]
    assert 0 < call.c.compare(finished(problem, call)) <= 1
    for name, fault in faults.items():
        with pytest.raises(WrongResult):
            call.c.compare(finished(problem, call._replace(**{name: fault(getattr(call, name))})))


def test_timed_calls_go_round_enough_copies_to_leave_the_cache_and_no_more():
    for sizes in [(256, 512, 1024), (1, 6144, 4096), (8192, 8192, 8192)]:
        problem = problem_of(*sizes, "fp16")
        assert (copies_to_rotate(problem, H100) - 1) * sum(problem.nbytes[:2]) >= 2 * H100.cache_bytes
    assert copies_to_rotate(problem_of(40_000, 40_000, 8, "fp16"), H100) == 2


def test_one_lost_term_in_half_a_million_is_caught():
    with pytest.raises(WrongResult):
        judged(problem_of(9, 9, 500_000, "fp16"), lambda a, b: a[:, 1:] @ b[1:])


def test_inputs_rounded_to_ten_bits_are_not_float32():
    with pytest.raises(WrongResult):
        judged(problem_of(30, 30, 4096, "fp32"), lambda a, b: a.astype(np.float16).astype(np.float32) @ b)


@pytest.mark.parametrize(("rows", "columns", "band"), [(7, 4, 3), (1, 5, 2), (6, 1, 4), (3, 3, 9), (4, 2, 1)])
def test_a_swizzle_goes_down_each_column_of_a_band_and_back_in_odd_bands(rows, columns, band):
    swizzled = load_library(read_source(KERNELS / "swizzle.h"), ["-DINLINE="]).swizzled

    def order(*arguments):
        row, column = ctypes.c_int(), ctypes.c_int()
        for index in range(rows * columns):
            swizzled(index, *arguments, ctypes.byref(row), ctypes.byref(column))
            yield row.value, column.value

    expected = [
        (row, column)
        for first in range(0, rows, band)
        for column in range(columns)[:: -1 if first // band % 2 else 1]
        for row in range(first, min(first + band, rows))
    ]
    assert list(order(rows, columns, band, 0)) == expected
    assert [pair[::-1] for pair in order(columns, rows, band, 1)] == expected
