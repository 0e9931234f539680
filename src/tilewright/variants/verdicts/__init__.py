"""Finds a compiler's verdict on each variant of a file, with as few compilations as possible."""
