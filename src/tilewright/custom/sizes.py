"""Kernels that were tuned for several sizes, as one operator that gives each call to the nearest."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from numbers import Integral
from typing import Any, NoReturn, Self, TypeVar

from tilewright.core.errors import InputError
from tilewright.custom.python.operator import TunedFunction
from tilewright.operators import saving
from tilewright.operators.operator import Operator
from tilewright.operators.sequence import CallSequence

T = TypeVar("T")
Sizes = tuple[tuple[int, ...], ...]
"""For each argument of a call: an array's shape, an integer alone, or nothing."""

MAX_SIZES = 256
_CALLS_KEPT = 1024


def sizes_of(args: Sequence[Any]) -> Sizes:
    return tuple(
        (int(each),) if isinstance(each, Integral) else tuple(getattr(each, "shape", ())) for each in args
    )


def _distance(one: Sizes, other: Sizes) -> float:
    """By ratios, so that 1,000 is nearer to 4,000 than to 100. Shapes of two ranks compare by product."""
    total = 0.0
    for ours, theirs in zip(one, other, strict=False):
        pairs = (
            zip(ours, theirs, strict=True)
            if len(ours) == len(theirs)
            else [(math.prod(ours), math.prod(theirs))]
        )
        total += sum(abs(math.log((1 + abs(a)) / (1 + abs(b)))) for a, b in pairs)
    return total


class KernelBySize(Operator):
    """A kernel that refuses a call, as for a constraint or a fixed grid, leaves it to the next nearest."""

    _noun = "the kernel"

    def __init__(self, kernels: Sequence[Operator], sizes: Sequence[Sizes]) -> None:
        """`sizes` are those of the arguments that each was tuned on."""
        super().__init__(kernels[0]._signature, None)
        self.kernels, self._sizes = tuple(kernels), list(sizes)
        self._orders: dict[Sizes, list[Operator]] = {}

    def _nearest(self, args: tuple[Any, ...], named: Mapping[str, Any], use: Callable[[Operator], T]) -> T:
        if named and isinstance(first := self.kernels[0], TunedFunction):
            args = first.by_position(args, named)
        elif named:
            args = self._signature.in_order(self._noun, args, named)
        if (order := self._orders.get(sizes := sizes_of(args))) is None:
            pairs = sorted(
                zip(self._sizes, self.kernels, strict=True), key=lambda pair: _distance(sizes, pair[0])
            )
            order = [kernel for _, kernel in pairs]
            if len(self._orders) >= _CALLS_KEPT:
                self._orders.clear()
            self._orders[sizes] = order
        refusals = []
        for kernel in order:
            try:
                answer = use(kernel)
            except InputError as refusal:
                refusals.append(refusal)
                continue
            if refusals:
                self._orders[sizes] = [kernel, *(each for each in order if each is not kernel)]
            return answer
        raise refusals[0]

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self._nearest(args, named, lambda kernel: kernel(*args, **named))

    def bind(self, *args: Any, **named: Any) -> CallSequence:
        return self._nearest(args, named, lambda kernel: kernel.bind(*args, **named))

    def kernel_for(self, *args: Any) -> Operator:
        """The one that a call with these arguments runs."""
        return self.bind(*args).plans[0]  # type: ignore[no-any-return]

    def export(self, folder: str | os.PathLike[str], name: str = "kernel", *, args: Any = None) -> None:
        """An export serves one shape of call, so `args` choose the kernel."""
        if not isinstance(args, list | tuple):
            raise InputError("the kernel was tuned for several sizes; pass args=[...] of the one to export")
        self.kernel_for(*args).export(folder, name, args=args)

    @property
    def device(self) -> str:
        return self.kernels[0].device

    @property
    def source(self) -> str:
        return "\n".join(dict.fromkeys(kernel.source for kernel in self.kernels))

    def __repr__(self) -> str:
        return f"KernelBySize({', '.join(map(repr, self.kernels))})"

    def _repr_html_(self) -> str:
        return "".join(kernel._repr_html_() for kernel in self.kernels)

    def _build(self, key: Any) -> NoReturn:
        raise AssertionError("its kernels have the programs")

    def _saved(self) -> saving.Saved:
        """Neither a source kernel nor a schedule has arrays."""
        parts = [kernel._saved() for kernel in self.kernels]
        kernels = [{"family": each.family, "format": each.version, "facts": each.facts} for each in parts]
        return saving.Saved("sizes", {"kernels": kernels, "sizes": self._sizes}, {})

    def __copy__(self) -> Self:
        return type(self)(list(map(copy, self.kernels)), self._sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (self.kernels, self._sizes)


def unpickle(kernels: Sequence[Operator], sizes: Sequence[Sizes]) -> KernelBySize:
    """Users' pickles name this function, so it must keep its name, its module and its parameters."""
    return KernelBySize(kernels, sizes)


def restore(saved: saving.Saved, device: Any, threads: int | None, limits: bool) -> KernelBySize:
    with saved.parsing():
        parts = [
            saving.Saved(each["family"], dict(each["facts"]), {}, saved.path, int(each["format"]))
            for each in saved.facts["kernels"]
        ]
        sizes = [tuple(tuple(map(int, each)) for each in call) for call in saved.facts["sizes"]]
        if not 0 < len(parts) == len(sizes) <= MAX_SIZES:
            raise ValueError("its kernels and its sizes do not agree")
        if any(each.family not in ("kernel", "library") for each in parts):
            raise ValueError("it holds something other than kernels")
    return KernelBySize([each.restore(device, threads, limits) for each in parts], sizes)
