import numpy as np
import pytest

from tilewright.ir.expr import Buffer, Load, binary, const
from tilewright.ir.interpreter import interpret
from tilewright.ir.stmt import Allocate, Store, loop, seq, store

A, B = (Buffer(name, "int32", (const(3),)) for name in "AB")


def test_a_store_of_several_values_reads_them_all_first():
    a, b = np.int32([1, 2, 3]), np.int32([4, 5, 6])
    swap = loop(
        "i", 3, "serial", lambda i: Store((Load(A, (i,)), Load(B, (i,))), (Load(B, (i,)), Load(A, (i,))))
    )
    interpret(swap, {A: a, B: b}, {})
    assert (a.tolist(), b.tolist()) == ([4, 5, 6], [1, 2, 3])


@pytest.mark.parametrize("shift", [-1, 1])
def test_an_index_outside_the_shape_is_caught(shift):
    body = loop("i", 3, "serial", lambda i: store(Load(B, (i,)), Load(A, (binary("+", i, shift),))))
    with pytest.raises(IndexError, match="outside"):
        interpret(body, {A: np.zeros(3, np.int32), B: np.zeros(3, np.int32)}, {})


def test_memory_that_was_never_set_is_caught():
    body = seq(Allocate(A), store(Load(B, (const(0),)), Load(A, (const(1),))))
    with pytest.raises(LookupError, match="before it is set"):
        interpret(body, {B: np.zeros(3, np.int32)}, {})
