import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import FIXTURES

import tilewright as tw


def npy(shape, data=b""):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": shape})
    return header.getvalue() + data


@pytest.fixture
def edited(tmp_path):
    def write(source=FIXTURES / "sparse-v2.twk", members=None, method=zipfile.ZIP_STORED, **facts):
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(tmp_path / "op.twk", "w", method) as new:
            contents = {name: old.read(name) for name in old.namelist()}
            contents["operator.json"] = json.dumps(json.loads(contents["operator.json"]) | facts)
            for name, data in (contents | (members or {})).items():
                new.writestr(name, data)
        return tmp_path / "op.twk"

    return write


EDITS = {
    "1,048,576 values": {"members": {"operator.json": b"[" + b"{}," * 2**20}},
    "recursion": {"members": {"operator.json": b"[" * 100_000}},
    "limit for a file of its size": {"members": {"other": bytes(9 << 20)}, "method": zipfile.ZIP_DEFLATED},
    "other than deflate": {"method": zipfile.ZIP_BZIP2},
    "104 members": {"members": {str(number): b"" for number in range(100)}},
    "table of contents": {"members": {f"{number:60000}": b"" for number in range(80)}},
    "cut short": {"members": {"indices.npy": npy((1 << 30,))}},
    "such as numpy.save writes": {"members": {"indices.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\x7f"}},
    "400,000,000 columns": {"shape": [4, 400_000_000]},
    "more than 100 operators": {"design": "bands(1) {" * 1000},
    "would take about|GB": {"source": FIXTURES / "gemm-v1.twk", "shape": [25_000] * 3},
    "30 buckets": {"source": FIXTURES / "gemm-v3-sliced.twk", "smaller_buckets": [[4, ""]] * 1000},
    "m, n and k for each": {
        "source": FIXTURES / "gemm-v3-listed.twk",
        "members": {"listed.npy": npy((0, 1 << 40))},
    },
}


@pytest.mark.parametrize("words", EDITS)
def test_a_file_past_a_limit_is_refused_in_little_memory(edited, words):
    file = edited(**EDITS[words])
    tracemalloc.start()
    with pytest.raises(tw.InputError, match=words):
        tw.load(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_library_has_the_same_limits(edited):
    with pytest.raises(tw.FileError, match="1,048,576 values"):
        tw.load_module(edited(FIXTURES / "library-v1-cpu.zip", plan=[[]] * 2**20))


def test_a_file_that_was_zipped_again_still_loads(edited):
    op = tw.load(edited(method=zipfile.ZIP_DEFLATED))
    np.testing.assert_array_equal(op @ np.array([1.0, 10, 100]), [-198.5, 0, 40, 753])


def test_a_design_that_pads_past_the_limit_gives_way_to_the_heuristic(edited, tmp_path):
    matrix = sp.vstack([np.ones((1, 5000)), sp.eye_array(5000)]).tocsr()
    tw.sparse.tune(matrix, "cpu", budget=0).save(tmp_path / "sound.twk")
    op = tw.load(edited(tmp_path / "sound.twk", design="pad(longest) > thread(rows=1)"))
    assert "pad" not in op.design.line
    np.testing.assert_array_equal(op @ np.arange(5000.0), matrix @ np.arange(5000.0))


def test_nothing_is_saved_or_exported_among_the_stored_data(own_cache):
    op = tw.load(FIXTURES / "sparse-v2.twk")
    library = tw.load_module(FIXTURES / "library-v1-cpu.zip")
    for write in op.save, op.export, library.export_library:
        for name in "trials.sqlite", "binaries/new":
            with pytest.raises(tw.FileError, match="keeps its own trials"):
                write(own_cache / name)
            assert not (own_cache / name).exists()


@pytest.mark.parametrize("manifest", ["[" * 100_000, " " * 2**21 + '{"name": "spmv", "files": {}}'], ids=len)
def test_an_export_does_not_trust_a_manifest_past_the_limits(tmp_path, manifest):
    (tmp_path / ".tilewright-export.json").write_text(manifest)
    with pytest.raises(tw.FileError, match=r"would replace \.tilewright-export\.json"):
        tw.load(FIXTURES / "sparse-v2.twk").export(tmp_path)


def test_a_users_own_operator_past_a_limit_still_opens(tmp_path):
    columns = (1 << 24) + 1000
    matrix = sp.csr_array(([2.0], [columns - 1], [0, 1]), shape=(1, columns), dtype=np.float32)
    tw.sparse.tune(matrix, "cpu", budget=0).save(path := tmp_path / "wide.twk")
    with pytest.raises(tw.FileError, match="limits=False"):
        tw.load(path)
    assert (tw.load(path, limits=False) @ np.ones(columns, np.float32)).tolist() == [2]
