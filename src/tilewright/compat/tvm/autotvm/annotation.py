"""The knob of `define_annotate`: what each of some loops is marked as, or where caches are computed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import InputError, ScheduleError
from tilewright.te.schedule.stage import thread_axis

# Each level takes up to three loops, one a dimension.
_GPU_LEVELS = {
    "bind_gpu": ("blockIdx.{}", "threadIdx.{}"),
    "bind_gpu_virtual": ("blockIdx.{}", "vthread", "threadIdx.{}"),
}
_MARKS = {"try": "none", "none": "none", "unroll": "unroll", "vec": "vec"}


@dataclass(frozen=True)
class AnnotateEntity:
    anns: Sequence[Any]
    """A word for each loop; or, for `locate_cache`, the position of a loop for each cache."""
    tag = "an"

    @property
    def value(self) -> Any:
        return self.anns

    def apply(
        self,
        sch: Any,
        op: Any,
        axes: Sequence[Any],
        axis_lens: Sequence[int] | None = None,
        max_unroll: int | None = None,
        vec_size: Sequence[int] | None = None,
        cfg: Any = None,
        source: Sequence[Sequence[Any]] | None = None,
    ) -> list[Any]:
        stage, loops = sch[op], list(axes)
        if source is not None:
            for tensors, position in zip(source, self.anns, strict=False):
                for tensor in tensors:
                    sch[tensor].compute_at(stage, loops[position])
            return loops
        if len(loops) != len(self.anns):
            raise InputError(f"the annotation {self} is for {len(self.anns)} axes, not {len(loops)}")
        if (max_unroll or vec_size) and len(axis_lens or ()) != len(loops):
            raise InputError("max_unroll and vec_size need axis_lens, with the length of each axis")
        for position, word in enumerate(self.anns):
            loop, length = loops[position], axis_lens[position] if axis_lens else 0
            match word:
                case "unroll" if max_unroll and length > max_unroll:
                    raise ScheduleError(f"a loop of {length} is too long to unroll: the most is {max_unroll}")
                case "vec" if vec_size and length not in vec_size:
                    raise ScheduleError(f"a loop of {length} is not one of the vector sizes {vec_size}")
                case "unroll":
                    stage.unroll(loop)
                case "vec":
                    stage.vectorize(loop)
                case "fuse":
                    loops[position + 1] = stage.fuse(loop, loops[position + 1])
                case _ if word != "none":
                    stage.bind(loop, thread_axis(word))
        return loops

    def __repr__(self) -> str:
        return repr(list(self.anns))


def annotations(count: int, policy: str, anchors: int | None) -> list[list[Any]]:
    """The choices for `count` loops, in AutoTVM's order."""
    if levels := _GPU_LEVELS.get(policy):
        if count < len(levels):
            raise InputError(f"the policy {policy} needs at least {len(levels)} axes, and was given {count}")
        dimensions = "zyx"[-min(count // len(levels), 3) :]
        bound = [level.format(dimension) for level in levels for dimension in dimensions]
        return [["fuse"] * (count - len(bound)) + bound]
    if policy == "locate_cache":
        if not isinstance(anchors, int) or anchors < 0:
            raise InputError("the policy locate_cache needs num_anchor, the number of caches to place")
        return list(map(list, itertools.combinations(range(count), anchors)))
    words = str(policy).split("_")
    if not _MARKS.keys() >= set(words):
        raise InputError(
            f"unknown annotation policy {policy!r}; use try_unroll, try_vec, try_unroll_vec, unroll, vec, "
            "bind_gpu, bind_gpu_virtual or locate_cache"
        )
    choices = itertools.product([_MARKS[word] for word in words], repeat=count)
    return [list(choice) for choice in choices if choice.count("vec") <= 1]
