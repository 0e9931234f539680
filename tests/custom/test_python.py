"""Python kernels on the CPU."""

import copy
import functools
import importlib
import os
import pickle
import sys
import threading
import time

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import need_module, output_of, python

import tilewright as tw
from tilewright.custom.functions import Packed

X = np.arange(1, 65, dtype=np.float32)


def statuses(result, name="FAULT"):
    return {trial.config[name]: trial.status for trial in result.trials}


def details(result):
    return {trial.config["FAULT"]: trial.detail for trial in result.trials}


def double(y, x, FAULT):
    np.multiply(x, 2, out=y)
    if FAULT == "raises":
        raise ValueError("no such tile")
    if FAULT == "exits":
        sys.exit(3)
    if FAULT == "wrong":
        y[7] += 1
    if FAULT == "past_end":
        np.lib.stride_tricks.as_strided(y, (len(y) + 1,))[-1] = 0
    if FAULT == "crash":
        os.abort()
    if FAULT == "hang":
        # It holds the interpreter's lock, as native code may.
        sum(range(1 << 62))
    if FAULT == "slow":
        time.sleep(0.005)


def tune_double(faults, timeout=10.0, **options):
    kernel = tw.PythonKernel(double, **options)
    return tw.tune(kernel, {"FAULT": faults}, [np.zeros_like(X), X], {"y": 2 * X}, timeout=timeout)


def test_faults_cost_one_trial_each_and_the_winner_is_callable():
    result = tune_double(["slow", "raises", "exits", "none", "wrong", "past_end"])
    assert statuses(result) == {
        **dict.fromkeys(["slow", "none"], "ok"),
        **dict.fromkeys(["raises", "exits"], "compile_error"),
        **dict.fromkeys(["wrong", "past_end"], "wrong"),
    }
    found = details(result)
    assert found["raises"].startswith("ValueError: no such tile\n")
    assert 'raise ValueError("no such tile")' in found["raises"]
    assert "element 7 of argument 0 (y)" in found["wrong"]
    assert "out of bounds, to element 64 of 64" in found["past_end"]
    assert result.kernel.config == result.best.config == {"FAULT": "none"}

    for kernel in result.kernel, copy.deepcopy(result.kernel), pickle.loads(pickle.dumps(result.kernel)):
        kernel(y := np.zeros(5), x=np.arange(5.0))
        np.testing.assert_array_equal(y, [0, 2, 4, 6, 8])
    y, z = np.zeros((2, 64), np.float32)
    tw.sequence([result.kernel.bind(y, X), result.kernel.bind(z, y)])()
    np.testing.assert_array_equal(z, 4 * X)
    assert "def double(y, x, FAULT)" in result.kernel.source
    with pytest.raises(tw.InputError, match="pickle the kernel"):
        result.kernel.save("unused.twk")


def test_a_crash_or_a_hang_in_the_first_call_costs_one_trial():
    result = tune_double(["crash", "hang", "none"], timeout=0.3, warm_up=0.2)
    assert statuses(result) == {"crash": "crash", "hang": "timeout", "none": "ok"}
    assert result.seconds < 30


