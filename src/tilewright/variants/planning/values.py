"""Chooses values for numeric macros, so that each comparison is both true and false in some variant."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, product

from tilewright.variants.preprocessor.expressions import (
    COMPARISONS,
    Expression,
    Name,
    Number,
    Operation,
    parts,
    value_of,
)

_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<="}
MAX_TRIES = 4000
_JOINT_VALUES = 16


def names_in(expression: Expression) -> list[str]:
    return list(dict.fromkeys(part.name for part in parts(expression) if isinstance(part, Name)))


def _candidates(tests: Iterable[Expression]) -> list[int]:
    """Likely values first: sizes are positive, mostly powers of two, and near the numbers in the tests."""
    named = sorted(
        {part.value for test in tests for part in parts(test) if isinstance(part, Number) and part.value}
    )
    numbers = [*named[:8], *named[8:][-8:]]
    near = {number + step for number in named for step in range(-1, 17)}
    mixed = {
        value
        for a, b in product(numbers, repeat=2)
        for value in (a * b, a // b, a // b + 1, a + b, abs(a - b), a << b % 32)
    }
    powers = [1 << shift for shift in range(32)]
    rest = sorted(value for value in {*range(65), *near, *mixed} - {*powers} if 0 < value < 1 << 63)
    return [
        *powers[:11],
        *rest,
        *powers[11:],
        0,
        *sorted({-1, *(-abs(value) for value in near if value)}, reverse=True),
    ]


def others(name: str, tests: Iterable[Expression], known: Mapping[str, list[int]]) -> list[int]:
    """Further values of a macro that might give its tests new outcomes, the likeliest first."""
    own = [test for test in tests if name in names_in(test)]
    forms = {test: _against_constant(test) for test in own if names_in(test) == [name]}
    low, high = min(known[name], default=0), max(known[name], default=0)
    # A gap among the known values is likelier to be meant than anything outside them.
    likely = sorted(_candidates(own), key=lambda value: not low <= value <= high + 1)

    def outcomes(value: int) -> tuple[bool, ...]:
        return tuple(
            COMPARISONS[form[1]](value, form[2]) if form else bool(value_of(test, {name: value}).value)
            for test, form in forms.items()
        )

    firsts: dict[tuple[bool, ...], int | None] = dict.fromkeys(map(outcomes, known[name]))
    for value in likely:
        firsts.setdefault(outcomes(value), value)
    joint = [*likely[:_JOINT_VALUES], 0] if len(forms) < len(own) else []
    for test in [test for test in own if test not in forms][:_JOINT_VALUES]:
        # Values that make the test true and false, with the other macros at their known values.
        rest = [other for other in names_in(test) if other != name]
        for numbers in islice(product(*(known.get(other) or [0] for other in rest)), _JOINT_VALUES):
            fixed, by_outcome = dict(zip(rest, numbers, strict=True)), dict[bool, int]()
            for value in _candidates([test, *map(Number, numbers)]):
                by_outcome.setdefault(bool(value_of(test, fixed | {name: value}).value), value)
            joint += by_outcome.values()
    return [value for value in dict.fromkeys([*firsts.values(), *joint]) if value is not None]


def pool(name: str, tests: Iterable[Expression], known: Mapping[str, list[int]], count: int) -> list[int]:
    """About `count` likely values of a macro, and those at which one of its comparisons turns."""
    own = [test for test in tests if name in names_in(test)]
    turns = []
    for test in own[:_JOINT_VALUES]:
        rest = [other for other in names_in(test) if other != name]
        for numbers in islice(product(*(known.get(other) or [1] for other in rest)), _JOINT_VALUES):
            turns += _turning_values(test, name, dict(zip(rest, numbers, strict=True)))
    return list(dict.fromkeys([*_candidates(own)[:count], 0, *list(dict.fromkeys(turns))[:count]]))


def _turning_values(test: Expression, name: str, others: dict[str, int]) -> list[int]:
    """The values around the point where one side of a comparison overtakes the other, by bisection."""
    if not isinstance(test, Operation) or test.symbol not in COMPARISONS:
        return []

    def order(value: int) -> int:
        left, right = (value_of(side, others | {name: value}).value or 0 for side in test.operands)
        return (left > right) - (left < right)

    # Doubling first, since a product of large values would overflow.
    if (high := next((1 << n for n in range(1, 40) if order(1 << n) != order(1)), None)) is None:
        return []
    turn = bisect_left(range(high), True, lo=high // 2, key=lambda value: order(value) != order(1))
    return [turn, turn - 1, turn + 1]


def boundaries(tests: Iterable[Expression]) -> Iterable[tuple[str, list[int]]]:
    """For each macro, values that give its comparisons with constants all their joint outcomes."""
    found: dict[str, list[int]] = {}
    for name, _, number in filter(None, map(_against_constant, tests)):
        found.setdefault(name, []).extend([number - 1, number, number + 1])
    return found.items()


def invented(
    tests: Iterable[Expression], chosen: Mapping[str, set[int]], defaults: Mapping[str, list[int]]
) -> dict[str, set[int]]:
    """Those of each macro's values that the source does not name.

    A macro that is only compared with bounds, as in `N > 4`, has none: the source speaks of whole ranges.
    """
    named = {name: {*defaults.get(name, ())} for name in chosen}
    has_others = set()
    for test in tests:
        name, symbol, number = _against_constant(test) or ("", "==", 0)
        if symbol in ("==", "!="):
            has_others.update(names_in(test))
        if name in named and (number or symbol in ("==", "!=")):
            named[name].add(number)
    # 0 and 1 are what a switch is given, so they need no naming.
    return {
        name: chosen[name] - ({0, 1} if named[name] <= {0, 1} else named[name])
        for name in has_others & chosen.keys()
    }


def _against_constant(test: Expression) -> tuple[str, str, int] | None:
    """The name, operator and number of a test that compares a macro with a constant; else None."""
    if isinstance(test, Name):
        return test.name, "!=", 0
    if isinstance(test, Operation) and test.symbol in COMPARISONS:
        left, right = test.operands
        for leaf, other, symbol in (
            (left, right, test.symbol),
            (right, left, _MIRRORED.get(test.symbol, test.symbol)),
        ):
            if (
                isinstance(leaf, Name)
                and not names_in(other)
                and (number := value_of(other, {}).value) is not None
            ):
                return leaf.name, symbol, number
    return None


def _trials(test: Expression, known: Mapping[str, list[int]]) -> Iterator[dict[str, int]]:
    """Assignments to the test's macros: first from their known values, then with more and more new ones."""
    names, likely = names_in(test), _candidates([test])
    usual = {name: next(iter(known[name]), 1) for name in names}
    old = (dict(zip(names, values, strict=True)) for values in product(*(known[name] for name in names)))
    yield from islice(old, MAX_TRIES)
    for value in [1, 0, *likely] if len(names) > 2 else likely:
        yield dict.fromkeys(names, value)
        yield from (usual | {name: value} for name in names[:8] if len(names) > 1)
    yield from islice(
        (dict(zip(names, values, strict=True)) for values in product(likely[:40], repeat=len(names))),
        MAX_TRIES,
    )


