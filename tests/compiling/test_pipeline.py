"""Programs with products of 16-bit or 8-bit matrices, which run in the GEMM family's kernels."""

import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.expressions import arrays_for, layer, product
from helpers.support import FIXTURES, need_device, need_module

import tilewright as tw
from tilewright import te
from tilewright.compiling.products import Product, cut_at_products
from tilewright.te.auto.examples import problem_of


def assert_layer(f, dtype="float16", seed=0):
    x, w, v, bias, y = arrays = arrays_for(layer(96, 104, 112, dtype), seed)
    f(*arrays)
    x, w, v = (each.astype(float) for each in (x, w, v))
    np.testing.assert_array_equal(y, np.maximum(2 * x @ w.T + bias, 0) @ v + x)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_products_and_the_stages_between_them_are_one_function(device, dtype, tmp_path):
    f = tw.compile(layer(96, 104, 112, dtype), device, budget=0)
    assert f.schedule.count("tw.gemm.tune(") == 2
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda seed: assert_layer(f, dtype, seed), range(9)))
    f.save(tmp_path / "layer.twk")
    assert_layer(tw.load_module(tmp_path / "layer.twk"), dtype)
    assert_layer(pickle.loads(pickle.dumps(f)), dtype)
    assert_layer(lambda *arrays: tw.sequence([f.bind(*arrays)])(), dtype)
    with pytest.raises(tw.FileError, match="holds code"):
        tw.load(tmp_path / "layer.twk")


def test_tensors_on_a_gpu_and_in_a_graph():
    f, torch = tw.compile(layer(96, 104, 112), need_device("cuda"), budget=0), need_module("torch")

    def in_graph(*arrays):
        tensors = [torch.from_numpy(each).cuda() for each in arrays]
        for _ in range(2):
            f(*tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            f(*tensors)
        assert torch.equal(tensors[-1].clone(), (tensors[-1].zero_(), graph.replay(), tensors[-1])[-1])
        arrays[-1][:] = tensors[-1].cpu().numpy()

    for seed in 0, 1:
        assert_layer(in_graph, seed=seed)


def test_a_file_of_format_1_loads():
    assert_layer(tw.load_module(FIXTURES / "pipeline-v1.twk"))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_it_exports_to_c(where, tmp_path):
    tw.compile(layer(96, 104, 112), need_device(where), budget=0).export(tmp_path, "layer")
    done = subprocess.run(
        "make -s example && ./example", shell=True, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_bytes_are_searched_and_the_printed_product_is_the_same():
    f, scope = tw.compile(tensors := product(128, 128, 64, "int8", "int32"), "cpu", budget=100, trials=2), {}
    a, b, c = arrays_for(tensors)
    f(a, b, c)
    np.testing.assert_array_equal(c, a.astype(int) @ b)
    exec(f.schedule, scope)
    assert (scope["product"].source, len(f.tuning.trials)) == (f.source, 2)


H, k, r = te.placeholder((128, 128), "float16"), te.reduce_axis((0, 128)), te.reduce_axis((0, 127))
T = te.compute(H.shape, lambda i, j: H[j, i].astype("float32"))
SHIFTED = te.compute(H.shape, lambda i, j: H[(i + 1) % 128, j])


@pytest.mark.parametrize(
    ("element", "layouts"),
    [
        (lambda i, j: te.sum(H[i, k] * H[k, j], axis=k), ("fp16:row", "fp16:row", "fp16:row")),
        (lambda i, j: te.sum(T[k, j] * T[i, k], axis=k), ("fp16:column", "fp16:column", "fp32:row")),
        (lambda i, j: te.sum(SHIFTED[i, k] * H[j, k], axis=k), ("fp16:row", "fp16:column", "fp16:row")),
        (lambda i, j: te.sum(H[i, r] * H[r, j], axis=r), None),
        (lambda i, j: te.sum(H[i, k] * H[k, i], axis=k), None),
        (lambda i, j: te.sum(H[i, k] * H[k, j], axis=k, where=k < j), None),
        (lambda i, j: te.max(H[i, k] * H[k, j], axis=k), None),
        (lambda i, j: te.sum(H[i, k].astype("int32") * H[k, j].astype("int32"), axis=k), None),
    ],
)
def test_only_a_plain_product_counts(element, layouts):
    parts = cut_at_products(problem_of([H, te.compute(H.shape, element)], None))
    assert [part.layouts for part in parts if isinstance(part, Product)] == ([layouts] if layouts else [])


def test_a_pipeline_has_the_methods_of_a_built_function(tmp_path):
    A, B, k = te.placeholder((128, 128), "int8"), te.placeholder((128, 128), "int8"), te.reduce_axis((0, 128))
    C = te.compute((128, 128), lambda i, j: te.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k))
    f, ones, out = (
        tw.compile([A, B, C], "cpu", budget=0, name="mm"),
        np.ones((128, 128), "int8"),
        np.zeros((128, 128), "int32"),
    )
    assert "tw.gemm.tune(" in f.schedule
    assert f.get_source() == f.source
    assert f.time_evaluator("mm", number=2)(ones, ones, out).mean > 0
    f.export_library(tmp_path / "mm.so")
    tw.load_module(tmp_path / "mm.so")["mm"](ones, 2 * ones, out)
    assert (out == 256).all()
