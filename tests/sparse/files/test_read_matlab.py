import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.io
import scipy.sparse as sp
from helpers.support import reader

import tilewright as tw
from tilewright.sparse.files import read_contents

DENSE = np.array([[1.5, 40, 0], [0, 0, -2]])
A = sp.csc_array(DENSE)
ZEROS = sp.csc_array([[0, 0, 0], [1.0, 0, 0]])
PROBLEM = {
    "name": "HB/a",
    "A": A,
    "Zeros": ZEROS,
    "b": np.ones(2),
    "aux": {"G": A.T, "c": np.array([1, "x"], object)},
}
HDF5_HEADER = b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM"


def mat(variables, **options):
    data = io.BytesIO()
    scipy.io.savemat(data, variables, **options)
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "a.mat")


@pytest.fixture
def hdf5():
    h5py = pytest.importorskip("h5py")

    def hdf5(matrices):
        data = io.BytesIO()
        with h5py.File(data, "w", userblock_size=512) as root:
            for name, matrix in matrices.items():
                group = root.create_group(name)
                group.attrs["MATLAB_sparse"] = np.uint64(matrix.shape[0])
                group["jc"] = matrix.indptr.astype(np.uint64)
                if matrix.nnz:
                    group["ir"] = matrix.indices.astype(np.uint64)
                    pair = [("real", "f8"), ("imag", "f8")]
                    group["data"] = matrix.data.view(pair) if matrix.dtype.kind == "c" else matrix.data
        return HDF5_HEADER + data.getvalue()[128:]

    return hdf5


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}], ids=str)
@pytest.mark.parametrize(
    "dense", [DENSE, DENSE * (1 + 2j), DENSE != 0, DENSE * 0], ids=["real", "complex", "logical", "empty"]
)
def test_the_only_sparse_matrix_is_read(read, dense, options):
    matrix = read(mat({"b": np.ones(2), "K": sp.csc_array(dense), "note": "text"}, **options), "A.MAT")
    assert type(matrix) is sp.csr_array
    assert matrix.dtype == np.result_type(dense, float)
    np.testing.assert_array_equal(matrix.toarray(), dense)


def test_a_suitesparse_problem_keeps_its_explicit_zeros(read):
    matrix = read(mat({"other": A.T, "Problem": PROBLEM}, do_compression=True))
    np.testing.assert_array_equal(matrix.toarray(), DENSE)
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([0, 1, 0, 2], [1.5, 40, 0, -2])
    assert read(mat({"Problem": {"A": A}})).nnz == 3


def test_the_other_matrices_in_a_file_are_named(tmp_path):
    (tmp_path / "a.mat").write_bytes(mat({"other": A.T, "Problem": {**PROBLEM, "M": A}, "n": 3}))
    assert read_contents(tmp_path / "a.mat").left_out == ["Problem.aux", "Problem.M", "other"]


def test_files_that_matlab_wrote_read_as_scipy_reads_them():
    files = sorted((Path(scipy.io.matlab.__file__).parent / "tests" / "data").glob("*sparse*.mat"))
    if not files:
        pytest.skip("SciPy was installed without its test data")
    for file in files:
        (theirs,) = filter(sp.issparse, scipy.io.loadmat(file, spmatrix=False).values())
        np.testing.assert_array_equal(tw.sparse.read(file).toarray(), theirs.toarray(), file.name)


def test_only_the_matrix_is_unpacked_and_only_within_the_limit(read):
    def huge(value):
        """A compressed variable that claims 3 GB."""
        packed = zlib.compress(struct.pack("=II", 14, 3 * 10**9) + mat({"huge": value})[136:])
        return struct.pack("=II", 15, len(packed)) + packed

    assert read(mat({"A": A}) + huge(np.zeros(100))).nnz == 3
    with pytest.raises(tw.FileError, match="limit is 250 times"):
        read(mat({}) + huge(A))


