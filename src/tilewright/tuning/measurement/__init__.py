"""Compiles, verifies and times candidates in worker processes, which may crash or hang."""
