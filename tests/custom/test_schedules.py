import numpy as np
import pytest

import tilewright as tw
from tilewright import te

A, B = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)


def matmul(rows, order, factor=1.0, gpu=False):
    a, b = te.placeholder((16, 16), name="A"), te.placeholder((16, 16), name="B")
    k = te.reduce_axis((0, 16))
    c = te.compute((16, 16), lambda i, j: te.sum(factor * a[i, k] * b[k, j], axis=k), name="C")
    s = te.create_schedule(c.op)
    outer, inner = rows.apply(s[c], c.op.axis[0])
    first, _ = order.apply(s[c], [c.op.axis[1], k])
    if gpu:
        s[c].bind(outer, te.thread_axis("blockIdx.x"))
        s[c].bind(inner, te.thread_axis("threadIdx.x"))
    else:
        s[c].parallel(first)
    return s, [a, b, c]


def test_a_function_that_makes_schedules_is_tuned(device):
    space = {"rows": te.splits(16, most=2), "order": te.orders(2), "gpu": [device != "cpu"]}
    result = tw.tune(matmul, space, [A, B, 0 * A], {"C": A @ B}, device=device)
    refused = [trial for trial in result.trials if trial.status != "ok"]
    # On the CPU the second order would run the reduction in parallel.
    assert [(t.status, t.config["order"]) for t in refused] == [("compile_error", (1, 0))] * 2 * (
        device == "cpu"
    )
    assert len(result.trials) == 4
    result.kernel(B, A, c := 0 * A)
    np.testing.assert_allclose(c, B @ A, atol=1e-4)


@pytest.mark.slow
def test_stored_trials_serve_only_while_the_function_builds_the_same():
    def run(factor):
        def schedule(config):
            return matmul(**config, factor=factor)

        return tw.tune(schedule, {"rows": te.splits(16, most=1), "order": te.orders(2)[:1]})

    first, again, changed = run(1.0), run(1.0), run(2.0)
    assert (first.new_trials, again.new_trials, changed.new_trials) == (1, 0, 1)
    assert again.reference == {"rows": (16, 1), "order": (0, 1)}
    changed.kernel(A, B, c := 0 * A)
    np.testing.assert_allclose(c, 2 * A @ B, atol=1e-4)


def test_symbolic_sizes_and_scalars_come_from_args():
    def axpy(tile):
        n, alpha = te.var("n"), te.var("alpha", "float32")
        x = te.placeholder((n,), name="x")
        y = te.compute((n,), lambda i: alpha * x[i], name="y")
        s = te.create_schedule(y.op)
        s[y].split(y.op.axis[0], tile)
        return s, [y, alpha, x]

    with pytest.raises(tw.InputError, match="pass args"):
        tw.tune(axpy, {"tile": [3]})
    assert tw.tune(axpy, {"tile": [3]}, [0 * A[0], 2, A[0]], {0: 2 * A[0]}).best.status == "ok"
    with pytest.raises(tw.InputError, match="must return a schedule"):
        tw.tune(lambda tile: None, {"tile": [3]})


def test_splits_and_orders():
    assert te.splits(12) == [(12, 1), (6, 2), (4, 3), (3, 4), (2, 6), (1, 12)]
    assert sorted(te.splits(8, 3, most=2)) == [(2, 2, 2), (4, 1, 2), (4, 2, 1), (8, 1, 1)]
    assert len(te.splits(512, 4)) == 220
    assert len(set(te.orders(4))) == 24
    with pytest.raises(tw.InputError, match="count"):
        te.orders(20)


@pytest.mark.slow
def test_a_mended_schedule_is_tried_again():
    def statuses(broken):
        def schedule(late):
            A = te.placeholder((8,), name="A")
            B = te.compute((8,), lambda i: A[i] + (2 if late and broken else 1), name="B")
            return te.create_schedule(B.op), [A, B]

        return [trial.status for trial in tw.tune(schedule, {"late": [0, 1]}).trials]

    assert (statuses(True), statuses(False)) == (["ok", "wrong"], ["ok", "ok"])