def out_of_range():
    bad = A.copy()
    bad.indices[0] = 10**8
    return bad


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (b"# Created by Octave\n# name: A\n", "Octave saves text"),
        (mat({"A": DENSE}), r"no sparse matrix.* sparse\("),
        (mat({"Problem": {"A": DENSE}}), "no sparse matrix"),
        (mat({"K": A, "M": A}), r"2 sparse matrices \(K, M\).*loadmat"),
        (mat({"K": A, "M": A}, format="4"), "2 sparse matrices"),
        (mat({"Problem": {"A": A, "Zeros": A.T}}), "Problem.Zeros has shape"),
        ((2002).to_bytes(4, sys.byteorder) + mat({"A": A}, format="4")[4:], "VAX"),
        (mat({"A": out_of_range()}), "out of the range"),
        (mat({"A": A}, format="4").replace(np.float64(1).tobytes(), np.float64(1.5).tobytes(), 1), "whole"),
        (mat({"b": 1}) + mat({"b": 1})[128:] * 50_000, "limit of 50,000 variables"),
        (mat({"b": 1}, format="4") * 50_001, "limit of 50,000 variables"),
        (mat({"A": sp.csc_array((2_000_000_000, 1))}), "limit on rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(tw.FileError, match=message):
        read(content)


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}], ids=str)
def test_a_file_cut_anywhere_is_refused(read, options):
    content = mat({"A": A}, **options)
    for kept in range(len(content)):
        with pytest.raises(tw.FileError):
            read(content[:kept])


@pytest.mark.parametrize("compressed", [False, True])
def test_a_damaged_byte_never_crashes_and_never_passes_a_checksum(read, monkeypatch, compressed):
    # A damaged row count can describe a valid matrix of gigabytes.
    memory, swap = psutil.virtual_memory()._replace(available=10**7), psutil.swap_memory()._replace(free=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap)
    content = mat({"Problem": PROBLEM}, do_compression=compressed)
    for place in range(124, len(content)):
        damaged = bytearray(content)
        damaged[place] ^= 0x48
        try:
            matrix = read(damaged)
        except tw.FileError:
            continue
        matrix.check_format(full_check=True)
        assert not compressed or np.array_equal(matrix.toarray(), DENSE)


def test_version_7_3_without_h5py_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(tw.FileError, match=r"7\.3.*pip install h5py"):
        read(HDF5_HEADER)


def test_version_7_3_is_read(read, hdf5):
    for dense in (DENSE, DENSE * (1 + 2j), DENSE * 0):
        np.testing.assert_array_equal(read(hdf5({"K": sp.csc_array(dense)})).toarray(), dense)
    assert read(hdf5({"Problem/A": A, "Problem/Zeros": ZEROS})).data.tolist() == [1.5, 40, 0, -2]


def test_a_bad_version_7_3_file_is_refused(read, hdf5):
    for content, message in [
        (hdf5({"K": A, "M": A}), "2 sparse matrices"),
        (hdf5({}), "no sparse matrix"),
        (hdf5({"K": out_of_range()}), "out of the range"),
        (hdf5({"K": A})[:-100], "truncated"),
    ]:
        with pytest.raises(tw.FileError, match=message):
            read(content)


def test_version_7_3_may_not_claim_gigabytes_or_refer_to_another_file(tmp_path, hdf5):
    import h5py

    (tmp_path / "other").write_bytes(bytes(24))
    for options, message in [
        ({"shape": (10**9,), "chunks": (1000,)}, "limit is 250 times"),
        ({"shape": (3,), "maxshape": (None,), "chunks": (10**8,)}, "limit is 250 times"),
        ({"shape": (3,), "external": [(tmp_path / "other", 0, 24)]}, "link to data elsewhere"),
    ]:
        (tmp_path / "a.mat").write_bytes(hdf5({"K": A}))
        with h5py.File(tmp_path / "a.mat", "r+") as root:
            del root["K/data"]
            root.create_dataset("K/data", dtype="f8", **options)
        with pytest.raises(tw.FileError, match=message):
            tw.sparse.read(tmp_path / "a.mat")
