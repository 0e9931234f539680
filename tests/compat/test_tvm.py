import copy
import importlib
import pickle
import sys

import numpy as np
import pytest
from helpers.support import refusal, tilewright

import tilewright as tw
import tilewright.compat.tvm as tvm

SCRIPT = """
import sys
import numpy as np
import tvm
import tvm.testing
import tvm.te.schedule
from tvm import te, tir
from tvm.contrib import cc, utils
from tvm.te import placeholder
from beside import FACTOR

A = placeholder((te.var("n"),), name="A")
B = te.compute(A.shape, lambda i: tir.Select(A[i] > 0, A[i] * FACTOR, tir.const(0, "float32")))
target = tvm.target.Target("llvm -mcpu=core-avx2", host="llvm")
with target, tvm.transform.PassContext(opt_level=3):
    f = tvm.build(te.create_schedule(B.op), [A, B], name="relu")
folder = utils.tempdir()
f.save(folder.relpath("f.o"))
cc.create_shared(folder.relpath("f.so"), [folder.relpath("f.o")])
dev = tvm.device(target.kind.name, 0)
a, b = tvm.nd.array(np.float32([-1, 2]), dev), tvm.nd.empty((2,), device=dev)
tvm.runtime.load_module(folder.relpath("f.so"))(a, b)
tvm.testing.assert_allclose(b.numpy(), [0, 6])
print(__name__, sys.argv[1:], b)
"""


def run_tvm(tmp_path, text, *arguments, **expected):
    (script := tmp_path / "my script.py").write_bytes(text.encode())
    return tilewright("run-tvm", script, *arguments, **expected)


@pytest.mark.parametrize("text", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_script_runs_with_its_imports_untouched(tmp_path, text):
    (tmp_path / "beside.py").write_text("FACTOR = 3")
    assert run_tvm(tmp_path, text, "--help", "x").stdout == "__main__ ['--help', 'x'] [0. 6.]\n"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("from tvm import relay; relay.var('x')", "tvm.relay.var (Relay)"),
        ("import topi.cuda; topi.cuda.schedule_reduce([])", "tvm.topi.cuda.schedule_reduce"),
        ("from tvm.contrib.download import download; download('')", "tvm.contrib.download.download"),
        ("import tvm; tvm.te.decl_tensor_intrin", "te.decl_tensor_intrin"),
    ],
)
def test_what_is_lacking_says_so_by_name(tmp_path, line, name):
    message = run_tvm(tmp_path, f"\n{line}", status=2).stderr
    assert f"line 2: {name} is not supported" in message


IMPORTS = """
import topi, topi.testing, topi.cuda
import tvm.relay.testing, tvm.topi.nn.conv2d, tvm.te.hybrid, tvm.tir.transform, tvm.auto_scheduler
from tvm import relay, rpc, auto_scheduler, runtime, te
from tvm._ffi.base import py_str
from tvm.autotvm.graph_tuner import DPTuner
from tvm.contrib import graph_executor, nvcc
from tvm.relay.op.contrib import *
from tvm.runtime import vm
from tvm.script import tir as T
from tvm.topi.nn.pad import pad
from tvm.topi.transform import reshape, gather_nd
from topi.nn.util import get_pad_tuple
from topi.util import get_const_tuple
assert topi is tvm.topi and relay.testing is tvm.relay.testing and pad is topi.nn.pad
image = topi.nn.conv2d(te.placeholder((1, 2, 5, 5)), te.placeholder((3, 2, 3, 3)), 1, 1, 1)
print(get_const_tuple(image.shape), get_pad_tuple("SAME", (4, 3)))
"""


def test_what_is_lacking_can_be_imported(tmp_path):
    assert run_tvm(tmp_path, IMPORTS).stdout == "(1, 3, 5, 5) (2, 1, 1, 1)\n"


@pytest.mark.parametrize(
    "use",
    ["x()", "x[0]", "x + 1", "2 * x", "list(x)", "int(x)", "not x", "isinstance(1, x)", "class C(x): pass"],
)
def test_any_use_of_what_is_lacking_raises(use):
    x = importlib.import_module("tilewright.compat.tvm.script.tir").Buffer
    with pytest.raises(tw.UnsupportedError, match=r"^tvm.script.tir.Buffer \(TVMScript\) is not"):
        exec(use, {"x": x})


def test_what_is_lacking_takes_no_settings_and_hides_no_misspelling():
    with pytest.raises(tw.UnsupportedError, match=r"tophub\.ROOT"):
        tvm.autotvm.tophub.ROOT = "."
    assert not hasattr(tvm, "biuld")


def test_a_module_runs_as_with_python_m(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "__main__.py").write_text(
        "import sys, tvm\nprint(__name__, sys.argv[0] == __file__, sys.argv[1:])\ntvm.rpc.connect()"
    )
    done = tilewright("run-tvm", "-m", "job", "-m", "x", "--help", status=2)
    assert done.stdout == "__main__ True ['-m', 'x', '--help']\n"
    assert "__main__.py, line 3: tvm.rpc.connect (RPC)" in done.stderr


