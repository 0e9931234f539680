"""Four schedules: a matrix product for the CPU and one for a GPU, a vector sum, and row sums.

    python examples/schedules.py [llvm | cuda | opencl]

Each function returns a schedule and its arguments. `benchmarks/schedules.py` times them.
"""

import sys

import numpy as np

import tilewright as tw
from tilewright import te


def cpu_gemm(n, block=32, unrolled=4):
    """The classic: blocked, with B packed, each block summed in a cache, vectorized and parallel."""
    A, B = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
    packed = te.compute((n // block, n, block), lambda x, k, z: B[k, x * block + z], name="packed")
    k = te.reduce_axis((0, n), "k")
    C = te.compute((n, n), lambda i, j: te.sum(A[i, k] * packed[j // block, k, j % block], axis=k), name="C")

    s = te.create_schedule(C.op)
    CC = s.cache_write(C, "global")
    io, jo, _, _ = s[C].tile(*C.op.axis, block, block)
    s[C].parallel(io)
    s[CC].compute_at(s[C], jo)
    ic, jc = s[CC].op.axis
    ko, ki = s[CC].split(k, factor=unrolled)
    s[CC].reorder(ko, ic, ki, jc)
    s[CC].unroll(ki)
    s[CC].vectorize(jc)
    s[packed].vectorize(packed.op.axis[2])
    s[packed].parallel(packed.op.axis[0])
    return s, [A, B, C]


def gpu_gemm(n, strips=(2, 4), threads=(16, 8), depth=16):
    """Each thread sums `strips` squares of 4 x 4 in registers, from double-buffered shared tiles."""
    A, B = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
    # Transposed on its way into shared memory, so that a thread's rows are one vector there.
    AS = te.compute((n, n), lambda k, i: A[i, k], name="A.shared")
    k = te.reduce_axis((0, n), "k")
    C = te.compute((n, n), lambda i, j: te.sum(AS[k, i] * B[k, j], axis=k), name="C")

    s = te.create_schedule(C.op)
    s[AS].set_scope("shared")
    BS = s.cache_read(B, "shared", [C])
    AL, BL = s.cache_read(AS, "local", [C]), s.cache_read(BS, "local", [C])
    CL = s.cache_write(C, "local")

    loops = []
    for axis, letter, virtual, real in zip(C.op.axis, "yx", strips, threads, strict=True):
        rest, element = s[C].split(axis, factor=4)
        rest, thread = s[C].split(rest, factor=real)
        block, strip = s[C].split(rest, factor=virtual)
        s[C].bind(block, te.thread_axis(f"blockIdx.{letter}"))
        s[C].bind(strip, te.thread_axis("vthread"))
        s[C].bind(thread, te.thread_axis(f"threadIdx.{letter}"))
        loops.append((block, strip, thread, element))
    s[C].reorder(*[loop for pair in zip(*loops, strict=True) for loop in pair])
    s[C].vectorize(element)

    s[CL].compute_at(s[C], thread)
    ko, ki = s[CL].split(k, factor=depth)
    s[CL].reorder(ko, ki, *s[CL].op.axis)
    s[CL].unroll(ki)
    for tile, registers, order in (AS, AL, -1), (BS, BL, 1):
        s[registers].compute_at(s[CL], ki)
        s[registers].vectorize(s[registers].op.axis[1])
        s[tile].compute_at(s[CL], ko)
        s[tile].double_buffer()
        # Neighbouring threads fetch neighbouring vectors of global memory.
        rows, columns = s[tile].op.axis[::order]
        s[tile].reorder(rows, columns)
        rest, vector = s[tile].split(s[tile].fuse(rows, columns), factor=4)
        rest, x = s[tile].split(rest, factor=threads[1])
        _, y = s[tile].split(rest, factor=threads[0])
        s[tile].bind(x, te.thread_axis("threadIdx.x"))
        s[tile].bind(y, te.thread_axis("threadIdx.y"))
        s[tile].vectorize(vector)
    s[AS].storage_align(AS.op.axis[0], 32, 4)
    return s, [A, B, C]


def gpu_add():
    """For any length: a vector of 16 bytes a thread."""
    n = te.var("n")
    A, B = te.placeholder(n, name="A"), te.placeholder(n, name="B")
    C = te.compute(n, lambda i: A[i] + B[i], name="C")

    s = te.create_schedule(C.op)
    rest, vector = s[C].split(C.op.axis[0], factor=4)
    block, thread = s[C].split(rest, factor=256)
    s[C].bind(block, te.thread_axis("blockIdx.x"))
    s[C].bind(thread, te.thread_axis("threadIdx.x"))
    s[C].vectorize(vector)
    return s, [A, B, C]


def gpu_row_sums(threads=256):
    """For any shape: a block a row. Each thread sums a vector, then its lanes; then threads combine."""
    n, m = te.var("n"), te.var("m")
    A = te.placeholder((n, m), name="A")
    k = te.reduce_axis((0, m), "k")
    B = te.compute(n, lambda i: te.sum(A[i, k], axis=k), name="B")

    s = te.create_schedule(B.op)
    lanes = s.rfactor(B, s[B].split(k, factor=4 * threads)[1], factor_axis=1)
    thread, _ = s[B].split(s[B].op.reduce_axis[0], factor=4)
    s[B].bind(s[B].op.axis[0], te.thread_axis("blockIdx.x"))
    s[B].bind(thread, te.thread_axis("threadIdx.x"))
    s[lanes].compute_at(s[B], thread)
    s[lanes].reorder(*lanes.op.reduce_axis, lanes.op.axis[1])
    s[lanes].vectorize(lanes.op.axis[1])
    return s, [A, B]


def main(target):
    a, b = np.random.default_rng(0).random((2, 256, 256), np.float32)
    cases = [("product", cpu_gemm(256), [a, b], a @ b)]
    if target != "llvm":
        cases = [
            ("product", gpu_gemm(256), [a, b], a @ b),
            ("sum", gpu_add(), [a[0, :250], b[0, :250]], a[0, :250] + b[0, :250]),
            ("row sums", gpu_row_sums(), [a], a.sum(1)),
        ]
    for name, (s, args), inputs, expected in cases:
        function, result = tw.build(s, args, target), np.empty_like(expected)
        seconds = function.time_evaluator()(*inputs, result).mean
        np.testing.assert_allclose(result, expected, rtol=1e-5)
        print(f"{name}: right, in {seconds * 1e6:.1f} us")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "llvm")
