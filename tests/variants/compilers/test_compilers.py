import time

import psutil
import pytest
from helpers.checking import SUFFIXES, check_body, kernel, need_compiler, reproduce, script, write

import tilewright as tw
from tilewright.variants.compilers import logs
from tilewright.variants.compilers.base import Job
from tilewright.variants.compilers.clang import Clang
from tilewright.variants.compilers.driver import LocalDriver

OWN_MACROS = {
    "cc": "__STDC_VERSION__",
    "nvrtc": "__CUDA_ARCH__",
    "clang": "__OPENCL_VERSION__",
    "opencl": "__OPENCL_VERSION__",
}
FEATURES = {
    "fp16": "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\nkernel void h(global half *x) { half v = x[1]; }",
    "fp64": "kernel void d(global double *x) { x[0] = sin(x[1]); }",
    "images": "kernel void i(write_only image2d_t a) { write_imagef(a, (int2)(0), (float4)(0)); }",
    "subgroups": "kernel void s(global float *x) { x[0] = sub_group_reduce_add(x[1]); }",
}


@pytest.fixture(params=SUFFIXES)
def compiler(request):
    return need_compiler(request.param)


@pytest.mark.slow
def test_awkward_files_and_macros_reach_the_compiler_as_they_are(compiler, tmp_path, monkeypatch):
    """A BOM, CRLF, GBK in a comment, spaces in paths, and a macro that a shell would act on."""
    monkeypatch.chdir(tmp_path)

    def save(name, text):
        return write(
            tmp_path / name, b"\xef\xbb\xbf// \xb9\xfe \xe9\r\n" + text.replace("\n", "\r\n").encode()
        )

    save("my headers/h (1).h", "#pragma once\n#ifdef B\nint f(void) { return absent; }\n#endif\n")
    condition = f"defined A && {OWN_MACROS[compiler]} >= 100"
    body = f"x[0] = SUM(x[1], sizeof(TEXT));\n#if {condition}\nx[0] = nowhere;\n#endif"
    path = save(
        f"my kernels/it's{SUFFIXES[compiler]}", '#include "h (1).h"\n' + kernel(body, SUFFIXES[compiler])
    )
    define = {"SUM(a,b)": "(a + b)", "TEXT": '"$(touch hit) `touch hit` \'; touch hit"'}
    report = tw.variants.check(path.parent, compiler=compiler, include="my headers", define=define)
    found = {(each.file, each.line, *each.macros, each.count) for each in report.failures}
    assert found == {(str(path), 6, "A", 2), ("my headers/h (1).h", 4, "B", 2)}
    status, output = reproduce(failure := next(each for each in report.failures if "A" in each.macros))
    assert (status, "nowhere" in failure.message, "nowhere" in output, "absent" in output) == (
        1,
        True,
        True,
        False,
    )
    assert not (tmp_path / "hit").exists()


@pytest.mark.slow
def test_a_warning_fails_on_request(compiler, tmp_path):
    body = "#ifdef A\nx[0] = 1 / 0;\n#endif"
    assert check_body(tmp_path, body, compiler).ok
    (failure,) = check_body(tmp_path, body, compiler, werror=True).failures
    assert (failure.kind, failure.line, failure.macros) == ("warning", 3, {"A": "1"})
    assert reproduce(failure)[0] == 1


@pytest.mark.slow_after(2)
def test_an_option_that_the_compiler_refuses_is_bad_input(compiler, tmp_path):
    with pytest.raises(tw.Error, match=r"(?i)option"):
        check_body(tmp_path, "", compiler, options="--no-such-option")


@pytest.mark.slow
def test_nvrtc_builds_machine_code_for_each_architecture(tmp_path):
    body = """#if __CUDA_ARCH__ >= 900 && defined FAST
x[0] = nowhere;
#endif
#ifdef BIG
__shared__ float s[100000]; s[threadIdx.x] = x[0]; __syncthreads(); x[1] = s[threadIdx.y];
#endif"""
    failures = check_body(tmp_path, body, "nvrtc", arch=["sm_80", "90"]).failures
    found = {(*each.macros, "sm_80" in each.compiler, "sm_90" in each.compiler) for each in failures}
    assert found == {("FAST", False, True), ("BIG", True, True)}


