"""A branch is reached, or shown to be out of reach, or fails the check."""

import itertools
import random

import pytest
from fuzz import preprocessor as preprocessor_fuzz
from helpers.checking import check_body, kernel, need_compiler, reproduce, write

import tilewright as tw

FAULT = "x[0] = nowhere;"


def default(name, value):
    return f"#ifndef {name}\n#define {name} {value}\n#endif\n"


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "start",
    [
        default("A", 8)
        + default("B", 8)
        + "#define EACH (A / B)\n#define WARP 32\n#if EACH == WARP && B > 8",
        "#if (N - 7) / 3 == 1000",
        "#ifdef SMALL\n#define TILE 4\n#endif\n#define WIDE (TILE > 8)\n#if WIDE",
        default("N", "M") + "#if N == 3 && M == 4",
        "#define AREA (W * H)\n#if AREA == 4096 && W == 4 * H",
        default("ON", 0) + "#if N / M != 64 || M < 16\n#undef ON\n#define ON 0\n#endif\n#if ON",
        "#if A > 4\n#define SIZE (A * 3)\n#endif\n#if SIZE == 300",
    ],
)
def test_values_are_found_through_derived_macros_and_arithmetic(start, tmp_path):
    report = check_body(tmp_path, f"{start}\n{FAULT}\n#endif")
    (failure,) = report.failures
    assert (failure.source, failure.category, report.unreached) == (FAULT, "fault", [])
    assert "nowhere" in reproduce(failure)[1]


def test_a_branch_that_was_not_solved_fails_the_check_until_its_values_are_listed(tmp_path):
    body = "#if N * N % 1000003 == 777 && N > 5000\nx[0] = 1;\n#endif"
    report = check_body(tmp_path, body)
    assert (report.ok, report.failures, report.files[0].coverage) == (False, [], "partial")
    assert [(branch.line, branch.reason) for branch in report.unreached] == [(2, "unsolved")]
    listed = check_body(tmp_path, body, values={"N": [1, 2]})
    assert (listed.ok, [branch.reason for branch in listed.unreached]) == (True, ["configuration"])


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("#if N > 8\n#if N < 4\n#endif\n#endif", "dead"),
        ("#if N % 4 == 0\n#if !(N % 4 == 0)\n#endif\n#endif", "dead"),
        ("#if FIXED == 2 && N % 4 == 0\n#endif", "configuration"),
        ("#if defined __CUDACC__ && N * M > 8\n#endif", "compiler"),
        ("#ifdef _MSC_VER\n#define OWN 1\n#endif\n#if OWN\n#endif", "compiler"),
    ],
)
def test_a_branch_that_no_value_reaches_is_no_hole(body, reason, tmp_path):
    report = check_body(tmp_path, body, define={"FIXED": 1})
    assert (report.ok, {branch.reason for branch in report.unreached}) == (True, {reason})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_branch_is_called_dead_that_the_compiler_can_reach(seed, tmp_path):
    rng = random.Random(seed)

    def test():
        term = rng.choice(["A", "B", "D", "A + B", "A * B", "A % 3", "D / 2"])
        return f"{term} {rng.choice(['==', '<', '>', '!='])} {rng.randrange(7)}"

    source = f"#if {test()}\n#define D (A - 1)\n#else\n#define D (2 * B)\n#endif\n"
    for _ in range(6):
        source += f"#if {test()} && {test()}\n#if {test()}\n__LINE__;\n#endif\n#endif\n"
    path = write(tmp_path / "k.c", source)
    unreached = tw.variants.check(path, plan_only=True).unreached
    write(
        path,
        "".join(
            f"#undef A\n#undef B\n#undef D\n#define A {a}\n#define B {b}\n#line 1\n{source}"
            for a, b in itertools.product(range(-2, 9), repeat=2)
        ),
    )
    reached = {
        int(word[:-1]) for word in preprocessor_fuzz.preprocess(path).stdout.split() if word[0].isdigit()
    }
    assert reached
    for branch in unreached:
        # Every statement is one line after an inner `#if`, and two after an outer one.
        assert branch.reason == "unsolved" or not {branch.line + 1, branch.line + 2} & reached


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("macro", ["cl_amd_media_ops2", "cl_khr_fp64", "cl_acme_wide", "__NV_CL_C_VERSION"])
def test_both_sides_of_an_extension_or_vendor_macro_are_compiled(macro, tmp_path):
    body = f"#ifdef {macro}\nx[0] = with;\n#else\nx[0] = without;\n#endif"
    failures = check_body(tmp_path, body, "clang").failures
    assert [(each.line, each.macros, each.unset) for each in failures] == [
        (3, {macro: "1"}, []),
        (5, {}, [macro]),
    ]
    assert ["'without'" in reproduce(each)[1] for each in failures] == [False, True]


def test_an_extension_stays_undefined_among_bundled_forms(tmp_path):
    flags = "".join(f"#ifdef F{n}\nx[{n}] = {n};\n#endif\n" for n in range(6))
    (failure,) = check_body(
        tmp_path, f"#ifndef cl_khr_fp64\nx[0] = 1;\n#endif\n{flags}x[1] = cl_khr_fp64;", "clang"
    ).failures
    assert (failure.unset, failure.count) == (["cl_khr_fp64"], 64)


def test_listed_extensions_are_defined_and_others_are_not(tmp_path):
    body = f"#ifdef cl_acme_wide\n{FAULT}\n#endif\n#ifdef cl_amd_media_ops\n{FAULT}\n#endif"
    report = check_body(tmp_path, body, "clang", extensions=["cl_acme_wide"])
    assert ([(each.line, each.macros) for each in report.failures], report.variants) == ([(3, {})], 1)
    assert "nowhere" in reproduce(report.failures[0])[1]


def test_macros_of_other_languages_are_not_varied(tmp_path):
    need_compiler("clang")
    source = "#if defined __CUDACC__ || defined __cplusplus || defined _WIN32\nnot OpenCL\n#endif\n"
    report = tw.variants.check(write(tmp_path / "k.cl", source + kernel("", ".cl")))
    assert (report.ok, report.variants, report.unreached[0].reason) == (True, 1, "compiler")
