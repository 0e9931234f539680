"""Shrinks a failing variant to the smallest set of macros that triggers its fault."""

from collections.abc import Callable, Container, Sequence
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


def _changed(row: Row, axis: int, choice: int) -> Row:
    return *row[:axis], choice, *row[axis + 1 :]


def simplest(grid: Grid, failing: Rows) -> Row:
    """The failing row that sets the fewest macros. A macro that fails with every value does not count."""
    sizes = np.zeros(len(failing), int)
    for index, axis in enumerate(grid.axes):
        if axis.labels[0] is None or axis.kind == "expressions":
            sizes += failing[:, index] > 0
        elif len(grid.axes) < 32:
            numbers = classes(np.delete(failing, index, axis=1).T, len(failing))[1]
            sizes += np.bincount(numbers)[numbers] < len(axis.labels)
    return tuple(
        failing[np.lexsort((failing.sum(axis=1), np.count_nonzero(failing, axis=1), sizes))[0]].tolist()
    )


def shrink(
    grid: Grid,
    cause: Cause,
    row: Row,
    verdict: Verdict,
    trial: Trial,
    passing: Rows,
    is_smallest: bool,
    avoided: Container[tuple[int, int]],
) -> Trigger:
    """Resets axes to their first choice for as long as the fault stays, then finds the axes that matter.

    The first step is skipped if the row `is_smallest` already. `passing` are rows known not to have the
    fault. No axis is moved to a choice that is `avoided`, as that may fail for a reason of its own.
    """
    allowed = [
        [choice for choice in range(size) if (axis, choice) not in avoided]
        for axis, size in enumerate(grid.sizes)
    ]

    def reset(axes: Sequence[int]) -> Row:
        return tuple(allowed[axis][0] if axis in axes else old for axis, old in enumerate(row))

    while not is_smallest:
        singles = {
            axis: reset([axis]) for axis, choice in enumerate(row) if allowed[axis][:1] not in ([], [choice])
        }
        verdicts = trial(list(singles.values()))
        if not (removable := [axis for axis, single in singles.items() if cause.lead(verdicts[single])]):
            break
        # Each of these can be reset alone. Try all of them together, then the first half, and so on.
        groups = [
            reset(removable[: len(removable) >> halvings]) for halvings in range(len(removable).bit_length())
        ]
        verdicts |= trial(groups)
        row = next(group for group in groups if cause.lead(verdicts[group]))
        verdict = verdicts[row] or verdict
    others = {
        index: [_changed(row, index, choice) for choice in allowed[index] if choice != row[index]][
            : 2 if axis.kind == "expressions" else None
        ]
        for index, axis in enumerate(grid.axes)
    }
    verdicts = trial([other for rows in others.values() for other in rows])

    def avoids(index: int, other: Row) -> bool:
        # A forbidden value says nothing about the fault. But if unsetting is forbidden, the macro matters.
        is_forbidden = verdicts[other] is None and grid.axes[index].labels[other[index]] is not None
        return not is_forbidden and not cause.lead(verdicts[other])

    matters = [index for index, rows in others.items() if any(avoids(index, other) for other in rows)]
    # Where rules forbid changing an axis alone, it matters if a passing row differs on it and on others.
    agreeing = passing[(passing[:, matters] == np.array(row, int)[matters]).all(axis=1)]
    for index, rows in others.items():
        is_tied = row[index] or grid.axes[index].labels[0] is not None
        is_hemmed_in = len(allowed[index]) < grid.sizes[index] or any(
            verdicts[other] is None for other in rows
        )
        if is_tied and is_hemmed_in and index not in matters:
            if (differs := agreeing[:, index] != row[index]).any():
                matters.append(index)
            agreeing = agreeing[~differs]
    return Trigger(row, verdict, tuple(sorted(matters)))
