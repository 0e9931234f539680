"""What a file's name says about its contents."""

import re

_TAR_ABBREVIATIONS = {"tgz": ".gz", "tbz": ".bz2", "tbz2": ".bz2", "txz": ".xz"}
# Documents, pictures, source code and Tilewright's outputs. macOS adds .DS_Store and ._NAME.
_NOT_A_MATRIX = re.compile(
    r"\._.*|\.ds_store|\.git(ignore|attributes|modules|keep)?|(readme|licen[cs]e)(\.txt)?|makefile"
    r"|.*\.(md|rst|html?|pdf|png|jpe?g|gif|svg|py|m|c|h|cu|sh|toml|twk)"
)


def split_compression(name: str) -> tuple[str, str]:
    """The name of the unpacked file, in lower case, and ".gz", ".bz2", ".xz" or ""."""
    stem, dot, ending = name.lower().rpartition(".")
    if dot and ending in _TAR_ABBREVIATIONS:
        return f"{stem}.tar", _TAR_ABBREVIATIONS[ending]
    if dot and ending in ("gz", "bz2", "xz"):
        return stem, dot + ending
    return name.lower(), ""


def could_be_matrix(name: str) -> bool:
    """False only for a file that surely holds none, and so may be passed over without a word."""
    return not _NOT_A_MATRIX.fullmatch(name.lower())
