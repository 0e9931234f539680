"""Arrays of numbers laid out by a Fortran format, such as (16I5) or (1P,3D24.15).

Lines are cut at the format's columns. Where that does not give one number a field, they are split
at blanks, since some writers (SciPy's among them) do not keep to the width they declare. Where both
ways work they give the same numbers, because no field may be blank or have a blank among its digits.
"""

import re
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.kernel import Array
from tilewright.sparse.files.lines import Lines, shown

_BLOCK = 1 << 15
_LONGEST_NUMBER = 99
_SCALE = r"(?:([-+]?\d{1,3})P,?)?"
_FORMAT = re.compile(
    rf"\({_SCALE}([1-9]\d{{0,3}})??(?:\({_SCALE})?(I|E[SN]?|[DFG])([1-9]\d?)(?:\.(\d\d?)(?:E\d)?)?\)?\)",
    re.ASCII,
)
_EXPONENT_LETTERS = bytes.maketrans(b"DQ", b"EE")


@dataclass(frozen=True)
class Format:
    text: str
    repeat: int
    width: int
    whole: bool
    decimals: int
    scale: int


@dataclass(frozen=True)
class _Block:
    numbers: Array
    fields: Array
    in_columns: bool
    rescaled: bool  # Some number's value depends on the format's decimals or scale factor.


def parse_format(text: str) -> Format:
    match = _FORMAT.fullmatch("".join(text.upper().split()))
    if not match:
        raise InputError(
            f"its format {shown(text)} is unsupported; it must be one repeated I, E, D, F or G field, "
            "such as (16I5) or (1P,3D24.15)"
        )
    outer_scale, repeat, inner_scale, letter, width, decimals = match.groups()
    whole, scale = letter == "I", int(inner_scale or outer_scale or 0)
    return Format(text, int(repeat or 1), int(width), whole, int(decimals or 0), scale)


def read_numbers(lines: Lines, form: Format, count: int, noun: str) -> Array:
    """A block of lines at a time, so that memory follows what the file holds and not what it promises."""
    parts: list[Array] = [np.empty(0, np.int64 if form.whole else np.float64)]
    in_columns, rescaled, done = True, False, 0
    while done < count:
        size = min(count - done, _BLOCK // form.repeat * form.repeat)
        wanted = -(-size // form.repeat)
        taken = _take(lines, wanted, form)
        if len(taken) < wanted:
            raise InputError(f"it is truncated: it ends before the last of its {count:,} {noun}")
        block = _parse([line for _, line in taken], form, size)
        if block is None:
            raise _first_fault(taken, form, size, noun)
        if not taken[-1][1].endswith("\n") and _looks_cut(block):
            raise InputError(
                f"it seems truncated: it stops at {shown(block.fields[-1].decode())} on line {taken[-1][0]}, "
                "which is shorter than the numbers before it; if it is whole, end the line with a newline"
            )
        in_columns, rescaled = in_columns and block.in_columns, rescaled or block.rescaled
        parts.append(block.numbers)
        done += size
    if rescaled and not in_columns:
        raise InputError(
            f"its {noun} do not keep to the columns of {form.text}, so it is unclear whether that format's "
            "implied decimal point or scale factor applies; write each with a point and an exponent"
        )
    return np.concatenate(parts)


def _take(lines: Lines, count: int, form: Format) -> list[tuple[int, str]]:
    """Refuses a long line as it comes, since a block of them could fill memory."""
    taken, longest = [], (form.repeat + 10) * _LONGEST_NUMBER
    for number, line in islice(lines, count):
        if len(line) > longest:
            raise InputError(f"line {number} has {len(line):,} characters, far more than {form.text} allows")
        taken.append((number, line))
    return taken


def _parse(lines: list[str], form: Format, count: int) -> _Block | None:
    for split in (_cut_at_columns, _split_at_blanks):
        try:
            fields = split(lines, form, count)
            numbers, rescaled = (fields.astype(np.int64), False) if form.whole else _reals(fields, form)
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


def _cut_at_columns(lines: list[str], form: Format, count: int) -> Array:
    span = form.repeat * form.width
    text = "".join([line.rstrip().ljust(span) for line in lines])
    if len(text) != span * len(lines) or text[count * form.width :].strip() or "\t" in text:
        raise ValueError
    # Old compilers write a blank for the exponent's plus sign.
    return np.frombuffer(_normalised(text).replace(b"E ", b"E+"), f"S{form.width}", count)


def _split_at_blanks(lines: list[str], form: Format, count: int) -> Array:
    # A long negative number may touch the one before. An exponent has no point, so this is not one.
    text = re.sub(rb"-(?=\d*\.)", b" -", _normalised("".join(lines)))
    rows = [line.split() for line in text.splitlines()]
    words = [word for row in rows for word in row]
    if len(words) != count or set(map(len, rows[:-1])) - {form.repeat}:
        raise ValueError
    if max(map(len, words)) > _LONGEST_NUMBER:
        raise ValueError
    return np.array(words)


def _reals(fields: Array, form: Format) -> tuple[Array, bool]:
    """Fortran's rules: without a point, the last `decimals` digits are the fraction; without an
    exponent, the number is divided by 10 ** scale; an exponent with a sign needs no letter."""
    text: Array = np.strings.strip(fields)
    letter = np.strings.find(text, b"E")
    sign = np.maximum(np.strings.rfind(text, b"+"), np.strings.rfind(text, b"-"))
    letterless = (letter < 0) & (sign > 0)
    has_exponent = (letter >= 0) | letterless
    named = np.strings.find(text, b"N") >= 0  # NaN and Inf
    shift = form.decimals * (np.strings.find(text, b".") < 0) + form.scale * ~has_exponent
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


def _looks_cut(block: _Block) -> bool:
    """Whether the last number stops where none of the others does, or alone lacks a full exponent."""
    if len(block.fields) == 1:
        return False
    if block.in_columns:
        ends = np.strings.str_len(np.strings.rstrip(block.fields))
        return bool(ends[-1] < ends[:-1].max() and ends[-1] not in ends[:-1])
    full = [bool(re.search(rb"E[-+]\d\d", field)) for field in block.fields[-100:]]
    return all(full[:-1]) and not full[-1]


def _first_fault(taken: list[tuple[int, str]], form: Format, count: int, noun: str) -> InputError:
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
