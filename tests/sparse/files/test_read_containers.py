"""Compressed files and archives, and the limits that keep a small one from costing gigabytes."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from helpers.support import reader

import tilewright as tw
from tilewright.sparse.files import lines, read_contents

BANNER = b"%%MatrixMarket matrix coordinate real general\n"
SYMMETRIC_ARRAY = b"%%MatrixMarket matrix array real symmetric\n"
TEXT = BANNER + b"2 2 2\n1 1 1.5\n2 2 2.5\n"
BOEING = b"title\n4 1 1 1 1\nRUA 2 2 2\n(3I2) (2I2) (2F4.1)\nF 1 0\n 1 2 3\n 1 2\n 1.5 2.5\n"
LONG_NAME = "folder/" * 40 + "a.mtx"
MEBIBYTE = 1 << 20


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "a.mtx")


def tarred(members, compression="", **options):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=f"w:{compression}", **options) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tar_header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def repeated(head, piece, mebibytes):
    return gzip.compress(head) + gzip.compress(piece * (MEBIBYTE // len(piece))) * mebibytes


FORMS = {
    "A.MTX.XZ": lzma.compress(TEXT),
    "streams.mtx.xz": lzma.compress(TEXT[:50]) + bytes(8) + lzma.compress(TEXT[50:]),
    "a.rua.xz": lzma.compress(BOEING),
    "a.tar": tarred({"./a.mtx": TEXT}),
    "a.Tar.Xz": tarred({"a/a_b.mtx": b"x", "a/a.mtx": TEXT}, "xz"),
    "a.txz": tarred({"a.rb": BOEING}, "xz"),
    "a.tbz2": tarred({"a/a_b.mtx.xz": b"x", "a/A.MTX.XZ": lzma.compress(TEXT)}, "bz2"),
    "gnu.tgz": tarred({LONG_NAME: TEXT}, "gz", format=tarfile.GNU_FORMAT),
    "pax.tgz": tarred({LONG_NAME: TEXT}, "gz", pax_headers={"comment": "from git"}),
    "link.tar": tar_header("latest.mtx", 0, tarfile.SYMTYPE) + tarred({"a.mtx": TEXT}),
    "windows.zip": zipped({"a\\": b"", "a\\a_b.mtx": b"x", "a\\a.mtx": TEXT}),
    "A.ZIP": zipped({"readme.html": b"x", "__MACOSX/._a.mtx": b"x", "a.mtx": TEXT}),
    "stored.zip": zipped({"a.mtx.gz": gzip.compress(TEXT)}, zipfile.ZIP_STORED),
    "bzip2.zip": zipped({"a.rb.bz2": bz2.compress(BOEING)}, zipfile.ZIP_BZIP2),
    "lzma.zip": zipped({"a.mtx": TEXT}, zipfile.ZIP_LZMA),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_container_gives_the_matrix_in_it(read, name):
    assert read(FORMS[name], name).toarray().tolist() == [[1.5, 0], [0, 2.5]]


@pytest.mark.parametrize("name", ["A.MTX.XZ", "a.Tar.Xz", "gnu.tgz", "A.ZIP", "bzip2.zip", "lzma.zip"])
def test_damage_is_refused_or_changes_nothing(read, name):
    content = FORMS[name]
    for place in range(0, len(content), 3):
        with pytest.raises(tw.FileError):
            read(content[:place], name)
        try:
            matrix = read(content[:place] + bytes([content[place] ^ 0x48]) + content[place + 1 :], name)
        except tw.FileError:
            continue
        assert matrix.toarray().tolist() == [[1.5, 0], [0, 2.5]]


BY_ENDING = {
    "mtx": TEXT,
    "rb": BOEING,
    "mtx.gz": gzip.compress(TEXT, mtime=0),
    "mtx.bz2": bz2.compress(TEXT),
    "mtx.xz": FORMS["A.MTX.XZ"],
    "tar": FORMS["a.tar"],
    "tar.gz": FORMS["gnu.tgz"],
    "zip": FORMS["A.ZIP"],
}


@pytest.mark.parametrize("ending", [*BY_ENDING, "npz", "mat"])
def test_a_file_that_is_not_what_its_name_says_gets_a_plain_message(read, ending):
    for content in (content for own, content in BY_ENDING.items() if own != ending):
        with pytest.raises(tw.FileError) as caught:
            read(content, f"a.{ending}")
        message = str(caught.value)
        assert message.isascii()
        assert message.isprintable()
        assert "\\x" not in message
        assert "(b'" not in message


def test_the_other_members_that_could_be_matrices_are_named(tmp_path):
    members = {"a/a.mtx": TEXT, "a/a_b.mtx": TEXT, "a/more.npz": b"", "a/README.txt": b""}
    (tmp_path / "a.zip").write_bytes(zipped(members))
    assert read_contents(tmp_path / "a.zip").left_out == ["a/a_b.mtx", "a/more.npz"]


def xz_with_a_huge_dictionary():
    """Sets the dictionary's size in the first block's header to 3 GiB, and mends that header's checksum."""
    data = bytearray(lzma.compress(TEXT))
    data[16] = 39
    data[20:24] = struct.pack("<I", zlib.crc32(data[12:20]))
    return data


