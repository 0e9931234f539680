"""Kernels as their hosts put them together: from raw strings, and with other files in front."""

import pytest
from helpers.checking import SUFFIXES, kernel, need_compiler, reproduce, write

import tilewright as tw

BODY = "#ifdef A\nx[0] = nowhere;\n#endif"


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ('R"(', ')"'),
        ('\ufeff// A "comment".\r\n/* R"( */ R"cl(', ')cl" // The end.\n'),
        ('R"(float one(void) { return 1; }\n)" /* Too long for one string. */ R"(', ')",'),
        ('static const char *source = R"(', ')";'),
    ],
)
def test_a_kernel_in_raw_strings_is_checked_on_its_own_lines(start, end, tmp_path):
    need_compiler("clang")
    text = f"{start}\n{kernel(BODY, '.cl')}{end}"
    write(tmp_path / "k.opencl", text)
    (failure,) = tw.variants.check(tmp_path).failures
    assert (text.split("\n")[failure.line - 1], failure.macros) == ("x[0] = nowhere;", {"A": "1"})
    assert f"k.opencl:{failure.line}: error" in reproduce(failure)[1]


def test_a_raw_string_in_cuda_code_stays_a_string(tmp_path):
    need_compiler("nvrtc")
    assert tw.variants.check(write(tmp_path / "k.cu", '__device__ const char *text = R"(not code)";')).ok


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("compiler", list(SUFFIXES))
def test_the_preludes_macros_vary_and_its_faults_are_its_own(compiler, tmp_path):
    suffix = SUFFIXES[need_compiler(compiler)]
    write(tmp_path / "first.txt", "#ifdef WIDE\ntypedef int real;\n#else\ntypedef float real;\n#endif")
    write(tmp_path / "second.txt", "typedef real scalar;\n#ifdef B\ntypedef scalar broken[-1];\n#endif")
    write(tmp_path / f"k{suffix}", kernel("scalar v = 1;\nx[0] = v % 2;", suffix))
    write(tmp_path / "tilewright.toml", 'prelude = "first.txt"\n[files."k.*"]\nprelude = ["second.txt"]')
    failures = tw.variants.check(tmp_path, compiler=compiler).failures
    assert [(each.file, each.line, each.macros, each.unset) for each in failures] == [
        (str(tmp_path / f"k{suffix}"), 3, {}, ["WIDE"]),
        (str(tmp_path / "second.txt"), 3, {"B": "1"}, []),
    ]
    assert "second.txt:3" in reproduce(failures[1])[1]


def test_a_file_of_the_prelude_gets_only_those_before_it_and_an_edit_is_seen(tmp_path):
    parts = "typedef int a;", "typedef a b;\nb one = 1;", "int two(b n) { return n + 2; }"
    paths = [write(tmp_path / f"{number}.c", text) for number, text in enumerate(parts)]
    assert tw.variants.check(tmp_path, prelude=paths[:2]).ok
    write(paths[0], "typedef struct { int n; } a;")
    failures = tw.variants.check(tmp_path, prelude=paths[:2]).failures
    assert {each.file for each in failures} == set(map(str, paths[1:]))


def test_a_prelude_must_exist_and_is_never_overwritten(tmp_path):
    path, prelude = write(tmp_path / "k" / "k.c", "int x;"), tmp_path / "front.txt"
    with pytest.raises(tw.InputError, match=r"front\.txt, and there is no such file"):
        tw.variants.check(path, prelude=prelude)
    with pytest.raises(tw.Error, match=r"front\.txt"):
        tw.variants.check(path, prelude=write(prelude, "int y;"), outputs=prelude)
