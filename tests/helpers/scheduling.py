"""What the tests of schedules share."""

import numpy as np

import tilewright as tw
from tilewright import te

BX, TX, TY = map(te.thread_axis, ["blockIdx.x", "threadIdx.x", "threadIdx.y"])


def whole_numbers(*shape, dtype="float32", seed=0):
    """Sums of these are exact in any order."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def spread(s, tensor, device):
    """On a GPU, gives each element a thread. Returns the innermost spatial loop."""
    fused = s[tensor].fuse(*s[tensor].op.axis)
    if device == "cpu":
        return fused
    block, thread = s[tensor].split(fused, 32)
    s[tensor].bind(block, BX)
    s[tensor].bind(thread, TX)
    return thread


def run(s, args, device, *inputs, shapes=None):
    """Builds and calls with poisoned outputs, which follow the inputs. Returns those."""
    tensors = args[len(inputs) :]
    shapes = shapes or [tuple(map(int, tensor.shape)) for tensor in tensors]
    outputs = [np.full(shape, 99, tensor.dtype) for shape, tensor in zip(shapes, tensors, strict=True)]
    tw.build(s, args, device)(*inputs, *outputs)
    return outputs[0] if len(outputs) == 1 else outputs


def elementwise(body, device, *arrays):
    """`body` of the arrays' elements, compiled. It may return several values."""
    inputs = [te.placeholder(array.shape, array.dtype) for array in arrays]
    results = te.compute(arrays[0].shape, lambda *i: body(*[each(*i) for each in inputs]))
    results = list(results) if isinstance(results, tuple) else [results]
    s = te.create_schedule(results[0].op)
    spread(s, results[0], device)
    return run(s, inputs + results, device, *arrays)


def row_reduction(rows, columns, reducer=te.sum):
    A = te.placeholder((rows, columns), name="A")
    k = te.reduce_axis((0, columns), "k")
    B = te.compute(rows, lambda i: reducer(A[i, k], axis=k), name="B")
    return te.create_schedule(B.op), A, B


def two_stages(*shape):
    """C = (A + 1) * 2, by way of B."""
    A = te.placeholder(shape, name="A")
    B = te.compute(shape, lambda *i: A(*i) + 1, name="B", varargs_names="ij")
    C = te.compute(shape, lambda *i: B(*i) * 2, name="C", varargs_names="ij")
    return te.create_schedule(C.op), A, B, C
