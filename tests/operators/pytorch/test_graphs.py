"""Operators in CUDA graphs."""

import numpy as np
import pytest
from helpers.support import need_device, need_module, vector, with_lengths
from helpers.torch_cases import (
    KINDS,
    M,
    arguments,
    assert_close,
    assert_gradients,
    compiled,
    expected,
    gemm,
    new_gemm,
    sparse,
)

import tilewright as tw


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
