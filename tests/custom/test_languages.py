"""C++, OpenCL's local memory, and what may differ in each configuration's compilation."""

import pickle
import subprocess

import numpy as np
import pytest
from helpers.support import absent, need_device

import tilewright as tw
from tilewright.custom.pragmas import with_expanded_unrolls

X = np.arange(1, 65, dtype=np.float32)
ARGS = [np.zeros_like(X), X, 64]
CPP = """
#include <vector>
#include <stdexcept>
namespace mine {
template <class T> int &factor() { static int value = FACTOR; return value; }
template <int STEP, class T> void scale(T *y, const T *x, std::size_t n) {
    if (STEP == 3) throw std::runtime_error("no such step");
    std::vector<T> copy(x, x + n);
    for (std::size_t i = 0; i < n; i++) y[i] = factor<T>() * copy[i];
}
}"""


def statuses(result):
    return [trial.status for trial in result.trials]


def assert_doubles(kernel, n=128):
    kernel(y := np.zeros(n, np.float32), x := np.arange(n, dtype=np.float32), n)
    np.testing.assert_array_equal(y, 2 * x)


def tune_cpp(kernel, space):
    try:
        return tw.tune(kernel, space, ARGS, {0: 2 * X}, strategy="exhaustive")
    except tw.DeviceMissingError as error:
        absent("c++", str(error))


@pytest.mark.slow
def test_a_cpp_template_is_tuned_saved_and_exported(tmp_path):
    kernel = tw.SourceKernel(CPP, "mine::scale<TILE, float>", "c++")
    space = tw.Space({"TILE": [1, 3], "FACTOR": [2, 5]}, "TILE == 1 or FACTOR == 2")
    result = tune_cpp(kernel, space)
    # The second has a static variable of its own.
    assert statuses(result) == ["ok", "wrong", "crash"]
    assert "no such step" in result.trials[2].detail
    result.kernel.save(tmp_path / "kernel.twk")
    assert_doubles(tw.load_module(tmp_path / "kernel.twk"))
    result.kernel.export(tmp_path / "export")
    done = subprocess.run(["make", "-C", tmp_path / "export", "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("suffix", ["cpp", "cc", "cxx"])
@pytest.mark.slow_after(1)
def test_a_files_suffix_makes_it_cpp(suffix, tmp_path):
    source = "void twice(float *y, const float *x, int n) { for (auto i = 0; i < n; i++) y[i] = a * x[i]; }"
    (path := tmp_path / f"k.{suffix}").write_text(f"namespace {{ {source} }}")
    assert_doubles(tune_cpp(tw.SourceKernel(path, "twice"), {"a": [2]}).kernel)


def test_a_parameter_sets_how_far_gcc_unrolls():
    source = """#define TWICE (2 * STEP)
    void twice(float *y, const float *x, int n) {
        # pragma GCC unroll TWICE // A comment.
        for (int i = 0; i < n; i++) y[i] = 2 * x[i];
        _Pragma("GCC unroll STEP") for (int i = 0; i < n; i++) y[i] += __LINE__ - 5;
    }"""
    result = tw.tune(tw.SourceKernel(source, "twice"), {"STEP": [2, -1]}, ARGS, {0: 2 * X})
    assert statuses(result) == ["ok", "compile_error"]
    assert with_expanded_unrolls("#pragma GCC unroll 4\n") == ((), "#pragma GCC unroll 4\n")


OPTIMISED = """
void twice(float *y, const float *x, int n) {
#if defined(__OPTIMIZE__) && !defined(SPOILT)
    for (int i = 0; i < n; i++) y[i] = 2 * x[i];
#endif
}"""


def test_options_take_a_configurations_values(tmp_path):
    kernel = tw.SourceKernel(OPTIMISED, "twice", options=["-O{LEVEL}", "{MORE}"])
    space = tw.Space({"LEVEL": [2, 0], "MORE": ["", ("-g", "-DSPOILT")]}, "LEVEL or not MORE")
    result = tw.tune(kernel, space, ARGS, {0: 2 * X}, strategy="exhaustive")
    assert statuses(result) == ["ok", "wrong", "wrong"]
    result.kernel.save(tmp_path / "kernel.twk")
    assert_doubles(tw.load_module(tmp_path / "kernel.twk"))


def test_trials_lapse_when_a_function_gives_other_options():
    def tune(options):
        return tw.tune(tw.SourceKernel(OPTIMISED, "twice", options=options), {"LEVEL": [2]}, ARGS, {0: 2 * X})

    assert_doubles(pickle.loads(pickle.dumps(tune(lambda LEVEL: [f"-O{LEVEL}"]).kernel)))
    with pytest.raises(tw.TuningError, match="1 wrong"):
        tune(lambda LEVEL: [f"-O{LEVEL - 2}"])
    with pytest.raises(tw.InputError, match=r"list of strings.*for LEVEL=2"):
        tune(lambda LEVEL: "-O2")


LOCAL = """
__kernel void twice(__local float *first, __global float *y, __global const float *x,
                    local float *second, int n) {
    const int i = get_local_id(0), mirrored = BLOCK - 1 - i;
    first[mirrored] = second[mirrored] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = first[mirrored] + second[mirrored];
}"""


@pytest.mark.parametrize(
    "size", ["4 * BLOCK * SPARE", lambda BLOCK, SPARE: 4 * BLOCK * SPARE], ids=["text", "function"]
)
@pytest.mark.slow_after(1)
def test_local_arguments_are_sized_by_the_configuration_and_left_out_of_calls(size, tmp_path):
    sizes = {"first": "4 * BLOCK", "second": size}
    kernel = tw.SourceKernel(LOCAL, "twice", need_device("opencl"), "n // BLOCK", "BLOCK", shared_bytes=sizes)
    result = tw.tune(kernel, {"BLOCK": [32], "SPARE": [1, 1 << 24]}, ARGS, {"y": 2 * X})
    assert sorted(statuses(result)) == ["ok", "pruned"]
    assert_doubles(result.kernel)
    y = np.zeros_like(X)
    result.kernel.bind(y, X, 64)()
    np.testing.assert_array_equal(y, 2 * X)
    result.kernel.save(tmp_path / "kernel.twk")
    assert_doubles(tw.load_module(tmp_path / "kernel.twk"), 64)


@pytest.mark.parametrize("sizes", [0, {"first": 4}])
def test_every_local_argument_needs_a_size(sizes):
    with pytest.raises(tw.InputError, match="__local arguments first, second"):
        tw.SourceKernel(LOCAL, "twice", "opencl", 1, 1, shared_bytes=sizes)
