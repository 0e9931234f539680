import numpy as np
import pytest
from helpers.kernels import FAULTS, scaling, tune
from helpers.support import need_device, need_module

import tilewright as tw
from tilewright.custom.declaration import declared
from tilewright.custom.expectation import Expectation, Tolerance
from tilewright.tuning.verify import WrongResult

X = np.arange(1, 65, dtype=np.float32)


def by_fault(result):
    return {trial.config["FAULT"]: trial for trial in result.trials}


def test_every_fault_is_caught_and_the_winner_is_callable(device):
    # Each fault costs a new worker, and OpenCL's is slow to start.
    faults = FAULTS if device != "opencl" else ["none", "syntax", "past_end"]
    result = tune(device, faults)
    trials = by_fault(result)
    statuses = {"none": "ok", "syntax": "compile_error"}
    assert {name: t.status for name, t in trials.items()} == {
        each: statuses.get(each, "wrong") for each in faults
    }
    assert "no such tile" in trials["syntax"].detail
    details = {
        "wrong": "element 7 of argument 0 (y)",
        "past_end": "out of bounds, to element 1000 of 1000 in argument 0 (y)",
        "before_start": "to element -3 ",
        "in_place_past_end": "to element 1100 ",
        "stray_read": "is nan",
    }
    assert all(words in trials[fault].detail for fault, words in details.items() if fault in faults)
    assert (result.best.config, result.reference) == ({"FAULT": "none", "BLOCK": 32}, None)
    x = np.arange(3000, dtype=np.float32)
    result.kernel(y := np.zeros_like(x), x, len(x))
    np.testing.assert_array_equal(y, 2 * x)
    with pytest.raises(tw.InputError, match="float64"):
        result.kernel(y, x.astype(float), len(x))


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_crash_or_a_hang_costs_one_trial(name):
    result = tune(need_device(name), ["crash", "hang", "none"], timeout=0.5)
    assert {fault: trial.status for fault, trial in by_fault(result).items()} == {
        "crash": "crash",
        "hang": "timeout",
        "none": "ok",
    }


ACCUMULATE = """
#include <stdlib.h>
#include <unistd.h>
void step(double *y, const double *x, long n, float factor) {
    if (y[0] != 5) abort();
    usleep(SLEEP);
    for (long i = 0; i < n; i++) y[i] += factor * x[i];
}"""


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_every_run_starts_from_the_callers_values_which_stay_untouched(cache):
    y, x = np.full(64, 5.0), X.astype(float)

    def expected(y, x, n, factor):
        y += factor * x

    kernel = tw.SourceKernel(ACCUMULATE, "step")
    result = tw.tune(kernel, {"SLEEP": [3000, 0]}, [y, x, np.int32(64), 3], expected, cache=cache)
    assert [trial.status for trial in result.trials] == ["ok", "ok"]
    assert result.best.config == {"SLEEP": 0}
    np.testing.assert_array_equal(y, 5)
    np.testing.assert_array_equal(x, X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["opencl", "cuda"])
@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_a_gpu_restores_what_changes_in_place(name, cache):
    head, index = (
        ("__global__ void f(", "threadIdx.x")
        if name == "cuda"
        else ("kernel void f(global ", "get_local_id(0)")
    )
    # From any other start than the caller's, it never ends.
    source = f"{head}volatile int *y) {{ while (y[{index}] != 5) {{}} y[{index}] += STEP; }}"
    kernel = tw.SourceKernel(source, "f", need_device(name), 1, 32)
    result = tw.tune(kernel, {"STEP": [1]}, [np.full(32, 5, np.int32)], {0: 6}, cache=cache, timeout=2)
    assert result.best.status == "ok"


def test_the_time_limit_is_for_one_run_and_not_for_a_whole_trial():
    args = [np.full(64, 5.0), X.astype(float), 64, 1]
    result = tw.tune(tw.SourceKernel(ACCUMULATE, "step"), {"SLEEP": [100_000]}, args, {0: 5 + X}, timeout=0.4)
    assert result.best.time >= 0.1


@pytest.mark.slow
def test_with_nothing_expected_the_default_is_the_reference_and_the_result_says_so():
    result = tune(faults=["none", "wrong"], expected=None)
    assert [trial.status for trial in result.trials] == ["ok", "wrong"]
    assert result.reference == {"FAULT": "none", "BLOCK": 32}
    assert "only with the default configuration" in result.verification in repr(result)
    # A value in front does not change what the stored trials were compared with.
    more = tune(faults=["unwritten", "none", "wrong"], expected=None)
    assert (more.new_trials, more.reference, by_fault(more)["unwritten"].status) == (
        1,
        result.reference,
        "wrong",
    )
    with pytest.raises(tw.TuningError, match=r"default configuration, and that failed:\n.*out of bounds"):
        tune(faults=["past_end", "none"], n=99, expected=None)


