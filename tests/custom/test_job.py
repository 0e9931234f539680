import json

import numpy as np
import pytest
from support import ROOT, tilewright

import tilewright as tw
from tilewright.custom.job import read_job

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
        return read_job(tmp_path / "job.toml")

    return read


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
    ],
)
def test_mistakes_are_named(edited, old, new, words):
    with pytest.raises(tw.FileError, match=words):
        edited(old, new)


def test_expected_integers_do_not_overflow_and_a_table_is_no_default(edited):
    job = edited('"transpose(matrix)"', '"n * n * n * n"', "budget = 10", "default = {ROWS = {a = 1}}")
    assert job.expected[0] == 1024**4
    assert job.options["default"] | {"COLUMNS": 1, "THREADED": True} not in job.space