def test_nvrtc_has_the_half_types(tmp_path):
    need_compiler("nvrtc")
    source = "#include <cuda_fp16.h>\n" + kernel("x[0] = __half2float(__float2half(x[1]));", ".cu")
    assert tw.variants.check(write(tmp_path / "k.cu", source)).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "extensions"),
    [("1.2", ["fp16", "images"]), ("2.0", ["fp64", "subgroups"]), ("3.0", []), ("3.0", [*FEATURES])],
)
def test_clang_imitates_a_device(version, extensions, tmp_path):
    need_compiler("clang")
    source = "".join(f"#ifdef {name}\n{text}\n#endif\n" for name, text in FEATURES.items())
    report = tw.variants.check(
        write(tmp_path / "k.cl", source), cl_std=version, extensions=extensions or "none"
    )
    assert {name for each in report.failures for name in each.macros} == FEATURES.keys() - {*extensions}
    assert all(reproduce(failure)[0] == 1 for failure in report.failures[-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extensions", "has_it"), [("fp16,images", False), ("subgroups", True), ("cl_khr_subgroup_shuffle", True)]
)
def test_an_extension_that_clangs_header_adds_is_there_only_if_listed(extensions, has_it, tmp_path):
    body = "x[0] = sub_group_shuffle(x[1], 1);"
    report = check_body(tmp_path, body, "clang", cl_std="2.0", extensions=extensions)
    assert [reproduce(failure)[0] for failure in report.failures] == ([] if has_it else [1])


def test_clang_knows_the_version(tmp_path):
    body = "work_group_barrier(CLK_LOCAL_MEM_FENCE);"
    assert [check_body(tmp_path, body, "clang", cl_std=version).ok for version in (1.2, "CL2.0")] == [
        False,
        True,
    ]


def test_clang_says_the_same_without_its_library(tmp_path, monkeypatch):
    need_compiler("clang")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(Clang, "_library", None)
    job = Job(
        str(write(tmp_path / "k.cl", kernel("x[0] = TWICE(\nnowhere);", ".cl"))), (("TWICE(a)", "2 * a"),)
    )
    assert Clang((), "CL1.2", None).compile(job) == (
        ((job.path, 3, "use of undeclared identifier 'nowhere'", "error"),),
        set(),
    )


@pytest.mark.slow
def test_without_clang_a_driver_is_used_unless_a_device_is_to_be_imitated(tmp_path, monkeypatch):
    need_compiler("opencl")
    monkeypatch.setenv("CLANG", "no-such-clang")
    path = write(tmp_path / "k.cl", kernel("", ".cl"))
    assert tw.variants.check(path).files[0].compiler.startswith("opencl:0")
    with pytest.raises(tw.DeviceMissingError, match="no-such-clang"):
        tw.variants.check(path, extensions="fp16")


@pytest.mark.slow
def test_a_language_with_no_compiler_fails_the_check(tmp_path, monkeypatch):
    need_compiler("clang")
    monkeypatch.setenv("CC", "no-such-compiler")
    paths = [write(tmp_path / f"k{suffix}", kernel("", suffix)) for suffix in (".c", ".cl")]
    report = tw.variants.check(paths)
    assert (report.ok, [each.file for each in report.unchecked]) == (False, [str(paths[0])])
    with pytest.raises(tw.DeviceMissingError, match="no-such-compiler"):
        tw.variants.check(paths, compiler="cc")


@pytest.mark.slow
def test_a_crash_and_a_hang_are_findings_and_are_not_cached(tmp_path, monkeypatch):
    text = f"""#!/bin/sh
if [ ! -e '{tmp_path}/mended' ]; then case "$*" in
    *-DCRASH=1*) kill -SEGV $$;;
    *-DHANG=1*) echo $$ > '{tmp_path}/pid'; exec sleep 600;;
esac; fi
exec cc "$@"
"""
    monkeypatch.setenv("CC", str(script(tmp_path / "moody", text)))
    body = "#ifdef CRASH\nx[0] = 1;\n#endif\n#ifdef HANG\nx[1] = 1;\n#endif"
    failures = check_body(tmp_path, body, timeout=3).failures
    assert {(each.kind, *each.macros, each.count) for each in failures} == {
        ("crash", "CRASH", 2),
        ("timeout", "HANG", 1),
    }
    deadline, pid = time.monotonic() + 10, int((tmp_path / "pid").read_text())
    while (
        running := psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running
    write(tmp_path / "mended", "")
    assert check_body(tmp_path, body, timeout=3).ok


def test_a_crash_inside_the_worker_costs_only_its_variants(tmp_path):
    body = "#ifdef A\n#pragma clang __debug crash\n#endif\n#ifdef B\nx[0] = nowhere;\n#endif"
    failures = check_body(tmp_path, body, "clang").failures
    assert {(each.kind, *each.macros) for each in failures} == {("crash", "A"), ("error", "B")}


@pytest.mark.parametrize(
    "log",
    [
        "tw0:7:3: error: bad thing",
        "error: tw0:7:3: bad thing",
        "tw0(7): error: bad thing",
        '"tw0", line 7: error: bad thing',
    ],
)
def test_the_forms_of_drivers_logs_are_read(log, tmp_path):
    job = Job(path := str(write(tmp_path / "k.cl", "")), labelled=(path,))
    assert logs.diagnostics(f"Build log:\n{log}\n    x = y;\n", True, job) == [
        (path, 7, "bad thing", "error")
    ]


def test_lines_are_put_right_for_a_driver_that_ignores_line_directives(tmp_path):
    class Counting(LocalDriver):
        def build(self, source, options):
            lines = enumerate(source.split(b"\n"), 1)
            return True, "".join(
                f"<kernel>:{n}:{n}: error: {line.decode()}\n" for n, line in lines if b"here" in line
            )

    source = b'#line 1 "tw0"\n\n#line 1 "tw1"\n\nhere\n#line 3 "tw0"\n\n\nthere\n'
    job = Job("k.cl", (("A", "1"), ("B", "nowhere")), source=source, labelled=("k.cl", "h.h"))
    assert [each[:2] for each in Counting((), None, 0).compile(job).verdict] == [
        (None, None),
        ("h.h", 2),
        ("k.cl", 5),
    ]


@pytest.mark.slow_after(1)
def test_a_line_directive_gives_the_place(compiler, tmp_path):
    (failure,) = check_body(tmp_path, '#line 100 "made.in"\nx[0] = nowhere;', compiler).failures
    place = failure.file, failure.line
    # NVIDIA's OpenCL driver takes no notice of it.
    assert place == ((str(tmp_path / "k.cl"), 3) if "NVIDIA" in failure.compiler else ("made.in", 100))


def test_a_compiler_that_is_named_for_no_file_is_bad_input(tmp_path):
    with pytest.raises(tw.InputError, match="no file is in a language that nvrtc compiles"):
        tw.variants.check(write(tmp_path / "k.c", kernel("")), compiler="nvrtc")


def test_a_log_in_no_known_form_is_still_a_failure():
    assert logs.diagnostics("Pass\nout of registers", True, Job("k.cl")) == [
        (None, None, "Pass out of registers", "error")
    ]
