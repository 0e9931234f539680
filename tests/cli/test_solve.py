"""`tilewright solve`, and the files that hold vectors."""

import json

import numpy as np
import pytest
import scipy.io
from helpers.support import refusal, tilewright, vector
from helpers.systems import definite, relative_residual
from threadpoolctl import threadpool_info, threadpool_limits

import tilewright as tw
from tilewright.baselines.solving import Comparison
from tilewright.cli.batch import solves
from tilewright.cli.batch.generated import generate
from tilewright.runtime.samples import Samples
from tilewright.sparse.files.vectors import read_vector, write_vector


@pytest.fixture
def matrix_file(tmp_path):
    scipy.io.mmwrite(tmp_path / "A<b>.mtx", definite())
    return tmp_path / "A<b>.mtx"


@pytest.mark.slow
def test_it_solves_writes_x_and_reports(matrix_file, tmp_path):
    np.savetxt(tmp_path / "b.txt", b := vector(576))
    files = (
        f"--rhs={tmp_path}/b.txt",
        f"-o{tmp_path}/x.csv",
        f"--report={tmp_path}/r.html",
        f"--save={tmp_path}/s.twk",
    )
    record = json.loads(
        tilewright(
            "solve", matrix_file, *files, "--rtol=1e-10", "--trials=1", "--device=cpu", "--budget=3", "--json"
        ).stdout
    )
    residual = relative_residual(definite(), np.loadtxt(tmp_path / "x.csv"), b)
    assert (record["solver"], record["peer_converged"]) == ("cg with jacobi", True)
    assert record["residual"] == pytest.approx(residual, rel=1e-3)
    assert residual < 1e-10
    assert tw.load(tmp_path / "s.twk")(b).iterations == record["iterations"]
    page = (tmp_path / "r.html").read_text()
    assert ("relative residual" in page, "A<b>" in page) == (True, False)
    assert "solver" in refusal("report", f"{tmp_path}/s.twk")


@pytest.mark.slow
def test_a_solve_that_fails_exits_with_1_and_leaves_the_old_x(matrix_file, tmp_path):
    (tmp_path / "x.txt").write_text("old")
    done = tilewright("solve", matrix_file, "--budget=0", "--maxiter=2", f"-o{tmp_path}/x.txt", status=1)
    assert "DID NOT CONVERGE in 2 iterations: it reached maxiter" in done.stdout
    assert (tmp_path / "x.txt").read_text() == "old"


@pytest.mark.parametrize("name", ["stencil7", "elasticity", "social", "uniform"])
def test_a_generated_matrix_is_made_positive_definite_for_solving(name):
    matrix = generate(f"gallery:{name}:0.001", solvable=True)
    assert (matrix != matrix.T).nnz == 0
    # By Gershgorin's theorem.
    assert (2 * matrix.diagonal() > abs(matrix).sum(axis=1)).all()


@pytest.mark.parametrize(("threaded", "fastest"), [(6.0, 0.3), (0.2, 0.2), (None, 0.3)])
def test_scipy_gets_the_count_of_blas_threads_that_suits_it(threaded, fastest, monkeypatch):
    def compare(solver, b):
        threads = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        seconds = 0.3 if threads == {1} else threaded
        return Comparison(Samples([0.1]), "SciPy's cg", seconds and Samples([seconds]), 10.0)

    monkeypatch.setattr(solves, "compare", compare)
    with threadpool_limits(2, "blas"):
        assert solves.compare_with_best_baseline(None, None).theirs.median == fastest


def test_bad_options_are_refused(matrix_file, tmp_path):
    (side := tmp_path / "b.txt").write_text("1\n2\n")
    assert "one row of 576" in refusal("solve", str(matrix_file), f"--rhs={side}")
    assert "b.txt" in refusal("solve", str(matrix_file), f"--rhs={side}", f"--output={side}")
    assert "rtol" in refusal("solve", str(matrix_file), "--rtol=-1")
    assert "no compression" in refusal("solve", str(matrix_file), f"-o{tmp_path}/x.mtx.gz")
    for number in "1e-60", "1e60":
        side.write_text(f"{number}\n" * 576)
        assert "cannot hold" in refusal("solve", str(matrix_file), f"--rhs={side}", "--dtype=float32")
    assert "square" in refusal("solve", "gallery:linear_program:0.001")


@pytest.mark.parametrize(
    "text",
    [
        "1.5\n-2\n3e2",
        "\ufeffRight-hand side, in N\r\n\r\n1.5\r\n-2\r\n3E2\r\n\r\n",
        '# loads\n"b"\n"1.5",\n-2.0,  # second\n3.0D+02,\n',
        "1.5, -2, 300\n",
        "1.5;-2;300",
        "[1.5\t-2  300]",
    ],
)
def test_a_vector_is_read_as_people_write_it(text, tmp_path):
    (tmp_path / "B.TXT").write_bytes(text.encode())
    np.testing.assert_array_equal(read_vector(tmp_path / "B.TXT", 3), [1.5, -2, 300])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1,5\n2,5\n3,5\n", "decimal point"),
        ("1,5\n2\n3\n", "decimal point"),
        ("1,5;2", "decimal commas"),
        ("1\ntwo\n3\n", "'two' in line 2"),
        ("0\n1\n2\n3\n", "4 x 1"),
        ("1x\n1\n2\n3\n", "'1x' in line 1"),
        ("N/A\n2\n3\n", "'N/A' was taken for a title"),
        ("", "one row of 3"),
        ("1\n" * 40_000, "limit|long"),
    ],
    ids=lambda each: each[:12],
)
def test_a_vector_that_is_unclear_is_refused(text, reason, tmp_path):
    (tmp_path / "b.txt").write_text(text)
    with pytest.raises(tw.FileError, match=reason):
        read_vector(tmp_path / "b.txt", 3)


@pytest.mark.parametrize("name", ["x.txt", "x.NPY", "x.mtx"])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_what_is_written_reads_back_exactly(name, dtype, tmp_path):
    write_vector(tmp_path / name, x := vector(5, dtype))
    np.testing.assert_array_equal(read_vector(tmp_path / name, 5), x)
