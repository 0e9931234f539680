"""Samples of variants, for grids too large to try in full."""

import random
from collections.abc import Sequence

import numpy as np

from tilewright.variants.planning.axes import Rows, rows_of
from tilewright.variants.planning.diagrams import Diagram

_BRANCHES_PER_ROW = 12
_RANDOM_ROWS = 512


def covering(accepted: Diagram, branches: Sequence[Diagram]) -> Rows:
    """A covering array: rows of `accepted` with every possible pair of choices, and of branch and choice.

    It includes the simplest variant, and the simplest variant with each choice.
    """
    manager, rng = accepted.manager, random.Random(0)
    sizes, starts = manager.sizes, manager.starts
    choices = [manager.having(axis, choice) for axis, size in enumerate(sizes) for choice in range(size)]
    goals = [*choices, *(branch for branch in dict.fromkeys(branches) if branch not in choices)]
    within = [accepted & goal for goal in goals]
    # For each goal and choice, whether they can occur together and no row has them together yet.
    wanted = np.array([goal.possible() for goal in within], bool).reshape(len(goals), len(choices))
    rows: list[list[int]] = []

    def add(row: list[int]) -> None:
        rows.append(row)
        held = np.add(starts[:-1], row).astype(int)
        met = [*held, *(index for index in range(len(choices), len(goals)) if row in goals[index])]
        wanted[np.ix_(np.array(met, int), held)] = False

    for goal in filter(None, [accepted, *within[: len(choices)]]):
        if (row := goal.cheapest(lambda _, choice: bool(choice))) not in rows:
            add(row)
    while (needs := wanted.sum(axis=1)).any():
        first = int(needs.argmax())
        literal = rng.choice(np.flatnonzero(wanted[first]).tolist())
        rest, gains = within[first] & choices[literal], wanted[first].astype(int)
        needy = (np.flatnonzero(needs[len(choices) :]) + len(choices)).tolist()
        for other in rng.sample(needy, min(len(needy), _BRANCHES_PER_ROW)):
            if both := rest & goals[other]:
                rest, gains = both, gains + wanted[other]
        row = [0] * len(sizes)
        for axis in rng.sample(range(len(sizes)), len(sizes)):
            scores = [(gains[starts[axis] + choice], rng.random(), choice) for choice in range(sizes[axis])]
            for *_, row[axis] in sorted(scores, reverse=True):
                if narrower := rest.given(axis, row[axis]):
                    break
            rest, gains = narrower, gains + wanted[starts[axis] + row[axis]]
        add(row)
    return rows_of(rows, len(sizes))


def taking_every_branch(accepted: Diagram, branches: Sequence[Diagram], limit: int) -> Rows:
    """The simplest variant, and a few that together take all the branches, as far as `limit` rows can."""
    rows = [accepted.cheapest(lambda _, choice: bool(choice))]
    waiting = [branch for branch in dict.fromkeys(branches) if branch & accepted]
    while (waiting := [branch for branch in waiting if rows[-1] not in branch]) and len(rows) < limit:
        rest = accepted
        for branch in waiting:
            rest = rest & branch or rest
        rows.append(rest.cheapest(lambda _, choice: bool(choice)))
    return rows_of(rows, len(accepted.manager.sizes))


def at_random(sizes: Sequence[int], count: int = _RANDOM_ROWS) -> Rows:
    """Random rows, from nearly all defaults to nearly none, since rules tend to allow one extreme."""
    rng = np.random.default_rng(0)
    departing = rng.random((count, len(sizes))) < np.linspace(0, 1, count)[:, None] ** 2
    drawn = np.minimum(rng.integers(1, np.maximum(sizes, 2), departing.shape), np.subtract(sizes, 1))
    singles = [
        np.eye(1, len(sizes), axis, int)[0] * choice
        for axis, size in enumerate(sizes)
        for choice in range(size)
    ]
    return np.unique(np.vstack([departing * drawn, *singles]).astype(np.int32), axis=0)
