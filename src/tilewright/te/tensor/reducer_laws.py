"""A quick numeric test of whether a reducer's result survives a change in the order or grouping of its terms.

It reduces a few random terms in the written order, and again as a schedule would. So it asks no more than
the schedule needs: subtraction survives a change of order, and a matrix product a change of grouping.
"""

import itertools
import math
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from tilewright.ir import expr as ir
from tilewright.ir.arithmetic import apply, evaluate
from tilewright.ir.dtypes import BOOL, FLOATS, INDEX, INTEGERS, LIMITS, Number, converted, float_limits
from tilewright.ir.stmt import Reducer

TRIALS = 64
TRIALS_PER_SCALE = 6
LARGE_SCALES = (1e2, 1e4, 1e6)
MAX_TERMS = 8
MAX_CONSTANTS = 16
_ANSWERS_KEPT = 64
_MAX_DOUBLINGS = 24
# A smaller constant is taken for a guard against division by zero, which real data stays clear of.
MIN_CONSTANT = 1e-4
# Floats are tested as float64. This leaves room for such a guard, and for constants rounded to float32.
TOLERANCES = {"float16": 1e-4, "bfloat16": 1e-4, "float32": 1e-4, "float64": 1e-6}

Value = tuple[Number, ...]
"""A term or a result, with a number for each value that the reducer combines."""


@dataclass(frozen=True, eq=False)
class Terms:
    """A reduction's values as they were written, such as Welford's `(1, A[k], 0)`, and its reduce axes."""

    values: tuple[ir.Expr, ...]
    axes: tuple[ir.Var, ...]


@dataclass(frozen=True)
class Rearrangement:
    reordered: bool = False
    regrouped: bool = False
    """Whether groups of terms are reduced apart, each from the identity, and their results then combined."""

    def __or__(self, other: "Rearrangement") -> "Rearrangement":
        return Rearrangement(self.reordered or other.reordered, self.regrouped or other.regrouped)


UNCHANGED = Rearrangement()


def for_partial_results(reducer: Reducer) -> Reducer:
    """The reducer that combines the results of groups, some of which may have had no terms.

    Log-sum-exp and Welford's mean make a NaN of two identities, by inf - inf or 0 / 0. Such a reducer
    is made to skip an empty group.
    """
    identity = tuple(evaluate(each, {}) for each in reducer.identities)
    if any(map(math.isnan, identity)) or not any(map(math.isnan, _combiner(reducer)(identity, identity))):
        return reducer
    empty = ir.conjunction(
        ir.Binary("==", *pair) for pair in zip(reducer.right, reducer.identities, strict=True)
    )
    results = (ir.Select(empty, *pair) for pair in zip(reducer.left, reducer.results, strict=True))
    return replace(reducer, results=tuple(results))


@lru_cache(_ANSWERS_KEPT)
def counterexample(
    reducer: Reducer, terms: Terms, init: tuple[ir.Expr, ...], change: Rearrangement
) -> str | None:
    """Describes some terms whose result the change alters, if it finds any."""
    rng = random.Random(0)
    reducers = reducer, for_partial_results(reducer)
    wrapping, checked = ([_combiner(each, wraps) for each in reducers] for wraps in (True, False))
    identity = tuple(evaluate(each, {}) for each in reducer.identities)
    for scale, start, values in _samples(terms, init, _scales(reducer, identity), rng):
        # Data that was scaled up until an integer overflows says nothing against, say, a modular product.
        combine, merge = checked if scale else wrapping
        start, moved = start or identity, list(values)
        while change.reordered and moved == values and len(set(values)) > 1:
            rng.shuffle(moved)
        try:
            written = reduce(combine, values, start)
            if change.regrouped:
                cuts = [0, *sorted(rng.choices(range(len(moved) + 1), k=rng.randint(1, 3))), len(moved)]
                groups = [reduce(combine, moved[a:b], identity) for a, b in itertools.pairwise(cuts)]
                scheduled = reduce(merge, groups, start)
            else:
                scheduled = reduce(combine, moved, start)
        except OverflowError:
            continue
        # Anything else has overflowed, or has left the domain of a function.
        meaningful = all(
            math.isfinite(x) or (math.isinf(x) and x in identity)
            for value in [written, *(values if math.isfinite(scale) else [])]
            for x in value
        )
        if meaningful and not _agree(written, scheduled, values, identity, terms):
            listed = ", ".join(map(_text, values))
            return f"the terms {listed} give {_text(written)} as written, and {_text(scheduled)} rearranged"
    return None


