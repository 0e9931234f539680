import os
import subprocess

import pytest
from helpers.checking import SUFFIXES, check_body, kernel, need_compiler, script, write

import tilewright as tw

BODY = "#ifdef A\nx[0] = 1;\n#endif\n#ifdef B\nx[1] = nowhere;\n#endif"


@pytest.fixture(autouse=True)
def _alone(own_cache):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_only_what_changed_is_compiled_again_and_lines_stay_true(compiler, tmp_path):
    first, again = (check_body(tmp_path, BODY, compiler) for _ in range(2))
    assert (first.runs, again.runs, again.failures, again.compiled) == (4, 0, first.failures, 4)
    moved = check_body(tmp_path, "// A comment.\n" + BODY, compiler)
    assert (moved.runs, [each.line for each in moved.failures]) == (2, [7])
    assert check_body(tmp_path, BODY.replace("nowhere", "2"), compiler).ok


def test_a_header_that_changes_or_comes_to_hide_another_is_seen(tmp_path):
    path = write(tmp_path / "k" / "k.c", '#include "h.h"\n' + kernel("x[0] = VALUE;"))
    outcomes = []
    for folder, value in ("inc", "1"), ("inc", "nowhere"), ("k", "2"):
        write(tmp_path / folder / "h.h", f"#define VALUE {value}")
        outcomes.append(tw.variants.check(path, include=tmp_path / "inc").ok)
    assert outcomes == [True, False, True]


def test_other_macros_or_options_get_their_own_verdicts(tmp_path):
    body = "int unused;\nx[0] = VALUE;"
    calls = [
        {"define": {"VALUE": 1}},
        {"define": {"VALUE": "y"}},
        {"define": {"VALUE": 1}, "options": "-Werror=unused"},
    ]
    assert [check_body(tmp_path, body, **settings).ok for settings in calls] == [True, False, False]


@pytest.mark.slow
def test_a_damaged_cache_is_made_again(tmp_path, own_cache):
    first = check_body(tmp_path, BODY)
    for path in (own_cache / "binaries").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[1:])
    again = check_body(tmp_path, BODY)
    assert (again.runs, again.failures) == (4, first.failures)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", SUFFIXES)
def test_a_folder_among_the_options_is_followed(compiler, tmp_path):
    suffix, failures = SUFFIXES[need_compiler(compiler)], []
    path = write(tmp_path / f"k{suffix}", '#include "h.h"\n' + kernel("x[0] = VALUE;", suffix))
    for value in "1", "nowhere":
        write(tmp_path / "inc" / "h.h", f"#ifdef A\n#define VALUE {value}\n#else\n#define VALUE 2\n#endif")
        report = tw.variants.check(path, compiler=compiler, options=["-I", tmp_path / "inc"])
        failures.append([each.macros for each in report.failures])
    assert failures == [[], [{"A": "1"}]]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("compiler", "way"), [("cc", "-include"), ("clang", "-include"), ("clang", "CPATH")])
def test_a_header_that_only_the_compiler_finds_is_read_each_time(compiler, way, tmp_path, monkeypatch):
    suffix, outcomes, header = SUFFIXES[need_compiler(compiler)], [], tmp_path / "inc" / "h.h"
    start, options = ("", [way, header]) if way == "-include" else ('#include "h.h"\n', [])
    path = write(tmp_path / f"k{suffix}", start + kernel("x[0] = VALUE;", suffix))
    monkeypatch.setenv("CPATH", str(header.parent))
    for value in "1", "nowhere", "2":
        write(header, f"#define VALUE {value}")
        outcomes.append(tw.variants.check(path, compiler=compiler, options=options).ok)
    assert outcomes == [True, False, True]


