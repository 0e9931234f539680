"""Exported operators, built with make and run as their examples, from C++, and through their C functions."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
from fuzz import sparse as sparse_fuzz
from fuzz.gemm import assert_gemm, random_case
from helpers.support import H100, absent, assert_product, need_device, need_module, uneven, vector

import tilewright as tw
from tilewright.gemm import exporting
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.engines import Engines
from tilewright.gemm.kinds import operator_of
from tilewright.operators import export
from tilewright.runtime.registry import open_device

OK, ARGUMENT, FILE, DATA = range(4)
BFLOAT16, FLOAT32, INT64 = 2, 3, 7
# Long rows are summed in a second pass, through scratch.
DESIGN = "bands(32) { sort(window=8) warp(nonzeros=128) } { block(chunk=128) warp(chunk=32) }"
# Optimizing a kernel takes longer than all else in a test.
UNOPTIMIZED = "ARCH=-march=native -O0" if platform.machine() == "x86_64" else "ARCH=-O0"


def need_tools(device):
    for tool in ["make"] + ["nvcc"] * (device == "cuda"):
        if not shutil.which(tool):
            absent(tool, f"{tool} is not installed")


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def passes(folder, *settings):
    run("make", "-j4", *settings, cwd=folder)
    said = run(folder / "example").stdout
    share, time = re.fullmatch(
        r"right: the largest error is (.+) of its bound\n(.+) us a call\n", said
    ).groups()
    assert float(share) <= 1
    assert float(time) > 0


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Built:
    """An export whose example has passed, with its library loaded into this process."""

    def __init__(self, op, folder, name, quickly=True, **options):
        self.op, self.folder, self.name, self.device = op, folder, name, open_device(op.device)
        self.cuda = self.device.info.kind == "cuda"
        need_tools(self.device.info.kind)
        op.export(folder, name=name, **options)
        passes(folder, *[UNOPTIMIZED] * (quickly and not self.cuda))
        run(
            "nvcc" if self.cuda else "cc",
            "-shared",
            "-o",
            "it.so",
            f"{name}.o",
            f"lib{name}.a",
            "-lm",
            cwd=folder,
        )
        self.library = ctypes.CDLL(str(folder / "it.so"))
        status, self.handle = self.load(folder / f"{name}.bin")
        assert status == OK

    def load(self, path):
        handle = ctypes.c_void_p(1)
        return self.library[f"{self.name}_load"](ctypes.byref(handle), bytes(path)), handle

    def call(self, *arguments):
        stream = [ctypes.c_void_p(self.device.stream)] * self.cuda
        return self.library[f"{self.name}_run"](self.handle, *arguments, *stream)

    def result(self, out, *arguments):
        """Arrays go to the device, and `out`, which is one of them, comes back."""
        buffers = {
            id(each): self.device.upload(each.copy()) for each in arguments if isinstance(each, np.ndarray)
        }
        given = [
            ctypes.c_void_p(buffers[id(each)].handle) if id(each) in buffers else each for each in arguments
        ]
        assert self.call(*given) == OK
        result = np.empty_like(out)
        self.device.read(buffers[id(out)], result)
        return result


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def target(request):
    return need_device(request.param)


@pytest.fixture(scope="module")
def web(target, tmp_path_factory):
    """A loaded operator, in a folder whose name means much to make and the shell."""
    folder = tmp_path_factory.mktemp("web")
    tw.sparse.tune(uneven(), target, design=DESIGN).save(folder / "web.twk")
    return Built(tw.load(folder / "web.twk"), folder / "new" / "a $(b) 'c' #é", "web", quickly=False)


@pytest.fixture(scope="module")
def quantised(target, tmp_path_factory):
    op = tw.gemm.tune((0, 4), 48, 80, "quant_matmul", "int8:row", "u8:column", "bf16:row", target, budget=0)
    return Built(op, tmp_path_factory.mktemp("quantised"), "layer")


@pytest.fixture(scope="module")
def op():
    return tw.sparse.tune(uneven(), "cpu", design=DESIGN)


def test_a_sparse_export_gives_the_operators_very_bits_from_many_threads(web):
    matrix = uneven()
    assert "scratch_bytes = 0;" not in (web.folder / "web.c").read_text()

    def check(seed):
        x, old = vector(matrix.shape[1], seed=seed), vector(matrix.shape[0], seed=seed + 100)
        y = web.result(old, x, old, ctypes.c_double(-2), ctypes.c_double(0.5))
        assert_product(y, matrix, x, -2, 0.5, old)
        np.testing.assert_array_equal(y, web.op(x, old, -2.0, 0.5))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(40)))


def test_a_complex_block_wider_than_one_pass_takes_complex_factors(target, tmp_path):
    class Complex(ctypes.Structure):
        _fields_ = ("real", ctypes.c_float), ("imag", ctypes.c_float)

    matrix = uneven(np.complex64)[:40, :3000]
    built = Built(tw.sparse.tune(matrix, target, budget=0), tmp_path, "waves", vectors=35)
    x, old = (vector((size, 35), np.complex64, size) for size in matrix.shape[::-1])
    y = built.result(old, x, old, Complex(-2, 1), Complex(0, 0.5))
    assert_product(y, matrix, x, -2 + 1j, 0.5j, old)


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 3])
def test_a_range_of_m_is_served_with_scales_of_any_type_or_none(quantised, m):
    rng = np.random.default_rng(m)
    a, b = rng.integers(-128, 128, (m, 80), np.int8), rng.integers(0, 256, (48, 80), np.uint8)
    scale, by_token = rng.random(48).astype(ml_dtypes.bfloat16), rng.random((m, 1), np.float32)
    c = np.full((4, 48), 7, ml_dtypes.bfloat16)
    both = quantised.result(c, m, a, b, scale, BFLOAT16, by_token, FLOAT32, c)
    assert_gemm(both[:m], a, b.T, scale=scale.astype(float) * by_token)
    assert (both[m:] == 7).all()
    assert_gemm(quantised.result(c, m, a, b, None, FLOAT32, by_token, FLOAT32, c)[:m], a, b.T, scale=by_token)


def test_slices_of_m_follow_each_calls_ends(target, tmp_path):
    op = tw.gemm.tune(
        40, 24, 32, "grouped_matmul_slice_m", "fp32:row", device=target, group_count=3, budget=0
    )
    a, b, c = (vector(shape, np.float32) for shape in [(40, 32), (3, 32, 24), (40, 24)])
    c = Built(op, tmp_path, "experts").result(c, a, b, np.array([9, 2, 33]), INT64, c)
    assert_gemm(c[:9], a[:9], b[0])
    assert_gemm(c[9:33], a[9:33], b[2])
    assert not c[33:].any()


def test_a_list_may_be_longer_than_the_tuned_one_and_of_other_sizes(target, tmp_path):
    class Product(ctypes.Structure):
        _fields_ = *((name, ctypes.c_void_p) for name in "abc"), *((name, ctypes.c_int) for name in "mnk")

    op = tw.gemm.tune([64, 16], [32, 48], 64, "grouped_matmul", "fp16:row", device=target, budget=0)
    built = Built(op, tmp_path, "lists")
    sizes = [(5, 7, 9), (0, 3, 3), (70, 33, 41), (4, 4, 0), (16, 32, 48), (32, 16, 16), (1, 1, 1)]
    arrays = [[vector(each, np.float16, k) for each in [(m, k), (k, n), (m, n)]] for m, n, k in sizes]
    buffers = [list(map(built.device.upload, each)) for each in arrays]
    products = (Product * 7)(
        *(Product(*(each.handle for each in abc), *mnk) for abc, mnk in zip(buffers, sizes, strict=True))
    )
    assert built.call(products, ctypes.c_size_t(7)) == OK
    for (a, b, c), (*_, buffer) in zip(arrays, buffers, strict=True):
        built.device.read(buffer, c)
        assert_gemm(c, a, b)
    products[6].c = products[2].b + 16
    assert built.call(products, ctypes.c_size_t(7)) == ARGUMENT
    products[0].k = -1
    assert built.call(products, ctypes.c_size_t(1)) == ARGUMENT


def test_gelu_in_blocks_passes_its_example(target, tmp_path):
    need_tools(target)
    tw.gemm.tune(21, 37, 40, "matmul_gelu", "fp32:zN", "fp32:row", "fp32:nZ", target, budget=0).export(
        tmp_path
    )
    passes(tmp_path, *[UNOPTIMIZED] * (target == "cpu"))
    assert "gemm_run(" in (tmp_path / "gemm.h").read_text()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("m", "options"),
    [
        ((1, 4), {"b": "int4:asymmetric:64", "gated": True, "extras": {"int": "n", "m": "mn"}}),
        (5, {"b": "int8:column", "kind": "grouped_matmul_slice_m", "extras": {"int": "gn", "m": "m"}}),
        (5, {"kind": "batched_matmul", "extras": {"int": "gn", "m": "mn"}}),
    ],
)
def test_epilogues_quantizing_and_batches_pass_their_examples(target, tmp_path, m, options):
    need_tools(target)

    def epilogue(*given):
        return given[0] * (given[-2][1] if options.get("gated") else given[-2]) + tw.te.erf(given[-1])

    tw.gemm.tune(
        m, 36, 160, a="bf16:row", device=target, budget=0, group_count=3, epilogue=epilogue, **options
    ).export(tmp_path)
    passes(tmp_path, *[UNOPTIMIZED] * (target == "cpu"))
    assert "extra_int_type" in (tmp_path / "gemm.h").read_text()


def test_bad_arguments_are_refused_before_anything_runs(web, quantised):
    memory, factors = web.device.zeros(2 << 20), (ctypes.c_double(1), ctypes.c_double(0))

    def at(offset):
        return ctypes.c_void_p(memory.handle + offset)

    rows, columns = web.op.shape
    assert web.call(at(0), at(8 * columns), *factors) == OK
    assert web.call(at(8 * rows), at(0), *factors) == OK
    for x, y in [(None, at(0)), (at(0), None), (at(0), at(8 * columns - 8)), (at(8 * rows - 8), at(0))]:
        assert web.call(x, y, *factors) == ARGUMENT
    assert web.call(at(0), at(8 * columns + 4), *factors) == ARGUMENT
    for m, kind, status in [(4, FLOAT32, OK), (0, FLOAT32, OK), (5, FLOAT32, ARGUMENT), (4, INT64, ARGUMENT)]:
        assert quantised.call(m, at(0), at(4096), at(8192), kind, None, FLOAT32, at(12288)) == status
    web.device.synchronize()


def test_data_that_is_missing_cut_extended_or_damaged_is_refused(web, tmp_path):
    data, path = (web.folder / "web.bin").read_bytes(), tmp_path / "web.bin"
    assert web.load(path)[0] == web.load(tmp_path)[0] == FILE
    places = 0, *range(len(data) // 2, len(data) // 2 + 8), len(data) - 1
    for bad in (
        b"",
        data[:-1],
        data + b"\0",
        *(data[:i] + bytes([data[i] ^ 4]) + data[i + 1 :] for i in places),
    ):
        path.write_bytes(bad)
        status, handle = web.load(path)
        assert (status, handle.value) == (DATA, None)


def test_the_example_fails_on_an_error_of_one_part_in_a_million_million(web, tmp_path):
    folder = shutil.copytree(web.folder, tmp_path / "copy")
    source = folder / "web.c"
    source.write_text(
        source.read_text().replace("0(frame, x, y, alpha,", "0(frame, x, y, alpha * (1 + 1e-12),")
    )
    run("make", cwd=folder)
    assert "wrong: element" in run(folder / "example", status=1).stderr
    (folder / "web.bin").unlink()
    assert "web.bin: the data file cannot be read" in run(folder / "example", status=2).stderr


def test_two_exports_link_into_one_cpp_program(web, quantised, tmp_path):
    if not shutil.which("c++"):
        absent("c++", "there is no C++ compiler")
    (tmp_path / "main.cpp").write_text("""
        #include "web.h"
        #include "layer.h"
        int main(int, char **paths) {
            web_operator *web; layer_operator *layer;
            if (web_load(&web, paths[2]) != WEB_ERROR_DATA) return 1;
            if (web_load(&web, paths[1]) || layer_load(&layer, paths[2])) return 2;
            web_destroy(web), layer_destroy(layer);
        }""")
    for each in web, quantised:
        for file in f"{each.name}.h", f"lib{each.name}.a":
            shutil.copy(each.folder / file, tmp_path)
        # Whatever else they define would meet the program's own names.
        names = re.findall(r" [A-Z] (\w+)", run("nm", "-g", "--defined-only", each.folder / file).stdout)
        assert f"{each.name}_run" in names
        assert all(name.startswith((f"{each.name}_", "tilewright_")) for name in names)
    compiler = ["nvcc"] if web.cuda else ["c++", "-Wall", "-Wextra", "-pedantic", "-Werror", "-pthread"]
    run(*compiler, "main.cpp", "libweb.a", "liblayer.a", "-o", "main", cwd=tmp_path)
    run(tmp_path / "main", web.folder / "web.bin", quantised.folder / "layer.bin")


def test_exporting_again_replaces_its_own_files_and_no_others(op, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    tw.gemm.tune((0, 4), 48, 80, "quant_matmul", "int8:row", "u8:column", "bf16:row", "cpu", budget=0).export(
        tmp_path, "web"
    )
    assert "web_kernel_1.c" in contents(tmp_path)
    (tmp_path / "example").write_text("built")
    op.export(tmp_path, "web")
    after = contents(tmp_path)
    assert (after["notes.txt"], after["example"]) == (b"mine", b"built")
    assert b"WEB_ROWS" in after["web.h"]
    assert "web_kernel_1.c" not in after

    with pytest.raises(tw.FileError, match="holds the export web"):
        op.export(tmp_path, "other")
    (tmp_path / "example.c").write_text("edited")
    with pytest.raises(tw.FileError, match=r"would replace example\.c"):
        op.export(tmp_path, "web")
    assert contents(tmp_path) == after | {"example.c": b"edited"}


@pytest.mark.parametrize(
    "file", ["Makefile", "example", "spmv_kernel_0.c", "spmv.o", ".tilewright-export.json"]
)
def test_a_users_file_in_the_way_stops_the_export(op, tmp_path, file):
    (tmp_path / file).write_text("mine")
    with pytest.raises(tw.FileError, match=f"would replace {file}.*use another folder"):
        op.export(tmp_path)
    assert contents(tmp_path) == {file: b"mine"}


@pytest.mark.parametrize("renames", [0, 4, 14])
def test_a_failed_export_leaves_things_as_they_were(op, tmp_path, monkeypatch, renames):
    op.export(tmp_path)
    before, rename, left = contents(tmp_path), Path.rename, [renames]

    def failing(source, target):
        left[0] -= 1
        if left[0] == -1:
            raise OSError(28, os.strerror(28))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    other = tw.sparse.tune(2 * uneven(), "cpu", design=DESIGN)
    for folder in tmp_path, tmp_path / "new" / "deep":
        with pytest.raises(tw.FileError, match="No space left"):
            other.export(folder)
        assert contents(tmp_path) == before
        left[0] = 3


def test_the_compilers_name_reaches_the_shell_as_it_is(op, tmp_path, monkeypatch):
    need_tools("cpu")
    compiler = tmp_path / "my $(cc) #1"
    compiler.write_text('#!/bin/sh\necho "called as $0"\n')
    compiler.chmod(0o755)
    monkeypatch.setattr("tilewright.runtime.cc.program", lambda: (str(compiler),))
    op.export(tmp_path / "out")
    assert run("make", "-s", "spmv.o", cwd=tmp_path / "out").stdout == f"called as {compiler}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"name": name}, "letters, digits")
            for name in ["", "9a", "a b", "../a", "a\n", "é", "$(a)", None]
        ),
        ({"name": "Example"}, "would clash"),
        *(({"vectors": count}, "vectors must be") for count in [0, 1.5, True, "2"]),
        ({"folder": None}, "expected the path"),
        ({"folder": ""}, "not the name of a folder"),
        ({"folder": __file__}, "Not a directory"),
        ({"folder": f"{__file__}/below"}, "Not a directory"),
    ],
)
def test_bad_input_is_explained(op, tmp_path, options, message):
    with pytest.raises(tw.InputError, match=message):
        op.export(**{"folder": tmp_path / "out"} | options)
    assert not contents(tmp_path)


def test_an_opencl_operator_is_told_the_way_out(tmp_path):
    with pytest.raises(tw.InputError, match="exports are C or CUDA; tune it with device='cpu'"):
        export.check(tmp_path, "spmv", replace(H100, kind="opencl", name="opencl:0"))


def test_a_hopper_export_holds_the_tuned_machine_code_and_links_with_no_gpu(tmp_path):
    need_module("cuda.bindings.nvrtc", "nvrtc")
    from tilewright.runtime import nvrtc

    problem, case = random_case("wgmma", 0, H100, 300)
    launches = Engines(problem, H100).of(case).launches(case)
    assert any(launch.maps for launch in launches)
    bucket = SimpleNamespace(problem=problem, case=case, launches=launches, device=SimpleNamespace(info=H100))
    export.write(tmp_path, "gemm", exporting.package([bucket], None))
    assert all(nvrtc.cubin(each.kernel, "sm_90a") in contents(tmp_path)["gemm.bin"] for each in launches)
    need_tools("cuda")
    run("make", "-j2", cwd=tmp_path)
    folder = shutil.copytree(tmp_path, tmp_path / "$(echo ran >&2)")
    assert not run("make", "-s", "gemm_kernel_0.o", cwd=folder).stderr


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("engine", ["sparse", "wgmma", "mma"])
def test_random_designs_pass_their_examples_on_a_gpu_as_tuned_and_from_source(engine, seed, tmp_path):
    device = open_device(need_device("cuda"))
    need_tools("cuda")
    if engine == "sparse":
        matrix, count, design, _ = sparse_fuzz.case(seed, device.info)
        tw.sparse.tune(matrix, "cuda", design=design, max_padding=50).export(tmp_path, vectors=count)
    else:
        if device.info.capability != 90:
            absent("hopper", "the cases are drawn for a Hopper GPU")
        operator_of([Bucket(*random_case(engine, seed, device.info, 700), device)], None).export(tmp_path)
    passes(tmp_path)
    passes(tmp_path, "-B", "FROM_SOURCE=1")


@pytest.mark.slow
@pytest.mark.parametrize("updatable", [False, True])
@pytest.mark.parametrize("storage", ["indices(diagonals)", "blocks(3, 3) block(count=4)"])
def test_one_triangle_of_a_symmetric_matrix(storage, updatable, tmp_path):
    need_tools("cpu")
    upper = sp.diags_array([vector(300 - k, seed=k) for k in range(9)], offsets=range(9), format="csr")
    op = tw.sparse.tune(upper + upper.T, "cpu", design=f"{storage} thread(rows=1) values(symmetric)")
    op.export(tmp_path, updatable=updatable)
    passes(tmp_path, UNOPTIMIZED)
