"""Constraints that relate a kernel's parameters to its arguments, such as `n % TILE == 0`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.tuning.space import MAX_CONSTRAINTS, Config, Space, config_text
from tilewright.tuning.space.formulas import Formula, formula


class ArgumentConstraints:
    """They narrow the space for the arguments that are tuned on, and then hold every call of the winner."""

    def __init__(self, where: Any, parameters: Collection[str], names: Mapping[str, int]) -> None:
        """`names` has the position of each argument that a constraint may take."""
        self.rules = list(where) if isinstance(where, list | tuple) else [] if where is None else [where]
        if len(self.rules) > MAX_CONSTRAINTS:
            raise InputError(f"where may have {MAX_CONSTRAINTS:,} constraints, and has {len(self.rules):,}")
        self.names = {name: position for name, position in names.items() if name not in parameters}
        self._formulas = [formula(rule, "the constraint", [*parameters, *self.names]) for rule in self.rules]
        if listed := next((each for each in self._formulas if each.is_list), None):
            raise InputError(f"{listed.what} is a list, which is always true; join its parts with and")
        self.positions = {n: self.names[n] for each in self._formulas for n in each.names if n in self.names}
        """Of the arguments that they do take, by name."""

    def _values(self, args: Sequence[Any]) -> dict[str, Any]:
        if missing := [name for name, position in self.positions.items() if position >= len(args)]:
            raise InputError(f"a constraint needs {missing[0]}, which the call leaves out; pass it")
        values = {name: args[position] for name, position in self.positions.items()}
        return {name: each.item() if isinstance(each, np.generic) else each for name, each in values.items()}

    def narrowed(self, space: Space, args: Sequence[Any]) -> Space:
        values = self._values(args)
        rules = [
            replace(
                each,
                function=partial(_with_values, each, values),
                names=tuple(name for name in each.names if name not in values),
            )
            for each in self._formulas
        ]
        return space.narrowed(rules) if rules else space

    def require(self, config: Config, args: Sequence[Any]) -> None:
        values = config | self._values(args)
        for each in self._formulas:
            if not each(values):
                given = {name: getattr(values[name], "shape", values[name]) for name in each.names}
                raise InputError(f"{each.what} does not hold for {config_text(given)}; tune for this size")


def _with_values(rule: Formula, values: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    return rule.function({**config, **values})
