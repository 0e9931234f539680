"""The skeletons that apply to a matrix, as a search space of flat configurations with its priors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tilewright.sparse.graph.design import Design
from tilewright.sparse.space import by_lengths, by_structure, by_symmetry
from tilewright.sparse.space.context import SpaceContext
from tilewright.sparse.space.skeleton import Skeleton
from tilewright.tuning.space import Config, Space, Union

SKELETONS: list[Callable[[SpaceContext], Skeleton]] = [
    by_symmetry.upper_diagonals,
    by_symmetry.upper_blocks,
    by_structure.diagonals,
    by_structure.blocks,
    by_structure.staged,
    by_structure.by_column,
    by_lengths.even,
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
"""Among priors of equal priority, those of the earlier skeleton come first."""

_RULES: dict[tuple[str, ...], Callable[..., bool]] = {
    # More loads in flight than this spill registers.
    ("interleave", "unroll"): lambda interleave, unroll: interleave * unroll <= 16,
    ("interleave", "steps"): lambda interleave, steps: interleave * steps <= 16,
    ("threads", "stealing"): lambda threads, stealing: threads > 1 or not stealing,
}


class SkeletonSpace:
    def __init__(self, context: SpaceContext) -> None:
        self._context = context
        made = {make.__name__: make(context) for make in SKELETONS}
        self._skeletons = {name: skeleton for name, skeleton in made.items() if skeleton.applies}
        self._parameters, shared = {}, context.shared_parameters()
        for name, skeleton in self._skeletons.items():
            parameters = {"skeleton": [name], **shared, **skeleton.parameters}
            self._parameters[name] = {key: values for key, values in parameters.items() if values}

    @cached_property
    def space(self) -> Union:
        """The heuristic has no need of it."""
        return Union(
            tuple(
                Space(parameters, [rule for names, rule in _RULES.items() if set(names) <= set(parameters)])
                for parameters in self._parameters.values()
            )
        )

    def priors(self) -> list[Config]:
        default_config = self._context.default_config()
        listed = [(name, *prior) for name, each in self._skeletons.items() for prior in each.priors]
        priors: list[Config] = []
        for name, _, changes in sorted(listed, key=lambda entry: entry[1]):
            preferred, parameters = default_config | changes, self._parameters[name]
            prior = {key: _nearest(values, preferred.get(key)) for key, values in parameters.items()}
            if prior not in priors:
                priors.append(prior)
        return priors

    def design(self, config: Config) -> Design:
        return Design(self._context.execution(config), self._skeletons[config["skeleton"]].graph(config))


def _nearest(values: Sequence[Any], preferred: Any) -> Any:
    """The preferred value if it is available, else the first number that reaches it, else the last value."""
    if preferred in values:
        return values[values.index(preferred)]
    is_number = isinstance(preferred, int | float)
    return next((value for value in values if is_number and value >= preferred), values[-1])
