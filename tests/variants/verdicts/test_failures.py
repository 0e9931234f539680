import itertools
import subprocess

import pytest
from fuzz import verdicts as verdicts_fuzz
from helpers.checking import check_body, kernel, need_compiler, write

import tilewright as tw
from tilewright.variants.compilers.pool import Pool
from tilewright.variants.verdicts import resolver


def flags(count):
    return "".join(f"#ifdef F{n}\nx[{n}] = {n};\n#endif\n" for n in range(count))


def test_a_failure_has_its_smallest_macros_and_its_true_count(tmp_path):
    body = "#if defined A && !defined B && N > 4\nx[0] = nowhere;\n#endif\n" + flags(2)
    report = check_body(tmp_path, body)
    (failure,) = report.failures
    assert (failure.file, failure.line, failure.source) == (str(tmp_path / "k.c"), 3, "x[0] = nowhere;")
    assert (failure.macros, failure.unset, failure.hint) == ({"A": "1", "N": "5"}, ["B"], None)
    choices = [("", f"-D{name}") for name in ("A", "B", "F0", "F1")] + [("-DN=4", "-DN=5")]
    commands = (
        ["cc", "-fsyntax-only", *filter(None, each), failure.file] for each in itertools.product(*choices)
    )
    assert failure.count == sum(
        subprocess.run(command, capture_output=True).returncode for command in commands
    )
    assert (report.variants, report.compiled, report.ok) == (32, 8, False)


@pytest.mark.slow
def test_past_the_cap_failures_are_still_shrunk(tmp_path):
    body = flags(40) + "#if defined F3 && defined F17 && defined F38\nx[0] = nowhere;\n#endif"
    report = check_body(tmp_path, body)
    assert report.files[0].coverage == "pairs"
    assert [failure.macros for failure in report.failures] == [dict.fromkeys(["F3", "F17", "F38"], "1")]


def test_a_clash_between_two_branches_is_found_past_the_cap(tmp_path):
    report = check_body(
        tmp_path, flags(12) + "#ifdef F2\nint v;\n#endif\n#ifdef F9\nfloat v;\n#endif", cap=10
    )
    assert [failure.macros for failure in report.failures] == [{"F2": "1", "F9": "1"}]


def test_separate_faults_are_separate_and_their_followers_are_not(tmp_path):
    body = "#ifdef A\nx[0] = one;\n#endif\n#ifdef B\nx[0] = two;\nx[1] = two;\n#endif"
    failures = check_body(tmp_path, body, "clang").failures
    assert [(each.line, each.macros, each.count, len(each.also)) for each in failures] == [
        (3, {"A": "1"}, 2, 0),
        (6, {"B": "1"}, 2, 1),
    ]


def test_a_fault_in_a_header_is_one_failure(tmp_path):
    write(tmp_path / "h.h", "#ifdef A\nint broken = nowhere;\n#endif")
    for name in "ab":
        write(tmp_path / f"{name}.c", '#include "h.h"')
    (failure,) = tw.variants.check(tmp_path).failures
    assert (failure.file, failure.line, failure.count) == (str(tmp_path / "h.h"), 2, 2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ("x[0] = TILE;", "TILE = 1"),
        ("x[0] = OP(x[1], (x[2]));", '"OP(a,b)" = "(a+b)"'),
        ("REAL v;", 'REAL = "float"'),
    ],
)
def test_a_macro_used_only_in_code_gets_a_line_that_mends_it(body, hint, tmp_path):
    assert [failure.hint for failure in check_body(tmp_path, body).failures] == [hint]
    write(tmp_path / "tilewright.toml", f"[define]\n{hint}")
    assert check_body(tmp_path, body).ok


def test_a_vectors_width_is_guessed_from_its_name(tmp_path):
    assert [each.hint for each in check_body(tmp_path, "REAL4 v;", "clang").failures] == ['REAL4 = "float4"']


def test_error_rejects_and_is_no_failure(tmp_path):
    report = check_body(tmp_path, "#if defined A && defined B\n#error don't\nx[0] = nowhere;\n#endif")
    assert (report.ok, report.variants, report.rejected, report.compiled, report.unreached) == (
        True,
        4,
        1,
        1,
        [],
    )