def zip_that_claims(content, size):
    """Sets the unpacked size of the last member."""
    place = content.rindex(b"PK\1\2") + 24
    return content[:place] + struct.pack("<I", size) + content[place + 4 :]


def bzip2_zip(text, mebibytes):
    """A stored member of many bzip2 streams, which is then marked as compressed."""
    data = bytearray(zipped({"a.mtx": bz2.compress(text) * mebibytes}, zipfile.ZIP_STORED))
    data[8] = data[data.rindex(b"PK\1\2") + 10] = zipfile.ZIP_BZIP2
    return zip_that_claims(bytes(data), 2**31)


def npz(matrix):
    sp.save_npz(data := io.BytesIO(), matrix)
    return data.getvalue()


BOMBS = {
    "line.mtx.gz": (lambda: repeated(BANNER + b"1 1 1\n", b"1", 2000), "line of more than"),
    "blank.mtx.gz": (lambda: repeated(TEXT, b"\n", 2000), "limit of 2,000,000 lines"),
    "comments.mtx.gz": (lambda: repeated(BANNER, b"%" * 9999 + b"\n", 2000), "limit is 250 times"),
    "rows.mtx": (lambda: BANNER + b"400000000 400000000 1\n1 1 1\n", "limit on rows"),
    "tall.mtx": (lambda: BANNER + b"7000000 2 1\n1 1 1\n", "so few entries"),
    "wide.rb": (lambda: BOEING.replace(b"RUA 2 2", b"RUA 2 9000000"), "so few entries"),
    "wide.mtx": (lambda: BANNER + b"2 100000000 1\n1 1 1\n", "so few entries"),
    "mirrored.mtx.gz": (lambda: repeated(SYMMETRIC_ARRAY + b"3000 3000\n", b"1\n", 9), "so short a file"),
    "diagonals.npz": (
        lambda: npz(sp.dia_array((np.ones((8, 10**6), "i1"), range(8)), (10**6, 10**6))),
        "so short a file",
    ),
    "block.npz": (
        lambda: npz(sp.bsr_array((np.ones((1, 3000, 3000), "i1"), [0], [0, 1]))),
        "so short a file",
    ),
    "dictionary.mtx.xz": (xz_with_a_huge_dictionary, "limit of 256 MiB"),
    "name.tgz": (lambda: repeated(tar_header("x", 2**31, tarfile.GNUTYPE_LONGNAME), b"a", 9), "long name"),
    "pax.tgz": (lambda: repeated(tar_header("x", 2**31, tarfile.XHDTYPE), b"1", 9), "pax header"),
    "endless.tar": (lambda: tar_header("a.mtx", 2**62) + TEXT, "truncated"),
    "zeros.tgz": (lambda: repeated(tar_header("x", 2**40), b"\0", 2000), "limit is 250 times"),
    "padding.mtx.xz": (lambda: lzma.compress(TEXT) + bytes(5 * MEBIBYTE), "unpack to nothing"),
    "list.zip": (lambda: zipped({f"{i:060000}": b"" for i in range(150)}), "list of members"),
    "bzip2.zip": (lambda: bzip2_zip(b"1" * 2 * MEBIBYTE, 1000), "line of more than"),
    "size.npz": (lambda: zip_that_claims(npz(sp.eye_array(2, format="csr")), 2**31), "limit is 250 times"),
    "rows.npz": (lambda: npz(sp.coo_array((400_000_000, 1))), "limit on rows"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_would_cost_gigabytes_is_refused_in_little_memory(tmp_path, name):
    make, message = BOMBS[name]
    (tmp_path / name).write_bytes(make())
    tracemalloc.start()
    try:
        with pytest.raises(tw.FileError, match=message):
            tw.sparse.read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 100 * MEBIBYTE
    finally:
        tracemalloc.stop()


def test_the_limits_can_be_lifted_for_one_reading(tmp_path):
    (tmp_path / "wide.mtx").write_bytes(BANNER + b"1 2000000000 1\n1 7 1.5\n")
    (tmp_path / "padded.mtx.gz").write_bytes(repeated(TEXT, b"%" * 9999 + b"\n", 48))
    for name, values in ("wide.mtx", [1.5]), ("padded.mtx.gz", [1.5, 2.5]):
        assert tw.sparse.read(tmp_path / name, limits=False).data.tolist() == values
        with pytest.raises(tw.FileError, match=r"limits=False.*--no-limits"):
            tw.sparse.read(tmp_path / name)


def test_a_regular_matrix_is_read_however_well_it_compresses(read):
    blocks = sp.block_diag([np.ones((200, 200))] * 4, "csc")
    scipy.io.hb_write(text := io.StringIO(), blocks)
    assert (read(lzma.compress(text.getvalue().encode(), preset=1), "a.rua.xz") != blocks).nnz == 0


def test_an_incremental_archive_of_gnu_tar_is_read(tmp_path):
    def member(name, content, kind=tarfile.REGTYPE):
        """With the times of access and change, where POSIX has the start of the name."""
        header = bytearray(tar_header(name, len(content), kind))
        header[345:369], header[148:156] = b"15000000000\0" * 2, b" " * 8
        header[148:155] = b"%06o\0" % sum(header)
        return header + content.ljust(512, b"\0")

    folder = member("a/", b"Ya.mtx\0Ya_b.mtx\0\0", b"D")
    (tmp_path / "a.tar").write_bytes(folder + member("a/a.mtx", TEXT) + member("a/a_b.mtx", b"x"))
    matrix, left_out = read_contents(tmp_path / "a.tar")
    assert (matrix.data.tolist(), left_out) == ([1.5, 2.5], ["a/a_b.mtx"])


def test_an_archive_may_not_have_endless_members(read):
    with pytest.raises(tw.FileError, match="limit of 50,000 headers"):
        read(repeated(b"", tar_header("a", 0), 2000), "a.tgz")


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.mtx", b"", b"\n"),
        ("a.mtx", BANNER, b"%\n"),
        ("a.rb", b"title\n", b" \n"),
        ("a.rb", BOEING, b"1.\n"),
    ],
)
def test_lines_that_are_no_part_of_the_matrix_are_limited(read, monkeypatch, name, head, line):
    monkeypatch.setattr(lines, "MAX_SKIPPED_LINES", 100)
    with pytest.raises(tw.FileError, match="limit of 100 lines"):
        read(head + line * 200, name)


def test_the_limits_grow_with_the_matrix(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_SKIPPED_LINES", 100)
    monkeypatch.setattr(lines, "MAX_SKIPPED_CHARACTERS", 100)
    entries = b"".join(b"%d 1 1\n\n%% a row\n" % row for row in range(1, 1001))
    assert np.all(read(BANNER + b"1000 1 1000\n" + entries).toarray() == 1)
