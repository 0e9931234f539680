"""Every kernel, on every device, against SciPy."""

import platform
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import absent, assert_product, need_module, oclgrind, uneven, vector, with_lengths

import tilewright as tw
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.sparse import candidate
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.packing.layout import pack
from tilewright.sparse.space import design_of
from tilewright.sparse.task import SpmvTask
from tilewright.tuning.task import Pruned

H100 = DeviceInfo("cuda", "cuda:0", "H100", 132, 80 << 30, 1024, 48 << 10)


def check(matrix, config, device):
    """Plain and scaled products, then an x with infinities and NaNs. Padding is unbounded here."""
    packed, design = as_matrix(matrix), design_of(config)
    program = device.prepare(candidate.launches(packed, design, pack(packed, design, 2), device.info))

    def product(x, y, alpha, beta):
        source, target = device.upload(x), device.upload(y.copy())
        program(device.stream, source.handle, target.handle, alpha, beta)
        result = np.empty_like(y)
        device.read(target, result)
        return result

    x, old = vector(matrix.shape[1], matrix.dtype), vector(matrix.shape[0], matrix.dtype, 2)
    assert_product(product(x, np.full_like(old, np.nan), 1.0, 0.0), matrix, x)
    assert_product(product(x, old, -2.0, 0.5), matrix, x, -2.0, 0.5, old)
    x[::97], x[1::389] = np.inf, np.nan
    assert_product(product(x, old, 1.0, 0.0), matrix, x)


def samples(matrix, info, count, seed=0):
    """`count` random configurations of each format that the device can run."""
    task, rng = SpmvTask(as_matrix(matrix), info), random.Random(seed)
    for space in task.space().members:
        draws = (space.sample(rng) for _ in range(1000))
        yield from [config for config in draws if not task.prune(config)][:count]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_designs_are_right_on_uneven_rows(device, dtype):
    matrix, target = uneven(dtype), open_device(device, 3 if device == "cpu" else None)
    configs = list(
        samples(matrix, target.info, {"cpu": 8, "opencl": 3, "cuda": 15}[device], dtype(0).itemsize)
    )
    with ThreadPoolExecutor() as pool:
        kernels = [candidate.kernels(as_matrix(matrix), design_of(c), target.info)[0] for c in configs]
        list(pool.map(target.compile, kernels))
    for config in configs:
        check(matrix, config, target)


LENGTHS = st.lists(st.sampled_from([0, 0, 1, 2, 5, 31, 32, 33, 64, 65, 129, 513, 1100]), max_size=150)


@settings(max_examples=60)
@given(lengths=LENGTHS, columns=st.sampled_from([1100, 65_535, 65_537, 200_000]), seed=st.integers(0, 999))
def test_random_layouts_are_right_on_random_rows(device, lengths, columns, seed):
    """The layout varies freely; what is compiled in stays few, so that this is quick."""
    rng, target = random.Random(seed), open_device(device)
    config = {
        "short_columns": rng.random() < 0.7,
        "longest": rng.choice([32, 64, 256]),
        "piece": rng.choice([32, 512]),
    }
    if device == "cpu":
        config |= {"threads": rng.choice([1, 2, 5]), "stealing": rng.random() < 0.5, "gather": False}
        config |= {"prefetch": 2048}
        formats = [{"format": "sliced", "width": 8}, {"format": "csr_nonzeros", "lanes": 8}]
    else:
        config |= {"block": 64, "unroll": 4, "streaming": False}
        formats = [
            {"format": "sliced", "stack": 2},
            {"format": "csr_rows", "lanes": 4},
            {"format": "csr_nonzeros"},
        ]
    config |= rng.choice(formats)
    if config["format"] == "sliced":
        config |= {"window": rng.choice([1, 4, 64]), "depth": rng.choice([1, 3, 16, 1024])}
    check(with_lengths(lengths, columns, seed, spread=rng.choice([None, 2000])), config, target)


@pytest.mark.parametrize("span", [65_534, 65_535, 65_536])
def test_columns_at_the_edge_of_16_bits(device, span):
    matrix = sp.csr_array(([2.0, 3.0, 5.0], [7, 7 + span, 8], [0, 2, 3]), shape=(2, 70_000))
    target = open_device(device)
    for config in SpmvTask(as_matrix(matrix), target.info).priors():
        check(matrix, config, target)


