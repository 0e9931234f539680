"""`tvm.auto_scheduler`."""

import json

import numpy as np
import pytest
from helpers.expressions import arrays_for, product
from helpers.support import FIXTURES

import tilewright as tw
import tilewright.compat.tvm as tvm
from tilewright.compat.tvm import auto_scheduler

LOG = FIXTURES / "auto-scheduler-v1.json"
auto_scheduler.register_workload("matmul", product)


def new_task(target="llvm"):
    return auto_scheduler.SearchTask(func="matmul", args=(48, 64, 32), target=tvm.target.Target(target))


def assert_right(schedule, tensors):
    a, b, c = arrays_for(tensors)
    tvm.build(schedule, tensors, "llvm")(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


def test_a_search_is_logged_resumed_and_applied(tmp_path):
    task, path = new_task(), tmp_path / "log.json"
    assert "C(i, j) = sum(A[i, k] * B[k, j], axis=[k])" in str(task.compute_dag)
    for count, total in (2, 2), (1, 3):
        callbacks = [auto_scheduler.RecordToFile(path)]
        task.tune(auto_scheduler.TuningOptions(num_measure_trials=count, measure_callbacks=callbacks))
        assert len(path.read_text().splitlines()) == total
    assert_right(*new_task().apply_best(path))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "saved", [lambda text: text, lambda text: f"\ufeff# mine\n\n{text}{text[:99]}".replace("\n", "\r\n")]
)
def test_a_log_of_format_1_gives_its_fastest_schedule(saved, tmp_path):
    rows = [json.loads(row) | {"seconds": 2 - i} for i, row in enumerate(LOG.read_text().splitlines())]
    (path := tmp_path / "log.json").write_bytes(
        saved("".join(f"{json.dumps(row)}\n" for row in rows)).encode()
    )
    assert_right(*new_task().apply_best(path))
    path.with_name("last.json").write_text(json.dumps(rows[-1]))
    path.with_name("first.json").write_text(json.dumps(rows[0]))
    best, last, first = (
        new_task().print_best(tmp_path / f"{name}.json") for name in ("log", "last", "first")
    )
    assert best == last != first


@pytest.mark.parametrize(
    "text",
    [
        None,
        '{"i": [], "r": [], "v": "v0.6"}\n',
        lambda row: row.replace("split", "__init__"),
        lambda row: row.replace('"local"', '"a\\"+b"'),
    ],
)
def test_with_no_record_of_its_own_it_warns_and_guesses(text, tmp_path):
    if text:
        (tmp_path / "log.json").write_text(text(LOG.read_text()) if callable(text) else text)
    with pytest.warns(UserWarning, match="first guess"):
        assert_right(*new_task().apply_best(tmp_path / "log.json"))


def test_topis_own_reducers_are_scheduled():
    x, a = (
        tvm.te.placeholder((70, 300)),
        np.random.default_rng(0).uniform(0.9, 1.1, (70, 300)).astype("float32"),
    )
    large = tvm.topi.greater(x, 1.099)
    outputs = [tvm.topi.argmax(x, 1), tvm.topi.prod(x, 1), tvm.topi.any(large, 1), tvm.topi.all(large, 1)]
    results = [np.empty(70, each.dtype) for each in outputs]
    tw.compile([x, *outputs], "cpu", budget=0)(a, *results)
    for found, expected in zip(
        results, [a.argmax(1), a.prod(1), (a > 1.099).any(1), (a > 1.099).all(1)], strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_bad_input_is_explained(tmp_path):
    (tmp_path / "log.json").write_text(LOG.read_text().replace('{"name": "C"}', '{"name": "D"}'))
    with pytest.raises(tw.FileError, match="damaged schedule"):
        new_task().apply_best(tmp_path / "log.json")
    with pytest.raises(tw.InputError, match="registered workload"):
        auto_scheduler.SearchTask(func="other", target="llvm")
    with pytest.raises(tw.UnsupportedError, match="extract_tasks"):
        auto_scheduler.extract_tasks()
