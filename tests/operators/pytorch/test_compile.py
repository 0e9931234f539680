"""Operators under torch.compile and other tracers."""

import gc
import sys
import types
import weakref

import numpy as np
import pytest
from helpers.support import ROOT, output_of, python, vector
from helpers.torch_cases import (
    KINDS,
    M,
    arguments,
    assert_close,
    assert_gradients,
    compiled,
    expected,
    gemm,
    sparse,
)

import tilewright as tw


def counting(graphs):
    """A backend that lists what it is given."""
    return lambda graph, inputs: graphs.append(graph) or graph


def every_sparse_call(op, x, block, y, step):
    op(x, out=y, alpha=2.0, beta=-1)
    z = op(x, out=y.new_full(y.shape, np.nan), alpha=step, beta=0 * step)
    return op @ x, op(x, alpha=3), op @ block, op.T @ y, op.matvec(x), op.rmatvec(y), z


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype"), [("eager", np.float32), ("aot_eager", np.complex128), ("inductor", np.float64)]
)
def test_sparse_calls_compile_whole(torch, place, backend, dtype):
    op, dense = sparse(place, dtype)
    x, block, y, step = (dense.new_tensor(vector(shape, dtype)) for shape in (7, (7, 3), 5, 1))
    product, after = dense @ x, 2 * dense @ x - y
    wanted = product, 3 * product, dense @ block, dense.T @ after, product, dense.mH @ after, step * product
    assert_close(compiled(every_sparse_call, backend)(op, x, block, y, step), wanted)
    assert_close(y, after)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_compiles_whole(torch, place, kind):
    mm, given = gemm(kind, place), arguments(kind, place)
    wanted = expected(kind, *given)
    out = list(map(torch.empty_like, wanted)) if kind == "listed" else torch.empty_like(wanted)

    def both(*given):
        mm(*given, out=out)
        return mm(*given)

    result = compiled(both)(*given)
    assert_close([result, out], [wanted, wanted])
    torch.testing.assert_close(result, mm(*given), rtol=0, atol=0, check_stride=True)


