"""Arrays of numbers laid out by a Fortran format, such as (16I5) or (1P,3D24.15).

Lines are cut at the format's columns. Where that does not give one number a field, they are split
at blanks, since some writers (SciPy's among them) do not keep to the width they declare. Where both
ways work they give the same numbers, because no field may be blank or have a blank among its digits.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.integers import ceil_div
from tilewright.core.program import Array
from tilewright.sparse.files.fortran_format import MAX_WIDTH, Format, Layout
from tilewright.sparse.files.lines import Lines
from tilewright.sparse.files.messages import shown
from tilewright.sparse.files.truncation import SAMPLE, check_last_number
from tilewright.sparse.files.whole_numbers import MAX_EXACT, parse_whole

_BLOCK = 1 << 15
_EXPONENT_LETTERS = bytes.maketrans(b"DQ", b"EE")


@dataclass(frozen=True)
class _Block:
    numbers: Array
    fields: Array
    in_columns: bool
    rescaled: bool  # Some number's value depends on the format's decimals or scale factor.


class _LineFormat:
    """A layout as arrays, with how its numbers are to be read."""

    def __init__(self, form: Format, layout: Layout, whole: bool) -> None:
        self.text, self.integer, self.whole, self.repeat = form.text, form.integer, whole, len(layout)
        start, width, self.decimals, self.scale = np.array(layout).T
        self.width, self.span = int(width.max()), int(start[-1] + width[-1])
        # Each field's columns, aligned to the right. Column `span` is a blank that pads the narrower ones.
        columns = (start + width - self.width)[:, None] + np.arange(self.width)
        self.columns = np.where(columns < start[:, None], self.span, columns).ravel()
        self.skipped = np.r_[np.setdiff1d(np.arange(self.span), self.columns), self.span]


def read_numbers(lines: Lines, form: Format, count: int, noun: str, whole: bool) -> Array:
    """A block of lines at a time, so that memory follows what the file holds and not what it promises."""
    parts: list[Array] = [np.empty(0, np.int64 if whole else np.float64)]
    first, later = (_LineFormat(form, layout, whole) for layout in (form.first, form.later))
    in_columns, rescaled, done = True, False, 0
    last_fields: list[bytes] = []
    while done < count:
        if not done and form.first != form.later:
            line_format, size = first, min(count, first.repeat)
        else:
            line_format, size = later, min(count - done, _BLOCK // later.repeat * later.repeat)
        wanted = ceil_div(size, line_format.repeat)
        taken = _take(lines, wanted, line_format)
        if len(taken) < wanted:
            raise InputError(f"it is truncated: it ends before the last of its {count:,} {noun}")
        block = _parse([line for _, line in taken], line_format, size)
        if block is None:
            raise _first_fault(taken, line_format, size, noun)
        in_columns, rescaled = in_columns and block.in_columns, rescaled or block.rescaled
        last_fields = last_fields[-SAMPLE:] + block.fields[-SAMPLE:].tolist()
        if not taken[-1][1].endswith("\n"):
            fields = [field.decode() if in_columns else field.decode().strip() for field in last_fields]
            check_last_number(fields, in_columns, taken[-1][0])
        parts.append(block.numbers)
        done += size
    if rescaled and not in_columns:
        raise InputError(
            f"its {noun} do not keep to the columns of {form.text}, so it is unclear whether that format's "
            "implied decimal point or scale factor applies; write each with a point and an exponent"
        )
    return np.concatenate(parts)


def _take(lines: Lines, count: int, form: _LineFormat) -> list[tuple[int, str]]:
    """Refuses a long line as it comes, since a block of them could fill memory."""
    taken, longest = [], form.span + (form.repeat + 10) * MAX_WIDTH
    for number, line in islice(lines, count):
        if len(line) > longest:
            raise InputError(f"line {number} has {len(line):,} characters, far more than {form.text} allows")
        taken.append((number, line))
    return taken


def _parse(lines: list[str], form: _LineFormat, count: int) -> _Block | None:
    for split in (_cut_at_columns, _split_at_blanks):
        try:
            fields = split(lines, form, count)
            numbers, rescaled = _whole_numbers(fields, form) if form.whole else _reals(fields, form)
        except (ValueError, OverflowError):
            continue
        return _Block(numbers, fields, split is _cut_at_columns, rescaled)
    return None


def _normalised(text: str) -> bytes:
    data = text.encode("ascii").upper().translate(_EXPONENT_LETTERS)
    # NumPy would take 1_0 for 10, and drop a NUL.
    if data.translate(None, b"0123456789+-.E \t\nNAIFTY"):
        raise ValueError
    return data


def _cut_at_columns(lines: list[str], form: _LineFormat, count: int) -> Array:
    padded = form.span + 1
    text = "".join([line.rstrip().ljust(padded) for line in lines])
    if len(text) != padded * len(lines) or "\t" in text:
        raise ValueError
    table = np.frombuffer(_normalised(text), np.uint8).reshape(len(lines), -1)
    cells = table.take(form.columns, axis=1).tobytes()
    # Fortran would ignore a skipped column, and with it the sign or first digit of a misplaced number.
    if cells[count * form.width :].strip() or np.any(table[:, form.skipped] != ord(" ")):
        raise ValueError
    # Old compilers write a blank for the exponent's plus sign.
    return np.frombuffer(cells.replace(b"E ", b"E+"), f"S{form.width}", count)


def _split_at_blanks(lines: list[str], form: _LineFormat, count: int) -> Array:
    # A long negative number may touch the one before. An exponent has no point, so this is not one.
    text = re.sub(rb"-(?=\d*\.)", b" -", _normalised("".join(lines)))
    rows = [line.split() for line in text.splitlines()]
    words = [word for row in rows for word in row]
    if len(words) != count or set(map(len, rows[:-1])) - {form.repeat}:
        raise ValueError
    if max(map(len, words)) > MAX_WIDTH:
        raise ValueError
    return np.array(words)


def _whole_numbers(fields: Array, form: _LineFormat) -> tuple[Array, bool]:
    if form.integer:
        with suppress(ValueError):
            return fields.astype(np.int64), False
    # In an I field, 100-2 is two numbers out of place, and not an exponent without its letter.
    reals, rescaled = (fields.astype(np.float64), False) if form.integer else _reals(fields, form)
    if not np.all(np.isfinite(reals) & (reals == np.rint(reals))):
        raise ValueError
    large = np.abs(reals) > MAX_EXACT
    numbers = np.where(large, 0, reals).astype(np.int64)
    numbers[large] = [parse_whole(field.decode().strip()) for field in fields[large]]
    if np.any(numbers != reals):
        raise ValueError
    return numbers, rescaled


def _reals(fields: Array, form: _LineFormat) -> tuple[Array, bool]:
    """Fortran's rules: without a point, the last `decimals` digits are the fraction; without an
    exponent, the number is divided by 10 ** scale; an exponent with a sign needs no letter."""
    text: Array = np.strings.strip(fields)
    letter = np.strings.find(text, b"E")
    sign = np.maximum(np.strings.rfind(text, b"+"), np.strings.rfind(text, b"-"))
    letterless = (letter < 0) & (sign > 0)
    has_exponent = (letter >= 0) | letterless
    named = np.strings.find(text, b"N") >= 0  # NaN and Inf
    lines = ceil_div(len(text), form.repeat)
    decimals, scale = (np.tile(each, lines)[: len(text)] for each in (form.decimals, form.scale))
    shift = decimals * (np.strings.find(text, b".") < 0) + scale * ~has_exponent
    odd = (letterless | (shift != 0)) & ~named
    numbers = np.empty(len(text))
    with np.errstate(over="ignore", under="ignore"):
        numbers[~odd] = text[~odd].astype(np.float64)
        if odd.any():
            # Moving the exponent in the text rounds once, where multiplying would round twice.
            end = np.select([letterless, has_exponent], [sign, letter], np.strings.str_len(text))[odd]
            written = np.strings.slice(text[odd], end + (letter[odd] >= 0), text.itemsize)
            exponent = np.where(has_exponent[odd], written, b"0").astype(np.int32) - shift[odd]
            mantissa = np.strings.add(np.strings.slice(text[odd], 0, end), b"E")
            numbers[odd] = np.strings.add(mantissa, exponent.astype("S12")).astype(np.float64)
    if np.any(np.isinf(numbers) & ~named):
        raise ValueError
    return numbers, bool(np.any((shift != 0) & (numbers != 0) & ~named))


def _first_fault(taken: list[tuple[int, str]], form: _LineFormat, count: int, noun: str) -> InputError:
    """Finds a line that fails, by halving."""
    while len(taken) > 1:
        half = len(taken) // 2
        if _parse([line for _, line in taken[:half]], form, half * form.repeat):
            taken, count = taken[half:], count - half * form.repeat
        else:
            taken, count = taken[:half], half * form.repeat
    number, line = taken[0]
    if _parse([line], form, count):
        return InputError(
            f"up to line {number}, some of its {noun} fit only the columns of {form.text} and others only "
            "when split at blanks; lay them all out one way"
        )
    if "," in line or ";" in line:
        advice = "numbers need a decimal point, never a comma, and spaces between them"
    elif not line.endswith("\n"):
        advice = "the file may be truncated"
    else:
        advice = "correct the line, or the header's sizes and formats"
    kind = "whole numbers" if form.whole else "numbers"
    return InputError(
        f"line {number} is {shown(line)}, and should be {count} of the {noun}: {kind} within 64 bits, "
        f"in the columns of {form.text} or separated by blanks; {advice}"
    )