def test_a_check_that_cannot_fail_is_refused():
    zeros = np.zeros(8, np.float32)
    for expected in (None, {0: zeros}):
        with pytest.raises(tw.InputError, match="does nothing would pass"):
            tune(args=[zeros.copy(), zeros, 8], expected=expected)


@pytest.mark.slow
def test_adding_a_value_keeps_the_old_trials_and_new_data_does_not():
    first = tune(faults=["none", "syntax"])
    assert tune(faults=["none", "syntax"]).new_trials == 0
    more = tune(faults=["none", "syntax"], blocks=[16, 32])
    # A finalist's time is measured again.
    assert (more.new_trials, [t.cost for t in more.trials[:2]]) == (2, [t.cost for t in first.trials])
    assert [trial.config["BLOCK"] for trial in tune(blocks=[16]).trials] == [16]
    with pytest.raises(tw.TuningError, match=r"1 wrong \(element 0"):
        tune(expected={"y": 3})


@pytest.mark.slow
def test_a_changed_grid_or_header_is_another_problem(tmp_path):
    (tmp_path / "k.cl").write_text(
        '#include "by.h"\nkernel void f(global int *y) { y[get_global_id(0)] = BY; }'
    )

    def run(grid, by):
        (tmp_path / "by.h").write_text(f"#define BY {by}")
        kernel = tw.SourceKernel(tmp_path / "k.cl", "f", grid=grid, block=8)
        return tw.tune(kernel, {}, [np.zeros(16, np.int32)], {0: 1}, device=need_device("opencl"))

    assert run(2, 1).best.design.startswith("(2 blocks of 8, source ")
    for grid, by, words in [(1, 1, "element 8"), (2, 2, "is 2, and should be 1")]:
        with pytest.raises(tw.TuningError, match=words):
            run(grid, by)


def test_when_nothing_works_the_error_groups_the_reasons():
    with pytest.raises(tw.TuningError) as caught:
        tune(faults=["syntax", "past_end"], blocks=[1, 2])
    lines = sorted(str(caught.value).splitlines()[1:])
    assert lines[0].startswith("  2 compile_error (#error no such tile), such as FAULT=syntax")
    assert lines[1].startswith("  2 wrong (it writes out of bounds")


@pytest.mark.slow
def test_a_constrained_space_of_a_trillion_points_is_searched():
    space = tw.Space(
        {"FAULT": ["none"], **{name: range(1, 1001) for name in "ABCD"}},
        where=lambda A, B, C, D: A * B == 720 and C % A == 0 and D == C + 1,
    )
    result = tw.tune(scaling(), space, [0 * X, X, 64], lambda y, x, n: 2 * x, trials=6)
    assert len({str(trial.config) for trial in result.trials if trial.config in space}) == 6


def test_no_budget_still_verifies_the_default():
    assert [trial.config["BLOCK"] for trial in tune(blocks=[8, 16], budget=0).trials] == [8]


def test_a_kernel_may_have_the_name_of_a_function_of_the_c_library():
    kernel = tw.SourceKernel("__attribute__((noinline)) void nice(int *y) { *y = a; }", "nice")
    assert tw.tune(kernel, {"a": [4]}, [np.zeros(1, np.int32)], {0: 4}).best.status == "ok"