@pytest.mark.slow
def test_a_file_that_error_always_rejects_fails_unless_another_compiler_checks_it(tmp_path):
    write(tmp_path / "good.c", "int x;")
    write(tmp_path / "k.c", "#ifndef __clang__\n#error\n#endif\nint x;")
    choices = "cc", ["cc", need_compiler("clang")]
    assert [tw.variants.check(tmp_path, compiler=each).ok for each in choices] == [False, True]


def test_branches_that_nothing_reaches_are_listed(tmp_path):
    body = "#ifdef A\n#ifndef A\n#ifdef B\n#endif\n#endif\n#endif\n#if FIXED == 2\n#endif"
    unreached = check_body(tmp_path, body, define={"FIXED": 1}).unreached
    assert [(branch.line, branch.directive) for branch in unreached] == [
        (3, "#ifndef A"),
        (8, "#if FIXED == 2"),
    ]


def test_a_profile_is_named_only_if_it_matters(tmp_path):
    profiles = {"whole": {"T": "int", "UNUSED": 1}, "real": {"T": "float"}}
    body = "T v = 1;\n#ifdef A\nv %= 2;\n#endif\n#ifdef B\nv = nowhere;\n#endif"
    failures = check_body(tmp_path, body, profiles=profiles).failures
    assert [(each.profile, each.macros) for each in failures] == [("real", {"A": "1"}), (None, {"B": "1"})]
    assert "UNUSED" not in failures[1].command


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "source",
    [
        "#ifdef A\nint x;",
        "#ifdef A\n#else\n#else\n#endif",
        '#ifdef A\n#include "absent.h"\n#endif',
        "/* open",
    ],
)
def test_what_the_preprocessor_refuses_is_a_failure(source, tmp_path):
    assert not tw.variants.check(write(tmp_path / "k.c", source)).ok


def test_a_macro_that_only_a_system_header_reads_keeps_variants_apart(tmp_path):
    source = "#include <assert.h>\n#ifdef NDEBUG\n#endif\n" + kernel("{ int inner; }\nassert(inner);")
    (failure,) = tw.variants.check(write(tmp_path / "k.c", source)).failures
    assert (failure.unset, failure.count) == (["NDEBUG"], 1)


def test_a_system_headers_macros_are_not_varied(tmp_path):
    source = "#include <limits.h>\n#if INT_MAX > 40000 && defined A\nint x = nowhere;\n#endif"
    report = tw.variants.check(write(tmp_path / "k.c", source))
    assert (report.variants, [failure.macros for failure in report.failures]) == (2, [{"A": "1"}])


def test_kernels_of_one_file_cost_the_sum_of_their_variants(tmp_path):
    need_compiler("clang")
    bodies = [flags(6).replace("F", name) for name in "FG"]
    bodies[1] += "#if defined G1 && defined G4\nx[0] = nowhere;\n#endif"
    source = "".join(kernel(body, ".cl").replace(" k(", f" k{n}(") for n, body in enumerate(bodies))
    report = tw.variants.check(write(tmp_path / "k.cl", source))
    assert (report.variants, report.compiled) == (4096, 4096)
    assert report.runs < 20
    assert [(each.line, each.macros, each.count) for each in report.failures] == [
        (42, {"G1": "1", "G4": "1"}, 1024)
    ]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("seeds", "worth_bundling"), [(range(0, 6, 2), 0), (range(6, 12, 2), 1000), (range(1, 12, 2), 0)]
)
def test_verdicts_from_parts_are_those_of_whole_variants(seeds, worth_bundling, tmp_path, monkeypatch):
    need_compiler("clang")
    monkeypatch.setattr(resolver, "_WORTH_BUNDLING", worth_bundling)
    with Pool(2) as pool:
        variants, failing, _ = map(
            sum, zip(*(verdicts_fuzz.check(seed, tmp_path, pool) for seed in seeds), strict=True)
        )
    assert 0 < failing < variants


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("inside", "after", "line", "count"),
    [
        ("again: x[0] = 1;", "again: x[0] = 2;", 18, 16),
        ("x[0] = nowhere;", "", 3, 32),
        ("x[0] = 1; \\ // Stray.", "", 3, 32),
        ("} int pair[] = {1, 2}; {", "int sized[sizeof pair == 8 ? -1 : 1];", 18, 16),
    ],
)
def test_a_block_that_variants_share_hides_no_fault(inside, after, line, count, tmp_path, monkeypatch):
    monkeypatch.setattr(resolver, "_WORTH_BUNDLING", 0)
    block = f"{{{' x[1] = 1;' * 100}\n{inside}\n}}\n"
    report = check_body(tmp_path, f"{block}{flags(4)}#ifdef LAST\n{after} x[2] = 2;\n#endif", "clang")
    assert [(each.line, each.count) for each in report.failures] == [(line, count)]


