"""A user's kernel is compiled from its files as they are, and stored results last only while they do."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers.support import H100, absent, need_device, need_module

import tilewright as tw
from tilewright.custom.headers import Headers
from tilewright.custom.source import Recipe
from tilewright.runtime import cache

BODIES = {
    "cpu": ("k.c", "void k(int *y) { *y = VALUE; }"),
    "cuda": ("k.cu", "__global__ void k(int *y) { *y = VALUE; }"),
    "opencl": ("k.cl", "kernel void k(global int *y) { *y = VALUE; }"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The kernel's own, which is not the current one."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernel").mkdir()
    return tmp_path / "kernel"


def kernel_in(folder, head, device="cpu", options=()):
    name, body = BODIES[device]
    (folder / name).write_bytes((head if isinstance(head, bytes) else head.encode()) + f"\n{body}\n".encode())
    launch = {} if device == "cpu" else {"grid": 1, "block": 1}
    return tw.SourceKernel(folder / name, "k", options=options, **launch)


def tune(kernel, space=(), expected=None, **options):
    return tw.tune(kernel, dict(space), [np.zeros(1, np.int32)], expected and {0: expected}, **options)


def value_of(result):
    result.kernel(y := np.zeros(1, np.int32))
    return y[0]


def define(path, value):
    path.write_text(f"#define VALUE {value}\n")


@pytest.mark.slow
def test_an_edited_header_is_compiled_again_and_an_unchanged_one_is_not_tuned_again(device, folder):
    # A header of the same name in the current folder must not hide the kernel's own.
    define(folder.parent / "outer.h", 99)
    # NVRTC refuses a byte order mark in a header.
    mark = "" if device == "cuda" else "\ufeff"
    (folder / "outer.h").write_text(mark + '#define NAME "inner.h"\n/* c */ #include NAME\n', "utf-8")
    kernel, results = kernel_in(folder, '#include "outer.h"', device), []
    for value in 2, 3, 2:
        define(folder / "inner.h", value)
        results.append(tune(kernel))
    # Each is called only now, and is what was verified then.
    assert [(value_of(each), each.new_trials) for each in results] == [(2, 1), (3, 1), (2, 0)]


@pytest.mark.slow
def test_a_header_that_one_configuration_reads_counts_for_it(folder):
    kernel = kernel_in(folder, '#if T == 2\n#include "two.h"\n#else\n#define VALUE 5\n#endif')
    for value, status in (4, "wrong"), (5, "ok"):
        define(folder / "two.h", value)
        assert {t.config["T"]: t.status for t in tune(kernel, {"T": [1, 2]}, 5).trials} == {
            1: "ok",
            2: status,
        }


def test_an_edit_of_the_kernels_own_file_counts(folder):
    kernel = kernel_in(folder, "#define VALUE 2")
    assert value_of(tune(kernel)) == 2
    kernel_in(folder, "#define VALUE 3")
    assert value_of(tune(kernel)) == 3


@pytest.mark.slow
def test_a_header_that_appears_counts(folder):
    kernel = kernel_in(folder, '#if __has_include("new.h")\n#include "new.h"\n#else\n#define VALUE 2\n#endif')
    assert value_of(tune(kernel)) == 2
    define(folder / "new.h", 3)
    assert value_of(tune(kernel)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("way", ["library", "options file", "incbin"])
def test_files_that_the_preprocessor_does_not_show_count(way, folder):
    head, options = {
        "library": ("int other(void);\n#define VALUE other()", [f"-L{folder}", "-l:other.o"]),
        "options file": ("", [f"@{folder}/options"]),
        "incbin": (f'asm(".data\\nb: .incbin \\"{folder}/byte\\"\\n.text");\nextern char b '
                   '__attribute__((visibility("hidden")));\n#define VALUE b', []),
    }[way]  # fmt: skip
    for value in 2, 3:
        source = f"int other(void) {{ return {value}; }}".encode()
        subprocess.run(["cc", "-fPIC", "-c", "-xc", "-", "-o", folder / "other.o"], input=source, check=True)
        (folder / "options").write_text(f"-DVALUE={value}")
        (folder / "byte").write_bytes(bytes([value]))
        assert value_of(tune(kernel_in(folder, head, options=options))) == value


@pytest.mark.slow
def test_a_macro_that_only_a_pragma_uses_counts(folder, monkeypatch):
    if not shutil.which("clang"):
        absent("clang", "clang is not installed")
    monkeypatch.setenv("CC", "clang")
    head = '#include "n.h"\n#pragma pack(N)\nstruct s { char a; long b; };\n#define VALUE sizeof(struct s)'
    for packing, size in (1, 9), (4, 12):
        (folder / "n.h").write_text(f"#define N {packing}\n")
        assert value_of(tune(kernel_in(folder, head))) == size


@pytest.mark.slow
def test_trials_lapse_when_a_shared_library_is_built_again(folder):
    options = [f"-L{folder}", "-lgood", f"-Wl,-rpath,{folder}"]
    kernel = kernel_in(folder, "int good(void);\n#define VALUE 1 + (T == good())", options=options)
    for good in 1, 2:
        source = f"int good(void) {{ return {good}; }}".encode()
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", folder / "libgood.so"], input=source, check=True)
        assert tune(kernel, {"T": [1, 2]}, 2).best.config == {"T": good}


@pytest.mark.slow
def test_an_edit_during_a_search_stops_it_and_spoils_nothing(folder):
    kernel, space = kernel_in(folder, '#include "value.h"'), {"T": range(5)}
    define(folder / "value.h", 2)
    with pytest.raises(tw.InputError, match="has changed since its tuning began"):
        tune(kernel, space, 2, progress=lambda _: define(folder / "value.h", 3))
    define(folder / "value.h", 2)
    assert [trial.status for trial in tune(kernel, space, 2).trials] == ["ok"] * 5


def test_a_tuned_kernel_is_never_built_from_other_headers(folder, own_cache):
    define(folder / "value.h", 2)
    result = tune(kernel_in(folder, '#include "value.h"'))
    define(folder / "value.h", 3)
    cache.clear_binaries()
    with pytest.raises(tw.InputError, match="tune it again"):
        value_of(result)


@pytest.mark.slow
def test_the_time_of_day_is_not_a_change(folder):
    kernel = kernel_in(folder, '#include <unistd.h>\n#define VALUE (usleep(0) + 1 + (__TIME__[0] == "x"[0]))')
    assert tune(kernel, progress=lambda _: subprocess.run(["sleep", "1.1"])).new_trials == 1


def test_nvrtc_tells_what_it_read_with_no_gpu(folder):
    nvrtc = need_module("tilewright.runtime.nvrtc", "nvrtc")
    define(folder.parent / "value.h", 99)
    head = '#include <cuda_fp16.h>\n#if __CUDA_ARCH__ == 900\n#include "value.h"\n#endif'
    untied = Recipe(kernel_in(folder, head, "cuda"), [], "P").compilable({})
    kernels, binaries = [], []
    for value in 2, 3, 2:
        define(folder / "value.h", value)
        kernels.append(Headers(H100, compiled_here=True).tied(untied))
        binaries.append(nvrtc.cubin(kernels[-1], "sm_90a"))
    assert kernels[0] == kernels[2] != kernels[1]
    assert binaries[0] == binaries[2] != binaries[1]


@pytest.mark.slow
def test_source_reaches_the_compiler_as_its_bytes(device, folder, tmp_path):
    head = '// Größe\r\n#define VALUE ((unsigned char)"ö"[0])\r'.encode("cp1252")
    result = tune(kernel_in(folder, head, need_device(device)), expected=0xF6)
    assert "Gr\ufffd\ufffde" in result._repr_html_() + result._summary.source


def test_source_that_no_compiler_reads_is_named(folder):
    with pytest.raises(tw.InputError, match="UTF-16"):
        kernel_in(folder, "// text".encode("utf-16"))
    with pytest.raises(tw.FileError, match="16 MiB"):
        kernel_in(folder, b" " * (16 << 20))
