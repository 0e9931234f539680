"""Proof that every macro combination of a kernel compiles."""

from tilewright.variants.checking import check

__all__ = ["check"]