def test_a_slow_first_call_is_neither_timed_nor_a_timeout(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time; time.sleep(1.2)")
    monkeypatch.syspath_prepend(tmp_path)

    @functools.cache
    def compiled(factor):
        importlib.import_module("slow_to_import")
        time.sleep(0.4)
        return lambda x: factor * x

    kernel = tw.PythonKernel(lambda x, FACTOR: compiled(FACTOR)(x), warm_up=0.8)
    result = tw.tune(kernel, {"FACTOR": [2]}, [X], 2 * X, timeout=0.2)
    assert result.best.time < 0.05


@pytest.mark.parametrize(
    "given",
    [
        {"expected": (2 * X, X.sum())},
        {"expected": lambda x: (2 * x, x.sum())},
        {"verify": lambda x, result: np.array_equal(result[0], 2 * x) and len(result) == 2},
        {},
    ],
    ids=["values", "function", "verify", "default"],
)
@pytest.mark.slow_after(1)
def test_returned_results_are_checked(given):
    kept = np.empty_like(X)

    def launch(x, FAULT):
        # As from an allocator, it gets the memory that the last call returned.
        count = len(x) - (FAULT == "unwritten")
        kept[:count] = 2 * x[:count]
        return (kept,) if FAULT == "missing" else [kept, x.sum()]

    faults = {"FAULT": ["none", "also", "unwritten", "missing"]}
    result = tw.tune(tw.PythonKernel(launch), faults, [X], strategy="exhaustive", **given)
    assert statuses(result) == {"none": "ok", "also": "ok", "unwritten": "wrong", "missing": "wrong"}
    np.testing.assert_array_equal(result.kernel(X)[0], 2 * X)


def test_the_values_of_a_returned_dict_are_compared():
    result = tw.tune(tw.PythonKernel(lambda x, FAULT: {"y": x + FAULT}), {"FAULT": [0, 1]}, [X])
    assert statuses(result) == {0: "ok", 1: "wrong"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch",
    [
        lambda x, FAULT: (x * 1, [x + FAULT]),
        lambda x, FAULT: (x * 1, sp.diags_array(x + FAULT)),
        lambda x, FAULT: {"hi": x.min(), "lo": x.max()} if FAULT else {"lo": x.min(), "hi": x.max()},
    ],
    ids=["nested", "sparse", "keys"],
)
def test_all_of_what_is_returned_is_compared(launch):
    assert statuses(tw.tune(tw.PythonKernel(launch), {"FAULT": [0, 1]}, [X])) == {0: "ok", 1: "wrong"}


@pytest.mark.slow
def test_a_verify_that_cannot_fail_is_refused_unless_it_plainly_says_so():
    def forgetful(x, result):
        np.allclose(result, 2 * x)

    kernel, space = tw.PythonKernel(lambda x, K: K * x), {"K": [2, 3]}
    for verify, reason in (
        (forgetful, "nonsense"),
        (lambda x, result: abs(result - 2 * x).max(), "True or False"),
    ):
        with pytest.raises(tw.InputError, match=reason):
            tw.tune(kernel, space, [X], verify=verify)
    assert "not verified" in tw.tune(kernel, space, [X], verify=lambda *args: True).verification


@pytest.mark.slow
@pytest.mark.parametrize("is_imported_inside", [True, False])
@pytest.mark.parametrize(("old", "new"), [("FACTOR = 3", "FACTOR = 2.0"), ("FACTOR * x", "2.0 * x + 0")])
def test_a_module_that_was_edited_must_be_reloaded(tmp_path, monkeypatch, is_imported_inside, old, new):
    text = "import threading\nLOCK = threading.Lock()\nFACTOR = 3\n"
    text += "def scale(x, K):\n    with LOCK: return FACTOR * x"
    (file := tmp_path / "edited.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    module = importlib.import_module("edited")

    def launch(x, K):
        import edited

        return edited.scale(x, K)

    def tuned():
        return tw.tune(
            tw.PythonKernel(launch if is_imported_inside else module.scale), {"K": [1]}, [X], 2 * X
        )

    file.write_text(text.replace(old, new))
    with pytest.raises(tw.InputError, match="reload"):
        tuned()
    importlib.reload(module)
    np.testing.assert_array_equal(tuned().kernel(X), 2 * X)


@pytest.mark.slow
def test_arguments_by_name_choose_among_sizes_too():
    kernel = tw.PythonKernel(lambda x, K: 2 * x)
    tuned = tw.tune(kernel, {"K": [1]}, lambda n: [np.ones(n)], lambda x: 2 * x, sizes=[4, 64]).kernel
    assert tuned._nearest((), {"x": np.ones(100)}, tuned.kernels.index) == 1


def test_one_expected_result_stands_for_the_array_that_is_written_if_none_is_returned():
    space, args = {"FAULT": ["none", "wrong"]}, [np.zeros_like(X), X]
    result = tw.tune(tw.PythonKernel(double), space, args, lambda y, x: 2 * x)
    assert statuses(result) == {"none": "ok", "wrong": "wrong"}


def test_arguments_arrive_as_they_were_given_and_every_run_finds_them_so():
    total, matrix = np.full(3, 5.0), np.arange(12.0).reshape(4, 3).T
    matrix.flags.writeable = False

    def launch(total, same, matrix, count, mode, STEP):
        assert total is same
        assert (total == 5).all()
        assert matrix.flags.f_contiguous
        assert (type(count), mode) == (int, ("sum", None))
        if STEP == 2:
            matrix[0] = 0
        total += matrix[:, :count].sum(1)

    args = [total, total, matrix, 4, ("sum", None)]
    result = tw.tune(tw.PythonKernel(launch), {"STEP": [1, 2]}, args, {0: 5 + matrix.sum(1)})
    assert statuses(result, "STEP") == {1: "ok", 2: "compile_error"}
    assert "read-only" in result.trials[1].detail
    np.testing.assert_array_equal(total, 5)


@pytest.mark.slow
def test_tensors_arrive_as_tensors():
    torch = need_module("torch")
    a, b = torch.rand(8, 4, dtype=torch.bfloat16), torch.rand(8, 4, dtype=torch.bfloat16).T

    def launch(a, b, ROWS):
        assert b.stride() == (1, 4)
        return torch.cat([part @ b for part in a.split(ROWS)])

    result = tw.tune(tw.PythonKernel(launch), {"ROWS": [2, 8]}, [a, b], lambda a, b: a.double() @ b.double())
    assert statuses(result, "ROWS") == {2: "ok", 8: "ok"}
    assert torch.allclose(result.kernel(a, b), a @ b)


@pytest.mark.slow
def test_numba_compiles_for_longer_than_the_timeout_and_its_stray_writes_are_caught():
    numba = need_module("numba")

    @numba.njit
    def scale(y, x, tile):
        for start in range(0, len(x), tile):
            for i in range(start, start + tile):
                y[i] = 2 * x[i]

    kernel = tw.PythonKernel(scale, warm_up=1)
    result = tw.tune(kernel, {"tile": [16, 48]}, [np.zeros_like(X), X], {0: 2 * X}, timeout=0.1)
    assert statuses(result, "tile") == {16: "ok", 48: "wrong"}


PROGRAM = """
import sys
import numpy as np
import tilewright as tw
import helper
from helpers.quiet import hide_noise

hide_noise()
OFFSET = int(sys.argv[1])
x = np.arange(64.0)
kernel = tw.PythonKernel(lambda y, x, STEP: helper.copy(y, x + OFFSET - OFFSET, {"a", "b", "c"}))
print(tw.tune(kernel, {"STEP": [1]}, [np.zeros(64), x], {0: x}).new_trials)
"""


@pytest.mark.slow
def test_a_new_process_reuses_trials_until_something_that_the_function_uses_changes(tmp_path):
    def new_trials(offset, body):
        (tmp_path / "helper.py").write_text(f"def copy(y, x, names):\n    {body}\n")
        return int(output_of(python(PROGRAM, str(offset), cwd=tmp_path)))

    runs = [(1, "y[:] = x"), (1, "y[:] = x  # The same."), (2, "y[:] = x"), (2, "y[...] = x")]
    assert [new_trials(*each) for each in runs] == [1, 0, 1, 1]


CELL = """
import functools
import numpy as np

TABLE = np.arange(4)
UNUSED = 1

class Scaler:
    def apply(self, x):
        return 2 * x

@functools.cache
def helper(depth=3):
    return helper(depth - 1) if depth else TABLE

def made(scaler, shift):
    return lambda x: scaler.apply(x) + helper()[0] + shift

launch = made(Scaler(), 10)
"""


def from_cell(text):
    exec(compile(text, "<cell>", "exec"), names := {"__name__": "__main__"})
    return names["launch"]


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("UNUSED = 1", "\n\nUNUSED = 2  # Lines move.", True),
        ("arange(4)", "arange(5)", False),
        ("2 * x", "3 * x", False),
        ("depth=3", "depth=4", False),
        ("(), 10", "(), 10.0", False),
        ("+ shift", "- shift", False),
    ],
)
def test_a_digest_follows_all_that_a_function_reaches_and_nothing_else(old, new, is_same):
    before, after = from_cell(CELL), from_cell(CELL.replace(old, new))
    assert before(1) == 12
    packed = Packed.of(before, "launch")
    assert (packed.digest == Packed.of(after, "launch").digest) == is_same
    assert packed.open()(1) == 12