def passes(path, **settings):
    return tw.variants.check(path, jobs=1, **settings).ok


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "outer",
    [
        '#define NAME "inner.h"\n#include NAME',
        '\ufeff/* A comment. */ #include "inner.h"',
        "#include_next <inner.h>",
    ],
)
def test_a_system_header_is_read_however_it_is_included(outer, tmp_path):
    write(tmp_path / "first" / "outer.h", outer)
    inner = write(tmp_path / "second" / "inner.h", "int value = VALUE;")
    path = write(tmp_path / "k.c", "#include <outer.h>")
    options = ["-isystem", tmp_path / "first", "-isystem", tmp_path / "second"]
    report = tw.variants.check(path, options=options, values={"VALUE": [1, "nowhere"]})
    assert [each.macros for each in report.failures] == [{"VALUE": "nowhere"}]
    assert passes(path, options=options, define={"VALUE": 1})
    write(inner, "int value = nowhere;")
    assert not passes(path, options=options, define={"VALUE": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "hider"), [("cc", "quoted"), ("clang", "quoted"), ("cc", "early"), ("nvrtc", "k")]
)
def test_a_new_header_hides_the_one_that_was_read(compiler, hider, tmp_path, monkeypatch):
    suffix = SUFFIXES[need_compiler(compiler)]
    path = write(tmp_path / "k" / f"k{suffix}", '#include "h.h"\n' + kernel("x[0] = VALUE;", suffix))
    write(tmp_path / "inc" / "h.h", "#define VALUE 1")
    (tmp_path / hider).mkdir(exist_ok=True)
    settings = {"include": [tmp_path / "inc"], "compiler": compiler}
    if hider == "quoted":
        settings["options"] = ["-iquote", tmp_path / hider]
    elif hider == "early":
        # GCC then moves `inc` behind the other folders.
        monkeypatch.setenv("C_INCLUDE_PATH", str(tmp_path / "inc"))
        monkeypatch.setenv("CPATH", str(tmp_path / hider))
    assert [tw.variants.check(path, **settings).runs for _ in range(2)] == [1, 0]
    write(tmp_path / hider / "h.h", "#define VALUE nowhere")
    assert not passes(path, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", SUFFIXES)
def test_a_header_that_is_only_tested_for_counts(compiler, tmp_path):
    body = '#if __has_include("h.h")\nx[0] = nowhere;\n#endif'
    assert check_body(tmp_path, body, compiler).ok
    write(tmp_path / "h.h", "")
    assert not check_body(tmp_path, body, compiler).ok


def test_a_system_header_that_tests_for_a_file_is_read_again_when_it_comes(tmp_path, monkeypatch):
    write(tmp_path / "inc" / "outer.h", "#if __has_include(<new/h.h>)\nint x = nowhere;\n#endif")
    monkeypatch.setenv("CPATH", str(tmp_path / "inc"))
    path = write(tmp_path / "k.c", "#include <outer.h>")
    assert passes(path)
    write(tmp_path / "inc" / "new" / "h.h", "")
    assert not passes(path)


def test_an_edit_is_seen_in_a_branch_that_a_system_header_opens(tmp_path, monkeypatch):
    write(tmp_path / "inc" / "level.h", "#ifdef A\n#define LEVEL 2\n#else\n#define LEVEL 1\n#endif")
    monkeypatch.setenv("CPATH", str(tmp_path / "inc"))
    source = "#include <level.h>\n#if LEVEL == 2\nint x = {};\n#endif"
    outcomes = [passes(write(tmp_path / "k.c", source.format(text)), define={"A": 1}) for text in (1, "y")]
    assert outcomes == [True, False]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("settings", "start", "fault"),
    [
        ({"options": "-std=c89"}, "", "// A note."),
        ({"options": "-ansi"}, "", "// A note."),
        ({"options": "-std=c99"}, "", "// What??/\n/*\n*/"),
        ({"options": "-pedantic-errors"}, "", "#define L(a...) a"),
        ({"options": "-pedantic-errors"}, "", "#if 0\n#endif FAST"),
        ({"options": "-Werror=undef"}, "", "#if __UNSET__\n#endif"),
        ({"werror": True}, "", "#if 0\n#endif FAST"),
        ({}, "#pragma GCC poison old", "#define A old"),
        ({}, '#pragma GCC diagnostic error "-Wundef"', "#if __UNSET__\n#endif"),
    ],
)
def test_a_fault_that_leaves_no_text_is_found_in_its_variant(settings, start, fault, tmp_path):
    source = start + "\n#ifdef FAST\n{}\n#endif\nint x;\n"
    assert passes(write(tmp_path / "k.c", source.format("")), **settings)
    report = tw.variants.check(write(tmp_path / "k.c", source.format(fault)), jobs=1, **settings)
    assert {tuple(each.macros) for each in report.failures} == {("FAST",)}