def choose(
    tests: Iterable[Expression], defaults: Mapping[str, list[int]], used_in_code: frozenset[str]
) -> dict[str, set[int]]:
    """`defaults` are the values that names have when they are left unset."""
    chosen: dict[str, set[int]] = {}
    forms = {test: _against_constant(test) for test in tests}
    # A size is not tried below 0 unless a branch needs that. The 0 is often just a macro that is unset.
    forms = {
        test: form
        for test, form in forms.items()
        if not (
            form and form[0] in used_in_code and form[0] in defaults and form[1:] in (("<", 0), (">=", 0))
        )
    }

    def known(name: str) -> list[int]:
        return [*defaults.get(name, ()), *sorted(chosen.setdefault(name, set()))]

    for name, symbol, number in filter(None, forms.values()):
        is_truth = (symbol, number) == ("!=", 0) and 0 in known(name)
        chosen.setdefault(name, set()).update(() if is_truth else (number,))
        if symbol not in ("==", "!=") and name not in defaults:
            chosen[name].add(number - 1 if symbol in ("<", ">=") else number + 1)
    for name, symbol, number in filter(None, forms.values()):
        compare = COMPARISONS[symbol]
        # A size of 0 would fail for a reason that is no fault of the file's.
        lower = (
            [number // 2]
            if (number > 1 and number & (number - 1) == 0) or (number == 1 and name not in used_in_code)
            else []
        )
        for other in [*lower, number + 1] if symbol in ("==", "!=") else [number + 1, number - 1]:
            if {compare(value, number) for value in known(name)} == {not compare(other, number)}:
                chosen[name].add(other)
    for test in (test for test, form in forms.items() if form is None):
        for wanted in True, False:
            trials = _trials(test, {name: known(name) for name in names_in(test)})
            fitting = (
                values
                for values in trials
                if (result := value_of(test, values).value) is not None and bool(result) == wanted
            )
            for name, value in next(chain(fitting, [{}])).items():
                chosen[name] |= {value} - {*defaults.get(name, ())}
    return chosen
