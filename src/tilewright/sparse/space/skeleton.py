"""A skeleton is a design's graph with its parameters left open. `docs/designs.md` lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from tilewright.sparse.graph.design import Graph
from tilewright.sparse.space.context import Parameters
from tilewright.tuning.space import Config


class Priority(IntEnum):
    """The order in which priors are tried. The very first is also what `budget=0` picks."""

    HIGHEST = 0
    DEFAULT = 1
    LIKELY = 2
    POSSIBLE = 3


@dataclass(frozen=True)
class Skeleton:
    """One skeleton, specialised to one matrix on one device."""

    applies: bool
    """Whether it is worth trying there."""
    parameters: Parameters
    """Added to the shared parameters. An empty list removes one of those."""
    graph: Callable[[Config], Graph]
    priors: Sequence[tuple[Priority, Config]]
    """Configurations to try first, as changes to the default. Numbers round up to an available value."""
