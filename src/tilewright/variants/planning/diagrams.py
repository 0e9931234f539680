"""Sets of variants too many to list, as reduced and ordered decision diagrams.

A node asks for the choice on one axis, and has a child for each. Equal sets are the same object.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from tilewright.variants.planning.axes import Rows
from tilewright.variants.preprocessor.expressions import TooTangled

MAX_STEPS = 600_000
# A step on an axis with many choices takes longer.
_MAX_CHILDREN = 3_000_000


class Diagram:
    __slots__ = ("axis", "children", "universe")

    def __init__(self, universe: "Universe", axis: int, children: tuple["Diagram", ...]) -> None:
        self.universe, self.axis, self.children = universe, axis, children

    def __and__(self, other: "Diagram") -> "Diagram":
        return self.universe.choose(self, other, self.universe.nobody)

    def __or__(self, other: "Diagram") -> "Diagram":
        return self.universe.choose(self, self.universe.everyone, other)

    def __invert__(self) -> "Diagram":
        return self.universe.choose(self, self.universe.nobody, self.universe.everyone)

    def __bool__(self) -> bool:
        return self is not self.universe.nobody

    def child(self, axis: int, choice: int) -> "Diagram":
        """For an axis no later than its own."""
        return self.children[choice] if self.axis == axis else self

    def __contains__(self, row: Sequence[int]) -> bool:
        node = self
        while node.children:
            node = node.children[row[node.axis]]
        return bool(node)

    def nodes(self) -> list["Diagram"]:
        """Children before their parents."""
        found, seen = [self], {self}
        for node in found:
            found += (new := [child for child in dict.fromkeys(node.children) if child not in seen])
            seen.update(new)
        return sorted(found, key=lambda node: -node.axis)

    def count(self) -> int:
        sizes = self.universe.sizes
        counts: dict[Diagram, int] = {}
        for node in self.nodes():
            # As a part of the whole grid, so that axes that are passed over need no thought.
            total = sum(counts[child] for child in node.children)
            counts[node] = total // sizes[node.axis] if node.children else bool(node) * prod(sizes)
        return counts[self]

    def rows(self) -> Rows:
        tails = {self: np.zeros((1, 0), np.int32)} if self else {}
        for axis, size in enumerate(self.universe.sizes):
            grown: dict[Diagram, list[Rows]] = {}
            for node, starts in tails.items():
                for choice in range(size):
                    if child := node.child(axis, choice):
                        grown.setdefault(child, []).append(np.insert(starts, axis, choice, axis=1))
            tails = {node: np.concatenate(parts) for node, parts in grown.items()}
        return tails.get(self.universe.everyone, np.zeros((0, len(self.universe.sizes)), np.int32))

    def possible(self) -> NDArray[np.bool_]:
        """For each choice on each axis in turn, whether some variant has it."""
        starts = self.universe.starts
        found = np.zeros(starts[-1], bool)
        found[: starts[self.axis]] = bool(self)
        for node in self.nodes():
            for choice, child in enumerate(node.children):
                if child:
                    found[starts[node.axis] + choice] = True
                    found[starts[node.axis + 1] : starts[child.axis]] = True
        return found

    def cheapest(self, cost: Callable[[int, int], float]) -> list[int]:
        """A variant of least total cost. The first choice on each axis must be its cheapest, and free."""
        best: dict[Diagram, tuple[float, int]] = {}
        for node in self.nodes():
            ways = (
                (best[child][0] + cost(node.axis, choice), choice)
                for choice, child in enumerate(node.children)
            )
            best[node] = min(ways, default=(0 if node else np.inf, 0))
        row, node = [0] * len(self.universe.sizes), self
        while node.children:
            row[node.axis] = best[node][1]
            node = node.children[best[node][1]]
        return row

    def given(self, axis: int, choice: int) -> "Diagram":
        """The other axes' choices that go with this one."""
        made: dict[Diagram, Diagram] = {}

        def visit(node: Diagram) -> Diagram:
            if node.axis >= axis:
                return node.child(axis, choice)
            if node not in made:
                made[node] = self.universe.node(node.axis, tuple([visit(child) for child in node.children]))
            return made[node]

        return visit(self)


class Universe:
    """Every variant of a grid. Its operations raise `TooTangled` once they have done a few seconds' work."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.starts: list[int] = np.cumsum([0, *sizes]).tolist()
        self.everyone, self.nobody = Diagram(self, len(sizes), ()), Diagram(self, len(sizes), ())
        self._nodes: dict[tuple[int, tuple[Diagram, ...]], Diagram] = {}
        self._chosen: dict[tuple[Diagram, Diagram, Diagram], Diagram] = {}
        self._children = 0

    def node(self, axis: int, children: tuple[Diagram, ...]) -> Diagram:
        if children.count(children[0]) == len(children):
            return children[0]
        if (axis, children) not in self._nodes:
            if len(self._nodes) + len(self._chosen) > MAX_STEPS:
                raise TooTangled
            self._nodes[axis, children] = Diagram(self, axis, children)
        return self._nodes[axis, children]

    def having(self, axis: int, choice: int) -> Diagram:
        return self.node(
            axis, tuple(self.everyone if i == choice else self.nobody for i in range(self.sizes[axis]))
        )

    def choose(self, test: Diagram, inside: Diagram, outside: Diagram) -> Diagram:
        """What is of `inside` within `test`, and of `outside` elsewhere."""
        if test is self.everyone or inside is outside:
            return inside
        if test is self.nobody:
            return outside
        if inside is self.everyone and outside is self.nobody:
            return test
        if (key := (test, inside, outside)) not in self._chosen:
            if len(self._chosen) > MAX_STEPS or self._children > _MAX_CHILDREN:
                raise TooTangled
            axis, children = min(test.axis, inside.axis, outside.axis), []
            self._children += self.sizes[axis]
            for i in range(self.sizes[axis]):
                children.append(
                    self.choose(test.child(axis, i), inside.child(axis, i), outside.child(axis, i))
                )
            self._chosen[key] = self.node(axis, tuple(children))
        return self._chosen[key]
