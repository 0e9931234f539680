import itertools
import random

import pytest
from fuzz import preprocessor as preprocessor_fuzz
from helpers.checking import macros_of, plan_of, write

import tilewright as tw

FLAG = (None, "1")


def found(folder, source, **table):
    return {axis.name: axis.labels for axis in plan_of(write(folder / "k.c", source), **table).grid.axes}


def variants(folder, source, **table):
    plan = plan_of(write(folder / "k.c", source), **table)
    coverage, rows = next(plan.selections())
    return coverage, macros_of(plan, rows)


def flags(count, name="F"):
    return "".join(f"#ifdef {name}{n}\nint {name.lower()}{n};\n#endif\n" for n in range(count))


def test_every_form_of_condition_is_scanned(tmp_path):
    source = "#ifdef A\n#elif defined B || \\\n defined(C)\n#endif\n  # ifndef D\n#endif\n#if !E && F\n#endif"
    assert found(tmp_path, source) == dict.fromkeys("ABCDEF", FLAG)


def test_comments_strings_and_dead_code_are_not(tmp_path):
    source = '/*\n#ifdef A\n*/ // \\\n#ifdef B\nchar *s = "\\\n#ifdef C";\n'
    source += "#if 0\n#ifdef D\n#endif\n#endif\n#ifdef E\n#endif"
    assert found(tmp_path, source) == {"E": FLAG}


def test_guards_and_what_the_compiler_or_the_file_defines_are_left_out(tmp_path):
    write(tmp_path / "inc" / "h.h", "#ifndef H_H\n#define H_H\n#ifdef INNER\n#endif\n#endif\n")
    source = """#include <h.h>
#include "h.h"
#define OWN 2
#if OWN > 1 && defined linux || defined __AVX2__ || defined cl_khr_fp16 || defined _WIN32
#endif"""
    assert found(tmp_path, source, include=str(tmp_path / "inc")) == {"INNER": FLAG}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("#ifdef A\n#define B\n#endif\n#ifdef B\n#endif", "A"),
        ("#ifdef __CUDACC__\n#define B\n#endif\n#ifdef B\n#endif", ""),
        ("#ifdef B\n#endif\n#ifdef A\n#define B\n#endif\n#ifdef B\n#endif", "AB"),
        ("#ifdef A\n#undef B\n#define B\n#endif\n#ifdef B\n#endif", "AB"),
        ("#ifdef A\n#define B\n#endif\n#ifdef B\n#ifndef A\n#endif\n#endif", "AB"),
        ("#ifdef A\n#define B\n#endif\n#if defined B && defined __CUDACC__\n#endif", "A"),
        ("#if 0\n#define B\n#endif\n#ifdef B\n#endif", "B"),
        ("#ifdef A\n#define B\n#endif\n#if defined B && !defined A\n#endif", "AB"),
    ],
)
def test_a_macro_that_the_file_sets_is_varied_only_if_it_is_expected_from_outside(source, names, tmp_path):
    assert found(tmp_path, source) == dict.fromkeys(names, FLAG)


def test_names_behind_the_files_own_macros_are_found(tmp_path):
    source = "#define WIDE(n) ((n) > 4)\n#define SIZE N\n#if WIDE(SIZE)\n#endif"
    assert found(tmp_path, source) == {"N": ("4", "5")}


def test_a_default_is_tried_unset_and_with_the_values_it_is_compared_to(tmp_path):
    source = (
        "#ifndef N\n#define N 4\n#endif\n#ifndef M\n#define M 3\n#endif\n#if N == 2\n#elif N == 8\n#endif"
    )
    assert found(tmp_path, source) == {"N": (None, "2", "8")}


@pytest.mark.parametrize(
    "conditions",
    [
        ["N > 4", "M == 2"],
        ["N >= 16", "N < 3", "8 <= N"],
        ["N % 4 == 0", "N * M > 256"],
        ["N == M", "N + M == 13"],
        ["N & 8", "(N >> 4) != 0"],
        ["N < 0", "M != 7"],
        ["N / M == 3"],
    ],
)
def test_every_comparison_is_tried_on_both_sides(conditions, tmp_path):
    source = "".join(f"#if {text}\nyes{n}\n#else\nno{n}\n#endif\n" for n, text in enumerate(conditions))
    said = set()
    for macros in variants(tmp_path, source)[1]:
        definitions = (f"-D{name}={value}" for name, value in macros.items())
        said.update(preprocessor_fuzz.preprocess(tmp_path / "k.c", *definitions).stdout.split())
    assert said == {f"{side}{n}" for side in ("yes", "no") for n in range(len(conditions))}


def test_the_last_else_of_a_chain_gets_a_value(tmp_path):
    source = "#if N == 1\n#elif N == 2\n#elif N == 3\n#else\nint rest;\n#endif"
    assert {*found(tmp_path, source)["N"]} > {"1", "2", "3"}


def test_numeric_macros_vary_together(tmp_path):
    coverage, listed = variants(tmp_path, "#if N > 4\n#endif\n#if M > 2\n#endif")
    assert coverage == "exhaustive"
    assert sorted((each["N"], each["M"]) for each in listed) == list(itertools.product("45", "23"))


