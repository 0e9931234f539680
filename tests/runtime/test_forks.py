"""After a fork every operator works or raises a clear error. Each test is a program of its own."""

import json

import pytest
from helpers.support import need_device, need_module, output_of, python

IN_CHILD = """
import gc, json, os, signal, sys
import numpy as np, scipy.sparse as sp, tilewright as tw

def in_child(calls):
    '''Prints what each call gives in a forked child, which then drops them all.'''
    sys.stdout.flush()
    if pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
        return
    signal.alarm(100)
    outcomes = {}
    for name, call in calls.items():
        try:
            outcomes[name] = float(call())
        except tw.Error as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    calls.clear()
    gc.collect()
    print(json.dumps(outcomes), flush=True)
    os._exit(0)
"""

EVERY_OPERATOR = """
from helpers.kernels import scaling
from tilewright import te
from tilewright.ragged import RaggedArray, plan_gemv, sequence

def operators(device):
    ones = np.ones(64, np.float32)
    sparse = tw.sparse.tune(2 * sp.eye_array(64, dtype="f4", format="csr"), device, budget=0)
    dense = tw.gemm.tune(4, 4, 2, a="fp32:row", b="fp32:row", c="fp32:row", device=device, budget=0)
    A, X, Y = (RaggedArray([each], device) for each in (ones[:4].reshape(2, 2), ones[:2], ones[:2]))
    plan = plan_gemv(1.0, A, [[0]], X, [[0]], 0.0, Y, budget=0)
    steps = sequence([plan, plan])
    P = te.placeholder((64,))
    Q = te.compute((64,), lambda i: 2 * P[i])
    s = te.create_schedule(Q.op)
    if device == "cpu":
        s[Q].parallel(Q.op.axis[0])
    else:
        s[Q].bind(Q.op.axis[0], te.thread_axis("threadIdx.x"))
    built = tw.build(s, [P, Q], "c" if device == "cpu" else device)
    space = {"FAULT": ["none"], "BLOCK": [32]}
    own = tw.tune(scaling(device), space, [0 * ones, ones, 64], {0: 2 * ones}).kernel
    calls = {
        "sparse": lambda: (sparse @ ones)[0],
        "dense": lambda: dense(ones[:8].reshape(4, 2), ones[:8].reshape(2, 4))[0, 0],
        "ragged": lambda: plan() or 2,
        "sequence": lambda: steps() or 2,
        "ragged array": lambda: Y[0][0],
        "schedule": lambda: built(ones, y := 0 * ones) or y[0],
        "own": lambda: own(y := 0 * ones, ones, 64) or y[0],
        "new": lambda: (tw.sparse.tune(2 * sp.eye_array(64, dtype="f4"), device, budget=0) @ ones)[0],
    }
    assert {float(call()) for call in calls.values()} == {2}
    return calls | {
        "block": lambda: (sparse @ np.ones((64, 2), "f4"))[0, 0],
        "new values": lambda: sparse.update_values(2 * ones) or 2,
    }

in_child(calls := operators(sys.argv[1]))
assert {float(call()) for call in calls.values()} == {2}
"""


def outcomes_of(program, *arguments):
    return json.loads(output_of(python(IN_CHILD + program, *arguments), 300))


def is_refusal(outcome):
    return str(outcome).startswith("DeviceError") and "forked process" in outcome and "spawn" in outcome


@pytest.mark.slow
def test_every_operator_works_on_the_cpu_and_names_the_fork_elsewhere(device):
    outcomes = outcomes_of(EVERY_OPERATOR, device)
    assert len(outcomes) == 10
    for name, outcome in outcomes.items():
        assert outcome == 2 if device == "cpu" else is_refusal(outcome), (name, outcome)


NEW_OPERATOR = """
in_child({"new": lambda: (tw.sparse.tune(2 * sp.eye_array(9), sys.argv[1], budget=0) @ np.ones(9))[0]})
"""
START_DRIVER = {
    "opencl": "import pyopencl as cl; cl.CommandQueue(cl.create_some_context(False))",
    "cuda": "from cuda.bindings import driver; driver.cuInit(0)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["opencl", "cuda"])
def test_a_child_can_start_a_driver_that_its_parent_has_not(name):
    assert outcomes_of(NEW_OPERATOR, need_device(name)) == {"new": 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["opencl", "cuda"])
def test_a_driver_that_other_code_started_is_refused_too(name):
    assert is_refusal(outcomes_of(START_DRIVER[name] + NEW_OPERATOR, need_device(name))["new"])


@pytest.mark.slow
def test_an_openmp_kernel_keeps_its_threads_in_a_child():
    program = """
source = '''#include <omp.h>
void count(int *y) {
#pragma omp parallel num_threads(3)
    if (omp_get_thread_num() == 2) *y = omp_get_num_threads();
}'''
kernel = tw.tune(tw.SourceKernel(source, "count"), {}, [np.zeros(1, "i4")], {0: 3}).kernel
call = lambda: kernel(y := np.zeros(1, "i4")) or y[0]
assert call() == 3
in_child({"first": call, "second": call})
"""
    assert outcomes_of(program) == {"first": 3, "second": 3}


@pytest.mark.slow
def test_a_child_packs_on_several_threads_after_pytorch_has_used_its_own():
    need_module("torch")
    program = """
import torch
op = tw.sparse.tune(sp.eye_array(300_000), "cpu", budget=0, threads=2)
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
in_child({"block": lambda: (op @ np.ones((300_000, 4))).sum()})
"""
    assert outcomes_of(program) == {"block": 1_200_000}


def test_a_lock_that_another_thread_holds_does_not_stop_a_child():
    program = """
import threading
op = tw.sparse.tune(2 * sp.eye_array(9), "cpu", budget=0)
held, done = threading.Event(), threading.Event()

def hold():
    with op._changing, op._lock:
        held.set()
        done.wait()

threading.Thread(target=hold).start()
held.wait()
try:
    in_child({"transpose": lambda: (op.T @ np.ones(9))[0], "block": lambda: (op @ np.ones((9, 2)))[0, 0]})
finally:
    done.set()
"""
    assert outcomes_of(program) == {"transpose": 2, "block": 2}
