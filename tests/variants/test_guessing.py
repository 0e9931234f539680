"""What the host supplies is guessed, reported once, and does not hide real faults."""

import tomllib

import pytest
from helpers.checking import check_body, kernel, need_compiler, reproduce, write

import tilewright as tw
from tilewright.variants.initial_config import initial_config

FAULT = "\n#ifdef BROKEN\nx[0] = nowhere;\n#endif"
PASTING = "#define GLUE_(a, b) a##b\n#define GLUE(a, b) GLUE_(a, b)\n"
HALF = "#ifdef USE_FP16\n#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n#endif\n"


@pytest.fixture(autouse=True)
def with_clang():
    need_compiler("clang")


def guesses(report):
    return {guess.head: guess.text for guess in report.guesses}


def after_init(folder):
    text = initial_config(tw.variants.check(folder), str(folder), {"include": []})
    write(folder / "tilewright.toml", text)
    return tw.variants.check(folder), tomllib.loads(text)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x[0] = rowsEach + width;", {"rowsEach": "1", "width": "1"}),
        ("x[0] = sizeof(ELEM);\nglobal ELEM *p = (global ELEM *)x;", {"ELEM": "float"}),
        (
            "real4 v = CONVERT_REAL4(vload4(0, x));\nx[0] = v.w;",
            {"real4": "float4", "CONVERT_REAL4": "convert_float4"},
        ),
        ("Count n = get_global_id(0);\nx[n] = 0;", {"Count": "int"}),
        ("T v = 0;\nT4 w = 1;\nx[v % 2] = w.x;", {"T": "int", "T4": "int4"}),
        ("int sized[TILE - 3];", {"TILE": "4"}),
        (
            "x[0] = LOAD(x, 1);\nSTORE(x, 0, 2.f);",
            {"LOAD(a,b)": "((void)(a),(void)(b),0)", "STORE(a,b,c)": "((void)(a),(void)(b),(void)(c),0)"},
        ),
        ("ALIGNED float v = 0;", {"ALIGNED": ""}),
        (PASTING + "GLUE(TYPE, 4) v = 0;\nx[0] = v.z;", {"TYPE": "float"}),
        (PASTING + "GLUE(float, WIDTH) v = GLUE(vload, WIDTH)(0, x);", {"WIDTH": "4"}),
        (PASTING + "float by_rows = 0;\nx[0] = GLUE(by_, ORDER);", {"ORDER": "rows"}),
        ("#ifdef ACTIVATION\nx[0] = ACTIVATION(x[0]);\n#endif", {"ACTIVATION(a)": "(a)"}),
    ],
)
def test_a_text_that_compiles_is_inferred_and_the_check_goes_on(body, expected, tmp_path):
    report = check_body(tmp_path, body + FAULT, "clang")
    assert guesses(report) == expected
    missing, fault = report.failures
    assert (missing.category, fault.category, fault.macros) == ("needs_value", "fault", {"BROKEN": "1"})
    assert (fault.source, fault.also) == ("x[0] = nowhere;", [])
    assert [each.source for each in after_init(tmp_path)[0].failures] == [fault.source]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("compiler", ["cc", "nvrtc", "opencl"])
def test_every_compiler_gets_guesses(compiler, tmp_path):
    report = check_body(tmp_path, "REAL v = SCALE * x[0];\nx[0] = OP(v, v);" + FAULT, compiler)
    assert guesses(report) == {"REAL": "float", "SCALE": "1", "OP(a,b)": "(a+b)"}
    assert [each.category for each in report.failures] == ["needs_value", "fault"]
    assert reproduce(report.failures[0])[0] != 0


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    "body",
    [
        "int index = 0;\nx[idnex] = 0;",
        "int rowCount = 0;\nx[0] = rowCuont;",
        "count = 0;",
        "x[0] = square(x[0]);",
        "#ifdef A\nfloat Sum = 0, Last;\n#endif\nx[0] = Last;",
        "#ifdef A\n#define SIZE 4\n#endif\nx[0] = SIZE;",
        "#ifdef SIZE\nx[0] = 1;\n#endif\n#ifdef A\nx[1] = SIZE;\n#endif",
        "uint32_t n = 0;",
    ],
)
def test_a_mistake_is_not_taken_for_a_macro(body, tmp_path):
    report = check_body(tmp_path, body, "clang")
    assert (report.guesses, [each.category for each in report.failures]) == ([], ["fault"])


def test_a_fault_in_the_argument_of_a_guessed_function_shows(tmp_path):
    report = check_body(tmp_path, "#ifdef A\nSTORE(x, nowhere);\n#endif", "clang")
    assert [(each.category, each.line) for each in report.failures] == [("needs_value", 3), ("fault", 3)]


def test_all_files_missing_macros_are_one_failure_also_from_the_cache(tmp_path):
    write(tmp_path / "a.cl", kernel("REAL v = TILE;", ".cl"))
    write(tmp_path / "b.cl", kernel("REAL v = DEPTH;", ".cl"))
    first, again = (tw.variants.check(tmp_path) for _ in range(2))
    (failure,) = first.failures
    assert failure.message == "needs a value: REAL, TILE, DEPTH"
    assert tomllib.loads(failure.hint) == {"REAL": "float", "TILE": 1, "DEPTH": 1}
    assert (again.failures, again.guesses, again.runs) == (first.failures, first.guesses, 0)


