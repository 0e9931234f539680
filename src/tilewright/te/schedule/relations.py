"""How a stage's loops derive from its axes, and the arithmetic from one to the other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.expr import ONE, ZERO, Expr, affine, binary, ceil_div
from tilewright.ir.simplify import Simplifier
from tilewright.te.tensor.expr import IterVar


@dataclass(frozen=True, eq=False)
class Split:
    parent: IterVar
    outer: IterVar
    inner: IterVar
    count: Expr
    by_parts: bool
    """Whether `count` is the outer extent, and not the inner."""

    @property
    def ends(self) -> tuple[tuple[IterVar, ...], tuple[IterVar, ...]]:
        return (self.parent,), (self.outer, self.inner)


@dataclass(frozen=True, eq=False)
class Fuse:
    """With no parts, it makes a loop of one iteration."""

    parts: tuple[IterVar, ...]
    fused: IterVar

    @property
    def ends(self) -> tuple[tuple[IterVar, ...], tuple[IterVar, ...]]:
        return self.parts, (self.fused,)


Relation = Split | Fuse
ByAxis = dict[IterVar, Expr]


def ancestors(relations: Sequence[Relation], axes: Iterable[IterVar]) -> set[IterVar]:
    found = set(axes)
    for relation in reversed(relations):
        before, after = relation.ends
        if found.intersection(after):
            found.update(before)
    return found


def family(relations: Sequence[Relation], axis: IterVar) -> set[IterVar]:
    """Every axis that a chain of splits and fuses ties to this one."""
    found, before = {axis}, 0
    while before < len(found):
        before = len(found)
        for relation in relations:
            if found.intersection(members := relation.ends[0] + relation.ends[1]):
                found.update(members)
    return found


def keeps_order(
    relations: Sequence[Relation], roots: Sequence[IterVar], loops: Sequence[IterVar], extents: ByAxis
) -> bool:
    """Whether these nested loops visit the points of `roots` in the order in which those would as loops."""
    order = list(roots)
    for relation in relations:
        before, after = relation.ends
        if not before or before[0] not in order:
            continue
        moving = [axis for axis in before if extents[axis] is not ONE] or [before[0]]
        first = order.index(moving[0])
        following = [axis for axis in order[first:] if axis in moving or extents[axis] is not ONE]
        if following[: len(moving)] != moving:
            return False
        order[first:first] = after
        order = [axis for axis in order if axis not in before]
    return [a for a in order if extents[a] is not ONE] == [a for a in loops if extents[a] is not ONE]


def extents_of(
    relations: Sequence[Relation],
    roots: Mapping[IterVar, Expr],
    exact: Collection[IterVar],
    simplify: Simplifier,
) -> ByAxis:
    """The extent of each axis that derives from `roots`.

    A factor larger than what it splits is cut down to that, unless the axis it makes is one of `exact`.
    """
    extents = dict(roots)
    for relation in relations:
        match relation:
            case Split(parent, outer, inner, count, by_parts) if parent in extents:
                counted, other = (outer, inner) if by_parts else (inner, outer)
                whole = extents[parent]
                shorter = simplify.proves("<", 0, whole) and simplify.proves("<", whole, count)
                extents[counted] = whole if shorter and counted not in exact else count
                extents[other] = simplify(ceil_div(whole, count))
            case Fuse(parts, fused) if all(part in extents for part in parts):
                extents[fused] = ONE
                for part in parts:
                    extents[fused] = simplify(binary("*", extents[fused], extents[part]))
    return extents


def roots_from_leaves(
    relations: Sequence[Relation], extents: ByAxis, leaves: Mapping[IterVar, Expr]
) -> tuple[ByAxis, list[Expr]]:
    """Each axis's value, counted from 0, and the conditions under which those are within their extents."""
    values = dict(leaves)
    guards: list[Expr] = []
    for relation in reversed(relations):
        match relation:
            case Split(parent, outer, inner) if outer in values:
                values[parent] = affine(values[outer], extents[inner], values[inner])
                guards.append(binary("<", values[parent], extents[parent]))
            case Fuse(parts, fused) if fused in values:
                rest = values[fused]
                for part in reversed(parts):
                    values[part] = rest if part is parts[0] else binary("%", rest, extents[part])
                    rest = binary("//", rest, extents[part])
    return values, guards


def leaves_from_roots(
    relations: Sequence[Relation], extents: ByAxis, roots: Mapping[IterVar, Expr]
) -> ByAxis:
    values = dict(roots)
    for relation in relations:
        match relation:
            case Split(parent, outer, inner) if parent in values:
                values[outer] = binary("//", values[parent], extents[inner])
                values[inner] = binary("%", values[parent], extents[inner])
            case Fuse(parts, fused) if all(part in values for part in parts):
                values[fused] = ZERO
                for part in parts:
                    values[fused] = affine(values[fused], extents[part], values[part])
    return values
