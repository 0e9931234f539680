import io
import json

import numpy as np
import pytest
from helpers.support import ROOT, tilewright

import tilewright as tw
from tilewright.custom.job import read_jobs

EXAMPLE = ROOT / "examples" / "own_kernel"


@pytest.fixture
def edited(tmp_path):
    def read(*changes):
        text = (EXAMPLE / "job.toml").read_text()
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "transpose.c").write_text((EXAMPLE / "transpose.c").read_text())
        (tmp_path / "job.toml").write_bytes(text.encode())
        [job] = read_jobs(tmp_path / "job.toml")
        return job

    return read


@pytest.mark.slow
def test_the_command_tunes_reports_and_its_t4_replays(tmp_path):
    outputs = "--report", tmp_path / "r.html", "--t4", tmp_path / "t.json", "--output", tmp_path / "t.csv"
    record = json.loads(
        tilewright("tune", EXAMPLE / "job.toml", "--trials", 3, "--budget", 99, "--json", *outputs).stdout
    )
    assert (record["statuses"], record["verification"]) == (
        {"ok": 3},
        "verified against the expected results",
    )
    for words in "#define ROWS", "The chosen trial is marked", "Moving its arrays once":
        assert words in (tmp_path / "r.html").read_text()
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 4
    assert (
        json.loads(tilewright("replay", tmp_path / "t.json", "--trials", 9, "--json").stdout)["trials"] == 3
    )
    assert "none needed" in tilewright("tune", EXAMPLE / "job.toml", "--trials", 3).stdout


def test_types_come_from_the_source_and_the_file_may_be_as_people_type_it(edited, tmp_path):
    where = 'where = ["ROWS * COLUMNS <= 4096"]\n'
    job = edited(
        where, "", "[space]\n", "[Space]\n" + where, "entry", "ENTRY", "\n", "\r\n", "# tile", "\ufeff# tile"
    )
    assert [(arg.dtype.name, arg.shape) for arg in job.args] == [("float32", (1024, 1024))] * 2 + [
        ("int32", ())
    ]
    np.testing.assert_array_equal(job.expected[0], job.args[1].T)
    assert len(list(job.space)) == 44
    np.save(tmp_path / "want.npy", np.eye(2))
    np.testing.assert_array_equal(edited("transpose(matrix)", "want.npy").expected[0], np.eye(2))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("budget", "budgt", "did you mean budget"),
        ("value = 1024", "value = 1024\ntimeout = 3", "put it above the first table"),
        ("[space]", "[space]\ntimeout = 3", "put it above the first table"),
        ("value = 1024", "value = 1e7", "cannot hold"),
        ("value = 1024", "value = 10_000_000", "GB of memory"),
        ("ROWS * COLUMNS", "ROWS && COLUMNS", "as in Python"),
        ("ROWS * COLUMNS", "ROWS.__class__", "may have only"),
        ("transpose(matrix)", "transpose(matrx)", "takes matrx"),
        ("transpose(matrix)", "absent.npy", "No such file"),
        ('name = "matrix"', 'name = "out"', "one name"),
        ("fill = 0", 'dtype = "text"', "unknown dtype"),
        ('"transpose.c"', '"absent.c"', "No such file"),
        ("<= 4096", "<= 4096, ROWS > 1", "is a list, which is always true"),
        ("fill = 0", "fill = 1e300", "float32, which cannot hold"),
        ('["n", "n"]', '[0, "2**62"]', "too large"),
        ('["n", "n"]', '["2**8000"]', "too large"),
        ("budget = 10", 'flops = "2**8000"', "too large"),
        ("transpose(matrix)", "n ** 2**100", "64 bits or fewer"),
        ("transpose(matrix)", "sum(matrix, dtype='O')", "must work on numbers"),
        *(
            ("transpose(matrix)", formula, "steps make more than")
            for formula in [
                "matrix[:, None] - matrix",
                "matrix[:, None] < matrix",
                "where(matrix[:, None], matrix, 0)",
                "matrix[:, :, None] @ matrix[:, None]",
                "matrix[None][[0] * 1000]",
                "[matrix] * 1000",
            ]
        ),
    ],
)
def test_mistakes_are_named(edited, old, new, words):
    with pytest.raises(tw.FileError, match=words):
        edited(old, new)


def test_expected_integers_do_not_overflow_and_a_table_is_no_default(edited):
    job = edited('"transpose(matrix)"', '"n * n * n * n"', "budget = 10", "default = {ROWS = {a = 1}}")
    assert job.expected[0] == 1024**4
    assert job.options["default"] | {"COLUMNS": 1, "THREADED": True} not in job.space


@pytest.mark.parametrize(
    ("text", "by_numpy"),
    [
        ("matrix[:3] @ matrix[:, ::-1] - 2**n", lambda m: m[:3] @ m[:, ::-1] - 2**8),
        ("where(matrix > 0, matrix % 0.25, -1)", lambda m: np.where(m > 0, m % 0.25, -1)),
        ("sum(matrix[:, None] * matrix, axis=(0, 2))", lambda m: (m[:, None] * m).sum((0, 2))),
        ("matrix[matrix <= 0][[2, 0]] if 0 < n < 9 else 0", lambda m: m[m <= 0][[2, 0]]),
        ("reshape(matrix, [2] * 2 + [-1])[..., None]", lambda m: m.reshape(2, 2, -1, 1)),
    ],
)
def test_expected_is_what_numpy_gives(edited, text, by_numpy):
    job = edited("transpose(matrix)", text, "1024", "8")
    np.testing.assert_array_equal(job.expected[0], by_numpy(job.args[1].astype(float)), strict=True)


def test_an_array_file_is_held_to_its_header(edited, tmp_path):
    np.save(tmp_path / "want.npy", np.asfortranarray([[1, 2], [3, 4]], ">f4"))
    assert edited("transpose(matrix)", "want.npy").expected[0].tobytes() == np.float32([1, 2, 3, 4]).tobytes()
    for descr, words in ("<f4", "cut short"), ("V0", "must be numbers"), ("(((", "such as numpy.save writes"):
        header = {"descr": descr, "fortran_order": False, "shape": (1 << 40,)}
        np.lib.format.write_array_header_1_0(data := io.BytesIO(), header)
        (tmp_path / "want.npy").write_bytes(data.getvalue())
        with pytest.raises(tw.FileError, match=words):
            edited("transpose(matrix)", "want.npy")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["table.csv", "later.h"])
def test_no_output_replaces_a_header(tmp_path, victim):
    files = {
        "job.toml": 'source = "k.c"\nentry = "k"\n[space]\nT = [1]\n[[args]]\nshape = [1]\n',
        "k.c": '#include "outer.h"\nvoid k(float *y) { *y = table[0]; }',
        "outer.h": 'float table[] = {\n#include "table.csv"\n};\n#if T == 2\n#include "later.h"\n#endif\n',
        "table.csv": "1, 2\n",
        "later.h": "// For another space.\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    said = tilewright("tune", tmp_path / "job.toml", "--output", tmp_path / victim, status=2).stderr
    assert "would replace" in said
    assert (tmp_path / victim).read_text() == files[victim]