def test_cuda_templates_halves_dynamic_shared_memory_and_tensors():
    need_device("cuda")
    torch = need_module("torch")
    source = """
    #include <cuda_fp16.h>
    template <int N> __global__ void flip(half *y, const half *x) {
        extern __shared__ half tile[];
        for (int i = threadIdx.x; i < N; i += BLOCK) tile[i] = x[i];
        __syncthreads();
        for (int i = threadIdx.x; i < N; i += BLOCK) y[i] = tile[N - 1 - i];
    }"""
    kernel = tw.SourceKernel(source, "flip<SIZE>", "cuda", 1, "BLOCK", shared_bytes="2 * SIZE")
    x = torch.rand(40_000, dtype=torch.half, device="cuda")
    y = torch.zeros_like(x)
    result = tw.tune(kernel, {"SIZE": [40_000], "BLOCK": [32, 1024, 2048]}, [y, x], {0: x.flip(0)})
    assert {t.config["BLOCK"]: t.status for t in result.trials} == {32: "ok", 1024: "ok", 2048: "pruned"}
    assert not y.any()
    result.kernel(y, x)
    assert torch.equal(y, x.flip(0))
    with pytest.raises(tw.InputError, match="shape"):
        result.kernel(y[:5], x[:5])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"args": [X, X]}, r"takes 3 arguments \(y, x, n\)"),
        (
            {"args": [0 * X, X.astype(float), 64]},
            r"\(x\) is an array of float64, and the kernel declares float32",
        ),
        ({"args": [0 * X, X, 2**40]}, "cannot hold"),
        ({"args": [0 * X, X, 1.5]}, "cannot hold"),
        ({"args": [0 * X, 1.0, 64]}, "is a pointer"),
        ({"args": [X[::2], X, 64]}, "not contiguous"),
        ({"args": [X[:40], X[30:], 8]}, "overlap"),
        ({"expected": {2: 1}}, "is a number"),
        ({"expected": {5: 1}}, "positions in args are 0 to 2"),
        ({"expected": {0: X}}, "has shape"),
        ({"expected": lambda *args: True}, "it returned True"),
        ({"expected": X}, "must map positions"),
        ({"cache": "tepid"}, "warm"),
        ({"timeout": 0}, "timeout"),
        ({"rtol": -1}, "rtol"),
        ({"default": {"FAULT": "none"}}, "not in the space"),
        ({"faults": ["a\n#define b"]}, "cannot be a macro"),
        ({"devices": "both"}, "devices must be"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(tw.InputError, match=words):
        tune(**options)


def test_declarations_are_read_only_where_they_are_plain():
    source = """// f(int wrong) {
    extern "C" __global__ void __launch_bounds__(32) f(const float *__restrict__ a, unsigned long long n,
        real b[], real c, double *const d) { f(1, 2); }"""
    assert [(p.name, p.is_pointer, p.is_const, p.dtype and p.dtype.name) for p in declared(source, "f")] == [
        ("a", True, True, "float32"),
        ("n", False, False, "uint64"),
        ("b", True, False, None),
        ("c", None, False, None),
        ("d", True, False, "float64"),
    ]
    for doubtful in [
        "void f(ARGUMENTS) {}",
        "void f(int a\n#if B\n, int b\n#endif\n) {}",
        "void f(int a) {} void f(long a) {}",
    ]:
        assert declared(doubtful, "f") is None


@pytest.mark.parametrize(
    ("want", "near", "far"),
    [
        (np.float32([1, 0, 1]), [1.00001, 1e-5, 1], [1, 1e-4, 1]),
        (np.float64([1e-20, 1e-20]), [1e-20, 1e-20 + 1e-31], [1e-20, 0]),
        (np.float32([np.nan, np.inf]), [np.nan, np.inf], [np.nan, 3e38]),
        (np.float32([1, np.nan]), [1, np.nan], [np.nan, np.nan]),
        (np.int64([2**60, 1]), [2**60, 1], [2**60 + 1, 1]),
        (np.complex64([1j, 1]), [1j + 1e-6, 1], [-1j, 1]),
    ],
)
def test_default_tolerances_follow_the_type_and_the_values(want, near, far):
    expectation = Expectation("y", want, want.dtype, Tolerance())
    assert expectation.compare(np.array(near, want.dtype)) <= 1
    with pytest.raises(WrongResult):
        expectation.compare(np.array(far, want.dtype))


def copying(body, expected=None, values=(1, 2), **options):
    source = "#include <stdlib.h>\nvoid f(float *y, int *count, const float *x) "
    source += f"{{ *y = *x; *count = 9999; {body}; }}"
    args = [np.zeros(1, np.float32), np.zeros(1, np.int32), np.ones(1, np.float32)]
    kernel = tw.SourceKernel(source, "f", options=options.pop("flags", ()))
    return tw.tune(kernel, {"V": values}, args, expected or {0: 1.0, 1: 9999}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"), [("*(float *)x = 0", "declared as an input"), ("++*count", "is 10000")]
)
def test_a_changed_input_and_an_integer_within_the_floats_tolerance_are_wrong(body, words):
    good, bad = copying(f"if (V == 2) {body}", rtol=1e-3).trials
    assert (good.status, bad.status, words in bad.detail) == ("ok", "wrong", True)


def test_a_stored_winner_is_checked_again(monkeypatch):
    copying(body := 'if (getenv("ELSEWHERE")) *y = 2', values=[1])
    monkeypatch.setenv("ELSEWHERE", "1")
    with pytest.raises(tw.TuningError, match=r"fails here: element 0 of argument 0 \(y\) is 2"):
        copying(body, values=[1])


def test_a_header_that_an_option_names_is_followed(tmp_path):
    for value in 2, 3:
        (tmp_path / "c.h").write_text(f"#define C {value}\n")
        flags = ["-isystem", str(tmp_path), "-include", "c.h"]
        assert copying("*y = C", expected={0: value}, values=[1], flags=flags).best


@pytest.mark.slow
def test_a_hang_does_not_take_a_budget_shorter_than_the_timeout():
    options = {"values": [1, 2, 3], "strategy": "exhaustive", "budget": 12, "timeout": 100}
    trials = copying("while (V == 2 && *(volatile float *)y) {}", **options).trials
    assert [trial.status for trial in trials] == ["ok", "timeout", "ok"]