@pytest.mark.parametrize("name", ["no_such_module", "no_such_script.py", "random.py", "email", ".x", ""])
def test_a_module_that_cannot_run_is_refused(name, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    assert f"cannot run -m {name}: " in refusal("run-tvm", "-m", name)


def test_a_scripts_own_failure_and_exit_status_pass_through(tmp_path):
    message = run_tvm(tmp_path, "1 / 0", status=1, traceback=True).stderr
    assert "ZeroDivisionError" in message
    assert "runpy" not in message
    run_tvm(tmp_path, "raise SystemExit(7)", status=7)
    assert "No such file" in tilewright("run-tvm", tmp_path / "none.py", status=2).stderr


def test_the_older_spellings(device):
    n = tvm.var("n")
    A, k = tvm.placeholder((4, n)), tvm.reduce_axis((0, n))
    B = tvm.compute((4,), lambda i: tvm.sum(tvm.expr.Select(A[i][k] > 0, A[i][k], 0), axis=k))
    s = tvm.create_schedule(B.op)
    tvm.schedule.AutoInlineInjective(s)
    if device != "cpu":
        s[B].bind(B.op.axis[0], tvm.thread_axis("threadIdx.x"))
    with tvm.build_config(auto_unroll_max_step=8):
        function = tvm.build(s, [A, B], target=device, target_host="llvm")
    ctx = tvm.context(device, 0)
    assert ctx == {"cpu": tvm.cpu, "cuda": tvm.gpu, "opencl": tvm.cl}[device](0)
    a, b = tvm.nd.array(np.ones((4, 3), A.dtype), ctx=ctx), tvm.nd.empty((4,), ctx=ctx)
    assert function.time_evaluator(function.entry_name, ctx=ctx, number=1)(a, b).mean > 0
    ctx.sync()
    assert b.asnumpy().tolist() == [3] * 4
    assert [module.get_source() for module in function.imported_modules] == [function.get_source()] * (
        device != "cpu"
    )


def test_an_ndarray_is_a_copy(device):
    values = np.arange(6).reshape(2, 3).T
    array = tvm.nd.array(values, tvm.device(device))
    array.numpy()[:] = 0
    assert (array.shape, array.dtype) == ((3, 2), "int64")
    np.testing.assert_array_equal(array.copyto(tvm.cpu()).numpy(), values)
    with pytest.raises(tw.InputError, match="shape"):
        array.copyfrom(values.T)


def test_assert_allclose_does_not_broadcast():
    with pytest.raises(AssertionError, match="shapes"):
        tvm.testing.assert_allclose(np.ones(3), np.ones((1, 3)))


def test_a_custom_pass_is_not_passed_over():
    with pytest.raises(tvm.TVMError, match="add_lower_pass"):
        tvm.transform.PassContext(config={"tir.add_lower_pass": [(1, print)]})


def test_a_copied_or_pickled_ndarray_has_memory_of_its_own(device):
    array = tvm.nd.array(np.ones(3), tvm.device(device))
    for other in copy.deepcopy(array), pickle.loads(pickle.dumps(array)):
        assert other.numpy().tolist() == [1] * 3
        other.copyfrom(np.zeros(3))
        assert array.numpy().tolist() == [1] * 3


def test_idioms_of_existing_programs():
    A = tvm.te.placeholder((tvm.tir.Var("n", "int32"), 3))
    assert [isinstance(extent, tvm.tir.Var) for extent in A.shape] == [True, False]
    assert [isinstance(extent, tvm.tir.expr.IntImm) for extent in A.shape] == [False, True]
    assert A.shape[1:] + [2] == [3] + tvm.te.placeholder(2).shape == (3, 2)  # noqa: RUF005
    assert importlib.import_module("tilewright.compat.tvm.te.tensor").Tensor is type(A)
    assert not tvm.device("metal", 0).exist
    with pytest.raises(tvm.TVMError, match="reduce_axis"):
        tvm.te.max(A[0, 0], axis=0)
    B = tvm.te.compute((), lambda: A[0, 0])
    lowered = tvm.lower(tvm.te.create_schedule(B.op), [A, B])
    assert lowered["main"].splitlines()[1:] == ["    compute[()] = placeholder[0, 0]"]
    assert lowered.script() == lowered.astext(show_meta_data=False) == str(lowered)
    assert "__global__" in tvm.build(lowered, "cuda").get_source()


def test_a_module_that_a_script_imports_and_a_process_that_it_spawns(tmp_path):
    (tmp_path / "helper.py").write_text("import tvm\ndef fail():\n    tvm.te.var('n') / 2")
    script = """
import concurrent.futures, multiprocessing, helper
from tvm.contrib import nvcc
if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(type(pool.submit(helper.fail).exception()).__name__)
    helper.fail()
"""
    done = run_tvm(tmp_path, script, status=2)
    assert done.stdout == "InputError\n"
    assert "helper.py, line 3: n / 2 divides integers" in done.stderr
