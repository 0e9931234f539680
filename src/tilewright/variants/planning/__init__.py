"""Which variants of a file to compile."""
