from functools import partial

import numpy as np
import pytest
from fuzz.gemm import assert_gemm
from helpers.support import need_device, need_module

import tilewright as tw

TUNED = [(40, 32, 64), (8, 96, 16), (0, 8, 8), (24, 16, 0)]
OTHERS = [(1, 1, 1), (33, 0, 5), (7, 130, 19), (300, 3, 41), (5, 1, 9), (2, 9, 1)]


def tuned(device="cpu", **options):
    return tw.gemm.tune(*zip(*TUNED, strict=True), "grouped_matmul", device=device, budget=0, **options)


def matrices(sizes, orders="CC"):
    rng = np.random.default_rng(0)
    shapes = [(m, k) for m, _, k in sizes], [(k, n) for _, n, k in sizes]
    return [
        [rng.standard_normal(shape).astype(np.float16, order) for shape in each]
        for each, order in zip(shapes, orders, strict=False)
    ]


def assert_products(results, a, b):
    for c, x, y in zip(results, a, b, strict=True):
        assert_gemm(c, x, y)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("layouts", [("row", "column", "row"), ("column", "row", "column")])
def test_any_count_of_products_of_any_sizes_in_any_layout(device, layouts):
    mm = tuned(device, **{name: f"fp16:{layout}" for name, layout in zip("abc", layouts, strict=True)})
    assert mm([], []) == []
    for sizes in (TUNED, TUNED[:1], OTHERS):
        for orders in ("CFC", "FCF"):
            a, b = matrices(sizes, orders)
            assert_products(mm(a, b), a, b)
            out = [np.full((m, n), np.nan, np.float16, orders[2]) for m, n, _ in sizes]
            assert all(x is y for x, y in zip(mm(a, b, out=out), out, strict=True))
            assert_products(out, a, b)


@pytest.mark.parametrize(("library", "name"), [("torch", "cpu"), ("torch", "cuda"), ("cupy", "cuda")])
def test_a_later_matrix_may_differ_from_the_first_in_how_it_lies(library, name):
    mm, module = tuned(need_device(name), b="fp16:column"), need_module(library)
    there = partial(module.asarray, device=name) if library == "torch" else module.asarray
    a, b = matrices([(16, 16, 16)] * 3, "CF")
    shifted = there(np.append(np.float16(0), a[1]))[1:].reshape(16, 16)
    spaced = there(a[1].repeat(2, 1))[:, ::2]
    for second in (there(a[1]), shifted, spaced, there(a[1].T.copy()).T):
        left, right = [there(a[0]), second, there(a[2])], [there(each) for each in b]
        for out in (None, [there(np.zeros((16, 16), np.float16, order)) for order in "CFC"]):
            assert_products([np.array(c.tolist(), np.float16) for c in mm(left, right, out)], a, b)
    with pytest.raises(tw.InputError, match=r"a\[1\] is .*float32"):
        mm([left[0], there(a[1].astype(np.float32)), left[2]], right)


def test_pyopencl_arrays_are_multiplied_on_their_queue():
    mm = tuned(need_device("opencl"), b="fp16:column")
    import pyopencl as cl
    import pyopencl.array

    queue = cl.CommandQueue(cl.Context([mm._device.native]))
    a, b = matrices(TUNED, "CF")
    left, right = ([cl.array.to_device(queue, each) for each in some] for some in (a, b))
    out = mm(left, right)
    assert_products([c.get() for c in out], a, b)
    with pytest.raises(tw.InputError, match=r"out\[1\] overlaps out\[0\]"):
        mm(left[:1] * 2, right[:1] * 2, out[:1] * 2)


def test_without_lists_of_sizes_k_is_cut_among_the_groups():
    mm = tw.gemm.tune(8, 9, 10, "08_grouped_matmul", group_count=4, device="cpu", budget=0)
    assert mm._problem.products == ((8, 9, 2), (8, 9, 3), (8, 9, 2), (8, 9, 3))


def test_lists_of_sizes_go_with_any_way_of_naming_the_kind(tmp_path):
    (tmp_path / "space.py").write_text(
        "import tilewright as tw\ntw.gemm.register('grouped_matmul')(lambda: [((16, 16, 16), (16, 16, 16))])"
    )
    for naming in ({"kernels": "08_grouped"}, {"space": tmp_path / "space.py"}):
        mm = tw.gemm.tune([8, 16], 8, [4, 5], device="cpu", budget=0, **naming)
        assert mm._problem.products == ((8, 8, 4), (16, 8, 5))


def test_an_output_may_overlap_another_products_input():
    mm, (a, b) = tuned(), matrices([(4, 4, 4)] * 3)
    pool = np.stack([a[2], b[0], b[2]])
    left, right = [*a[:2], pool[0]], [*b[:2], pool.ravel()[31:47].reshape(4, 4)]
    before = [each.copy() for each in left], [each.copy() for each in right]
    assert_products(mm(left, right, list(pool)), *before)


def test_bad_lists_are_refused_and_nothing_is_written():
    mm, (a, b) = tuned(), matrices([(4, 4, 4)] * 3)
    out = list(np.zeros((3, 4, 4), np.float16))
    frozen = np.broadcast_to(out[2], (4, 4))
    for arguments, message in [
        ((np.array(a), b), "a must be a list"),
        ((a, b[:2]), "b has 2"),
        ((a, [*b[:2], b[2][:3]], out), r"b\[2\] has shape \(3, 4\), .* \(4, 4\) in this call"),
        (([*a[:2], a[2][0]], b, out), r"a\[2\] has shape \(4,\)"),
        (([*a[:2], a[2].view(np.int16)], b, out), r"a\[2\] is int16"),
        (([*a[:2], np.ma.array(a[2])], b, out), "masked"),
        ((a, b, [*out[:2], out[2][:3]]), r"out\[2\] has shape \(3, 4\)"),
        ((a, b, [*out[:2], frozen]), r"out\[2\] is read-only"),
        ((a, b, [*out[:2], out[0]]), r"out\[2\] overlaps out\[0\]"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            mm(*arguments)
    assert not np.any(out)
    assert_products(mm([a[0]] * 3, [a[0]] * 3, out), [a[0]] * 3, [a[0]] * 3)
