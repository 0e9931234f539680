"""`tilewright.sparse.read`: sparse matrices from files."""

import io
import math
import os
import stat
from itertools import chain, islice
from typing import IO, Any

import scipy.sparse as sp

from tilewright.core.errors import FileError, InputError, prefixed_errors
from tilewright.runtime.files import reading, user_path
from tilewright.sparse.files import edge_lists
from tilewright.sparse.files.archives import Member, tar_members, zip_members
from tilewright.sparse.files.entries import Contents
from tilewright.sparse.files.harwell_boeing import is_boeing, read_boeing
from tilewright.sparse.files.limits import MAX_TEXT_AT_ANY_EXPANSION, limited_by
from tilewright.sparse.files.lines import Skipped, numbered_lines
from tilewright.sparse.files.market import is_banner, read_market
from tilewright.sparse.files.matlab import read_matlab
from tilewright.sparse.files.messages import expecting, listing, printable
from tilewright.sparse.files.names import could_be_matrix, split_compression
from tilewright.sparse.files.npz import read_npz
from tilewright.sparse.files.unpacking import CountedFile, unpacked

_BINARY_READERS = {".npz": read_npz, ".mat": read_matlab}


def read(
    path: str | os.PathLike[str], *, limits: bool = True, base: int | None = None
) -> "sp.csr_array[Any]":
    """Reads Matrix Market, Harwell-Boeing, Rutherford-Boeing, MATLAB's .mat, SciPy's .npz or an edge list.

    Args:
        path: The name's ending picks the format. The text formats may be compressed (.gz, .bz2, .xz),
            and may be in a .zip or a tar archive such as SuiteSparse's.
        limits: False also reads a matrix that is far larger than its file. Use it for files that you trust.
        base: The number of an edge list's first node, 0 or 1. It is needed if the list has no node 0.

    Returns:
        A CSR array with sorted rows. Duplicates are added, and explicit zeros are kept.

    Example:
        A = tw.sparse.read("web-Google.tar.gz")
    """
    return read_contents(path, limits=limits, base=base).matrix


def read_contents(path: str | os.PathLike[str], *, limits: bool = True, base: int | None = None) -> Contents:
    """`read`, with the names of the file's other matrices."""
    if base not in (None, 0, 1):
        raise InputError(f"base must be 0 or 1, not {base!r}")
    name = user_path(path).name.lower()
    with reading(path) as file, prefixed_errors(f"cannot read {path}: ", FileError):
        length = os.fstat(file.fileno()).st_size or math.inf
        try:
            with limited_by(length if limits else None):
                return _read(file, name, base and 1)
        except MemoryError:
            raise InputError("it needs more memory than is available") from None


def is_matrix(name: str) -> bool:
    """Whether a file's name has an ending that `read` knows."""
    name = name.lower()
    is_tar = split_compression(name)[0].endswith(".tar")
    return is_tar or name.endswith((".zip", *_BINARY_READERS)) or _is_text_matrix(name)


def _is_text_matrix(name: str) -> bool:
    plain = split_compression(name)[0]
    return plain.endswith(".mtx") or is_boeing(plain)


def _read(file: IO[bytes], name: str, base: int | None) -> Contents:
    plain, compression = split_compression(name)
    ending = plain[plain.rfind(".") :]
    counted = CountedFile(file)
    if ending not in (".tar", ".zip", *_BINARY_READERS):
        return Contents(
            _read_packed(counted, name, counted, base) if compression else _read_text(file, name, base)
        )
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        raise InputError(f"a {ending} file cannot be read from a pipe or a device; save it first")
    if ending == ".tar":
        return _read_archive(tar_members(counted, compression), counted)
    if compression:
        raise InputError(f"a {ending} file is not read from inside a {compression} file; unpack it first")
    with expecting(f"a {ending} file"):
        if ending == ".zip":
            return _read_archive(zip_members(counted), counted)
        return _BINARY_READERS[ending](file)


def _read_packed(stream: Any, name: str, file: CountedFile, base: int | None = None) -> "sp.csr_array[Any]":
    plain, compression = split_compression(name)
    return _read_text(unpacked(stream, compression, file, MAX_TEXT_AT_ANY_EXPANSION), plain, base)


def _read_text(data: IO[bytes], name: str, base: int | None) -> "sp.csr_array[Any]":
    # Comments come in any encoding; a bad byte among the numbers is refused as any bad number is.
    with io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace") as text:
        if is_boeing(name):
            return read_boeing(text)
        first = list(islice(rest := numbered_lines(text, skipped := Skipped()), 1))
        if first and name.endswith(edge_lists.ENDINGS) and not is_banner(first[0][1]):
            return edge_lists.read_edges(chain(first, rest), skipped, base)
        return read_market(text, chain(first, rest), skipped)


def _read_archive(members: list[Member], file: CountedFile) -> Contents:
    members = [member for member in members if could_be_matrix(member.name.rpartition("/")[2])]
    matrices = [member for member in members if member.open and _is_text_matrix(member.name)]
    main = [member for member in matrices if _is_named_after_its_folder(member.name)] or matrices
    if not main:
        others = f"; it holds {listing([member.name for member in members])}" if members else ""
        raise InputError(f"the archive has no .mtx or .rb file{others}; unpack it, and read the matrix")
    if len(main) > 1:
        names = listing([member.name for member in main])
        raise InputError(f"the archive holds {names}; unpack it, and read one of them or the folder")
    (chosen,) = main
    assert chosen.open is not None
    with prefixed_errors(f"in {printable(chosen.name)}: "):
        matrix = _read_packed(chosen.open(), chosen.name, file)
    return Contents(matrix, [member.name for member in members if member is not chosen])


def _is_named_after_its_folder(name: str) -> bool:
    """SuiteSparse packs NAME/NAME.mtx or NAME/NAME.rb, beside right-hand sides such as NAME_b.mtx."""
    folders, _, file = split_compression(name)[0].rpartition("/")
    return file.rpartition(".")[0] == folders.rpartition("/")[2]
