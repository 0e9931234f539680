"""`tilewright.sparse.read`: sparse matrices from files."""

import bz2
import gzip
import io
import os
import tarfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, Any

import scipy.sparse as sp

from tilewright.errors import FileError, InputError
from tilewright.operators.saving import DAMAGE
from tilewright.runtime.files import user_path
from tilewright.runtime.host import require_memory
from tilewright.sparse.files.entries import checked_csr
from tilewright.sparse.files.harwell_boeing import is_boeing, read_boeing
from tilewright.sparse.files.market import read_market
from tilewright.sparse.files.matlab import read_matlab


def read(path: str | os.PathLike[str]) -> "sp.csr_array[Any]":
    """Reads Matrix Market, Harwell-Boeing, Rutherford-Boeing, MATLAB's .mat or SciPy's .npz.

    The name's ending picks the format. The text formats may be in a .gz, a .bz2 or SuiteSparse's .tar.gz.
    The result has sorted rows; duplicates are added, and explicit zeros are kept.
    """
    file = user_path(path)
    name = file.name.lower()
    try:
        if name.endswith(".npz"):
            return _read_npz(file)
        if name.endswith(".mat"):
            return read_matlab(file)
        if name.endswith((".tar.gz", ".tgz", ".tar.bz2", ".tar")):
            return _read_archive(file)
        opener: Any = gzip.open if name.endswith(".gz") else bz2.open if name.endswith(".bz2") else open
        with opener(file, "rb") as stream:
            return _read_text(stream, name.removesuffix(".gz").removesuffix(".bz2"))
    except InputError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    except EOFError as error:
        raise FileError(f"cannot read {path}: it is truncated ({error})") from error
    except (*DAMAGE, tarfile.TarError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or truncated ({_first_line(error)})"
        raise FileError(f"cannot read {path}: {cause}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(":")


def _read_text(stream: IO[bytes], name: str) -> "sp.csr_array[Any]":
    # Comments come in any encoding; a bad byte among the numbers is refused as any bad number is.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
        return read_boeing(text) if is_boeing(name) else read_market(text)


def is_matrix(name: str) -> bool:
    """Whether a file's name is one that matrices have."""
    name = name.lower()
    packed = name.endswith((".npz", ".mat", ".tar.gz", ".tgz", ".tar.bz2", ".tar"))
    return packed or _is_text_matrix(name.removesuffix(".gz").removesuffix(".bz2"))


def _is_text_matrix(name: str) -> bool:
    return name.lower().endswith(".mtx") or is_boeing(name)


def _read_archive(file: Path) -> "sp.csr_array[Any]":
    """SuiteSparse packs NAME/NAME.mtx or NAME/NAME.rb, beside right-hand sides such as NAME_b.mtx."""
    with tarfile.open(file) as archive:
        # Listing to the end also reaches the checksum of the compressed stream.
        found = {PurePosixPath(m.name): m for m in archive if m.isfile() and _is_text_matrix(m.name)}
        assert archive.fileobj is not None
        while archive.fileobj.read(1 << 20):
            pass
        # macOS adds a file named ._NAME beside each one.
        names = [name for name in found if not name.name.startswith("._")]
        main = [name for name in names if name.stem == name.parent.name] or names
        if len(main) != 1:
            listing = (
                f"{', '.join(map(str, main[:5]))}; unpack it and read one" if main else "no .mtx or .rb file"
            )
            raise InputError(f"the archive holds {listing}")
        stream = archive.extractfile(found[main[0]])
        assert stream is not None
        return _read_text(stream, main[0].name)


def _read_npz(file: Path) -> "sp.csr_array[Any]":
    with zipfile.ZipFile(file) as archive:
        if "format.npy" not in archive.namelist():
            raise InputError("it holds no sparse matrix; write one with scipy.sparse.save_npz")
        require_memory(3 * sum(member.file_size for member in archive.infolist()), "unpacking it")
        if bad := archive.testzip():
            raise InputError(f"it is damaged: {bad} fails its checksum")
    return checked_csr(sp.load_npz(file))
