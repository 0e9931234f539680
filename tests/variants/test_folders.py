"""Nothing in a folder is passed over in silence, and nothing in it is written over."""

import os

import pytest
from helpers.checking import SUFFIXES, kernel, need_compiler, write

import tilewright as tw
from tilewright.report.check import as_junit, as_text
from tilewright.report.html import write_check_page


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "k").mkdir()
    monkeypatch.chdir(tmp_path / "k")


def test_whatever_might_be_a_kernel_is_checked_or_named(tmp_path):
    others = "a.ocl", "b.HIP", "c.metal", "d.cu.in", "unused.h", ".e.c", ".old/f.c", "../far/g.c"
    for name in *others, "used.h", "old.cpp", "notes.txt", "k.c.o", ".git/h.c", ".idea/notes.xml":
        write(tmp_path / "k" / name, "")
    write(tmp_path / "k" / "k.c", '#include "used.h"')
    os.symlink("../far", "link")
    record = tw.variants.check(".", skip="old.*").to_json()
    expected = {*others[:6], ".old", "link"}
    assert {each["path"] for each in record["left_out"]} == expected
    assert all(name in as_text(record) for name in expected)


def test_a_folder_with_no_kernel_names_what_it_has_briefly(tmp_path):
    for name in *(f"{number:02}.cpp" for number in range(40)), "z.hip":
        write(tmp_path / "k" / name, "")
    with pytest.raises(tw.InputError, match=r"00\.cpp.*04\.cpp, z\.hip and 35 more"):
        tw.variants.check(".")


def test_a_folder_that_cannot_be_read_fails_the_check_unless_it_is_skipped(tmp_path, monkeypatch):
    for name in "k.c", "locked/k.c":
        write(tmp_path / "k" / name, "int x;")

    # Permissions would not stop root.
    def scandir(path, real=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    report = tw.variants.check(".")
    assert (report.ok, [each.file for each in report.unchecked]) == (False, ["locked"])
    assert tw.variants.check(".", skip="locked").ok


def test_no_output_may_be_an_input(tmp_path):
    files = {
        "k.c": '#if 0\n#include "../dead.txt"\n#endif\n#define NAME "../computed.txt"\n#include NAME\n',
        "skipped.c": '#include "../of_skipped.txt"',
        "tilewright.toml": 'skip = "skipped.c"\noptions = ["-include", "../forced.txt"]',
        "../forced.txt": '#include "nested.txt"',
    }
    empty = "../dead.txt", "../computed.txt", "../of_skipped.txt", "../nested.txt", "unused.h", "other.cpp"
    for name, text in (files := files | dict.fromkeys(empty, "")).items():
        write(tmp_path / "k" / name, text)
    for name in files:
        with pytest.raises(tw.InputError, match="must be different files"):
            tw.variants.check(".", outputs=name)
    assert tw.variants.check(".", outputs=write(tmp_path / "k" / "report.xml", "<old/>")).ok


def test_an_output_cannot_replace_a_source_in_a_folder_that_is_left_out(tmp_path):
    write(tmp_path / "k" / "k.c", "int x;")
    for name in ".old/b.c", ".headers/deep/b.H", "../far/b.cl":
        write(tmp_path / "k" / name, "")
    (tmp_path / "k" / "link").symlink_to(tmp_path / "far")
    (tmp_path / "alias.xml").symlink_to(tmp_path / "k" / ".old" / "b.c")
    for name in ".old/b.c", ".headers/deep/b.H", "link/b.cl", "../far/b.cl", "../alias.xml":
        with pytest.raises(tw.InputError, match="must be different files"):
            tw.variants.check(".", outputs=name)
    assert tw.variants.check(".", outputs=write(tmp_path / "k" / ".old" / "report.xml", "<old/>")).ok


def test_a_header_is_an_input_when_the_report_comes_from_the_cache(tmp_path):
    write(tmp_path / "k" / "k.c", '#define NAME "../h.txt"\n#include NAME')
    header = write(tmp_path / "h.txt", "int x;")
    assert tw.variants.check(".").ok
    with pytest.raises(tw.InputError, match="must be different files"):
        tw.variants.check(".", outputs=header)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", SUFFIXES)
def test_names_and_comments_need_not_be_utf8(compiler, tmp_path):
    suffix, name = SUFFIXES[need_compiler(compiler)], os.fsdecode(b"caf\xe9")
    write(tmp_path / "k" / f"{name}.h", b"// \x93\xfa\x96\x7b\r\n#define VALUE 1\r\n")
    body = kernel("x[0] = VALUE;\n#ifdef A\nx[0] = nowhere; // \xe9\n#endif", suffix)
    write(tmp_path / "k" / f"{name}{suffix}", f'#include "caf\xe9.h"\n{body}'.encode("latin-1"))
    first, again = (tw.variants.check(".", compiler=compiler) for _ in range(2))
    assert [(each.file, each.line, each.macros) for each in first.failures] == [
        (name + suffix, 5, {"A": "1"})
    ]
    assert (again.runs, again.failures) == (0, first.failures)
    record = first.to_json()
    write_check_page(tmp_path / "page.html", record)
    for text in (
        as_text(record).encode(),
        as_junit(record, [record["failures"]]),
        (tmp_path / "page.html").read_bytes(),
    ):
        assert b"nowhere" in text
