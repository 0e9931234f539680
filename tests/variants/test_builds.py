"""The real sets of macros, from a build log or a compilation database."""

import json

import pytest
from helpers.checking import kernel, write

import tilewright as tw
from tilewright.variants.builds import BuildFile

# It compiles only if an integer type comes with MODULO.
SOURCE = '#include "sizes.h"\n' + kernel(
    "T v = OP(SIZE, 2);\n#ifdef MODULO\nv %= 2;\n#endif\n#ifdef OTHER\nv++;\n#endif"
)
LOG = """\
Compiling what's needed, and nothing else
cc -O2 -Iinc -DT=int '-DOP(a,b)=(a + b)' -D MODULO -c src/k.c
cc -Iinc -DT=float \\
   "-DOP(a,b)=(a * b)" -DUNUSED=1 -c src/k.c
cc -Iinc -DT=float "-DOP(a,b)=(a * b)" -DUNUSED=2 -c src/k.c
cc -DT=void -c main.c
"""


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "inc" / "sizes.h", "#define SIZE 4")
    return write(tmp_path / "src" / "k.c", SOURCE)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("text", [LOG, "\ufeff" + LOG.replace("\n", "\r\n")])
def test_each_real_set_is_checked_and_other_macros_still_vary(text, path, tmp_path):
    report = tw.variants.check(path, builds=write(tmp_path / "build.log", text))
    (file,) = report.files
    assert (report.ok, file.profiles, file.macros) == (
        True,
        [f"{tmp_path}/build.log:{line}" for line in (2, 3)],
        {"OTHER": [None, "1"]},
    )


def test_options_that_name_no_file_hold_for_all_and_a_failure_names_its_line(path, tmp_path):
    options = "-DT={} -DOP(a,b)=a -DSIZE=4 -DMODULO -cl-mad-enable"
    log = f'build options: "{options.format("int")}"\nflags={options.format("float")}\n'
    write(tmp_path / "run.txt", log)
    write(tmp_path / "tilewright.toml", 'builds = "run.txt"\ninclude = "inc"')
    assert [(each.line, each.profile) for each in tw.variants.check(tmp_path).failures] == [
        (5, f"{tmp_path}/run.txt:2")
    ]


def test_a_database_gives_each_file_its_own_entries(path, tmp_path):
    entries = [
        {
            "directory": str(tmp_path),
            "file": "src/k.c",
            "arguments": ["cc", "-I", "inc", "-DT=int", "-DOP(a,b)=a"],
        },
        {
            "directory": str(path.parent),
            "file": "k.c",
            "command": "cc -I../inc -DT=char '-DOP(a,b)=b' -fplugin=x k.c",
        },
        {"directory": str(tmp_path), "file": "k.c", "command": "cc -DT=void k.c"},
    ]
    database = write(tmp_path / "compile_commands.json", json.dumps(entries))
    report = tw.variants.check(path, builds=database)
    assert (report.ok, report.variants) == (True, 8)
    (failure,) = tw.variants.check(path, builds=database, define={"T": "float"}).failures
    assert failure.macros == {"MODULO": "1"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "cc -DA", "not a JSON list"),
        ("a.json", '[{"file": "k.c"}]', "not a JSON list"),
        ("a.json", '[{"file": "k.c", "directory": ".", "arguments": [1]}]', "not a JSON list"),
        ("a.json", '[{"file": "k.c", "directory": ".", "command": null}]', "see entry 1"),
        ("a.json", '[{"file": "k.c", "directory": ".", "arguments": "cc -DA"}]', "see entry 1"),
        ("a.log", "cc -DA other.c", "no build of any file that is checked"),
        ("a.log", "Nothing to be done.", "no line with a -D"),
        ("a.log", "\ncc '-DA=/* open'", "a.log:2: cannot define A"),
        ("a.log", "".join(f"cc -DT={n}\n" for n in range(1001)), "more than 1,000 different sets"),
    ],
)
def test_a_file_that_is_of_no_use_is_refused(name, text, message, path, tmp_path):
    with pytest.raises(tw.FileError, match=message):
        tw.variants.check(path, builds=write(tmp_path / name, text))


@pytest.mark.parametrize(
    "text",
    [
        "cc -DN=8 -c k.c && cc -DN=2 -c other.c",
        "cc -DN=2 -c other.c; cc -DN=8 -c k.c",
        "ocl.c: build options: -DN=8",
        "cc k.c -DN=8 \\",
        'options "-DN=8 -Werror -w"',
        "Building k.c (options: -DN=8), took 3 ms",
        "wget -U Mozilla/5.0 page\n\x1b[32m-DN=8\x1b[0m",
        '{"options": "-w -DN=8"}',
    ],
)
def test_a_log_is_read_as_programs_write_it(text, tmp_path):
    assert [build.macros for build in BuildFile(str(write(tmp_path / "a.log", text))).of("k.c")] == [
        (("N", "8"),)
    ]


def test_files_of_one_name_and_a_database_from_elsewhere_lose_no_build(tmp_path):
    path = write(tmp_path / "k.c", "int sized[4 - N];")
    entries = [[{"directory": "/home/ci", "file": "k.c", "command": f"cc -DN={n} k.c"}] for n in (8, 2)]
    builds = [
        write(tmp_path / name / "b.json", json.dumps(each)) for name, each in zip("xy", entries, strict=True)
    ]
    assert [each.profile for each in tw.variants.check(path, builds=builds).failures] == [
        f"{builds[0]} entry 1"
    ]
