"""Constraints on a kernel's arguments, and one operator for several sizes."""

import copy
import json
import pickle

import numpy as np
import pytest
from helpers.support import FIXTURES, refusal, tilewright

import tilewright as tw

# It needs whole tiles. The small tile is slow on long arrays, and the large one on short ones.
SOURCE = """
void twice(float *y, const float *x, int n) {
    for (volatile int wait = 0; wait < 200000 * ((TILE == 4) == (n > 256)); wait++) {}
    for (int start = 0; start < n; start += TILE)
        for (int i = start; i < start + TILE; i++) y[i] = 2 * x[i];
}"""
KERNEL = tw.SourceKernel(SOURCE, "twice")
WHOLE_TILES = "n % TILE == 0"


def arguments(n):
    return [np.zeros(n, np.float32), np.arange(1, n + 1, dtype=np.float32), n]


def doubled(y, x, n):
    return 2 * x


def assert_doubles(kernel, n):
    kernel(*(args := arguments(n)))
    np.testing.assert_array_equal(args[0], 2 * args[1])


def copies(kernel, folder):
    kernel.save(folder / "kernel.twk")
    return (
        kernel,
        copy.copy(kernel),
        pickle.loads(pickle.dumps(kernel)),
        tw.load_module(folder / "kernel.twk"),
    )


def test_a_constraint_on_an_argument_narrows_the_space_and_holds_every_call(tmp_path):
    result = tw.tune(KERNEL, {"TILE": [48, 4]}, arguments(64), doubled, where=WHOLE_TILES)
    assert [(trial.config, trial.status) for trial in result.trials] == [({"TILE": 4}, "ok")]
    for kernel in copies(result.kernel, tmp_path):
        y, x, _ = arguments(128)
        for _ in range(3):
            kernel(y, x, 128)
        np.testing.assert_array_equal(y, 2 * x)
        with pytest.raises(tw.InputError, match="does not hold for n=126, TILE=4"):
            kernel(y, x, 126)


def test_a_file_holds_a_functions_constraint_as_the_tuned_value(tmp_path):
    result = tw.tune(KERNEL, {"TILE": [4]}, arguments(64), doubled, where=lambda n, TILE: n % TILE == 0)
    *kept, loaded = copies(result.kernel, tmp_path)
    for kernel in kept:
        assert_doubles(kernel, 128)
    assert_doubles(loaded, 64)
    with pytest.raises(tw.InputError, match="n must be 64"):
        assert_doubles(loaded, 128)


def assert_dispatches(kernel):
    # 2,044 is nearest to 2,048, whose winner cannot take it.
    tiles = {n: kernel.kernel_for(*arguments(n)).config["TILE"] for n in (64, 128, 2048, 1024, 2044)}
    assert tiles == {64: 4, 128: 4, 2048: 64, 1024: 64, 2044: 4}
    for n in tiles:
        assert_doubles(kernel, n)
    with pytest.raises(tw.InputError, match="does not hold for n=67"):
        kernel(*arguments(67))


def test_each_size_has_its_winner_and_a_call_goes_to_the_nearest_that_takes_it(tmp_path):
    def tune():
        return tw.tune(KERNEL, {"TILE": [4, 64]}, arguments, doubled, sizes=[64, 2048], where=WHOLE_TILES)

    result = tune()
    assert {n: each.best.config["TILE"] for n, each in result.sizes.items()} == {64: 4, 2048: 64}
    assert (result.new_trials, tune().new_trials) == (4, 0)
    for kernel in copies(result.kernel, tmp_path):
        assert_dispatches(kernel)
    y, x, n = arguments(1024)
    result.kernel.bind(y, n=n, x=x)()
    np.testing.assert_array_equal(y, 2 * x)
    with pytest.raises(tw.FileError, match="load_module"):
        tw.load(tmp_path / "kernel.twk")


def test_files_of_sizes_format_1_and_kernel_format_2_open():
    assert_dispatches(tw.load_module(FIXTURES / "sizes-v1.twk"))
    kernel = tw.load_module(FIXTURES / "kernel-v2.twk")
    assert_doubles(kernel, 128)
    with pytest.raises(tw.InputError, match="does not hold"):
        assert_doubles(kernel, 67)


def test_a_python_kernel_is_tuned_for_several_shapes():
    kernel = tw.PythonKernel(lambda x, ROWS: x.reshape(ROWS, -1).sum(1))
    options = {"sizes": [(2, 50), (8, 50)], "where": lambda x, ROWS: len(x) == ROWS}
    result = tw.tune(kernel, {"ROWS": [2, 8]}, lambda shape: [np.ones(shape)], lambda x: x.sum(1), **options)
    tuned = pickle.loads(pickle.dumps(result.kernel))
    assert [list(tuned(np.ones(shape))) for shape in [(2, 900), (8, 3)]] == [[900] * 2, [3] * 8]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"where": "m % TILE == 0"}, "takes m, which is not among TILE, n"),
        ({"where": "n < TILE"}, "no configuration was found"),
        ({"where": "TILE < n", "default": {"TILE": 64}}, "does not hold"),
        ({"sizes": [64]}, "args must be a function"),
        ({"args": arguments}, "pass sizes"),
        ({"args": arguments, "sizes": []}, "sizes must list"),
        ({"args": arguments, "sizes": 64}, "sizes must list"),
        ({"args": arguments, "sizes": [64], "expected": {0: 1}}, "expected must be a function"),
        ({"args": lambda n: [n], "sizes": [64]}, "for the size 64: twice takes 3 arguments"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(tw.InputError, match=words):
        tw.tune(KERNEL, {"TILE": [4, 64]}, **{"args": arguments(64), "expected": doubled} | options)


JOB = """
source = "twice.c"
entry = "twice"
options = ["-O{LEVEL}"]
where = ["n % TILE == 0", "LEVEL > 0"]
space = { TILE = [4, 64], LEVEL = [0, 1] }
args = [{ shape = "n", expected = "2 * x" }, { shape = "n" }, { value = [60, 2048] }]
"""


def test_a_job_has_sizes_constraints_on_arguments_and_options_for_each_configuration(tmp_path):
    (tmp_path / "twice.c").write_text(SOURCE)
    (job := tmp_path / "job.toml").write_text(JOB)
    results = json.loads(tilewright("tune", job, "--json").stdout)["results"]
    assert [each["statuses"] for each in results] == [{"ok": 1}, {"ok": 2}]
    assert "several sizes" in refusal("tune", str(job), "--output", str(tmp_path / "trials.csv"))
    job.write_text(JOB.replace("[60, 2048]", "[]"))
    assert "an item for each size" in refusal("tune", str(job))
