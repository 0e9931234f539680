"""`verify=`, and checks of large arrays on a device."""

import numpy as np
import pytest
from helpers.kernels import tune
from helpers.support import need_device

import tilewright as tw
from tilewright import te

X = np.arange(1, 65, dtype=np.float32)
PARTIAL_SUMS = """
void sums(float *parts, const float *x, int n) {
    for (int i = 0; i < n - (PARTS == 3); i++) parts[i % PARTS] += x[i];
}"""


def tune_sums(verify, parts=(1, 2, 4, 3), **options):
    args = [np.zeros(4, np.float32), X, 64]
    return tw.tune(tw.SourceKernel(PARTIAL_SUMS, "sums"), {"PARTS": parts}, args, verify=verify, **options)


def within(margin):
    return lambda parts, x, n: abs(parts.sum() - x[:n].sum()) <= margin


def test_partial_sums_pass_and_trials_are_tied_to_the_function():
    result = tune_sums(within(0))
    assert {t.config["PARTS"]: t.status for t in result.trials} == {1: "ok", 2: "ok", 4: "ok", 3: "wrong"}
    assert (result.reference, result.verification) == (None, "verified by your function")
    result.kernel(parts := np.zeros(4, np.float32), X, 64)
    assert parts.sum() == X.sum()
    assert tune_sums(within(0)).new_trials == 0
    assert [trial.status for trial in tune_sums(within(64), [3]).trials] == ["ok"]


def test_assertions_serve_and_a_schedule_is_verified_too():
    def schedule(FACTOR):
        A = te.placeholder((64,), name="A")
        B = te.compute((64,), lambda i: A[i] * FACTOR, name="B")
        return te.create_schedule(B.op), [A, B]

    result = tw.tune(schedule, {"FACTOR": [2, 3]}, verify=lambda a, b: np.testing.assert_allclose(b, 2 * a))
    assert [trial.status for trial in result.trials] == ["ok", "wrong"]
    assert "verify raises AssertionError: Not equal to tolerance" in result.trials[1].detail


def test_guard_zones_hold_whatever_the_function_says(device):
    result = tune(device, ["none", "past_end"], expected=None, verify=lambda y, x, n: (y == 2 * x).all())
    assert [trial.status for trial in result.trials] == ["ok", "wrong"]
    assert "out of bounds" in result.trials[1].detail


@pytest.mark.parametrize(
    ("verify", "options", "words"),
    [
        (True, {}, "must be a function"),
        (lambda parts: True, {}, "must take the kernel's 3 arguments"),
        (within(0), {"expected": {0: 1}}, "leave out expected"),
        (within(0), {"rtol": 0.1}, "leave out expected"),
        (lambda *args: len(args) == 3, {}, "already pass verify"),
        (lambda parts, x, n: abs(parts.sum() - x.sum()), {}, "must return True or False"),
        (lambda parts, x, n: parts > 0, {}, "must return True or False"),
    ],
)
def test_a_function_that_cannot_judge_is_refused(verify, options, words):
    with pytest.raises(tw.InputError, match=words):
        tune_sums(verify, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["opencl", "cuda"])
def test_large_arrays_that_are_compared_on_the_device_show_every_fault(name):
    for fault in "wrong", "past_end", "before_start", "unwritten":
        # The fault follows candidates that pass, in a worker that has their results.
        result = tune(need_device(name), ["none", fault], [32, 64], n=(1 << 20) + 1, strategy="exhaustive")
        assert {t.status for t in result.trials if t.config["FAULT"] == "none"} == {"ok"}
        assert {t.status for t in result.trials if t.config["FAULT"] == fault} == {"wrong"}
