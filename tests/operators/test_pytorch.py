"""Operators under torch.compile, autograd and CUDA graphs, beside PyTorch's own products in float64."""

import gc
import weakref
from functools import cache, partial

import numpy as np
import pytest
from support import ROOT, need_device, need_module, output_of, python, vector, with_lengths

import tilewright as tw

M, N, K, GROUPS = 24, 40, 32, 3
ENDS = [5, 5, 20]
KINDS = {
    "plain": {"b": "fp32:column"},
    "by_column": {"a": "fp32:column", "c": "fp32:column"},
    "half": {"a": "bf16:row", "b": "bf16:column", "c": "fp32:row"},
    "ranged": {"m": (0, M)},
    "blocked": {"b": "fp32:nZ", "c": "fp32:zN"},
    "gelu": {"kind": "matmul_gelu", "b": "fp32:column"},
    "scaled": {"kind": "quant_matmul", "a": "int8:row", "b": "int8:column", "c": "fp32:row"},
    "sliced": {"kind": "grouped_matmul_slice_m", "b": "fp32:column", "group_count": GROUPS},
    "listed": {"kind": "grouped_matmul", "c": "fp32:column", "group_count": GROUPS},
}


@pytest.fixture
def torch():
    torch = need_module("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return need_device(request.param)


@pytest.fixture(params=["uncompiled", "aot_eager"])
def maybe_compiled(request, torch):
    return (lambda f: f) if request.param == "uncompiled" else compiled


def compiled(function, backend="aot_eager", **options):
    return need_module("torch").compile(function, fullgraph=True, backend=backend, **options)


def sparse(place="cpu", dtype=np.float64, seed=0):
    """A 5 x 7 operator, and its matrix as a dense tensor."""
    matrix = with_lengths([3, 0, 6, 1, 2], 7, dtype=dtype)
    matrix.data = vector(matrix.nnz, dtype, seed)
    return tw.sparse.tune(matrix, place, budget=0), need_module("torch").tensor(
        matrix.toarray(), device=place
    )


def new_gemm(kind, place="cpu"):
    options = {"m": M, "a": "fp32:row", **KINDS[kind]}
    return tw.gemm.tune(n=N, k=K, device=place, budget=0, **options)


gemm = cache(new_gemm)


def arguments(kind, place="cpu", m=M):
    torch = need_module("torch")
    random = partial(torch.randn, device=place)
    a, b = random(m, K) / 4, random(N, K).T
    match kind:
        case "by_column":
            return a.T.contiguous().T, b.contiguous()
        case "half":
            return a.bfloat16(), b.bfloat16()
        case "blocked":
            return a, tw.gemm.pack(b, "nZ")
        case "gelu":
            return a, b, random(N)
        case "scaled":
            return (40 * a).to(torch.int8), (10 * b).to(torch.int8), random(N), random(m)
        case "sliced":
            return a, random(GROUPS, N, K).mT, torch.tensor(ENDS, device=place)
        case "listed":
            sizes = (M, N, K // GROUPS), (0, 3, 2), (3, 5, 0), (7, 1, 9)
            return [random(m, k) for m, _, k in sizes], [random(k, n) for _, n, k in sizes]
    return a, b


def expected(kind, a, b, *vectors):
    torch = need_module("torch")
    if kind == "listed":
        return [expected("plain", x, y) for x, y in zip(a, b, strict=True)]
    if kind == "blocked":
        return tw.gemm.pack(expected("plain", a, tw.gemm.unpack(b, "nZ", (K, N))), "zN")
    c = a.double() @ b.double()
    if kind == "gelu":
        c = torch.nn.functional.gelu(c + sum(vectors), approximate="tanh")
    elif kind == "scaled":
        c = c * vectors[0] * vectors[1][:, None]
    elif kind == "sliced":
        group = (torch.arange(len(a), device=a.device)[:, None] >= vectors[0]).sum(1)
        c = sum(c[g] * (group == g)[:, None] for g in range(GROUPS))
    return c.float()


def assert_close(actual, wanted, tolerance=1e-4):
    need_module("torch").testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance)


def assert_gradients(result, wanted, inputs, tolerance=1e-4):
    torch = need_module("torch")
    weights = torch.randn_like(wanted)
    assert_close(result, wanted)
    assert_close(*(torch.autograd.grad(each, inputs, weights) for each in (result, wanted)), tolerance)


def counting(graphs):
    """A backend that lists what it is given."""
    return lambda graph, inputs: graphs.append(graph) or graph


def every_sparse_call(op, x, block, y, step):
    op(x, out=y, alpha=2.0, beta=-1)
    z = op(x, out=y.new_full(y.shape, np.nan), alpha=step, beta=0 * step)
    return op @ x, op(x, alpha=3), op @ block, op.T @ y, op.matvec(x), op.rmatvec(y), z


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
    with pytest.raises((TypeError, RuntimeError), match=r"TypeError|unsupported operand"):
        maybe_compiled(lambda x: x @ op)(x)


def test_bad_tensors_get_the_same_message_when_compiled(torch):
    (op, _), mm, x, (a, b) = sparse(), gemm("plain"), torch.ones(7).double(), arguments("plain")
    listed = gemm("listed")
    for call, message in [
        (lambda: op @ x[:6], r"x has shape \(6,\), and the operator needs \(7,\)"),
        (lambda: op @ x.float(), "x is torch.float32, and the operator is torch.float64"),
        (lambda: op(x, out=x[:5].float(), alpha=2), "out is torch.float32"),
        (lambda: mm(a[0], b), r"a has shape \(32,\)"),
        (lambda: mm(a, b.half()), "b is torch.float16"),
        (lambda: listed([a], [a]), "must be m x k and k x n"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            compiled(call)()


@pytest.mark.parametrize(("dtype", "shape"), [(np.float64, (7,)), (np.complex128, (7, 3))])
def test_the_gradient_of_a_sparse_product(torch, place, maybe_compiled, dtype, shape):
    op, dense = sparse(place, dtype)
    x = dense.new_tensor(vector(shape, dtype)).requires_grad_()
    result = maybe_compiled(lambda x: op.T @ op(x, alpha=2.0).mul_(3))(x)
    assert_gradients(result, 6 * dense.T @ dense @ x, x)


def test_new_values_between_a_product_and_its_gradient_are_refused(torch, place, maybe_compiled):
    op, dense = sparse(place)
    x, function = dense.new_ones(7).requires_grad_(), maybe_compiled(lambda x: op @ x)
    for _ in range(10):
        before = function(x)
        op.update_values(-dense[dense != 0])
        dense = -dense
        assert_gradients(function(x), dense @ x, x)
        with pytest.raises(tw.InputError, match="update_values has changed the operator"):
            before.sum().backward()


@pytest.mark.parametrize(
    ("kind", "places"),
    [
        ("plain", [0, 1]),
        ("plain", [0]),
        ("by_column", [1]),
        ("half", [0, 1]),
        ("gelu", [0, 1, 2]),
        ("sliced", [0]),
    ],
)
def test_the_gradients_of_dense_products(torch, place, maybe_compiled, kind, places):
    mm, given = gemm(kind, place), arguments(kind, place)
    inputs = [given[i].requires_grad_() for i in places]
    result = maybe_compiled(lambda *given: mm(*given).add_(1))(*given)
    assert_gradients(result, expected(kind, *given) + 1, inputs, 0.06 if kind == "half" else 1e-4)


def test_gradients_over_a_range_of_m(torch, place, maybe_compiled):
    mm = gemm("ranged", place)
    function = maybe_compiled(lambda a, b: mm(a, b))
    for m in (M, 17, 19, 0):
        given = [each.requires_grad_() for each in arguments("ranged", place, m)]
        assert_gradients(function(*given), expected("ranged", *given), given)


def test_gradients_through_inductor(torch, place):
    mm, (op, dense), given = gemm("gelu", place), sparse(place, np.float32), arguments("gelu", place)
    for each in given:
        each.requires_grad_()
    result = compiled(lambda *given: op @ mm(*given)[:7], "inductor")(*given)
    assert_gradients(result, dense @ expected("gelu", *given)[:7], given)


def test_a_result_keeps_its_operator_until_it_goes_unless_compiled(torch):
    mm, (a, b) = new_gemm("plain"), arguments("plain")
    gone, c = weakref.ref(mm), mm(a.requires_grad_(), b)
    of_compiled = compiled(lambda mm: mm(a, b))(mm)
    del mm
    assert_gradients(c, expected("plain", a, b), a)
    del c
    gc.collect()
    assert gone() is None
    with pytest.raises(tw.InputError, match="operator has been dropped"):
        of_compiled.sum().backward()


def test_an_argument_that_has_no_gradient_is_named(torch, maybe_compiled):
    def wanting(tensor):
        return tensor.clone().requires_grad_()

    (op, _), x, y = sparse(), torch.ones(7).double(), torch.ones(5).double()
    plain, blocked, scaled, sliced, listed = map(
        arguments, ("plain", "blocked", "scaled", "sliced", "listed")
    )
    for operator, given, name in [
        (op, (wanting(x), y), "x"),
        (op, (x, wanting(y), 1.0, 2.0), "out"),
        (op, (wanting(x), None, wanting(x[0])), "alpha"),
        (gemm("plain"), (plain[0], wanting(plain[1]), torch.ones(M, N)), "b"),
        (gemm("plain"), (*plain, wanting(torch.ones(M, N))), "out"),
        (gemm("blocked"), (wanting(blocked[0]), blocked[1]), "a"),
        (gemm("scaled"), (*scaled[:3], wanting(scaled[3])), "per_token_scale"),
        (gemm("sliced"), (wanting(sliced[0]), wanting(sliced[1]), sliced[2]), "b"),
        (gemm("listed"), (listed[0], [*listed[1][:3], wanting(listed[1][3])]), r"b\[3\]"),
    ]:
        torch.compiler.reset()
        function = maybe_compiled(lambda operator, given: operator(*given))
        with pytest.raises(tw.InputError, match=rf"^{name} requires grad.*pass {name}\.detach"):
            function(operator, given)
    with torch.no_grad():
        function(operator, given)


def test_other_kinds_of_derivative_fail_clearly(torch, maybe_compiled):
    (op, _), x, forward_ad = sparse(), torch.ones(7).double(), torch.autograd.forward_ad

    def dual(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(op @ forward_ad.make_dual(x, x)).tangent

    for call in (
        dual,
        lambda x: torch.func.jvp(op, (x,), (x,)),
        lambda x: torch.func.grad(lambda x: (op @ x).sum())(x),
        lambda x: torch.vmap(lambda x: op @ x)(x[None]),
    ):
        # The compiler quotes our error in its own.
        with pytest.raises((tw.InputError, RuntimeError), match=r"forward mode|torch\.vmap"):
            maybe_compiled(call)(x)


@pytest.mark.filterwarnings("ignore")
def test_tracers_that_would_leave_the_product_out_are_refused(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    (op, _), mm, listed, (a, b) = sparse(), gemm("plain"), gemm("listed"), arguments("plain")
    for function in (lambda a: mm(a, b), lambda a: op @ a[0, :7].double(), lambda a: listed([a], [b])[0]):
        for trace in (torch.jit.trace, lambda function, a: make_fx(function)(a)):
            with pytest.raises(tw.InputError, match="out of their graphs"):
                trace(function, a)


@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_second_derivative_is_refused(torch, backend):
    mm, (a, b) = gemm("plain"), arguments("plain")
    c = (compiled(lambda a, b: mm(a, b), backend) if backend else mm)(a.requires_grad_(), b.requires_grad_())
    with pytest.raises(tw.InputError, match="no second derivative"):
        torch.autograd.grad(c.sum(), a, create_graph=True)


def test_the_mixture_of_experts_example(torch, place):
    run = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    options = "--device", place, "--budget", "0", "--tokens", "24", "32", "--experts", "8"
    lines = output_of(python(run, ROOT / "examples" / "mixture_of_experts.py", *options), 600).splitlines()
    errors = [float(line.split()[-1]) for line in lines if "Tilewright" in line]
    assert len(errors) == (2 if place == "cpu" else 6)
    assert max(errors) < (1e-5 if place == "cpu" else 2e-2)


def refill(kind, given, turn):
    """New numbers in the same memory."""
    for old, new in zip(given, arguments(kind, "cuda"), strict=True):
        for target, source in zip(old, new, strict=True) if kind == "listed" else [(old, new)]:
            target.copy_(source)
    if kind == "sliced":
        given[2].copy_(given[2].new_tensor([turn, 3 * turn, M - turn]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_first_call_can_be_captured_and_replayed(torch, kind):
    mm, given, graph = new_gemm(kind, need_device("cuda")), arguments(kind, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = mm(*given)
    for turn in range(3):
        refill(kind, given, turn)
        # An eager call between replays must leave the graph's scratch and table alone.
        mm(*arguments(kind, "cuda"))
        graph.replay()
        assert_close(result, expected(kind, *given))


def test_first_sparse_calls_can_be_captured_and_replayed(torch):
    (op, dense), graph = sparse(need_device("cuda")), torch.cuda.CUDAGraph()
    x, block, y = dense.new_ones(7), dense.new_ones(7, 3), dense.new_zeros(5)
    with torch.cuda.graph(graph):
        results = op @ block, op.T @ op(x, out=y, beta=1.0)
    for _ in range(3):
        after = y + dense @ x.normal_()
        block.normal_()
        graph.replay()
        assert_close(results, (dense @ block, dense.T @ after))


def test_a_backward_pass_can_be_captured_and_replayed(torch):
    mm, (op, dense) = gemm("gelu", need_device("cuda")), sparse("cuda", np.float32)
    given = [each.requires_grad_() for each in arguments("gelu", "cuda")]
    graphed = torch.cuda.make_graphed_callables(lambda *given: op @ mm(*given)[:7], tuple(given))
    for _ in range(3):
        given = [each.requires_grad_() for each in arguments("gelu", "cuda")]
        assert_gradients(graphed(*given), dense @ expected("gelu", *given)[:7], given)


def reducing_overhead(function):
    """It fails if the compiler makes no CUDA graph."""
    from torch._dynamo.utils import counters

    function = compiled(function, "inductor", mode="reduce-overhead")

    def call(*given):
        skips = counters["inductor"]["cudagraph_skips"]
        need_module("torch").compiler.cudagraph_mark_step_begin()
        result = function(*given)
        assert counters["inductor"]["cudagraph_skips"] == skips
        return result

    return call


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_in_the_compilers_cuda_graphs(torch, kind):
    mm, given = new_gemm(kind, need_device("cuda")), arguments(kind, "cuda")
    function = reducing_overhead(lambda *given: mm(*given))
    for turn in range(4):
        refill(kind, given, turn)
        assert_close(function(*given), expected(kind, *given))


def test_the_compilers_cuda_graphs_tell_operators_apart_and_follow_new_values(torch):
    pairs = [sparse(need_device("cuda"), seed=seed) for seed in range(3)]
    function, x = reducing_overhead(lambda op, x: 2 * (op @ x)), pairs[0][1].new_ones(7)
    for op, dense in 4 * pairs:
        assert_close(function(op, x.normal_()), 2 * dense @ x)
    # A matrix of ones stores no values, so its design must give way.
    ones = with_lengths([7] * 50, 7) != 0
    op = tw.sparse.tune(ones.astype(float), "cuda", budget=0)
    for values in (np.ones(350), vector(350), -vector(350)):
        op.update_values(values)
        for _ in range(4):
            assert_close(function(op, x), 2 * x.new_tensor(values).view(50, 7) @ x)


def test_gradients_in_the_compilers_cuda_graphs(torch):
    mm, (op, dense) = new_gemm("gelu", need_device("cuda")), sparse("cuda", np.float32)
    function = compiled(lambda *given: op @ mm(*given)[:7], "inductor", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        given = [each.requires_grad_() for each in arguments("gelu", "cuda")]
        assert_gradients(function(*given), dense @ expected("gelu", *given)[:7], given)
    torch.compiler.cudagraph_mark_step_begin()
    result = function(*given)
    op.update_values(-dense[dense != 0])
    with pytest.raises(tw.InputError, match="update_values has changed the operator"):
        result.sum().backward()
