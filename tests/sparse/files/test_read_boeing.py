import bz2
import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from helpers.support import archive, reader, shared

import tilewright as tw


def boeing(kind, sizes, formats, *lines, counts="3 1 1 1"):
    counts, sizes = ("".join(word.rjust(14) for word in words.split()) for words in (counts, sizes))
    header = ["A title".ljust(72) + "KEY", counts, kind.ljust(14) + sizes + "0".rjust(14), formats]
    return "".join(f"{line:80}\n" for line in (*header, *lines))


def one_row(form, count, *lines):
    pointers = "".join(f"{j:3}" for j in range(1, count + 2))
    return boeing("RRA", f"1 {count} {count}", f"(26I3) (80I1) {form}", pointers, "1" * count, *lines)


PARTS = "RUA", "2 3 3", "(16I5)          (16I5)          (2E12.4)"
BODY = "    1    2    3    4", "    1    1    2", "  0.1500E+01  0.4000E+02", " -0.2000E+01"
CLEAN = boeing(*PARTS, *BODY)
STRIPPED = "".join(line.rstrip() + "\n" for line in CLEAN.splitlines())
DENSE = [[1.5, 40, 0], [0, 0, -2]]


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "a.rb")


FORMS = {
    "a.hb": CLEAN,
    "A.RUA": CLEAN.upper(),
    "lower.rua": CLEAN.lower(),
    "bom.rb": "\ufeff" + CLEAN,
    "crlf.rb": CLEAN.replace("\n", "\r\n"),
    "cr.rb": CLEAN.replace("\n", "\r"),
    "blank.rb": "\n" + CLEAN.replace("\n", "\n \n"),
    "stripped.rb": STRIPPED,
    "unended.rb": CLEAN.rstrip(),
    "untitled.rb": "\n" + CLEAN.partition("\n")[2],
    "latin.rb": CLEAN.replace("title", "Müller").encode("latin-1"),
    "tabs.rb": "".join("\t".join(line.split()) + "\n" for line in CLEAN.splitlines()),
    "sides.rua": boeing(*PARTS, "FNN   1   0", *BODY, "  0.7000E+01  0.8000E+01", counts="5 1 1 2 1"),
    "a.rua.gz": gzip.compress(CLEAN.encode()),
    "A.RB.BZ2": bz2.compress(CLEAN.encode()),
    "a.tar.gz": archive({"m/m_b.mtx": "x", "m/m_G.rb": "x", "m/._m.rb": "x", "m/m.rb": CLEAN}),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(read, name):
    matrix = read(FORMS[name], name)
    assert type(matrix) is sp.csr_array
    assert matrix.toarray().tolist() == DENSE


@pytest.mark.parametrize(
    ("kind", "form", "values", "dense", "dtype"),
    [
        ("RSA", "(3F4.1)", " 1.0 2.0 3.0", [[1, 2], [2, 3]], float),
        ("RZA", "(3F4.1)", " 0.0 2.0 0.0", [[0, -2], [2, 0]], float),
        ("RUA", "(3I2)", " 1-2 3", [[1, 0], [-2, 3]], float),
        ("IUA", "(3I17)", "9007199254740993 -2 3", [[2**53 + 1, 0], [-2, 3]], np.int64),
        ("CUA", "(6F2.0)", "1.2.3.4.5.6.", [[1 + 2j, 0], [3 + 4j, 5 + 6j]], complex),
        ("CSA", "(6F2.0)", "1.0.3.4.5.0.", [[1, 3 + 4j], [3 + 4j, 5]], complex),
        ("CHA", "(6F2.0)", "1.0.3.4.5.0.", [[1, 3 - 4j], [3 + 4j, 5]], complex),
        ("PSA", "", "", [[1, 1], [1, 1]], float),
        ("qua", "", "", [[1, 0], [1, 1]], float),
    ],
)
def test_fields_and_symmetries(read, kind, form, values, dense, dtype):
    matrix = read(boeing(kind, "2 2 3", f"(3I1)(3I1){form}", "134", "122", values), f"a.{kind}")
    assert (matrix.toarray().tolist(), matrix.dtype) == (dense, dtype)


def test_a_matrix_may_have_no_entries(read):
    matrix = read(boeing("rra", "3 2 0", "(40I2) (40I2) (8E9.1)", " 1 1 1", "", ""))
    assert (matrix.shape, matrix.nnz) == ((3, 2), 0)


@pytest.mark.parametrize(
    ("form", "line", "values"),
    [
        ("(2D9.3)", "0.150D+01-.250D-01", [1.5, -0.025]),
        ("(2E8.1)", " 1.5-100-2.5+100", [1.5e-100, -2.5e100]),
        ("(2E9.2)", " 0.15E 02-0.25E 01", [15, -2.5]),
        ("(3E10.2E3)", " 0.15E+101-0.25E-101", [0.15e101, -0.25e-101]),
        ("(10F7.1)", "1234567    -25   1.25", [123456.7, -2.5, 1.25]),
        ("(3E8.2)", "  1234E1  1234+1    1234", [123.4, 123.4, 12.34]),
        ("(1P,3D8.2)", "  1.5D+1     1.5     150", [15, 0.15, 0.15]),
        ("(1P2E8.2)", "   1.5+1     0.3", [15, 0.03]),
        ("(-2P,2F6.1)", "   1.5    15", [150, 150]),
        ("( 2(1PE8.2) )", "  1.5E+1     1.5", [15, 0.15]),
        ("(2G11.3)", "  1.50      0.250E-03", [1.5, 0.00025]),
        ("(3ES10.2)", "       NaN -Infinity  1.50E+00", [np.nan, -np.inf, 1.5]),
        ("(3E25.16)", "1.5 -2.5D0 0", [1.5, -2.5, 0]),
        ("(1X,2F4.1)", " 12.5-1.5", [12.5, -1.5]),
        ("(1X,2F4.1)", "-12.5 1.5", [-12.5, 1.5]),
        ("(2(2X,2(F3.1)))", "  125250  375500", [12.5, 25, 37.5, 50]),
        ("(F3.1,X,1P,F5.2,0P,I2)", "125 12500 7", [12.5, 12.5, 7]),
        ("(2E6.1)", "1.500000E+01 2.500000E+01", [15, 25]),
    ],
)
def test_numbers_mean_what_fortran_says(read, form, line, values):
    np.testing.assert_array_equal(read(one_row(form, len(values), line)).data, values)


def test_later_lines_start_from_the_formats_last_group(read):
    assert read(one_row("(2X,F2.1,2(F3.1))", 6, "  15250350", "450550", "650")).data.tolist() == [
        1.5,
        25,
        35,
        45,
        55,
        65,
    ]


@pytest.mark.parametrize("form", ["(4I20)", "(4F20.0)"])
def test_whole_numbers_may_be_written_as_floats(read, form):
    arrays = ["1.0", "2.", "3e0", "0.4D+01"], ["1.0", "1", "2.0"], ["1e3", "-2.0", "9007199254740993.0"]
    lines = ("".join(word.rjust(20) for word in words) for words in arrays)
    matrix = read(boeing("IUA", "2.0 3.0 3e0", form * 3, *lines, counts="3.0 1.0 1.0 1.0"))
    assert (matrix.dtype, matrix.toarray().tolist()) == (np.int64, [[1000, -2, 0], [0, 0, 2**53 + 1]])


@pytest.mark.parametrize(
    "text",
    [
        "1,5",
        "1_5.0",
        "1.5x",
        "1.5.0",
        "1 5.0",
        "1.5E",
        "1.5-",
        "-",
        ".",
        "E5",
        "",
        "*****",
        "\uff11.",
        "1.E999",
    ],
)
def test_a_doubtful_number_is_refused_with_its_line(read, text):
    with pytest.raises(tw.FileError, match="line 8 is"):
        read(one_row("(2F8.1)", 5, "     1.0     2.0", f"{text:>8}     4.0", "     5.0"))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_what_scipy_writes_is_read_back(tmp_path, dtype):
    random = np.random.default_rng(0)
    matrix = sp.random_array((300, 400), density=0.3, format="csc", rng=random)
    reach = 300 if dtype == np.float64 else 7
    powers = 10.0 ** random.integers(-reach, reach, matrix.nnz)
    matrix.data = (random.normal(size=matrix.nnz) * powers).astype(dtype)
    scipy.io.hb_write(tmp_path / "a.rua", matrix)
    ours = tw.sparse.read(tmp_path / "a.rua")
    assert ours.nnz == matrix.nnz
    # SciPy writes too few digits of a float32 to give it back.
    np.testing.assert_allclose(ours.toarray(), matrix.toarray(), rtol=2e-7 * (dtype == np.float32))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("%%MatrixMarket matrix coordinate real general\n1 1 0\n", "not Harwell-Boeing as its name says"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("Another title\n" + CLEAN, "line 2 .* counts of lines"),
        (CLEAN.replace("RUA", "RSE"), r"elemental matrix \(type RSE\)"),
        (CLEAN.replace("RUA", "RXA"), "type RXA is unknown"),
        (CLEAN.replace("RUA", "PZA"), "cannot be skew"),
        (CLEAN.replace("RUA", "RSA"), "square"),
        (CLEAN.replace("RUA", "PUA"), "line 7 .* past the end"),
        (CLEAN.replace("RUA", "CUA"), "truncated"),
        (CLEAN + CLEAN, "several matrices"),
        (FORMS["sides.rua"] + CLEAN, "several matrices"),
        (CLEAN.replace("(2E12.4)", ""), "line 4 .* formats"),
        (CLEAN.replace("(2E12.4)", "(2A12)"), "format .* unsupported"),
        (CLEAN.replace("(2E12.4)", "(2E12.4,(1X))"), "no field for a number"),
        (CLEAN.replace("(2E12.4)", "(999(999(999E12.4)))"), "30,000 descriptors"),
        (CLEAN.replace("(2E12.4)", "(99999999999(),2E12.4)"), "30,000 descriptors"),
        (CLEAN.replace("(2E12.4)", "(999999999X,E12.4)"), "up to 99 columns"),
        (CLEAN.replace("(2E12.4)", "(" * 50 + "E12.4" + ")" * 50), "more than 16 deep"),
        (CLEAN.replace("(2E12.4)", "(" * 100_000), "limit of 1,000 characters"),
        (CLEAN.replace("RUA", "IUA"), "line 7 .* whole"),
        (CLEAN.replace(" 2   ", " 2.5 ", 1), "line 3 .* rows, columns"),
        (CLEAN.replace(BODY[0], "    0    1    2    3"), "must run from 1 to 4"),
        (CLEAN.replace(BODY[0], "    1    3    2    4"), "fall after column 2"),
        (CLEAN.replace(BODY[1], "    1    1    3"), "entry 3 .* out of the range 1 to 2"),
        (CLEAN.replace(BODY[1], "    1    1  1.5"), "line 6 .* whole"),
        (CLEAN.replace(BODY[3], BODY[3] * 2), "line 8 .* should be 1 of the values"),
        (CLEAN.replace(BODY[3], "1" * 5000), "line 8 has .* characters"),
        (one_row("(3E20.12)", 3, "1 2 3"), "unclear whether .* implied decimal point"),
        (one_row("(1P3E20.12)", 3, "1.0 2.0 3.0"), "unclear whether .* scale factor"),
        (one_row("(3E25.16)", 3, "1.0E+01 2.0E+01 3.0").rstrip(), "seems truncated"),
        (boeing("RSA", "2 2 2", "(3I1)(3I1)(2F2.0)", "123", "21", "1.1."), r"both \(2, 1\) and \(1, 2\)"),
        (boeing("RUA", "3000000000 3 3", PARTS[2]), "limit is 2,147,483,647"),
        (boeing("RUA", "3 3 9999999999999", PARTS[2]), "limit is 2,147,483,647"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(tw.FileError, match=message):
        read(content)


def test_a_file_cut_anywhere_is_refused(read):
    for kept in range(len(STRIPPED) - 1):
        with pytest.raises(tw.FileError):
            read(STRIPPED[:kept])
    with pytest.raises(tw.FileError, match="truncated"):
        read(gzip.compress(FORMS["sides.rua"].encode())[:-5], "a.rua.gz")


def test_the_public_files_match_other_readings():
    folder = shared("matrix-formats")
    arc130 = tw.sparse.read(folder / "arc130.rua")
    assert arc130.nnz == 1282
    np.testing.assert_allclose(arc130.toarray(), scipy.io.mmread(folder / "arc130.mtx").toarray(), rtol=1e-13)
    west = tw.sparse.read(folder / "west0479.rb")
    np.testing.assert_array_equal(west.toarray(), scipy.io.hb_read(folder / "west0479.rb").toarray())
    words = " ".join((folder / "bcsstk01.rsa").read_text().splitlines()[4:]).split()
    pointers, rows, values = np.split(np.array(words, float), [49, 49 + 224])
    lower = sp.csc_array((values, rows.astype(int) - 1, pointers.astype(int) - 1)).toarray()
    np.testing.assert_array_equal(
        tw.sparse.read(folder / "bcsstk01.rsa").toarray(), lower + np.tril(lower, -1).T
    )