def test_a_macro_of_the_compiler_stays_undefined_among_shared_blocks(tmp_path, monkeypatch):
    need_compiler("clang")
    monkeypatch.setattr(resolver, "_WORTH_BUNDLING", 0)
    body = f"{{{' x[1] = 1;' * 100} }}\n#ifdef A\nx[0] = M_PI_F;\n#endif\n{flags(4)}"
    source = "#undef M_PI_F\nconstant int one = 1;\n" + kernel(body, ".cl")
    report = tw.variants.check(write(tmp_path / "k.cl", source))
    assert [(each.line, each.count) for each in report.failures] == [(6, 16)]


def test_the_same_fault_after_a_shared_block_keeps_each_of_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(resolver, "_WORTH_BUNDLING", 0)
    ending = "} x[0] = nowhere; {"
    body = f"{{{' x[1] = 1;' * 100}\n#ifdef A\n{ending}\n#else\n{ending}\n#endif\n}}\n"
    report = check_body(tmp_path, body + "#ifdef A\nx[0] = 1;\n#endif\n" + flags(4), "clang")
    assert sorted((each.line, each.count) for each in report.failures) == [(4, 16), (6, 16)]


@pytest.mark.parametrize(("fault", "macros"), [("defined A", {"A": "1"}), ("TILE <= 8", {"TILE": "8"})])
def test_a_value_that_cannot_change_alone_is_named_only_if_it_matters(fault, macros, tmp_path):
    body = f"#if TILE > 8 && !defined WIDE\n#error\n#endif\n#if {fault}\nx[0] = nowhere;\n#endif"
    assert [(each.macros, each.unset) for each in check_body(tmp_path, body).failures] == [(macros, [])]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "body", "messages"),
    [
        ("clamp", "x[0] = clamp(x[0], 0.f, 1.f);", []),
        ("k", "int sized[sizeof(__func__) == 2 ? 1 : -1];", []),
        ("k", "#define GLUE(a) a##_x\n#define OWN(a) GLUE(a)\nint k_x; OWN(k) = 1;", []),
        ("sum", "float sum;\n#ifdef F1\nfloat sum;\n#endif", ["redefinition of 'sum'"]),
    ],
)
def test_a_kernel_may_use_its_own_name(name, body, messages, tmp_path):
    need_compiler("clang")
    source = kernel(flags(6) + body, ".cl").replace(" k(", f" {name}(", 1)
    assert [each.message for each in tw.variants.check(write(tmp_path / "k.cl", source)).failures] == messages


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("first", "between", "second", "expected"),
    [
        ("late(1);", "", "late(1);", [(3, "A", 2), (9, "C", 1)]),
        (
            "late(1);",
            "#ifdef B\nfloat late(float y) { return y; }\n#endif",
            "late(1);",
            [(3, "A", 4), (7, "AB", 2), (11, "C", 1)],
        ),
        ("x[0] = __COUNTER__;", "", "int sized[1 - 2 * __COUNTER__];", [(9, "AC", 1)]),
    ],
)
def test_what_one_kernel_does_to_another_is_seen(first, between, second, expected, tmp_path):
    need_compiler("clang")
    one, two = (
        kernel(f"#ifdef {flag}\n{text}\n#endif", ".cl") for flag, text in (("A", first), ("C", second))
    )
    path = write(tmp_path / "k.cl", f"{one}{between}\n{two.replace(' k(', ' other(')}")
    failures = tw.variants.check(path).failures
    assert [(each.line, "".join(each.macros), each.count) for each in failures] == expected