def test_an_unset_macro_is_not_taken_for_zero_where_that_is_an_error(tmp_path):
    path = write(tmp_path / "k.c", "#if A || B\n#endif\nint x;\n")
    assert not passes(path, options="-Werror=undef", values={"A": [1, None], "B": [1]})
    assert not passes(path, options="-Werror=undef", values={"A": [0, 1], "B": [0, None]})


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "source",
    [
        '#pragma GCC dependency "x.s"',
        r'__asm__(".inc" "lude \"x.s\"");',
        '#define TAKE(name) __asm__(".INCBIN " #name)\nTAKE("x.s");',
        '#define WORD "include"\n__asm__("." WORD " \\"x.s\\"");',
    ],
)
def test_a_file_that_the_compiler_needs_and_does_not_list_is_missed(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    needed, path = write(tmp_path / "x.s", "nop\n"), write(tmp_path / "k.c", source + "\n")
    assert passes(path)
    needed.unlink()
    assert not passes(path)


def test_trigraph_directives_count_as_they_do_for_the_compiler(tmp_path):
    path = write(tmp_path / "k.c", "??=ifdef A\nint x = nowhere;\n??=endif\nint y;\n")
    (failure,) = tw.variants.check(path, options="-trigraphs").failures
    assert failure.line == 2
    assert not passes(path, values={"A": [None]})


def test_a_new_precompiled_header_counts_as_it_does_for_the_compiler(tmp_path):
    write(tmp_path / "h.h", "typedef int T;")
    path = write(tmp_path / "k.c", '#include "h.h"\nT x;')
    assert passes(path)
    subprocess.run(["cc", write(tmp_path / "other.h", "int y;"), "-o", tmp_path / "h.h.gch"], check=True)
    compiled = subprocess.run(["cc", "-fsyntax-only", path], capture_output=True)
    assert passes(path) == (compiled.returncode == 0)


def test_dots_after_a_link_lead_where_the_compiler_goes(tmp_path):
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "away")
    write(tmp_path / "h.h", "int decoy;")
    header, path = (
        write(tmp_path / "far" / "h.h", "int x;"),
        write(tmp_path / "k.c", '#include "link/../h.h"'),
    )
    assert passes(path)
    write(header, "int x = nowhere;")
    (failure,) = tw.variants.check(path).failures
    assert (os.path.samefile(failure.file, header), failure.source) == (True, "int x = nowhere;")


def test_a_header_that_is_edited_during_the_check_leaves_no_verdict(tmp_path, monkeypatch):
    header = write(tmp_path / "h.h", "int x = nowhere;")
    wrapper = f"""#!/bin/sh
cd '{tmp_path}'
case "$*" in *" -c "*) if [ -e meddle ]; then
    cp h.h old.h; echo 'int x;' > h.h; cc "$@"; status=$?; cp old.h h.h; rm meddle; exit $status
fi;; esac
exec cc "$@"
"""
    monkeypatch.setenv("CC", str(script(tmp_path / "meddler", wrapper)))
    path = write(tmp_path / "k.c", '#include "h.h"')
    write(tmp_path / "meddle", "")
    assert (passes(path), header.read_text()) == (True, "int x = nowhere;")
    assert not passes(path)


@pytest.mark.slow
def test_flags_that_a_wrapper_adds_are_part_of_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(script(tmp_path / "wrapper", '#!/bin/sh\nexec cc $MORE_FLAGS "$@"\n')))
    path, outcomes = write(tmp_path / "k.c", kernel("int unused;")), []
    forced = f"-include {tmp_path / 'h.h'}"
    for flags, text in ("", ""), ("-Werror=unused", ""), (forced, ""), (forced, "int x = nowhere;"):
        monkeypatch.setenv("MORE_FLAGS", flags)
        write(tmp_path / "h.h", text)
        outcomes.append(passes(path))
    assert outcomes == [True, False, True, False]


@pytest.mark.slow
def test_a_forced_header_with_a_guard_is_not_kept_among_clangs_built_ins(tmp_path):
    outcomes = []
    for name in "value", "other":
        header = write(tmp_path / "h.h", f"#ifndef H\n#define H\nconstant int {name} = 1;\n#endif")
        outcomes.append(check_body(tmp_path, "x[0] = value;", "clang", options=["-include", header]).ok)
    assert outcomes == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "system"),
    [("cc", "#include <stdio.h>"), ("clang", ""), ("nvrtc", "#include <cuda_fp16.h>"), ("opencl", "")],
)
def test_a_file_with_headers_is_not_compiled_twice(compiler, system, tmp_path):
    suffix = SUFFIXES[need_compiler(compiler)]
    write(tmp_path / "my $headers" / "h #1.h", f"#pragma once\n{system}\n#define VALUE 1")
    path = write(tmp_path / f"k{suffix}", '#include "h #1.h"\n' + kernel("x[0] = VALUE;", suffix))
    runs = [
        tw.variants.check(path, compiler=compiler, include=tmp_path / "my $headers").runs for _ in range(2)
    ]
    assert runs == [1, 0]
