"""Whether a text file with no final newline stops inside its last number.

Nothing marks the end of such a file, so the last number is compared with those before it. It is refused
only if they were all written in one fixed format, of which it is just the start.
"""

import re
from collections.abc import Sequence

from tilewright.core.errors import InputError
from tilewright.sparse.files.messages import shown

SAMPLE = 100
"""How many of a file's last numbers are compared."""
ENOUGH_TO_SHOW_A_FORMAT = 16
_ENOUGH_SHORT_EXPONENTS = 3


def check_last_number(fields: Sequence[str], in_columns: bool, line: int) -> None:
    """`fields` are the last numbers. If they are `in_columns`, they have the blanks that align them."""
    *others, last = (field.upper().replace("D", "E").rstrip() for field in fields[-SAMPLE:])
    if not others:
        return
    if in_columns:
        ends = set(map(len, others))
        cut = len(last) < max(ends) and len(last) not in ends
    else:
        cut = _lacks_exponent(last, others) or _lacks_decimals(last, others)
    if cut:
        raise InputError(
            f"it seems truncated: it stops at {shown(fields[-1])} on line {line}, which is shorter than "
            "the numbers before it; if it is whole, end the line with a newline"
        )


def _lacks_exponent(last: str, others: list[str]) -> bool:
    """As 2.50E-1 and 2.5 do after 1.25E-10. Neither 40 nor 0.5 can be the start of such a number."""
    exponents = [re.search(r"E[-+]?(\d+)", word) for word in others]
    if not all(exponents):
        return False
    digits = min(len(exponent[1]) for exponent in exponents if exponent)
    # SciPy writes exponents of one digit, but so do people who type a few numbers.
    if digits == 1 and len(others) < _ENOUGH_SHORT_EXPONENTS:
        return False
    starts = {"9", *map(_integer_part, others)}
    return _integer_part(last) in starts and not re.search(rf"E[-+]?\d{{{digits}}}", last)


def _integer_part(word: str) -> str:
    """With 9 for every digit but 0."""
    return re.sub("[1-9]", "9", re.split("[.E]", word.lstrip("+-"))[0])


def _lacks_decimals(last: str, others: list[str]) -> bool:
    """As 2.7 does after 1.250 and 3.125. Only a padding zero shows that the count of decimals is fixed."""
    fractions = [word.partition(".")[2] for word in others]
    decimals = len(fractions[0])
    if not all(fraction.isdigit() and len(fraction) == decimals for fraction in fractions):
        return False
    is_padded = any(fraction.endswith("0") for fraction in fractions)
    is_fixed = is_padded and (decimals > 1 or len(others) >= ENOUGH_TO_SHOW_A_FORMAT)
    return is_fixed and bool(re.fullmatch(rf"[-+]?\d*(\.\d{{0,{decimals - 1}}})?", last))
