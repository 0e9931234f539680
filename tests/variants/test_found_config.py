"""A configuration that comes with the files cannot make a check run or write anything."""

import json

import pytest
from helpers.checking import kernel, need_compiler, write

import tilewright as tw
from tilewright.variants.compilers import Target, named

LANGUAGES = {"cc": "c", "clang": "opencl", "nvrtc": "cuda", "opencl": "opencl", "adb": "opencl"}


def first_unsafe(name, options):
    (compiler,) = named(name, LANGUAGES[name], Target())
    return compiler.first_unsafe(options)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("compiler", LANGUAGES)
def test_flags_that_run_or_write_are_refused(compiler):
    lines = """@more; -wrapper sh,x; -B.; -B .; -specs=x; --specs x; --sysroot=.; -fplugin=x.so
    -Wp,-MD,x; -Wl,-o,x; -Wa,-a=x; -Xclang -load; -Xassembler x; -Xcudafe=--output=x; -Xptxas=-o; -mllvm x
    -MD; -MF x; -MJx; -o x; -ox; --output=x; -save-temps; -fdump-tree-all; -da; -aux-info x; -fstack-usage
    -ftest-coverage; -fprofile-arcs; -fopt-info=x; -ftime-trace; -fmodules; -gsplit-dwarf; -time=x; --config x
    -module-dependency-dir x; -include-pch x; -isystem @more; -iquote@more; -D @more; -D@more; -D; -x c-header
    --create-pch=x; --pch; --fdevice-time-trace=x; -cl-intel-gtpin-rera; -target ../x; -fopenmp-targets=x
    -fpass-plugin=x; -fsanitize-ignorelist=x; -fsanitize-blacklist=x; -fsanitize-coverage-allowlist=x
    -Wp,-DA,-MD,x; -Wa,--noexecstack,-a=x; -Xptxas=-v,-o,x; -fdiagnostics-format=sarif-file"""
    for line in lines.replace("\n", ";").split(";"):
        assert first_unsafe(compiler, ["-w", *line.split()]) == line.split()[0]


@pytest.mark.parametrize(
    ("compiler", "options", "unsafe"),
    [
        ("cc", ["-O3", "-Wall", "-Werror=vla", "-std=c11", "-fopenmp", "-mavx2", "-march=native"], None),
        ("cc", ["-D", "A", "-DT=unsigned int", "-U__x", "-isystem", "my headers", "-include", "h.h"], None),
        ("cc", ["-ffunction-sections", "-ggdb", "-pipe", "-fsanitize=address,undefined", "-flto"], None),
        ("clang", ["-cl-ext=-all,+cl_khr_fp16", "-Xclang", "-cl-ext=+cl_khr_fp64"], None),
        ("nvrtc", ["--expt-relaxed-constexpr", "-Xptxas", "-v"], None),
        ("clang", ["-cl-fast-relaxed-math", "-fno-builtin", "-imacros", "h.h"], None),
        ("nvrtc", ["--use_fast_math", "-default-device", "--std=c++17", "-maxrregcount", "64"], None),
        ("opencl", ["-cl-mad-enable -D A=1", "-Werror"], None),
        ("cc", ["-default-device"], "-default-device"),
        ("opencl", ["-DA=1 -load x.so"], "-load"),
        ("opencl", ["-DA=1\t-load"], "-DA=1\t-load"),
        ("opencl", ['-DA="'], '-DA="'),
    ],
)
def test_each_compiler_has_its_own_harmless_flags(compiler, options, unsafe):
    assert first_unsafe(compiler, options) == unsafe


@pytest.mark.parametrize("table", ["", '[files."*.c"]\n'])
def test_only_a_configuration_that_the_user_names_may_write(table, tmp_path, own_cache):
    write(tmp_path / "k.c", kernel(""))
    write(tmp_path / "tilewright.toml", table + 'options = ["-aux-info", "written"]')
    with pytest.raises(tw.FileError, match=r"passes '-aux-info' to cc.*--config tilewright\.toml"):
        tw.variants.check(".", plan_only=True)
    assert not (tmp_path / "written").exists()
    assert tw.variants.check(".", config="tilewright.toml").ok
    assert (tmp_path / "written").exists()


def test_a_flag_cannot_take_its_value_from_a_later_list(tmp_path):
    write(tmp_path / "k.c", kernel(""))
    write(tmp_path / "tilewright.toml", 'options = "-isystem"\nfiles."*".options = "."')
    with pytest.raises(tw.FileError, match="passes '-isystem'"):
        tw.variants.check(".")


def test_the_command_line_may_add_any_flag(tmp_path):
    write(tmp_path / "k.c", kernel(""))
    write(tmp_path / "tilewright.toml", 'options = "-O2"')
    assert tw.variants.check(".", options="-Wp,-DA").ok


def test_a_name_that_starts_with_an_at_sign_is_not_a_file_of_flags(tmp_path):
    write(tmp_path / "@inc" / "h.h", "int x;")
    write(tmp_path / "k.c", "#include <h.h>")
    write(tmp_path / "@flags.txt.c", "int y;")
    for name in "inc", "flags.txt.c":
        write(tmp_path / name, "x -aux-info written")
    write(tmp_path / "tilewright.toml", f"include = {json.dumps('@inc')}\nskip = 'flags.txt.c'")
    report = tw.variants.check(".")
    assert (report.failures, [each.file for each in report.unchecked]) == ([], ["./@flags.txt.c"])
    assert not (tmp_path / "written").exists()


def test_a_phone_is_used_only_at_the_users_word(tmp_path):
    write(tmp_path / "k.cl", kernel("", ".cl"))
    write(tmp_path / "tilewright.toml", 'compiler = "adb"')
    with pytest.raises(tw.FileError, match="--adb"):
        tw.variants.check(".", plan_only=True)
    assert tw.variants.check(".", compiler=need_compiler("clang")).ok