def test_exact_guesses_nothing(tmp_path):
    report = check_body(tmp_path, "REAL v = 0;", "clang", exact=True)
    assert (report.guesses, [each.hint for each in report.failures]) == ([], ['REAL = "float"'])


def test_a_file_that_enables_half_is_checked_with_it_and_the_failure_says_so(tmp_path):
    body = "REAL4 a = 0, b = 1;\n#ifdef INDEX\nint4 place = a > b ? (int4)1 : (int4)0;\n#endif"
    write(tmp_path / "k.cl", HALF + kernel(body, ".cl"))
    _, failure = tw.variants.check(tmp_path).failures
    assert (failure.category, failure.profile, failure.guesses) == ("guess", "fp16", {"REAL4": "half4"})
    assert "vector condition" in reproduce(failure)[1]
    report, config = after_init(tmp_path)
    assert config["profiles"] == {"fp32": {"REAL4": "float4"}, "fp16": {"REAL4": "half4", "USE_FP16": 1}}
    assert [(each.category, each.line) for each in report.failures] == [("fault", failure.line)]


@pytest.mark.slow
def test_init_does_not_define_a_name_for_a_file_that_has_its_own(tmp_path):
    for name, body in ("a", "x[0] = N;"), ("b", "x[0] = N + M;"), ("c", "const int N = 2;\nx[N] = M;"):
        write(tmp_path / f"{name}.cl", kernel(body, ".cl"))
    report, config = after_init(tmp_path)
    assert (report.ok, config["define"], config["files"]["a.cl"]) == (True, {"M": 1}, {"define": {"N": 1}})


@pytest.mark.slow
def test_files_in_front_and_include_folders_are_found_among_the_neighbours(tmp_path):
    write(tmp_path / "common.cl", "typedef float real;\n#define ZERO 0\n")
    write(tmp_path / "level1" / "helpers.cl", "real twice(real a) { return 2 * a + ZERO; }\n")
    write(
        tmp_path / "level1" / "scale.cl",
        "#include <sizes.h>\n" + kernel("x[SIZE] = twice(1);" + FAULT, ".cl"),
    )
    write(tmp_path / "include" / "sizes.h", "#define SIZE 2\n")
    write(tmp_path / "other.cl", kernel("float twice = 0, real = twice;", ".cl"))
    first = tw.variants.check(tmp_path)
    assert [each.category for each in first.failures] == ["needs_value", "fault"]
    assert (first.guesses, reproduce(first.failures[0])[0]) == ([], 1)
    report, config = after_init(tmp_path)
    assert config["include"] == ["include"]
    assert {name: each["prelude"] for name, each in config["files"].items()} == {
        "level1/helpers.cl": ["common.cl"],
        "level1/scale.cl": ["common.cl", "level1/helpers.cl"],
    }
    assert [each.source for each in report.failures] == ["x[0] = nowhere;"]


def test_a_file_with_very_many_undeclared_names_is_refused(tmp_path):
    with pytest.raises(tw.InputError, match="more than 500 names that it does not declare"):
        check_body(tmp_path, "".join(f"x[0] = NAME_{n};\n" for n in range(600)), "clang")


def test_a_kernel_that_is_checked_alone_gets_what_lies_beside_it(tmp_path):
    write(tmp_path / "common.cl", "typedef float real;\n")
    write(tmp_path / "sizes.h", "#define SIZE 2\n")
    path = write(tmp_path / "k.cl", "#include <sizes.h>\n" + kernel("real v = x[SIZE];", ".cl"))
    (file,) = tw.variants.check(path).files
    assert (file.assumed.prelude, file.assumed.include) == ([str(tmp_path / "common.cl")], [str(tmp_path)])
    assert [each.category for each in file.failures] == ["needs_value"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("compiler", ["clang", "cc", "nvrtc"])
def test_nothing_is_guessed_in_place_of_a_missing_header(compiler, tmp_path):
    report = check_body(tmp_path, 'x[0] = SIZE;\n#include "absent.h"', compiler)
    assert report.guesses == []
    assert any("absent.h" in each.message for each in report.failures)


@pytest.mark.slow
def test_a_pointer_parameter_is_no_product_and_a_name_need_not_be_ascii(tmp_path):
    need_compiler("nvrtc")
    write(tmp_path / "k.cu", 'extern "C" __global__ void k(TYPE *o, Other *p) { o[threadIdx.x] = N * p[0]; }')
    write(tmp_path / "k.cl", kernel("x[0] = Größe;", ".cl"))
    report = tw.variants.check(tmp_path)
    assert guesses(report) == {"TYPE": "float", "Other": "float", "N": "1", "Größe": "1"}
    assert after_init(tmp_path)[0].ok


@pytest.mark.slow
def test_init_keeps_files_and_headers_of_one_name_apart(tmp_path):
    for folder, name in (tmp_path, "FOO"), (tmp_path / "sub", "BAR"):
        write(folder / "inc" / "cfg.h", f"#define {name} 1")
    write(tmp_path / "k.cl", '#include "cfg.h"\n' + kernel("x[0] = FOO + W;", ".cl"))
    write(tmp_path / "sub" / "k.cl", '#include "cfg.h"\n' + kernel("const int W = BAR;", ".cl"))
    assert after_init(tmp_path)[0].ok
