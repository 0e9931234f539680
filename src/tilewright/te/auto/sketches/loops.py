"""One stage of a trace that is being written, with the names of its loops."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.te.auto.trace import LOOPS, Name, Recorder, StageOf, Thread
from tilewright.te.tensor.expr import IterVar
from tilewright.te.tensor.operations import ComputeOp


class Loops:
    """`spatial` and `reduce` are the loops that the stage had at first."""

    def __init__(
        self,
        recorder: Recorder,
        tensor: Name,
        spatial: Sequence[str],
        reduce: Sequence[str] = (),
        outputs: int = 1,
    ) -> None:
        self._recorder, self.tensor, self._outputs = recorder, tensor, outputs
        self._list_loops(spatial, reduce)

    @classmethod
    def of(cls, recorder: Recorder, tensor: Name, op: ComputeOp) -> "Loops":
        spatial, reduce = ([axis.name for axis in axes] for axes in (op.axis, op.reduce_axis))
        return cls(recorder, tensor, spatial, reduce, op.num_outputs)

    def _list_loops(self, spatial: Sequence[str], reduce: Sequence[str]) -> None:
        self._hints = list(spatial), list(reduce)
        names = self.call(LOOPS, results=[*spatial, *reduce])
        self.spatial, self.reduce = names[: len(spatial)], names[len(spatial) :]

    def call(self, primitive: str, *args: Any, **options: Any) -> list[Name]:
        return self._recorder.call(self.tensor, primitive, *args, **options)

    def each(self, primitive: str, loops: Iterable[Name | None]) -> None:
        for loop in filter(None, loops):
            self.call(primitive, loop)

    def split(self, loop: Name, factor: int, names: tuple[str, str] = ("outer", "inner")) -> list[Name]:
        stem = loop.split("_")[0]
        return self.call("split", loop, factor=factor, results=[f"{stem}_{name}" for name in names])

    def tile(self, loop: Name, outermost: str, **sizes: int) -> list[Name | None]:
        """The outermost loop, and one of each size. A loop of one iteration is left out, as None."""
        parts: dict[str, Name | None] = dict.fromkeys([outermost, *sizes])
        role, kept = outermost, [name for name, size in sizes.items() if size > 1]
        for position, inner in enumerate(kept):
            rest = math.prod(sizes[name] for name in kept[position:])
            parts[role], loop = self.split(loop, rest, (role, inner if inner == kept[-1] else "rest"))
            role = inner
        return list((parts | {role: loop}).values())

    def fuse(self, loops: Iterable[Name | None], name: str) -> Name:
        given = list(filter(None, loops))
        return given[0] if len(given) == 1 else self.call("fuse", *given, results=[name])[0]

    def reorder(self, *loops: Name | None) -> None:
        if len(given := list(filter(None, loops))) > 1:
            self.call("reorder", *given)

    def bind(self, loop: Name | None, thread: str) -> None:
        if loop:
            self.call("bind", loop, Thread(thread))

    def compute_at(self, parent: "Loops", loop: Name) -> None:
        self.call("compute_at", StageOf(parent.tensor), loop)

    def _added(self, suffix: str, primitive: str, *args: Any, **options: Any) -> Name:
        wishes = [f"{self.tensor}_{suffix}"] * self._outputs
        return self._recorder.call(None, primitive, self.tensor, *args, results=wishes, **options)[0]

    def cache_write(self, order: Sequence[int] | None = None) -> "Loops":
        """The new stage has its dimensions in that order. This one is left with its spatial loops."""
        spatial, reduce = self._hints
        order = range(len(spatial)) if order is None else order
        if list(order) != sorted(order):
            self.reorder(*(self.spatial[position] for position in order))
        made = self._added("local", "cache_write", "local")
        self._list_loops(spatial, ())
        return Loops(self._recorder, made, [spatial[position] for position in order], reduce, self._outputs)

    def rfactor(self, loop: Name, position: int, reduce: Sequence[str] | None = None) -> "Loops":
        """The stage of partial results. `reduce` has its reduce loops, if they are not as many as here."""
        spatial, own = self._hints
        made = self._added("parts", "rfactor", loop, factor_axis=position)
        self._list_loops(spatial, ["part"])
        axes = [*spatial[:position], "part", *spatial[position:]]
        return Loops(self._recorder, made, axes, own if reduce is None else reduce, self._outputs)

    def cache_read(
        self, tensor: Name, rank: int, scope: str, *others: "Loops", order: Any = None, indexed_by: Any = None
    ) -> "Loops":
        """A copy for this stage and the others to read."""
        readers = tuple(each.tensor for each in (self, *others))
        options = {"order": order, "indexed_by": indexed_by, "results": [f"{tensor}_{scope}"]}
        [made] = self._recorder.call(None, "cache_read", tensor, scope, readers, **options)
        return Loops(self._recorder, made, [f"d{position}" for position in order or range(rank)])


def position_of(axis: IterVar, axes: Sequence[IterVar]) -> int:
    return next(position for position, each in enumerate(axes) if each is axis)
