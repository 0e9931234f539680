"""Quantities as people read them."""


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{significant(seconds * scale)} {unit}"


def size(nbytes: float) -> str:
    scale, unit = (1e3, "kB") if nbytes < 1e6 else (1e6, "MB") if nbytes < 1e9 else (1e9, "GB")
    return f"{significant(nbytes / scale)} {unit}"


def significant(number: float) -> str:
    """Three figures, and never an exponent for a large number."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
