"""Macros and paths as they are written in `tilewright.toml`."""

import json
import re
from collections.abc import Sequence


def quoted(text: str) -> str:
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", r"\u007f")


def _value(text: str | Sequence[str | None] | None) -> str:
    if text is None:
        return "false"
    if not isinstance(text, str):
        return f"[{', '.join(map(_value, text))}]"
    return text if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text, re.ASCII) else quoted(text)


def assignment(key: str, text: str | Sequence[str | None] | None) -> str:
    return f"{key if key.isascii() and key.isidentifier() else quoted(key)} = {_value(text)}"
