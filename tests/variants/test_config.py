import re
import tomllib

import pytest
from helpers.checking import write
from helpers.support import ROOT

import tilewright as tw
from tilewright.variants.config import Config, nearest
from tilewright.variants.selection import select


def grid_of(folder, text, name="k.c", **overrides):
    write(folder / "tilewright.toml", text)
    (selected,) = select([str(write(folder / name, ""))], None, [], overrides, exact=False).files
    grid = selected.settings.grid
    return dict(grid.fixed), {axis.name: axis.labels for axis in grid.axes}


def test_sections_and_then_the_caller_have_the_last_word(tmp_path):
    text = """define = { A = 1, B = 2, C = true, D = false }
[files."k*"]
values.A = [3, false]
values.E = [1, 2]
[files."other.c"]
define.B = 9
"""
    fixed, axes = grid_of(tmp_path, text, define={"E": "x y"})
    assert (fixed, axes) == ({"B": "2", "C": "1", "D": None, "E": "x y"}, {"A": (None, "3")})


def test_a_bom_and_crlf_change_nothing(tmp_path):
    assert grid_of(tmp_path, b"\xef\xbb\xbf[define]\r\n\r\nA = 1\r\n") == ({"A": "1"}, {})


def test_the_manuals_example_is_read(tmp_path):
    (tmp_path / "include").mkdir()
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "variants.md").read_text(), re.DOTALL)[1]
    fixed, axes = grid_of(tmp_path, text, "binary_buf.cl")
    assert (fixed["OPERATE(a,b)"], list(axes)) == ("(a+b)", ["profile", "TILE", "OPERATOR"])
    assert tomllib.loads(text)["profiles"].keys() == {*axes["profile"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defines.A = 1", "did you mean 'define'"),
        ("define = [", "tilewright.toml: it is not valid TOML"),
        ("define.A = [1]", "must be a string, a number"),
        ('define."A B" = 1', "not a macro's name"),
        ('define.A = "1\\n#error"', "on one line"),
        ("values.A = []", "something in it"),
        ('excludes = ["A", "B"]', "list of lists"),
        ('requires.A = "B &&"', "not a condition"),
        ('include = "absent"', "no such folder"),
        ('[files."*.cu"]\narch = "hopper"', r'in \[files."\*.cu"\]: unknown architecture'),
        ('[files."*"]\nprofiles = ["fp8"]', "no profile 'fp8'"),
        ("timeout = 0", "above 0"),
    ],
)
def test_a_fault_is_named_with_its_place(text, message, tmp_path):
    with pytest.raises(tw.FileError, match=message):
        grid_of(tmp_path, text)


def test_the_search_stops_at_the_top_of_the_repository(tmp_path):
    outer, path = write(tmp_path / "tilewright.toml", ""), write(tmp_path / "project" / "src" / "k.c", "")
    assert (nearest(str(path), str(tmp_path)), nearest(str(path), str(path))) == (str(outer), None)
    (tmp_path / "project" / ".git").mkdir()
    assert nearest(str(path), str(tmp_path)) is None
    inner = write(tmp_path / "project" / "tilewright.toml", "")
    assert nearest(str(path), str(path)) == str(inner)


def test_folders_give_their_kernels_less_those_skipped(tmp_path):
    for name in "a.c", "B.CL", "sub/c.cu", "d.h", "e.opencl", "f_subgroup.cl", "old/g.c", ".venv/h.c", "i.c":
        write(tmp_path / name, "")
    text = 'skip = "old"\nfiles."*.opencl".language = "opencl"\nfiles."i.c".skip = true'
    write(tmp_path / "tilewright.toml", text)
    selection = select([str(tmp_path), str(tmp_path / "a.c")], None, ["*subgroup*"], {}, exact=False)
    found, skipped = selection.files, selection.skipped
    languages = {each.path.removeprefix(f"{tmp_path}/"): each.language for each in found}
    assert languages == {"a.c": "c", "B.CL": "opencl", "sub/c.cu": "cuda", "e.opencl": "opencl"}
    assert (len(found), len(skipped)) == (4, 3)


def test_our_own_configuration_skips_only_the_templates():
    config = Config.read(str(ROOT / "tilewright.toml"))
    kernels = [path for suffix in ("c", "cu") for path in (ROOT / "src").rglob(f"*.{suffix}")]
    assert {path.parent.parent.name for path in kernels if config.skips_file(str(path))} == {
        "sparse",
        "spmm",
        "linalg",
    }