@lru_cache(_ANSWERS_KEPT)
def is_indifferent(reducer: Reducer, terms: Terms, init: tuple[ir.Expr, ...]) -> bool:
    """Whether no rearrangement shows, even where a schedule's author would have to accept one.

    That is, on ties, on NaNs, and on long runs of terms, which reach a clamp that a few do not.
    """
    changes = Rearrangement(True, True), Rearrangement(False, True)
    if any(counterexample(reducer, terms, init, change) for change in changes):
        return False
    rng, merge = random.Random(0), _combiner(for_partial_results(reducer))
    combine, identity = _combiner(reducer), tuple(evaluate(each, {}) for each in reducer.identities)

    def agree(a: Value, b: Value, values: Sequence[Value]) -> bool:
        both_nan = (math.isnan(x) and math.isnan(y) for x, y in zip(a, b, strict=True))
        return all(map(operator.or_, _closeness(a, b, values, terms), both_nan))

    for values in _awkward_terms(terms, rng):
        written, alone = reduce(combine, values, identity), [combine(identity, each) for each in values]
        if not agree(written, reduce(merge, alone[::-1], identity), values):
            return False
        if not agree(written, merge(alone[0], reduce(combine, values[1:], identity)), values):
            return False
    for _, _, values in _samples(terms, init, [], rng)[TRIALS // 2 :: 3]:
        runs = [combine(identity, each) for each in values]
        for _ in range(_MAX_DOUBLINGS):
            runs = [merge(each, each) for each in runs]
            forwards, backwards = (reduce(merge, order) for order in (runs, runs[::-1]))
            if not all(map(math.isfinite, forwards + backwards)):
                break
            if not agree(forwards, backwards, runs):
                return False
    return True


def _awkward_terms(terms: Terms, rng: random.Random) -> Iterator[list[Value]]:
    """Terms from data that has only two values, and in half the trials one NaN."""
    term_of = _evaluator(terms.values)
    leaves = list(ir.nodes(terms.values, lambda node: () if isinstance(node, ir.Load) else node.children))
    inputs = [node for node in leaves if isinstance(node, ir.Var | ir.Load)]
    for trial in range(TRIALS // 2):
        values = []
        for position in range(4):
            given: dict[ir.Expr, Number] = {}
            for node in inputs:
                is_nan = trial % 8 == position and node.dtype in FLOATS
                number = position if node.dtype == INDEX else rng.randint(0, 1) + (node.dtype != BOOL)
                given[node] = math.nan if is_nan else converted(number, node.dtype)
            values.append(term_of(given))
        yield values


def _scales(reducer: Reducer, identity: Value) -> list[float]:
    """Magnitudes at which the reducer may behave otherwise than on small data, and NaN if it tests for that.

    A constant that equals an identity only marks an empty result, and so is left out.
    """
    nodes = list(ir.nodes(reducer.results))
    constants = {abs(node.value) for node in nodes if isinstance(node, ir.Const)} - set(map(abs, identity))
    largest = sorted(each for each in constants if each >= MIN_CONSTANT)[-MAX_CONSTANTS:]
    scales = {each * factor for each in largest for factor in (0.5, 1, 2)}.union(LARGE_SCALES)
    tests_nan = any(
        isinstance(node, ir.Binary) and node.op in ("==", "!=") and node.a is node.b for node in nodes
    )
    return [*sorted(scales), *([math.nan] if tests_nan else [])]


def _closeness(a: Value, b: Value, values: Sequence[Value], terms: Terms) -> list[bool]:
    """For each of their numbers, whether they agree to rounding."""
    same = []
    for index, (x, y) in enumerate(zip(a, b, strict=True)):
        scale = max((abs(value[index]) for value in values if math.isfinite(value[index])), default=0) or 1
        tolerance = TOLERANCES.get(terms.values[index].dtype)
        same.append(math.isclose(x, y, rel_tol=tolerance, abs_tol=tolerance * scale) if tolerance else x == y)
    return same


def _agree(a: Value, b: Value, values: Sequence[Value], identity: Value, terms: Terms) -> bool:
    """To rounding, or but for a tie: each is a term or the identity, and they share a value that varies."""
    same = _closeness(a, b, values, terms)
    varying = [not value.variables.isdisjoint(terms.axes) for value in terms.values]
    tied = {a, b} <= {identity, *values} and any(itertools.compress(same, varying))
    return all(same) or tied


def _text(value: Value) -> str:
    numbers = ", ".join(f"{number:g}" if isinstance(number, float) else str(number) for number in value)
    return f"({numbers})" if len(value) > 1 else numbers


def _samples(
    terms: Terms, init: Sequence[ir.Expr], scales: Sequence[float], rng: random.Random
) -> list[tuple[float, Value, list[Value]]]:
    """For each trial, its scale or 0, the initial value if there is one, and the terms from random data."""
    term_of, start_of = _evaluator(terms.values), _evaluator(init)
    leaves = ir.nodes([*terms.values, *init], lambda node: () if isinstance(node, ir.Load) else node.children)
    inputs: list[ir.Expr] = [node for node in leaves if isinstance(node, ir.Var | ir.Load)]
    varying = [node for node in inputs if not node.variables.isdisjoint(terms.axes)]
    samples, spares = [], []
    trial_scales = [0.0] * TRIALS + [scale for scale in scales for _ in range(TRIALS_PER_SCALE)]
    for trial, scale in enumerate(trial_scales):
        draw = _Data(rng, trial, scale, several=len(terms.values) > 1)
        common = {node: draw(node.dtype) for node in inputs}
        count = rng.randint(3, MAX_TERMS) if scale else 2 + trial * (MAX_TERMS - 1) // TRIALS
        values = [term_of(common | {node: draw(node.dtype) for node in varying}) for _ in range(count)]
        if not scale and trial % 3 == 2 and len(terms.values) == 1 and terms.values[0].dtype in FLOATS:
            # Very large or very small terms could hide a wrong identity within the tolerance.
            largest = max(abs(number) for (number,) in values) or 1
            values = [(number / largest,) for (number,) in values]
        samples.append((start_of(common), values))
        spares.append([tuple(draw(value.dtype) for value in terms.values) for _ in values])
    # Random data can miss every condition, as in `if_then_else(A[k] == 7, 1, 0)`. Any numbers stand in then.
    unscaled = [term for _, values in samples[:TRIALS] for term in values]
    stuck = [
        not value.variables.isdisjoint(terms.axes)
        and len({term[index] for term in unscaled if math.isfinite(term[index])}) < 2
        for index, value in enumerate(terms.values)
    ]

    def mended(term: Value, spare: Value) -> Value:
        return tuple(new if unusable else old for old, new, unusable in zip(term, spare, stuck, strict=True))

    return [
        (scale, start, list(map(mended, values, spare)))
        for scale, (start, values), spare in zip(trial_scales, samples, spares, strict=True)
    ]


class _Data:
    """One trial's random numbers. Their magnitudes differ, so that ties are rare.

    Where a reducer combines several values they are positive, since some may be counts or weights.
    With a `scale`, they reach twice that, and one of the first is the scale itself, even if that is NaN.
    """

    _MIDDLE, _LARGEST = 64, 127

    def __init__(self, rng: random.Random, trial: int, scale: float, several: bool) -> None:
        magnitudes = rng.sample(range(1, self._LARGEST + 1), self._LARGEST)
        if scale:
            magnitudes.remove(self._MIDDLE)
            magnitudes.insert(rng.randint(1, 4), self._MIDDLE)
        self._rng, self._magnitudes, self._scale = rng, itertools.cycle(magnitudes), scale
        self._signed = not several and trial % 2 == 1
        self._large = not several and trial % 4 >= 2

    def __call__(self, dtype: str) -> Number:
        if dtype == BOOL:
            return self._rng.random() < 0.5
        number = next(self._magnitudes)
        if self._signed and dtype != INDEX and not dtype.startswith("u"):
            number *= self._rng.choice([-1, 1])
        step = self._scale / self._MIDDLE if math.isfinite(self._scale) else 0
        if dtype in FLOATS:
            if step:
                return number * min(step, float(float_limits(dtype).max) / self._LARGEST)
            return number * self._scale if self._scale and abs(number) == self._MIDDLE else number / 32
        if (step or self._large) and dtype != INDEX:
            return int(number * min(max(step or 255, 1), LIMITS[dtype][1] // self._LARGEST))
        return number


def _combiner(reducer: Reducer, wraps: bool = True) -> Callable[[Value, Value], Value]:
    results, operands = _evaluator(reducer.results, wraps), reducer.left + reducer.right
    return lambda left, right: results(dict(zip(operands, left + right, strict=True)))


def _evaluator(roots: Sequence[ir.Expr], wraps: bool = True) -> Callable[[Mapping[ir.Expr, Number]], Value]:
    """A function from the variables and loads to the roots. Each node is evaluated once, in wide floats.

    Unless it `wraps`, it raises `OverflowError` where an integer would.
    """
    names: dict[ir.Expr, ir.Var] = {}
    steps: dict[ir.Var, ir.Expr] = {}
    for node in ir.nodes(roots, lambda node: () if isinstance(node, ir.Load) else node.children):
        names[node] = name = ir.Var("value", "float64" if node.dtype in FLOATS else node.dtype)
        if isinstance(node, ir.Cast):
            steps[name] = ir.Cast(names[node.value], name.dtype)
        elif not isinstance(node, ir.Var | ir.Load):
            steps[name] = ir.with_children(node, [names[child] for child in node.children])

    def run(given: Mapping[ir.Expr, Number]) -> Value:
        values = {names[node]: number for node, number in given.items() if node in names}
        for name, step in steps.items():
            values[name] = evaluate(step, values)
            if not wraps and isinstance(step, ir.Binary) and step.dtype in INTEGERS:
                exact = apply(step.op, evaluate(step.a, values), evaluate(step.b, values), INDEX)
                if exact != values[name]:
                    raise OverflowError
        return tuple(values[names[root]] for root in roots)

    return run