def test_a_users_module_is_sent_as_it_was_imported_and_one_imported_later_is_read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "early_module.py").write_text("FACTOR = 2\ndef scale(x):\n    return FACTOR * x\n")
    (tmp_path / "late_module.py").write_text("import later_module")
    (tmp_path / "later_module.py").write_text("VALUE = 1")
    early = importlib.import_module("early_module")

    def late():
        import late_module

        return late_module

    digests = {Packed.of((lambda x: early.scale(x), late), "launch").digest}
    early.FACTOR = 3
    packed = Packed.of((lambda x: early.scale(x), late), "launch")
    (tmp_path / "later_module.py").write_text("VALUE = 2")
    digests |= {packed.digest, Packed.of((lambda x: early.scale(x), late), "launch").digest}
    assert len(digests) == 3
    del sys.modules["early_module"]
    assert packed.open()[0](1) == 3


def test_a_constraint_on_an_array_narrows_the_space_and_holds_later_calls():
    kernel = tw.PythonKernel(lambda x, TILE: x.reshape(-1, TILE).sum(1).sum())
    result = tw.tune(kernel, {"TILE": [48, 16]}, [X], X.sum(), where=lambda x, TILE: len(x) % TILE == 0)
    assert statuses(result, "TILE") == {16: "ok"}
    for tuned in result.kernel, pickle.loads(pickle.dumps(result.kernel)):
        assert tuned(X[:16]) == 136
        with pytest.raises(tw.InputError, match=r"does not hold for x=\(20,\), TILE=16"):
            tuned(X[:20])


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("launch", "args", "options", "words"),
    [
        (double, [X], {}, "cannot be called with 1 arguments and the keywords FAULT"),
        (double, None, {}, "args must be a list"),
        (double, [X[::2], X[:32].copy()], {}, "gaps or repeats"),
        (double, [X[:40], X[20:60]], {}, "overlap"),
        (double, [[X], X], {}, "holds arrays"),
        (double, [X.copy(), X], {"device": "cuda"}, "runs where its arrays are"),
        (lambda x, FAULT: LOCK, [X], {}, "cannot be sent to the worker"),
    ],
)
def test_bad_input_is_refused(launch, args, options, words):
    with pytest.raises(tw.InputError, match=words):
        tw.tune(tw.PythonKernel(launch), {"FAULT": ["none"]}, args, **options)


def test_a_python_kernel_needs_a_callable_and_a_time():
    with pytest.raises(tw.InputError, match="takes a function"):
        tw.PythonKernel("double")
    with pytest.raises(tw.InputError, match="warm_up must be"):
        tw.PythonKernel(double, warm_up=-1)
