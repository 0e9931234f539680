"""What a tuned kernel holds its calls to, and what it needs once saved."""

import copy
import pickle

import numpy as np
import pytest
from helpers.support import need_device

import tilewright as tw

X = np.arange(1, 9, dtype=np.float32)


def tuned(source, args, expected=None, **options):
    source = source if isinstance(source, tw.SourceKernel) else tw.SourceKernel(source, "k")
    return tw.tune(source, {}, args, expected, budget=0, **options).kernel


def test_a_kernel_with_no_size_takes_only_the_tuned_size():
    kernel = tuned("void k(float *y) { for (int i = 0; i < 8; i++) y[i] = 1; }", [0 * X], {0: X**0})
    kernel(room := np.zeros((2, 4), np.float32))
    assert room.all()
    room = np.zeros(12, np.float32)
    for y in room[:4], room:
        with pytest.raises(tw.InputError, match=r"verified on \(8,\)"):
            kernel(y)
    assert not room.any()


def test_a_smaller_array_needs_another_size_each_time():
    kernel = tuned("void k(float *y, int n) { while (n--) y[n] = 1; }", [0 * X, 8], {0: X**0})
    room = np.zeros(12, np.float32)
    for n in 4, 3, 4:
        kernel(room[:4], n)
    with pytest.raises(tw.InputError, match="these same integers"):
        kernel(room[:4], 8)
    assert room.tolist() == [1] * 4 + [0] * 8
    kernel(room, 12)
    assert room.all()


def test_inputs_that_are_not_const_may_repeat_and_may_be_the_output():
    source = "void k(float *y, float *a, float *b) { for (int i = 0; i < 8; i++) y[i] = a[7 - i] + b[i]; }"
    args = [0 * X, X.copy(), X.copy()]
    kernel, x = tuned(source, args, {0: X * 0 + 9}), X.copy()
    kernel(y := 0 * X, x, x)
    kernel(x, x, x)
    assert y.tolist() == x.tolist() == [9] * 8
    # With nothing expected, any of the three may be an output.
    tuned(source, args)(x := X.copy(), x, x)
    assert x.tolist() == [9] * 8


def test_a_work_array_may_overlap_an_input_and_two_outputs_may_not():
    source = """void k(float *y, float *work, const float *x) {
        for (int i = 0; i < 8; i++) work[i] = x[7 - i];
        for (int i = 0; i < 8; i++) y[i] = 2 * work[i];
    }"""
    args = [0 * X, 0 * X, X]
    kernel = tuned(source, args, {0: 2 * X[::-1]})
    for work in 0 * X, 0 * X, None:
        kernel(y := 0 * X, (x := X.copy()) if work is None else work, x if work is None else X.copy())
        assert y.tolist() == (2 * X[::-1]).tolist()
    with pytest.raises(tw.InputError, match="may write both"):
        tuned(source, args)(y := 0 * X, y, X)


def test_an_export_makes_up_no_integers(tmp_path):
    divisors = np.ones(8, np.int32)
    kernel = tuned("void k(float *y, const int *d) { y[0] = 7 / d[0]; }", [X[:1], divisors], {0: [7]})
    with pytest.raises(tw.InputError, match=r"pass args="):
        kernel.export(tmp_path)
    kernel.export(tmp_path, args=[X[:1], divisors])
    assert (tmp_path / "kernel.h").read_text().count("const int32_t *arg1_d") == 1


def test_a_kernel_that_was_tuned_in_place_runs_in_place():
    source = "void k(float *y, const float *x) { for (int i = 1; i < 8; i++) y[i] = x[i] + x[i - 1]; }"
    x = X.copy()
    kernel = tuned(source, [x, x], {0: X.cumsum()})
    for _ in range(2):
        kernel(x := X.copy(), x)
        assert x.tolist() == X.cumsum().tolist()
        kernel(strided := X.repeat(2)[::2], strided)
        assert strided.tolist() == X.cumsum().tolist()


def test_a_grid_from_a_function_is_pickled_whole_and_saved_as_its_value(tmp_path):
    need_device("opencl")
    source = "kernel void k(global float *y, int n) { y[get_global_id(0)] = n; }"
    kernel = tuned(tw.SourceKernel(source, "k", "opencl", lambda n: n, 1), [0 * X, 8], {0: 0 * X + 8})
    pickle.loads(pickle.dumps(kernel))(y := 0 * X[:3], 3)
    assert y.tolist() == [3] * 3
    kernel.save(tmp_path / "k.twk")
    for loaded in (each := tw.load_module(tmp_path / "k.twk")), pickle.loads(pickle.dumps(each)):
        loaded(y := 0 * X, 8)
        assert y.tolist() == [8] * 8
        with pytest.raises(tw.InputError, match="n must be 8"):
            loaded(y, 3)


def test_a_saved_kernel_needs_its_headers_unchanged_and_a_copy_does_not(tmp_path):
    (header := tmp_path / "value.h").write_text("#define VALUE 5")
    (tmp_path / "k.c").write_text('#include "value.h"\nvoid k(float *y) { *y = VALUE; }')
    kernel = tuned(tw.SourceKernel(tmp_path / "k.c", "k"), [X[:1]], {0: [5]})
    kernel.save(tmp_path / "k.twk")
    tw.load_module(tmp_path / "k.twk")(y := 0 * X[:1])
    header.write_text("#define VALUE 6")
    copy.deepcopy(kernel)(z := 0 * X[:1])
    assert y[0] == z[0] == 5
    for load in lambda: tw.load_module(tmp_path / "k.twk"), lambda: pickle.loads(pickle.dumps(kernel)):
        with pytest.raises(tw.FileError, match=r"value\.h is missing or has changed"):
            load()


def test_arrays_of_structures_are_saved_with_their_fields(tmp_path):
    points = np.ones(2, [("x", "f4"), ("tags", "i2", 2)])
    source = (
        "typedef struct { float x; short tags[2]; } point;\nvoid k(float *y, const point *p) { *y = p[1].x; }"
    )
    tuned(source, [0 * X[:1], points], {0: [1]}).save(tmp_path / "k.twk")
    points["x"], kernel = 7, tw.load_module(tmp_path / "k.twk")
    kernel(y := 0 * X[:1], points)
    assert y[0] == 7
    with pytest.raises(tw.InputError, match="convert it"):
        kernel(y, np.ones(2, [("x", "f8")]))