@pytest.mark.slow
def test_inductor_passes_weights_as_they_lie_and_knows_the_results_layouts(torch, place):
    kinds = "plain", "by_column", "blocked", "gelu", "scaled", "sliced", "listed"
    operators, given = [gemm(kind, place) for kind in kinds], [arguments(kind, place) for kind in kinds]

    def doubled():
        *results, listed = (mm(*each) for mm, each in zip(operators, given, strict=True))
        return [2 * c for c in (*results, *listed)]

    function = compiled(doubled, "inductor")
    *wanted, listed = (expected(kind, *each) for kind, each in zip(kinds, given, strict=True))
    assert_close(function(), [2 * c for c in (*wanted, *listed)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}


def test_a_range_of_m_compiles_once(torch):
    mm, graphs = gemm("ranged"), []
    function = compiled(lambda a, b: mm(a, b) + 1, counting(graphs), dynamic=True)
    for m in (7, 2, 3, 16, 17, M):
        given = arguments("ranged", m=m)
        assert_close(function(*given), expected("ranged", *given) + 1)
    assert len(graphs) == 1
    with pytest.raises(tw.InputError, match="m from 0 to 24"):
        function(*arguments("ranged", m=M + 1))
    assert torch.is_grad_enabled()


def test_changing_factors_do_not_compile_again_and_again(torch):
    (op, dense), x = sparse(), torch.randn(7).double()
    function = compiled(lambda y, alpha, beta: op(x, out=y, alpha=alpha, beta=beta))
    for alpha in np.linspace(2, 3, 12).tolist():
        assert_close(function(torch.ones(5).double(), alpha, -alpha), alpha * dense @ x - alpha)


@pytest.mark.slow
def test_each_operator_gives_its_own_result_however_it_is_reached(torch):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return self.op @ x

    layer, names, x = Layer(), {}, torch.randn(7).double()
    by_attribute, by_global = compiled(layer), compiled(eval("lambda x: op @ x", names))
    by_argument, by_closure = compiled(lambda op, x: op.T @ (op @ x)), compiled(lambda x: op @ x)
    for seed in range(3):
        op, dense = sparse(seed=seed)
        layer.op = names["op"] = op
        assert_close([by_attribute(x), by_global(x), by_closure(x)], [dense @ x] * 3)
        assert_close(by_argument(op, x), dense.T @ dense @ x)


@pytest.mark.slow
def test_compiled_code_serves_many_operators_and_keeps_none_alive(torch):
    function, x = compiled(lambda op, x: op @ x), torch.randn(7, dtype=torch.float64, requires_grad=True)
    for seed in range(12):
        op, dense = sparse(seed=seed)
        assert_gradients(function(op, x), dense @ x, x)
        gone, op = weakref.ref(op), None
        gc.collect()
        assert gone() is None


PROCESS = """
import sys, numpy as np, scipy.sparse as sp, tilewright as tw
rows = int(sys.argv[1])
op = tw.sparse.tune(sp.csr_array(np.full((rows, 4), rows / 2)), "cpu", budget=0)
mm = tw.gemm.tune(2, rows, 4, a="fp32:row", device="cpu", budget=0)
op @ np.ones(4), op.rmatvec(np.ones(rows)), mm(np.ones((2, 4), "f"), np.ones((4, rows), "f"))
assert "torch" not in sys.modules
import torch
a, b = torch.ones(2, 4), torch.ones(4, rows)
y, c = torch.compile(lambda x: (op @ x, mm(a, b)), fullgraph=True)(torch.ones(4).double())
print(y.tolist(), *c.shape)
"""


@pytest.mark.slow
def test_pytorch_may_come_last_and_its_cache_confuses_no_operators(torch):
    assert output_of(python(PROCESS, "2")) == "[4.0, 4.0] 2 2\n"
    assert output_of(python(PROCESS, "3")) == "[6.0, 6.0, 6.0] 2 3\n"


def test_other_arrays_still_work_where_the_graph_may_break(torch):
    (op, dense), x = sparse(), torch.randn(7).double()
    function = torch.compile(lambda x: (op @ x.tolist(), op @ x.numpy()), backend="eager")
    assert_close(list(map(torch.tensor, function(x))), [dense @ x] * 2)


def test_a_product_from_the_left_is_not_taken_for_one_from_the_right(torch, maybe_compiled):
    (op, dense), x = sparse(), torch.randn(7).double()
    with torch.device("cpu"):
        assert_close(maybe_compiled(lambda x: op @ x)(x), dense @ x)
    rows = torch.randn(3, 5).double()
    assert_close(maybe_compiled(lambda x: (x[0] @ op, x @ op))(rows), (rows[0] @ dense, rows @ dense))


def test_bad_tensors_get_the_same_message_when_compiled(torch):
    (op, _), mm, x, (a, b) = sparse(), gemm("plain"), torch.ones(7).double(), arguments("plain")
    listed = gemm("listed")
    for call, message in [
        (lambda: op @ x[:6], r"x has shape \(6,\), and the operator needs \(7,\)"),
        (lambda: op(x, out=x[:5].float(), alpha=2), "out is float32"),
        (lambda: mm(a[0], b), r"a has shape \(32,\)"),
        (lambda: mm(a, b.half()), "b is float16"),
        (lambda: listed([a], [a]), r"b\[0\] has shape"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            compiled(call)()


@pytest.mark.filterwarnings("ignore")
def test_tracers_that_would_leave_the_product_out_are_refused(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    (op, _), mm, listed, (a, b) = sparse(), gemm("plain"), gemm("listed"), arguments("plain")
    for function in (lambda a: mm(a, b), lambda a: op @ a[0, :7].double(), lambda a: listed([a], [b])[0]):
        for trace in (torch.jit.trace, lambda function, a: make_fx(function)(a)):
            with pytest.raises(tw.InputError, match="out of their graphs"):
                trace(function, a)


@pytest.mark.slow
def test_the_mixture_of_experts_example(torch, place):
    run = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    options = "--device", place, "--budget", "0", "--tokens", "24", "32", "--experts", "8"
    lines = output_of(python(run, ROOT / "examples" / "mixture_of_experts.py", *options), 600).splitlines()
    errors = [float(line.split()[-1]) for line in lines if "Tilewright" in line]
    assert len(errors) == (2 if place == "cpu" else 6)
    assert max(errors) < (1e-5 if place == "cpu" else 2e-2)


def test_tracing_leaves_lazy_modules_alone(torch, monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            touched.append(name)
            return super().__getattribute__(name)

    touched, (op, dense) = [], sparse()
    x, function = torch.ones(7, dtype=torch.float64), lambda x: op @ x
    compiled(function)(x)
    torch.compiler.reset()
    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    assert_close(compiled(function)(x), dense @ x)
    assert touched == []


def test_after_a_graph_break_the_compiler_stays_out_of_the_binder(torch, monkeypatch):
    """It would trace whatever runs beneath compiled code, and fail if a module is imported meanwhile."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    traced, run = set(), InstructionTranslator.run
    monkeypatch.setattr(
        InstructionTranslator, "run", lambda self: traced.add(self.f_code.co_filename) or run(self)
    )
    (op, dense), listed, x = sparse(), gemm("listed"), torch.randn(7).double()
    a, step = np.ones((2, 2), np.float32), op.bind(np.repeat(x.numpy(), 2)[::2])

    def function(x):
        return op @ x.tolist(), op @ x.numpy(), op @ x.numpy().astype(np.float32), step(), listed([a], [a])[0]

    *products, c = torch.compile(function, backend="eager")(x)
    assert_close(list(map(torch.tensor, products)), [dense @ x] * 4)
    assert (c == 2).all()
    assert any("test_compile" in each for each in traced)
    assert [each for each in traced if "binding" in each or "runtime" in each] == []
