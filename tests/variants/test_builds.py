"""The real sets of macros, from a build log or a compilation database."""

import json

import pytest
from helpers.checking import kernel, write

import tilewright as tw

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
        ["build.log:2", "build.log:3"],
        {"OTHER": [None, "1"]},
    )


def test_options_that_name_no_file_hold_for_all_and_a_failure_names_its_line(path, tmp_path):
    options = "-DT={} -DOP(a,b)=a -DSIZE=4 -DMODULO -cl-mad-enable"
    log = f'build options: "{options.format("int")}"\nflags={options.format("float")}\n'
    write(tmp_path / "run.txt", log)
    write(tmp_path / "tilewright.toml", 'builds = "run.txt"\ninclude = "inc"')
    assert [(each.line, each.profile) for each in tw.variants.check(tmp_path).failures] == [(5, "run.txt:2")]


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
        ("a.log", "Nothing to be done.", "no line with a -D"),
        ("a.log", "\ncc '-DA=/* open'", "a.log:2: cannot define A"),
        ("a.log", "".join(f"cc -DT={n}\n" for n in range(1001)), "more than 1,000 different sets"),
    ],
)
def test_a_file_that_is_of_no_use_is_refused(name, text, message, path, tmp_path):
    with pytest.raises(tw.FileError, match=message):
        tw.variants.check(path, builds=write(tmp_path / name, text))
