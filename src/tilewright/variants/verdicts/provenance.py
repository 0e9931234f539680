"""Whether the compiler read the files that the preprocessor here expected it to.

Variants share a verdict, within a check and through the cache, when their texts here are the same. That is
right only if the compiler read the same files. GCC and Clang list what they read, and each list is compared.
NVRTC and the drivers cannot, so they get a self-contained job: one source with the user's headers in it, and
no folder in which to find any other file of the user's.
"""

import os
from collections.abc import Iterable, Sequence

from tilewright.variants.compilers import messages
from tilewright.variants.compilers.base import Compilation
from tilewright.variants.preprocessor.expansion import Expansion
from tilewright.variants.preprocessor.headers import SystemHeader, assembler_includes


class UnexpectedInput(Exception):
    """The compiler read, looked for, or might read a file that the preprocessor here did not expect."""


def _system_headers(expansion: Expansion, row: int) -> list[SystemHeader]:
    spellings = (spelled for spelled, variants in expansion.headers.items() if variants >> row & 1)
    return [header for spelled in spellings if (header := expansion.environment.system_header(spelled))]


def has_precompiled_headers(paths: Iterable[str]) -> bool:
    """GCC takes `NAME.gch` for a header wherever it looks for `NAME`, and then lists neither."""
    return any(os.path.exists(f"{path}.gch") for path in paths)


def confirm_no_hidden_inputs(expansion: Expansion) -> None:
    """Raises `UnexpectedInput` if something could alter a verdict with no sign of it in the text here."""
    has_hidden = any(source.has_hidden_input for source in expansion.sources.values())
    if has_hidden or has_precompiled_headers(expansion.environment.snapshot.digests):
        raise UnexpectedInput
    # Macros can put an assembler's directive together from parts.
    if any(assembler_includes(" ".join(piece.tokens)) for piece in expansion.pieces):
        raise UnexpectedInput


def has_opaque_headers(expansion: Expansion) -> bool:
    headers = map(expansion.environment.system_header, expansion.headers)
    return any(header and header.is_opaque for header in headers)


def is_self_contained(expansion: Expansion, row: int, system_folders: Sequence[str]) -> bool:
    """Whether all that a variant needs besides its flattened source is among the compiler's own headers."""
    own = tuple(os.path.join(os.path.realpath(folder), "") for folder in system_folders)
    files = (path for header in _system_headers(expansion, row) for path in header.files)
    return not expansion.unsure >> row & 1 and all(path.startswith(own) for path in files)


def confirm_self_contained(compilation: Compilation) -> None:
    if any(map(messages.lacks_header, compilation.verdict)):
        raise UnexpectedInput


def confirm_listed(expansion: Expansion, row: int, read: frozenset[str], is_flattened: bool) -> None:
    followed = set() if is_flattened else expansion.included(row)
    unfollowed = (header.files for header in _system_headers(expansion, row))
    if not followed <= read <= followed.union(*unfollowed):
        raise UnexpectedInput
