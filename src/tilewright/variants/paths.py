"""How the checker spells paths, for reports and for compilers."""

import os


def tidy(path: str) -> str:
    """Without `.` and `..`, unless `..` follows a link to a folder and so leads somewhere else."""
    short = os.path.normpath(path)
    return short if ".." not in path or os.path.realpath(short) == os.path.realpath(path) else path


def as_operand(path: str) -> str:
    """Spelled so that a compiler takes it neither for a flag nor for a file of flags."""
    return f"./{path}" if path.startswith(("-", "@")) else path
