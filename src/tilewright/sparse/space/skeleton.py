"""What the white list is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from tilewright.sparse.graph.design import Graph
from tilewright.sparse.space.context import Parameters
from tilewright.tuning.space import Config


class Promise(IntEnum):
    """The order of the first trials. The very first is also the heuristic's choice."""

    CLEAR = 0
    USUAL = 1
    LIKELY = 2
    POSSIBLE = 3


@dataclass(frozen=True)
class Skeleton:
    """A graph with open parameters, for one matrix on one device."""

    suits: bool
    parameters: Parameters
    """Besides those that all share. An empty list takes one of those away."""
    graph: Callable[[Config], Graph]
    starts: Sequence[tuple[Promise, Config]]
    """Each says how it differs from the usual values. Numbers are rounded up to those on offer."""
