"""Gradients for blocks, for values that come with the call, and for sampled products."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import need_device, with_lengths
from helpers.torch_cases import assert_close, assert_gradients, compiled

import tilewright as tw

MATRIX = sp.csr_array(with_lengths([0, 9, 2, 1, 0, 3], 9, dtype=np.float32))
ROWS, COLUMNS = (each.tolist() for each in MATRIX.tocoo().coords)


def dense(values):
    found = values.new_zeros(*values.shape[:-1], *MATRIX.shape)
    found[..., ROWS, COLUMNS] = values
    return found


def attention(op, u, v, x):
    return op(x, values=op.sddmm(u, v).tanh())


def dense_attention(u, v, x):
    return dense((u @ v.mT)[..., ROWS, COLUMNS].tanh()) @ x


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("leading", "of_values", "k"), [((2,), (2,), (3,)), ((2, 2), (), (5,)), ((), (), ())]
)
def test_gradcheck(torch, place, leading, of_values, k):
    op = tw.sparse.tune(MATRIX.astype(float), place, budget=0)
    u, v, w = (
        torch.randn(shape, dtype=torch.float64, device=place, requires_grad=True)
        for shape in ((*leading, 6, *k), (*leading, 9, *k), (*of_values, op.nnz))
    )
    assert torch.autograd.gradcheck(lambda x, w: op(x, alpha=2.0, values=w), (v, w))
    assert torch.autograd.gradcheck(op.sddmm, (u, v))
    assert torch.autograd.gradcheck(op, (v,))


def test_attention(torch, place, maybe_compiled):
    op = tw.sparse.tune(MATRIX, place, budget=0)
    inputs = [torch.randn(2, size, 16, device=place, requires_grad=True) for size in (6, 9, 9)]
    assert_gradients(maybe_compiled(attention)(op, *inputs), dense_attention(*inputs), inputs)


def test_autocast(torch, place, maybe_compiled):
    op = tw.sparse.tune(MATRIX, place, budget=0)
    x, w = (torch.randn(shape, device=place, requires_grad=True) for shape in ((9, 16), (op.nnz,)))

    def layer(x, w):
        with torch.autocast(place, torch.bfloat16):
            return op @ x, op(x, values=w), op.sddmm(x[:6], x), op @ x[:, 0]

    results = maybe_compiled(layer)(x, w)
    assert [each.dtype for each in results] == [torch.bfloat16] * 3 + [torch.float32]
    expected = (dense(x.new_tensor(MATRIX.data)) + dense(w)) @ x
    found = results[0].float() + results[1]
    assert_close(found, expected, 0.05)
    assert_close(*(torch.autograd.grad(each.sum(), [x, w]) for each in (found, expected)), 0.05)
    with torch.no_grad():
        assert_close(layer(x, w)[1], results[1])


@pytest.mark.parametrize("layout", ["to_sparse_csr", "to_sparse_coo"])
def test_a_tuned_tensors_own_values_are_read_at_each_call_and_get_a_gradient(torch, place, layout):
    tensor = getattr(torch.tensor(MATRIX.toarray(), device=place), layout)().requires_grad_()
    op, x = tw.sparse.tune(tensor, place, columns=16, budget=0), torch.randn(9, 16, device=place)
    for _ in range(2):
        plain, tensor.grad = tensor.detach().to_dense().requires_grad_(), None
        for each in op, plain:
            (each.T @ (each @ x)).square().sum().backward()
        assert tensor.grad.layout == tensor.layout
        assert_close(tensor.grad.to_dense(), plain.grad * (plain != 0), 1e-3)
        tensor.detach().values().mul_(0.5)
    assert_close(op.detach() @ x, tensor.detach().to_dense() @ x)
    assert_close((x.T @ op.T).detach(), x.T @ tensor.detach().to_dense().T)


def test_a_tuned_tensor_that_gets_other_entries_is_refused(torch):
    tensor = torch.nn.Parameter(torch.eye(3).to_sparse_csr())
    op, x = tw.sparse.tune(tensor, "cpu", budget=0), torch.arange(3.0)
    assert_close(torch.compile(lambda x: op @ x, backend="aot_eager")(x), x)
    tensor.detach().col_indices().copy_(torch.tensor([2, 1, 0]))
    with pytest.raises(tw.InputError, match="no longer has the entries"):
        op @ x


def test_a_factor_is_applied_before_float16_can_overflow(torch, place, maybe_compiled):
    op = tw.sparse.tune(sp.csr_array(np.ones((1, 1000), np.float32)), place, budget=0)
    x = torch.full((1000, 16), 100.0, device=place).half().requires_grad_()
    for y in maybe_compiled(lambda x: (op(x, alpha=1e-3), (op / 1000) @ x))(x):
        assert_close(y, torch.full_like(y, 100).half())


def test_what_cannot_have_a_gradient_is_refused(torch):
    op, x, w = (
        tw.sparse.tune(MATRIX, "cpu", budget=0),
        torch.ones(9, 4),
        torch.ones(MATRIX.nnz, requires_grad=True),
    )
    for call in (
        lambda: op(x, torch.ones(6, 4), values=w),
        lambda: op.bind(x, values=w),
        lambda: op(x.numpy(), values=w),
        lambda: op.sddmm(x[:6] * w[0], x, out=w.detach()),
        lambda: tw.sparse.tune(torch.sparse_coo_tensor([[0, 0], [1, 1]], w[:2], (2, 2)), "cpu"),
    ):
        with pytest.raises(tw.InputError, match=r"requires grad|not a tensor"):
            call()


def test_a_whole_step_in_a_cuda_graph(torch):
    op = tw.sparse.tune(MATRIX, need_device("cuda"), budget=0)
    inputs = [torch.randn(size, 16, device="cuda", requires_grad=True) for size in (6, 9, 9)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradients = torch.autograd.grad(attention(op, *inputs).square().sum(), inputs)
    function = compiled(attention, "inductor", mode="reduce-overhead")
    for _ in range(3):
        for each in inputs:
            each.detach().normal_()
        graph.replay()
        expected = torch.autograd.grad(dense_attention(*inputs).square().sum(), inputs)
        torch.compiler.cudagraph_mark_step_begin()
        again = torch.autograd.grad(function(op, *inputs).square().sum(), inputs)
        for found, other, wanted in zip(gradients, again, expected, strict=True):
            assert_close(found, wanted, 1e-3)
            assert_close(other, wanted, 1e-3)
