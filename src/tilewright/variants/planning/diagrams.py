"""Sets of variants too many to list, as reduced and ordered decision diagrams.

A node tests one axis, and has a child for each choice. Equal sets are the same object.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from tilewright.variants.planning.axes import Rows
from tilewright.variants.preprocessor.expressions import TooComplex

MAX_STEPS = 600_000
# A step on an axis with many choices takes longer.
_MAX_CHILDREN = 3_000_000


class Diagram:
    __slots__ = ("axis", "children", "manager")

    def __init__(self, manager: "DiagramManager", axis: int, children: tuple["Diagram", ...]) -> None:
        self.manager, self.axis, self.children = manager, axis, children

    def __and__(self, other: "Diagram") -> "Diagram":
        return self.manager.if_then_else(self, other, self.manager.empty)

    def __or__(self, other: "Diagram") -> "Diagram":
        return self.manager.if_then_else(self, self.manager.universe, other)

    def __invert__(self) -> "Diagram":
        return self.manager.if_then_else(self, self.manager.empty, self.manager.universe)

    def __bool__(self) -> bool:
        return self is not self.manager.empty

    def child(self, axis: int, choice: int) -> "Diagram":
        """The cofactor for a choice on an axis, which must not come after the node's own axis."""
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
        sizes = self.manager.sizes
        counts: dict[Diagram, int] = {}
        for node in self.nodes():
            # Each node is counted over the whole grid, so skipped axes need no special case.
            total = sum(counts[child] for child in node.children)
            counts[node] = total // sizes[node.axis] if node.children else bool(node) * prod(sizes)
        return counts[self]

    def rows(self) -> Rows:
        tails = {self: np.zeros((1, 0), np.int32)} if self else {}
        for axis, size in enumerate(self.manager.sizes):
            grown: dict[Diagram, list[Rows]] = {}
            for node, starts in tails.items():
                for choice in range(size):
                    if child := node.child(axis, choice):
                        grown.setdefault(child, []).append(np.insert(starts, axis, choice, axis=1))
            tails = {node: np.concatenate(parts) for node, parts in grown.items()}
        return tails.get(self.manager.universe, np.zeros((0, len(self.manager.sizes)), np.int32))

    def possible(self) -> NDArray[np.bool_]:
        """For each choice on each axis in turn, whether some variant has it."""
        starts = self.manager.starts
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
        row, node = [0] * len(self.manager.sizes), self
        while node.children:
            row[node.axis] = best[node][1]
            node = node.children[best[node][1]]
        return row

    def given(self, axis: int, choice: int) -> "Diagram":
        """The cofactor for a choice on any axis: the choices on the other axes that go with it."""
        made: dict[Diagram, Diagram] = {}

        def visit(node: Diagram) -> Diagram:
            if node.axis >= axis:
                return node.child(axis, choice)
            if node not in made:
                made[node] = self.manager.node(node.axis, tuple([visit(child) for child in node.children]))
            return made[node]

        return visit(self)


class DiagramManager:
    """Owns the nodes of one grid's diagrams. Raises `TooComplex` after a few seconds' work."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.starts: list[int] = np.cumsum([0, *sizes]).tolist()
        self.universe, self.empty = Diagram(self, len(sizes), ()), Diagram(self, len(sizes), ())
        self._nodes: dict[tuple[int, tuple[Diagram, ...]], Diagram] = {}
        self._memo: dict[tuple[Diagram, Diagram, Diagram], Diagram] = {}
        self._children = 0

    def node(self, axis: int, children: tuple[Diagram, ...]) -> Diagram:
        if children.count(children[0]) == len(children):
            return children[0]
        if (axis, children) not in self._nodes:
            if len(self._nodes) + len(self._memo) > MAX_STEPS:
                raise TooComplex
            self._nodes[axis, children] = Diagram(self, axis, children)
        return self._nodes[axis, children]

    def having(self, axis: int, choice: int) -> Diagram:
        return self.node(
            axis, tuple(self.universe if i == choice else self.empty for i in range(self.sizes[axis]))
        )

    def if_then_else(self, test: Diagram, inside: Diagram, outside: Diagram) -> Diagram:
        """`(test & inside) | (~test & outside)`, from which all set operations are made."""
        if test is self.universe or inside is outside:
            return inside
        if test is self.empty:
            return outside
        if inside is self.universe and outside is self.empty:
            return test
        if (key := (test, inside, outside)) not in self._memo:
            if len(self._memo) > MAX_STEPS or self._children > _MAX_CHILDREN:
                raise TooComplex
            axis, children = min(test.axis, inside.axis, outside.axis), []
            self._children += self.sizes[axis]
            for i in range(self.sizes[axis]):
                children.append(
                    self.if_then_else(test.child(axis, i), inside.child(axis, i), outside.child(axis, i))
                )
            self._memo[key] = self.node(axis, tuple(children))
        return self._memo[key]
