"""The `cfg` of a template: it collects the knobs that are defined, and gives each its value."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.compat.tvm.autotvm.annotation import AnnotateEntity, annotations
from tilewright.core.errors import InputError, ScheduleError, UnsupportedError
from tilewright.te.schedule.knobs import Order, Split, orders, splits

MAX_PRINTED = 6


@dataclass(frozen=True)
class Knob:
    val: Any
    tag = "ot"

    @property
    def value(self) -> Any:
        return self.val

    def __repr__(self) -> str:
        return repr(self.val)


@dataclass(frozen=True)
class SplitEntity:
    size: Sequence[int]
    """The first is -1, and stands for the rest of the axis."""
    tag = "sp"

    @property
    def value(self) -> Any:
        return self.size

    def apply(self, sch: Any, op: Any, axis: Any) -> list[Any]:
        return Split(self.size).apply(sch[op], axis)

    def __repr__(self) -> str:
        return repr(list(self.size))


@dataclass(frozen=True)
class ReorderEntity:
    perm: Sequence[int]
    tag = "re"

    @property
    def value(self) -> Any:
        return self.perm

    def apply(self, sch: Any, op: Any, axes: Sequence[Any]) -> list[Any]:
        return Order(self.perm).apply(sch[op], axes)

    def __repr__(self) -> str:
        return repr(list(self.perm))


Entity = Knob | SplitEntity | ReorderEntity | AnnotateEntity
ENTITIES = {kind.tag: kind for kind in (Knob, SplitEntity, ReorderEntity, AnnotateEntity)}


@dataclass(frozen=True, eq=False)
class Axis:
    """One that a knob speaks of, which need not exist in the schedule."""

    length: int | None


class Config:
    """With no `chosen`, each knob has its first value."""

    def __init__(self, chosen: Mapping[str, Entity] | None = None) -> None:
        self.is_fallback = chosen is None
        self.chosen = dict(chosen or {})
        self.space_map: dict[str, list[Entity]] = {}
        self.flop = 0.0

    def __getitem__(self, name: str) -> Entity:
        if name not in self.chosen:
            raise InputError(f"the knob {name!r} is not defined; this template has {list(self.chosen)}")
        return self.chosen[name]

    def __setitem__(self, name: str, entity: Entity) -> None:
        self.chosen[name] = entity

    def __contains__(self, name: str) -> bool:
        return name in self.chosen

    def __repr__(self) -> str:
        return str(list(self.chosen.items()))

    def _define(self, name: str, entities: Callable[[], Sequence[Entity]]) -> None:
        if self.is_fallback or name not in self.chosen:
            self.space_map[name] = list(entities())
            if not self.space_map[name]:
                raise InputError(f"the knob {name!r} has no values")
            self.chosen[name] = self.space_map[name][0]

    def define_knob(self, name: str, candidate: Sequence[Any]) -> None:
        self._define(name, lambda: list(map(Knob, candidate)))

    def define_split(
        self,
        name: str,
        axis: Any,
        policy: str = "factors",
        num_outputs: int = 2,
        max_factor: int | None = None,
        filter: Callable[[SplitEntity], bool] | None = None,
        candidate: Sequence[Sequence[int]] = (),
        no_tail: bool = False,
    ) -> list[Axis]:
        def entities() -> list[SplitEntity]:
            sizes = candidate or _sizes(self.axis(axis).length, policy, num_outputs, max_factor, no_tail)
            return [each for each in map(SplitEntity, map(list, sizes)) if filter is None or filter(each)]

        self._define(name, entities)
        return [Axis(None) for _ in range(len(candidate[0]) if candidate else num_outputs)]

    def define_reorder(
        self,
        name: str,
        axes: Sequence[Any],
        policy: str,
        candidate: Sequence[Sequence[Any]] = (),
        **others: Any,
    ) -> Sequence[Any]:
        if policy not in ("identity", "all", "candidate"):
            raise UnsupportedError(f"the reorder policy {policy!r} is not supported; use all or candidate")
        places = {id(axis): place for place, axis in enumerate(axes)}
        if any(id(axis) not in places for each in candidate for axis in each):
            raise InputError(f"a candidate of {name!r} has an axis that is not among its axes")
        perms: Sequence[Sequence[int]] = [[places[id(axis)] for axis in each] for each in candidate]
        if policy != "candidate":
            perms = orders(len(axes)) if policy == "all" else [range(len(axes))]
        self._define(name, lambda: [ReorderEntity(list(perm)) for perm in perms])
        return axes

    def define_annotate(
        self, name: str, axes: Sequence[Any], policy: str, num_anchor: int | None = None
    ) -> list[Axis]:
        self._define(name, lambda: list(map(AnnotateEntity, annotations(len(axes), policy, num_anchor))))
        return [Axis(None) for _ in axes]

    @staticmethod
    def axis(var: Any) -> Axis:
        if isinstance(var, Axis):
            return var
        try:
            return Axis(int(var.dom.extent if getattr(var, "dom", None) else var))
        except (TypeError, InputError):
            return Axis(None)

    reduce_axis = axis

    def add_flop(self, flop: float) -> None:
        self.flop += float(flop)

    def raise_error(self, msg: str) -> None:
        raise ScheduleError(msg)


def _sizes(length: int | None, policy: str, parts: int, most: int | None, no_tail: bool) -> list[list[int]]:
    if policy not in ("factors", "power2", "verbose"):
        raise InputError(
            f"unknown split policy {policy!r}; use factors, power2, verbose, or candidate with some"
        )
    if length is None:
        raise InputError("define_split needs an axis whose extent is a known number; pass that number")
    if policy == "factors":
        return [[-1, *split[1:]] for split in splits(length, parts, most=most)]
    steps = {1 << power for power in range(length.bit_length())}
    steps |= {split[1] for split in splits(length)} if policy == "verbose" else set()
    allowed = sorted(step for step in steps if step <= (most or length))
    inner = (each[::-1] for each in itertools.product(allowed, repeat=parts - 1))
    return [
        [-1, *each]
        for each in inner
        if length % math.prod(each) == 0 or (not no_tail and math.prod(each) < length)
    ]


class ConfigSpace:
    def __init__(self, space_map: Mapping[str, Sequence[Entity]]) -> None:
        self.space_map = space_map
        self.range_length = math.prod(map(len, space_map.values()))

    def __len__(self) -> int:
        return self.range_length

    def get(self, index: int) -> Config:
        """The first knob changes fastest."""
        if not 0 <= index < self.range_length:
            raise InputError(f"the space has {self.range_length} configurations, and none numbered {index}")
        chosen = {}
        for name, entities in self.space_map.items():
            index, place = divmod(index, len(entities))
            chosen[name] = entities[place]
        return Config(chosen)

    def __repr__(self) -> str:
        lines = [
            f"  {place:2} {name}: {', '.join(map(repr, each[:MAX_PRINTED]))}"
            f"{', ...' if len(each) > MAX_PRINTED else ''} len={len(each)}"
            for place, (name, each) in enumerate(self.space_map.items())
        ]
        return "\n".join([f"ConfigSpace (len={self.range_length}, space_map=", *lines, ")"])
