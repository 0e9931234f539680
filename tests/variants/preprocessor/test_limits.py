"""Small inputs that ask for endless work are refused, and never reach a compiler."""

import os

import pytest
from helpers.checking import plan_of, write

import tilewright as tw
from tilewright.variants.config import Config
from tilewright.variants.planning.axes import rows_of
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.settings import Settings

WIDE = "#define F(x)" + " x" * 1000 + "\n"
TWICE = "#define AGAIN(x) ONCE(x)\n" + "AGAIN(" * 45 + "a" + ")" * 45
SOURCES = {
    "arguments": (WIDE + "F(F(F(F(1))))", "expand to more than"),
    "condition": (WIDE + "#if F(F(F(F(1))))\n#endif", "expand to more than"),
    "long tokens": (WIDE + f'F(F("{"a" * 100_000}"))', "expand to more than"),
    "many lines": (WIDE + f'F("{"a" * 10_000}");\n' * 100, "expand to more than"),
    "pasting": ("#define ONCE(x) x##x\n" + TWICE, "expand to more than"),
    "quoting": ("#define ONCE(x) #x\n" + TWICE, "expand to more than"),
    "cycle": ('#include "k.c"\n' * 2, "20,000 includes"),
    "long cycle": ("int x;" * 1000 + '\n#include "k.c"' * 2, "the same headers again"),
    "nesting": ("#if 1\n" * 65 + "#endif\n" * 65, "more than 64 deep"),
    "sum": ("#if " + "A+" * 6000 + "1\n#endif", "10,000 tokens"),
    "branches": ("#if 0\n" + "#elif 0\n" * 2000 + "#endif", "2,000 branches"),
    "comparisons": ("".join(f"#if A == {n}\n#endif\n" for n in range(2001)), "2,000 different comparisons"),
    "device": ('#include "/dev/zero"', "a pipe or a device"),
    "device next": ("#include_next </dev/zero>", "a pipe or a device"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_past_a_limit_is_refused(name, tmp_path):
    source, message = SOURCES[name]

    def expand():
        plan = plan_of(write(tmp_path / "k.c", source))
        Expansion(plan.environment, plan.grid.table_of(rows_of([()], 0)), 1, plan.path, 1)

    with pytest.raises(tw.FileError, match=message):
        expand()


def test_a_pipe_is_never_waited_for(tmp_path):
    for name in "pipe.c", "pipe.h":
        os.mkfifo(tmp_path / name)
    for name, text in ("good.c", "int x;"), ("includes.c", '#include "pipe.h"'), ("forced.c", ""):
        write(tmp_path / name, text)
    write(tmp_path / "tilewright.toml", f'files."forced.c".options = ["-include", "{tmp_path}/pipe.h"]')
    report = tw.variants.check(tmp_path)
    assert (len(report.files), report.ok) == (1, False)
    assert ["a pipe or a device" in each.reason for each in report.unchecked] == [True] * 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"values": {"A": range(10**30)}}, "1,000 values for A"),
        ({"values": {f"A{n}": range(100) for n in range(51)}}, "5,000 values"),
        ({"define": {f"A{n}": 1 for n in range(1001)}}, "1,000 names in define"),
        ({"excludes": [[f"A{n}" for n in range(3000)]]}, "2,000 rules"),
        ({"requires": {"A": "B+" * 6000 + "1"}}, "10,000 tokens"),
        ({"requires": {"A": "9**9**9"}}, "not a condition"),
        ({"timeout": 10**400}, "at most 3,600"),
    ],
)
def test_settings_past_a_limit_are_refused(table, message):
    with pytest.raises(tw.InputError, match=message):
        Settings().updated(table)


def test_a_deep_configuration_is_refused(tmp_path):
    with pytest.raises(tw.FileError, match="deep"):
        Config.read(str(write(tmp_path / "tilewright.toml", "skip = " + "[" * 5000 + "]" * 5000)))


def test_too_many_pairs_are_refused(tmp_path):
    plan = plan_of(write(tmp_path / "k.c", "int x = A + B;"), values={"A": range(400), "B": range(400)})
    with pytest.raises(tw.FileError, match="20,000 pairs"):
        next(plan.selections())
