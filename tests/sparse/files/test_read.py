import bz2
import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from helpers.support import archive, reader, shared, with_lengths
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw

GENERAL = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = GENERAL + "% note\n2 3 3\n1 1 1.5\n2 3 -2\n1 2 4e1\n"
DENSE = [[1.5, 40, 0], [0, 0, -2]]


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "a.mtx")


def npz(matrix):
    data = io.BytesIO()
    sp.save_npz(data, matrix)
    return data.getvalue()


FORMS = {
    "bom.mtx": "\ufeff" + CLEAN,
    "crlf.mtx": CLEAN.replace("\n", "\r\n"),
    "cr.mtx": CLEAN.replace("\n", "\r"),
    "upper.MTX": CLEAN.upper(),
    "blank.mtx": "\n" + CLEAN.replace("\n", "\n \n"),
    "tabs.mtx": CLEAN.replace(" ", "\t"),
    "unended.mtx": CLEAN.rstrip(),
    "comments.mtx": CLEAN.replace("1.5\n", "1.5 % h\u00e9re\n% and here\n"),
    "latin.mtx": CLEAN.replace("note", "Müller").encode("latin-1"),
    "a.mtx.gz": gzip.compress(CLEAN.encode()),
    "A.MTX.BZ2": bz2.compress(CLEAN.encode()),
    "a.tar.gz": archive({"m/m_b.mtx": GENERAL + "1 1 0\n", "m/._m.mtx": "x", "m/m.mtx": CLEAN}),
    "floats.mtx": GENERAL + "2.0 3.0 3e0\n1.000e+00 1.0 1.5\n2. 3D0 -2\n1 2 4e1\n",
    "csc.npz": npz(sp.csc_matrix(DENSE)),
    "bsr.npz": npz(sp.bsr_array(DENSE)),
    "coo.npz": npz(sp.coo_array(DENSE)),
    "dia.npz": npz(sp.dia_array(DENSE)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(read, name):
    matrix = read(FORMS[name], name)
    assert type(matrix) is sp.csr_array
    np.testing.assert_array_equal(matrix.toarray(), DENSE)


@pytest.mark.parametrize("text", ["+150", "1.5D+02", "1.5d2", "150.", ".15E3", "0150"])
def test_spellings_of_a_number(read, text):
    assert read(f"{GENERAL}1 1 1\n+1 1 {text}\n")[0, 0] == 150


@pytest.mark.parametrize(
    "text", ["1,5e2", "1.5+02", "150abc", "1_50", "0x96", "1.5.0", "1 50", "1e", "", "\uff11"]
)
def test_a_doubtful_number_is_refused_with_its_line(read, text):
    with pytest.raises(tw.FileError, match="line 4 is"):
        read(f"{GENERAL}2 2 3\n1 1 1\n2 1 {text}\n2 2 1\n")


@settings(max_examples=40)
@given(st.lists(st.floats(), min_size=1, max_size=20))
def test_every_float_is_read_exactly(read, values):
    lines = "".join(f"1 {j} {value!r}\n" for j, value in enumerate(values, 1))
    np.testing.assert_array_equal(read(f"{GENERAL}1 {len(values)} {len(values)}\n{lines}").data, values)


@pytest.mark.parametrize(
    ("text", "dense"),
    [
        ("coordinate pattern symmetric\n2 2 2\n1 1\n2 1", [[1, 1], [1, 0]]),
        ("coordinate real symmetric\n2 2 1\n1 2 3", [[0, 3], [3, 0]]),
        ("coordinate integer skew-symmetric\n2 2 1\n2 1 3", [[0, -3], [3, 0]]),
        ("coordinate complex hermitian\n2 2 1\n2 1 1 2", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate integer general\n1 1 2\n1 1 9007199254740993\n1 1 2", [[9007199254740995]]),
        ("coordinate integer general\n1 2 2\n1 1 1e3\n1 2 -3.0", [[1000, -3]]),
        ("coordinate integer general\n1 1 1\n1.0 1 9007199254740993.0", [[9007199254740993]]),
        ("array real general\n2 3\n1\n2\n3\n0\n5\n6", [[1, 3, 5], [2, 0, 6]]),
        ("array real symmetric\n3 3\n1\n2\n3\n4\n5\n6", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        ("array real skew-symmetric\n3 3\n1\n2\n3", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
    ],
)
def test_fields_and_symmetries(read, text, dense):
    assert read(f"%%MatrixMarket matrix {text}\n").toarray().tolist() == dense


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("1 1 1\n", "not with %%MatrixMarket"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (GENERAL, "truncated"),
        (CLEAN.removesuffix("1 2 4e1\n"), "truncated: it has 2 of the 3"),
        (CLEAN.removesuffix(" 4e1\n"), "line 6 .* truncated"),
        (CLEAN + "2 2 1\n", "more entries than the 3"),
        (CLEAN.replace("2 3 -2", "3 3 -2"), "line 5 .* row is out of the range 1 to 2"),
        (CLEAN.replace("2 3 -2", "2 0 -2"), "line 5 .* column is out of the range"),
        (CLEAN.replace("2 3 -2", "1.5 3 -2"), "line 5 .* whole"),
        (GENERAL + "1000 1000 1\n1\u01fe 1 5\n", "line 3 .* not ASCII"),
        (CLEAN.replace("real", "integer"), "line 4 .* whole"),
        (GENERAL.replace("real", "integer") + "1 1 1\n1 1 4503599627370496.5\n", "line 3 .* whole"),
        (GENERAL.replace("real", "integer") + "1 1 1\n1 1 1e19\n", "line 3 .* 64 bits"),
        (GENERAL + "2 2 1\n1 nan 1\n", "line 3 .* whole"),
        (GENERAL + "2.5 2 0\n", "line 2 .* whole"),
        (CLEAN.replace("real", "pattern"), "line 4 .* should be row, column"),
        (CLEAN.replace("real", "quaternion"), "one of: real"),
        (CLEAN.replace("general", "symmetric"), "square"),
        (GENERAL + "-2 3 0\n", "line 2"),
        (GENERAL + "3000000000 3 0\n", "limit is 2,147,483,647"),
        (GENERAL + "3 3 99999999999999\n1 1 1\n", "limit is 2,147,483,647"),
        (GENERAL + "%" + "x" * 2_000_000, "line of more than"),
        (GENERAL.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", r"both \(2, 1\) and \(1, 2\)"),
        (GENERAL.replace("general", "skew-symmetric") + "2 2 1\n1 1 1\n", "diagonal"),
        (GENERAL.replace("real", "integer") + "1 1 2\n" + f"1 1 {2**62}\n" * 2, "64-bit"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(tw.FileError, match=message):
        read(content)


@pytest.mark.parametrize("form", ["{:.10e}", "{:.3E}", "{:.6f}", "{:12.0f}", "0.5 {:.4e}"])
def test_a_file_that_stops_inside_its_last_number_is_refused(read, form):
    lines = [f"{i} {i} {form.format(value)}" for i, value in enumerate([1.25, -37.5, 500, 2500.5], 1)]
    whole = GENERAL.replace("real", "complex" if " " in form else "real") + "4 4 4\n" + "\n".join(lines)
    assert (read(whole) != read(whole + "\n")).nnz == 0
    for lost in range(1, len(lines[-1].split()[-1])):
        with pytest.raises(tw.FileError, match="line 6"):
            read(whole[:-lost])


@pytest.mark.parametrize(
    "values",
    [
        "1.25 3.75 2.5",
        "1.0 2.0 3",
        "100 200 3",
        "1e-05 2e-05 0.5",
        "1.5e+00 2.5e+00 40",
        "1e-5 2",
        "0.5 " * 20 + "1",
        "-0.25 1.75 " * 20 + "1",
    ],
)
def test_a_short_last_number_alone_is_no_sign_of_truncation(read, values):
    words = values.split()
    lines = "".join(f"\n1 {j} {word}" for j, word in enumerate(words, 1))
    assert read(f"{GENERAL}1 {len(words)} {len(words)}{lines}").data.tolist() == list(map(float, words))


@pytest.mark.parametrize(
    "lines",
    [
        ["1 1 1.25E-1", "1 2 -7.5E2", "1 3 6.0625E-3", "1 4 3.8275E-4"],
        [f"1 {j}  {j + 11}" for j in range(100, 130)],
        [f"{1:4}{j:4}{111:8}" for j in (1, 2, 3)],
    ],
    ids=["short exponents", "many aligned lines", "a few padded lines"],
)
def test_a_cut_shows_against_short_exponents_and_aligned_numbers_of_one_length(read, lines):
    whole = f"{GENERAL}1 200 {len(lines)}\n" + "\n".join(lines)
    last = lines[-1].split()[-1]
    assert read(whole).data[-1] == float(last)
    for lost in range(1, len(last)):
        with pytest.raises(tw.FileError, match=f"line {len(lines) + 2}"):
            read(whole[:-lost])


def test_the_indices_of_an_npz_may_be_floats_if_they_are_whole(tmp_path):
    arrays = {"format": b"csr", "shape": [1.0, 3.0], "data": [7], "indptr": [0.0, 1.0]}
    np.savez(tmp_path / "a.npz", indices=[2.0], **arrays)
    assert tw.sparse.read(tmp_path / "a.npz").toarray().tolist() == [[0, 0, 7]]
    np.savez(tmp_path / "a.npz", indices=[1.5], **arrays)
    with pytest.raises(tw.FileError, match=r"whole numbers .* 1\.5"):
        tw.sparse.read(tmp_path / "a.npz")


def test_a_header_that_promises_more_than_memory_is_refused(tmp_path, monkeypatch):
    import psutil

    (tmp_path / "a.mtx").write_text(GENERAL + "9 9 2000000000\n1 1 1\n")
    memory = psutil.virtual_memory()._replace(available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(tw.FileError, match=r"promises .* GB of memory"):
        tw.sparse.read(tmp_path / "a.mtx", limits=False)


@pytest.mark.parametrize("name", ["a.mtx.gz", "A.MTX.BZ2", "a.tar.gz", "csc.npz"])
def test_a_truncated_container_is_refused(read, name):
    for kept in (3, len(FORMS[name]) // 2, len(FORMS[name]) - 5):
        with pytest.raises(tw.FileError, match="truncated"):
            read(FORMS[name][:kept], name)


def test_containers_that_hold_something_else(read, tmp_path):
    with pytest.raises(tw.FileError, match=r"a\.mtx, b\.mtx; unpack"):
        read(archive({"a.mtx": CLEAN, "b.mtx": CLEAN}), "two.tar.gz")
    np.savez(tmp_path / "dense.npz", np.eye(2))
    with pytest.raises(tw.FileError, match="save_npz"):
        tw.sparse.read(tmp_path / "dense.npz")
    bad = sp.eye_array(3, format="csc")
    bad.indices[0] = 10**8
    with pytest.raises(tw.FileError, match="out of the range"):
        read(npz(bad), "bad.npz")
    with pytest.raises(tw.FileError, match="64-bit"):
        read(npz(sp.coo_array(([2**62] * 4, ([0] * 4, [0] * 4)))), "wraps.npz")
    with pytest.raises(tw.FileError, match="No such file"):
        tw.sparse.read(tmp_path / "absent.mtx")


def test_a_file_of_many_blocks_keeps_its_entries_and_its_line_numbers(read):
    matrix = with_lengths([60] * 1000, 500).tocoo()
    lines = [f"{i + 1} {j + 1} {v!r}\n" for i, j, v in zip(*matrix.coords, matrix.data.tolist(), strict=True)]
    head = f"{GENERAL}1000 500 60000\n"
    assert (read(head + "".join(lines)) != matrix).nnz == 0
    lines[54_321] = "1 1 x\n"
    with pytest.raises(tw.FileError, match="line 54324 is '1 1 x'"):
        read(head + "".join(lines))


def test_the_public_files_read_as_scipy_reads_them():
    files = [*shared("matrix-formats").glob("*.mtx"), shared("matrices") / "bcsstk16.mtx.gz"]
    assert len(files) > 10
    for file in files:
        ours, theirs = tw.sparse.read(file), sp.csr_array(scipy.io.mmread(file))
        assert ours.shape == theirs.shape
        for part in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(getattr(ours, part), getattr(theirs, part), file.name)
