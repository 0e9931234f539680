"""The skeletons that suit a matrix, as a space of flat configurations, and where a search starts."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.sparse.graph.design import Design
from tilewright.sparse.space import by_lengths, by_structure
from tilewright.sparse.space.context import SpaceContext
from tilewright.sparse.space.skeleton import Skeleton
from tilewright.tuning.space import Config, Space, Union

SKELETONS: list[Callable[[SpaceContext], Skeleton]] = [
    by_structure.diagonals,
    by_structure.blocks,
    by_structure.staged,
    by_structure.by_column,
    by_lengths.fitted,
    by_lengths.ell,
    by_lengths.sliced,
    by_lengths.rows_threads,
    by_lengths.nonzeros_threads,
    by_lengths.warp_chunks,
    by_lengths.rows_warps,
    by_lengths.nonzeros_warps,
    by_lengths.long_rows,
    by_lengths.equal_nonzeros,
    by_structure.regular_and_rest,
    by_structure.hot_columns,
]
"""Among starts of equal promise, the earlier skeleton's come first."""

_RULES: dict[tuple[str, ...], Callable[..., bool]] = {
    # More loads in flight than this spill registers.
    ("interleave", "unroll"): lambda interleave, unroll: interleave * unroll <= 16,
    ("threads", "stealing"): lambda threads, stealing: threads > 1 or not stealing,
}


class SkeletonSpace:
    def __init__(self, context: SpaceContext) -> None:
        self._context = context
        made = {make.__name__: make(context) for make in SKELETONS}
        self._skeletons = {name: skeleton for name, skeleton in made.items() if skeleton.suits}
        self._spaces = {}
        for name, skeleton in self._skeletons.items():
            parameters = {"skeleton": [name], **context.shared_parameters(), **skeleton.parameters}
            parameters = {key: values for key, values in parameters.items() if values}
            rules = [rule for names, rule in _RULES.items() if set(names) <= set(parameters)]
            self._spaces[name] = Space(parameters, rules)

    @property
    def space(self) -> Union:
        return Union(tuple(self._spaces.values()))

    def priors(self) -> list[Config]:
        usual = self._context.usual()
        starts = [
            (promise, name, wish) for name, each in self._skeletons.items() for promise, wish in each.starts
        ]
        priors = [
            {
                key: _nearest(values, (usual | wish).get(key))
                for key, values in self._spaces[name].parameters.items()
            }
            for _, name, wish in sorted(starts, key=lambda start: start[0])
        ]
        return [prior for i, prior in enumerate(priors) if prior not in priors[:i]]

    def design(self, config: Config) -> Design:
        return Design(self._context.execution(config), self._skeletons[config["skeleton"]].graph(config))


def _nearest(values: Sequence[Any], wish: Any) -> Any:
    """The wish if it is on offer, else the first number that reaches it, or the last value."""
    if wish in values:
        return values[values.index(wish)]
    return next((value for value in values if isinstance(wish, int | float) and value >= wish), values[-1])
