"""Distinct names for variables and buffers, however their users named them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.ir.expr import Buffer, Var


class Names:
    """A name is given at first use, and is free again when the block that gave it ends."""

    def __init__(self, spell: Callable[[str], str]) -> None:
        self._spell = spell
        self._given: dict[Var | Buffer, str] = {}
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}

    def __getitem__(self, thing: Var | Buffer) -> str:
        if thing not in self._given:
            name = first = self._spell(thing.name)
            while name in self._taken:
                self._next[first] = self._next.get(first, 0) + 1
                name = f"{first.rstrip('_')}_{self._next[first]}{'_' if first.endswith('_') else ''}"
            self.fix(thing, name)
        return self._given[thing]

    def fix(self, thing: Var | Buffer, name: str) -> None:
        self._given[thing] = name
        self._taken.add(name)

    @contextmanager
    def block(self) -> Iterator[None]:
        before, counts = len(self._given), dict(self._next)
        yield
        while len(self._given) > before:
            self._taken.discard(self._given.popitem()[1])
        self._next = counts
