import pytest
from checking import SUFFIXES, check_body, kernel, need_compiler, write

import tilewright as tw

BODY = "#ifdef A\nx[0] = 1;\n#endif\n#ifdef B\nx[1] = nowhere;\n#endif"


@pytest.fixture(autouse=True)
def _alone(own_cache):
    pass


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


def test_a_damaged_cache_is_made_again(tmp_path, own_cache):
    first = check_body(tmp_path, BODY)
    for path in (own_cache / "binaries").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[1:])
    again = check_body(tmp_path, BODY)
    assert (again.runs, again.failures) == (4, first.failures)


@pytest.mark.parametrize("compiler", SUFFIXES)
def test_a_folder_among_the_options_is_followed(compiler, tmp_path):
    suffix, failures = SUFFIXES[need_compiler(compiler)], []
    path = write(tmp_path / f"k{suffix}", '#include "h.h"\n' + kernel("x[0] = VALUE;", suffix))
    for value in "1", "nowhere":
        write(tmp_path / "inc" / "h.h", f"#ifdef A\n#define VALUE {value}\n#else\n#define VALUE 2\n#endif")
        report = tw.variants.check(path, compiler=compiler, options=["-I", tmp_path / "inc"])
        failures.append([each.macros for each in report.failures])
    assert failures == [[], [{"A": "1"}]]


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
