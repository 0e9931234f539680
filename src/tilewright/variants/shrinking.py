"""The smallest set of macros that brings a fault out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.variants.causes import Cause
from tilewright.variants.compilers.base import Verdict
from tilewright.variants.planning.axes import Grid, Rows, classes

Row = tuple[int, ...]
Trial = Callable[[Sequence[Row]], dict[Row, Verdict | None]]
"""The verdict on each row, or None where a rule or `#error` forbids it."""


@dataclass(frozen=True)
class Trigger:
    row: Row
    verdict: Verdict
    matters: tuple[int, ...]
    """The axes on which some other choice avoids the fault."""


def _changed(row: Row, axes: Sequence[int], choice: int = 0) -> Row:
    return tuple(choice if axis in axes else old for axis, old in enumerate(row))


def simplest(grid: Grid, failing: Rows) -> Row:
    """The one with the fewest macros, not counting those that must have some value but may have any."""
    sizes = np.zeros(len(failing), int)
    for place, axis in enumerate(grid.axes):
        if axis.labels[0] is None or axis.kind == "expressions":
            sizes += failing[:, place] > 0
        elif len(grid.axes) < 32:
            numbers = classes(np.delete(failing, place, axis=1).T, len(failing))[1]
            sizes += np.bincount(numbers)[numbers] < len(axis.labels)
    return tuple(
        failing[np.lexsort((failing.sum(axis=1), np.count_nonzero(failing, axis=1), sizes))[0]].tolist()
    )


def shrink(
    grid: Grid, cause: Cause, row: Row, verdict: Verdict, trial: Trial, spared: Rows, is_smallest: bool
) -> Trigger:
    """Takes choices back to the first while the fault stays, unless the row `is_smallest` already.

    `spared` are rows that are known not to have the fault.
    """
    while not is_smallest:
        singles = {axis: _changed(row, [axis]) for axis, choice in enumerate(row) if choice}
        verdicts = trial(list(singles.values()))
        if not (spare := [axis for axis, single in singles.items() if cause.lead(verdicts[single])]):
            break
        # Each can go alone. As many as can go together do.
        groups = [
            _changed(row, spare[: len(spare) >> halvings]) for halvings in range(len(spare).bit_length())
        ]
        verdicts |= trial(groups)
        row = next(group for group in groups if cause.lead(verdicts[group]))
        verdict = verdicts[row] or verdict
    others = {
        place: [_changed(row, [place], choice) for choice in range(len(axis.labels)) if choice != row[place]][
            : 2 if axis.kind == "expressions" else None
        ]
        for place, axis in enumerate(grid.axes)
    }
    verdicts = trial([other for rows in others.values() for other in rows])

    def avoids(place: int, other: Row) -> bool:
        # That a macro may not be set is no part of the cause, but that it must be is.
        is_forbidden = verdicts[other] is None and grid.axes[place].labels[other[place]] is not None
        return not is_forbidden and not cause.lead(verdicts[other])

    matters = [place for place, rows in others.items() if any(avoids(place, other) for other in rows)]
    # A value that cannot change on its own matters if the fault can be avoided by changing more.
    agreeing = spared[(spared[:, matters] == np.array(row, int)[matters]).all(axis=1)]
    for place, rows in others.items():
        is_tied = row[place] or grid.axes[place].labels[0] is not None
        if is_tied and any(verdicts[other] is None for other in rows):
            if (differs := agreeing[:, place] != row[place]).any():
                matters.append(place)
            agreeing = agreeing[~differs]
    return Trigger(row, verdict, tuple(sorted(matters)))
