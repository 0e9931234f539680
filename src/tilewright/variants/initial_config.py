"""Writes a first `tilewright.toml` from the report of a check that had none."""

import json
import os
import re

from tilewright.variants.records import Report

_OPENING = """\
# For `tilewright check`. What stands here holds for every file; a [files."PATTERN"] section adds to it.

# skip = ["*subgroup*"]
# include = ["include"]
# excludes = [["RELU", "RELU6"]]       # never two of these at once
# requires = { USE_IMAGE = "fp16" }    # a macro, a profile, or any #if condition

# A profile sets many macros together, and every variant is tried in each.
# [profiles.fp32]
# FLOAT = "float"
# [profiles.fp16]
# FLOAT = "half"

# The first expression is crossed with everything, and the others are tried once.
# [expressions]
# OPERATOR = ["a+b", "a*b"]

# Macros with one value, such as TILE = 16 or "OPERATE(a,b)" = "(a+b)".
[define]
"""


def _value(label: str | None) -> str:
    if label is None:
        return "false"
    return label if re.fullmatch(r"-?(0|[1-9]\d{0,17})", label) else _quoted(label)


def _quoted(text: str) -> str:
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", r"\u007f")


def initial_config(report: Report, folder: str) -> str:
    """Every suggestion is commented out: a guess that happened to compile would hide a missing macro."""
    hints = {
        re.split(r"\W", hint.lstrip('"'))[0]: hint for failure in report.failures if (hint := failure.hint)
    }
    lines = ["# These are used in code and never defined. The values are guesses."] if hints else []
    lines += [f"# {hints[name]}" for name in sorted(hints)]
    for path, macros in {file.file: file.macros for file in report.files if file.macros}.items():
        pattern = re.sub(r"([*?\[])", r"[\1]", os.path.relpath(path, folder or "."))
        lines += "", f"[files.{_quoted(pattern)}.values]"
        for name, labels in macros.items():
            key = name if name.isascii() and name.isidentifier() else _quoted(name)
            lines.append(f"# {key} = [{', '.join(map(_value, labels))}]")
    return _OPENING + "\n".join(lines) + "\n"
