"""Caches what the engines' time models work out for a problem, which takes them a tenth of a second."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.gemm.engines.case import Case, Tile, Variant
from tilewright.runtime.cache import remembered
from tilewright.runtime.device import DeviceInfo
from tilewright.tuning.versions import code_digest

PruneReasons = dict[Case, str | None]
"""Cases, each with the reason to prune it."""


def remembered_for(device: DeviceInfo, question: Sequence[object], answer: Callable[[], Any]) -> Any:
    """A JSON value that holds for this code and this model of device. `question` is keyed by its repr."""
    return remembered([repr(question), repr(replace(device, name="")), code_digest("gemm", "core")], answer)


def remembered_space(
    device: DeviceInfo, question: object, variants: Sequence[Variant], generate: Callable[[], PruneReasons]
) -> PruneReasons:
    """What `generate` gives, whose cases are all of those variants."""

    def rows() -> list[object]:
        return [
            (
                variants.index(case.variant),
                case.l1,
                case.l0_k,
                case.swizzle,
                case.engine,
                case.options,
                reason,
            )
            for case, reason in generate().items()
        ]

    return {
        Case(variants[variant], Tile(*l1), l0_k, tuple(swizzle), engine, tuple(map(tuple, options))): reason
        for variant, l1, l0_k, swizzle, engine, options, reason in remembered_for(
            device, ["space", question, variants], rows
        )
    }
