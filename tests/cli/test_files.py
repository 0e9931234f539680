"""What `spmv` and `gemm` leave out of their inputs, and that they never write over them."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from helpers.support import archive
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.cli.batch.matrices import Matrices

MATRIX = "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 1.5\n2 2 2.5\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "in/deep", "out":
        Path(folder).mkdir(parents=True)
    Path("in/deep/a.mtx").write_text(MATRIX)
    Path("shapes.csv").write_text("8,8,8\n")


def run(command):
    return CliRunner().invoke(app, [*command.split(), "--device=cpu", "--budget=0"], catch_exceptions=False)


def test_whatever_could_be_a_matrix_is_tuned_or_named():
    Path("in/.old").mkdir()
    for name in "b.txt", "c.mtx.zst", ".github.mtx", ".gitignore", ".old/e.mtx", "README.md", "._a.mtx":
        Path("in", name).write_text(MATRIX)
    Path("in/f.tgz").write_bytes(archive({"f/f.mtx": MATRIX, "f/f_b.mtx": MATRIX}))
    Path("in/gone.mtx").symlink_to("nowhere")
    Path("in/linked").symlink_to("../out")
    os.mkfifo("in/pipe.mtx")
    done = run("spmv in --json")
    record = json.loads(done.stdout)
    assert [each["matrix"] for each in record["results"]] == ["in/deep/a.mtx", "in/f.tgz"]
    names = ".github.mtx", ".old", "b.txt", "c.mtx.zst", "gone.mtx", "linked", "pipe.mtx", "f.tgz:f/f_b.mtx"
    assert record["left_out"] == [f"in/{name}" for name in names]
    assert all(name.split(":")[-1] in done.stderr for name in names)


def test_a_folder_that_cannot_be_listed_is_named(monkeypatch, capsys):
    def iterdir(path, original=Path.iterdir):
        if path.name == "deep":
            raise PermissionError(13, "Permission denied")
        return original(path)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    with pytest.raises(tw.FileError, match=r"no \.mtx"):
        Matrices("in")
    assert "in/deep: cannot list it: Permission denied" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "spmv in --report in/deep/../deep/a.mtx",
        "spmv in --save out",
        "spmv in --save new --report new",
        "spmv in/deep/a.mtx --t4 out/deep/a.mtx.twk",
        "spmv in/deep/a.mtx --export in --save in/spmv.bin",
        "gemm --shapes shapes.csv --save shapes.csv",
        "gemm --export in --report in/gemm.h",
    ],
)
def test_no_output_replaces_an_input_or_another_output(command):
    Path("out/deep").mkdir()
    Path("out/deep/a.mtx.twk").symlink_to("../../in/deep/a.mtx")
    with pytest.raises(tw.InputError, match="different files"):
        run(command)
    assert (Path("in/deep/a.mtx").read_text(), Path("shapes.csv").read_text()) == (MATRIX, "8,8,8\n")


@pytest.mark.parametrize("output", ["in/b.txt", "in/.old/c.mtx", "in/.old/d.dat", "out/e.mtx"])
def test_no_output_replaces_a_possible_matrix_that_is_left_out(output):
    Path("in/.old").mkdir()
    Path("in/linked").symlink_to("../out")
    Path(output).write_text(MATRIX)
    with pytest.raises(tw.InputError, match="different files"):
        run(f"spmv in --report {output}")
    assert Path(output).read_text() == MATRIX


def test_no_limits_reads_a_matrix_that_is_far_larger_than_its_file(monkeypatch):
    monkeypatch.setattr("tilewright.sparse.files.limits.MAX_SIZE_IN_ANY_FILE", 0)
    Path("tall.mtx").write_text(MATRIX.replace("2 2 2\n", "1000 2 2\n"))
    with pytest.raises(tw.FileError, match="--no-limits"):
        run("spmv tall.mtx")
    assert json.loads(run("spmv tall.mtx --no-limits --json").stdout)["rows"] == 1000


def test_an_export_does_not_remove_an_input_that_an_earlier_one_lists():
    digest = hashlib.sha256(MATRIX.encode()).hexdigest()
    manifest = {"format": 1, "name": "spmv", "files": {"a.mtx": digest}}
    Path("in/deep/.tilewright-export.json").write_text(json.dumps(manifest))
    with pytest.raises(tw.InputError, match="different files"):
        run("spmv in/deep/a.mtx --export in/deep")


@pytest.mark.slow
def test_outputs_may_lie_beside_the_inputs_and_replace_earlier_ones():
    for _ in range(2):
        run("spmv in --save in --export new/exports --report in/report.html")
        run("spmv in --save in/.saved --export in/.exports --report in/report.txt")
    assert tw.load("in/deep/a.mtx.twk").shape == (2, 2)
    assert Path("new/exports/deep/a.mtx/spmv.h").exists()