@pytest.mark.parametrize("window", [32768, 1 << 30])
def test_rows_that_move_far_when_sorted(device, window):
    lengths = np.ones(70_000, int)
    lengths[[32_767, 69_999]], lengths[[0, 32_768]] = 3, 0
    indices = np.concatenate([np.arange(length) for length in lengths])
    matrix = sp.csr_array((vector(len(indices)), indices, np.r_[0, lengths.cumsum()]), shape=(70_000, 3))
    target = open_device(device)
    check(matrix, SpmvTask(as_matrix(matrix), target.info).priors()[0] | {"window": window}, target)


@pytest.mark.parametrize("compiler", ["cc -mno-avx", "clang"])
def test_the_portable_vector_path_and_clang(compiler, monkeypatch):
    if compiler != "clang" and platform.machine() != "x86_64":
        pytest.skip("the portable path is already the native one here")
    monkeypatch.setenv("CC", compiler)
    try:
        target = open_device("cpu")
    except tw.DeviceMissingError as error:
        absent("clang", str(error))
    assert compiler == "clang" or target.info.vector_bytes == 16
    matrix = uneven(np.float32)
    for config in samples(matrix, target.info, 3):
        check(matrix, config, target)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_cuda_kernels_compile_without_a_gpu(architecture):
    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    for dtype in (np.float32, np.float64):
        matrix = uneven(dtype)
        for config in samples(matrix, H100, 3):
            [kernel] = candidate.kernels(as_matrix(matrix), design_of(config), H100)
            assert nvrtc.cubin(kernel, architecture).startswith(b"\x7fELF")


def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    code = """
import sparse.test_kernels as t
matrix, device = t.with_lengths([3, 0, 40, 700, 1, 17] * 7, 70_000, spread=2000), t.open_device("opencl")
for config in t.samples(matrix, device.info, 2):
    t.check(matrix, config | {"longest": 64, "piece": 512, "block": 64}, device)
print(device.info.model)
"""
    assert oclgrind(code) == ("", "Oclgrind Simulator\n")


def test_padding_past_the_bound_is_pruned_before_packing():
    matrix = as_matrix(with_lengths([60, 0, 0, 0, 0, 0, 0, 0] * 50, 100))
    task = SpmvTask(matrix, open_device("cpu").info)
    config = task.priors()[0] | {"width": 8, "window": 1, "depth": 64}
    with pytest.raises(Pruned, match=r"padding stores 8\.00x"):
        task.build(config)
    # Sorted, the 50 rows that have entries fill 7 slices.
    assert task.layout(design_of(config | {"window": 1024})).tile_entries.sum() == 7 * 8 * 60


def test_short_columns_take_two_bytes_where_they_fit():
    matrix = as_matrix(with_lengths([64] * 64, 60_000))
    config = SpmvTask(matrix, H100).priors()[-1]
    sizes = [
        pack(matrix, design_of(config | {"short_columns": short}), 1).stream.nbytes for short in (True, False)
    ]
    assert sizes == [10 * matrix.nnz, 12 * matrix.nnz]


@pytest.mark.parametrize("dropped", [slice(0, 1), slice(500_000, 502_048)])
def test_verification_notices_entries_missing_from_a_short_or_a_giant_row(dropped, monkeypatch):
    matrix = with_lengths([5, 1_000_000], 1_000_000, dtype=np.float32)
    lossy = matrix.copy()
    lossy.data[dropped] = 0
    layout = SpmvTask.layout
    monkeypatch.setattr(
        SpmvTask, "layout", lambda task, design: layout(SpmvTask(as_matrix(lossy), task.device), design)
    )
    with pytest.raises(tw.TuningError, match="should be"):
        SparseOperator(as_matrix(matrix), None, open_device("cpu"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape",
    [{"format": "sliced", "width": 32}, *({"format": "csr_nonzeros", "lanes": 1 << bit} for bit in range(6))],
    ids=str,
)
def test_every_vector_width_with_and_without_gather_instructions(dtype, shape):
    matrix, target = uneven(dtype), open_device("cpu")
    config = next(
        c for c in SpmvTask(as_matrix(matrix), target.info).priors() if c["format"] == shape["format"]
    )
    for gather in (False, True):
        check(matrix, config | shape | {"gather": gather}, target)
