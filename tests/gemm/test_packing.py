import numpy as np
import pytest
from fuzz.gemm import BLOCKED, assert_gemm
from helpers.support import need_module
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw

ORDERS = {"padding_row_major": "zZ", "padding_column_major": "nN"}


def by_the_definition(matrix, layout, block):
    inside, between = ORDERS.get(layout, layout)
    c = 32 // matrix.itemsize
    h, w = block or ((16, c) if inside == "z" else (c, 16))
    padded = np.pad(matrix, [(0, -matrix.shape[0] % h), (0, -matrix.shape[1] % w)])
    corners = [(i, j) for i in range(0, len(padded), h) for j in range(0, padded.shape[1], w)]
    corners.sort(key=lambda corner: corner if between == "Z" else corner[::-1])
    return np.concatenate(
        [padded[i : i + h, j : j + w].ravel("C" if inside == "z" else "F") for i, j in corners]
    )


@settings(max_examples=150)
@given(
    layout=st.sampled_from(BLOCKED),
    dtype=st.sampled_from(["u1", "i1", "f2", "f4", "i4"]),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    block=st.tuples(st.integers(1, 20), st.integers(1, 20)),
)
def test_a_packed_matrix_is_as_its_layout_is_defined_and_comes_back(layout, dtype, shape, block):
    matrix = np.random.default_rng(0).integers(1, 128, shape).astype(dtype)
    block = block if layout in ORDERS else None
    packed = tw.gemm.pack(matrix, layout, block)
    assert np.array_equal(packed.ravel(), by_the_definition(matrix, layout, block))
    for each in (packed, packed.ravel()):
        assert np.array_equal(tw.gemm.unpack(each, layout, shape, block), matrix)


def test_a_stack_of_tensors_is_packed_matrix_by_matrix():
    torch = need_module("torch")
    stack = torch.arange(3 * 20 * 37, dtype=torch.float32).view(3, 20, 37)
    packed = tw.gemm.pack(stack, "padding_column_major:8x4")
    for matrix, blocks in zip(stack.numpy(), packed.numpy(), strict=True):
        assert np.array_equal(blocks.ravel(), by_the_definition(matrix, "padding_column_major", (8, 4)))
    assert torch.equal(tw.gemm.unpack(packed, "padding_column_major", (20, 37), (8, 4)), stack)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.gemm.pack(x[0], "zN"), "two axes"),
        (lambda x: tw.gemm.pack([[1], [2, 3]], "zN"), "cannot be used"),
        (lambda x: tw.gemm.pack(x, "NZ"), "could be zN or nZ"),
        (lambda x: tw.gemm.pack(x, "diagonal"), "zN, nZ, zZ, nN"),
        (lambda x: tw.gemm.pack(x, "zN", (4, 4)), "its own block"),
        (lambda x: tw.gemm.pack(x, "padding_row_major", (0, 4)), "whole number"),
        (lambda x: tw.gemm.pack(x.astype(np.float64), "zN"), "unknown dtype"),
        (lambda x: tw.gemm.unpack(tw.gemm.pack(x, "zN"), "zN", (40, 4)), "the packed matrix has shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.InputError, match=message):
        call(np.ones((4, 4), np.float16))


def test_packed_weights_are_read_where_they_lie_and_a_result_can_be_packed(device):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((21, 48), (48, 35)))
    operands = {"b": "fp16:nZ", "c": "fp32:padding_row_major", "block": (8, 16)}
    mm = tw.gemm.tune(21, 35, 48, **operands, device=device, budget=0)
    assert "padding_b_only" not in mm.description
    assert "padding_ab" not in mm.description
    packed = tw.gemm.pack(b, "nZ")
    for weights in (packed, packed.ravel()):
        assert_gemm(tw.gemm.unpack(mm(a, weights), "padding_row_major", (21, 35), (8, 16)), a, b)
    with pytest.raises(tw.InputError, match=r"gemm\.pack\(matrix, 'nZ'\)"):
        mm(a, b)