def test_the_first_expression_is_crossed_and_the_others_are_tried_once_where_they_are_used(tmp_path):
    source = "#ifdef A\nint x = OPERATOR;\n#endif\n#ifdef B\n#endif"
    listed = variants(tmp_path, source, expressions={"OPERATOR": ["1+1", "2*2", "3-3"]})[1]
    assert [each["OPERATOR"] for each in listed] == ["1+1"] * 4 + ["2*2", "3-3"]
    assert all("A" in each for each in listed[4:])


def test_rules_take_variants_away(tmp_path):
    source = flags(3) + "#if N > 4\n#endif"
    rules = {"excludes": [["F0", "F1"]], "requires": {"F2": ["F0", "N > 4"], "ELSEWHERE": "F1"}}
    listed = variants(tmp_path, source, **rules)[1]
    expected = {(*names, "N", n) for names in [(), ("F0",), ("F1",)] for n in "45"} | {("F0", "F2", "N", "5")}
    assert {(*each, each["N"]) for each in listed} == expected


def test_a_rule_may_name_a_profile_even_one_that_is_not_in_use(tmp_path):
    config = write(
        tmp_path / "tilewright.toml",
        'requires.F0 = "b"\nprofiles = { a = { T = "int" }, b = { T = "long" } }',
    )
    path = write(config.with_name("k.c"), "T x;\n" + flags(1))
    counts = [tw.variants.check(path, plan_only=True, profiles=names).variants for names in (None, "a", "b")]
    assert counts == [3, 1, 2]


def test_forty_flags_get_all_pairs_and_every_branch(tmp_path):
    rng = random.Random(0)
    deep = [rng.sample(range(40), 6) for _ in range(10)]
    source = flags(40) + "".join(
        f"#if defined F{a} && defined F{b} && defined F{c} && defined F{d}"
        f" && !defined F{e} && !defined F{f}\n#endif\n"
        for a, b, c, d, e, f in deep
    )
    coverage, listed = variants(tmp_path, source + "#if defined F0 && defined F1\n#error no\n#endif")
    assert coverage == "pairs"
    assert len(listed) < 200
    table = [[f"F{n}" in each for n in range(40)] for each in listed]
    for a, b in itertools.combinations(range(40), 2):
        assert len({(row[a], row[b]) for row in table}) == (3 if (a, b) == (0, 1) else 4)
    for numbers in deep:
        assert [True] * 4 + [False] * 2 in [[row[n] for n in numbers] for row in table]


@pytest.mark.slow
def test_conditions_too_tangled_to_solve_get_a_random_sample(tmp_path):
    source = "#if " + " + ".join(f"(defined F{n} << {n})" for n in range(40)) + " > 12345\nint x;\n#endif"
    (file,) = tw.variants.check(write(tmp_path / "k.c", source)).files
    assert (file.coverage, file.compiled, file.unreached) == ("random", 2, [])


def test_too_many_macros_are_refused(tmp_path):
    with pytest.raises(tw.FileError, match="more than 1,000 macros"):
        found(tmp_path, flags(1001))


def test_a_chain_with_no_else_gets_a_value_that_takes_no_branch(tmp_path):
    assert found(tmp_path, "#if N == 4\n#elif N == 8\n#endif") == {"N": ("4", "5", "8")}
    assert found(tmp_path, "#if N == 4\n#elif N == 8\n#else\n#error\n#endif") == {"N": ("4", "8")}
    assert found(tmp_path, "#if N == 0\n#elif N > 0\n#endif") == {"N": ("0", "1")}


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("M == 4 && N > 8", "M * N == 96"), ("M == 1", "N + M == 12"), ("M == 300", "N - M == 1000")],
)
def test_a_value_is_solved_for_under_an_outer_condition(outer, inner, tmp_path):
    said = set()
    for macros in variants(tmp_path, f"#if {outer}\n#if {inner}\nyes\n#endif\n#endif")[1]:
        definitions = (f"-D{name}={value}" for name, value in macros.items())
        said.update(preprocessor_fuzz.preprocess(tmp_path / "k.c", *definitions).stdout.split())
    assert said == {"yes"}


@pytest.mark.parametrize("head", ["F(x)", "F(x,...)", "F(x,rest...)"])
def test_a_default_with_parameters_keeps_them(head, tmp_path):
    source = f"#ifndef {head[0]}\n#define {head} (x+1)\n#else\nint custom;\n#endif"
    assert found(tmp_path, source) == {head: (None, "(x+1)")}


@pytest.mark.parametrize(("start", "define"), [("#define USE(x) (x + APPLY)", {}), ("", {"USE(x)": "APPLY"})])
def test_an_expression_is_tried_where_another_macro_uses_it(start, define, tmp_path):
    source = f"#ifdef B\n#define APPLY OPERATOR\n#endif\n{start}\n#ifdef A\nint x = USE(1);\n#endif"
    listed = variants(tmp_path, source, define=define, expressions={"OPERATOR": ["1+1", "2*2"]})[1]
    assert (listed[-1]["OPERATOR"], listed[-1].keys() >= {"A", "B"}) == ("2*2", True)
