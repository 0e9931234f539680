"""Checks that every combination of a kernel's macros compiles.

A variant is one assignment of values to a file's macros. Its verdict is the list of diagnostics that a
compiler gives it, which is empty if it compiles. `planning` chooses the variants, `preprocessor` finds their
texts, `verdicts` compiles as few texts as will decide them all, and `causes` and `shrinking` explain the
failures.
"""

from tilewright.variants.checking import check

__all__ = ["check"]
