"""The sliding window that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import te
from tilewright.compat.tvm.topi.arguments import per_axis
from tilewright.compat.tvm.topi.indexing import replaced
from tilewright.compat.tvm.topi.nn.shaping import pad
from tilewright.compat.tvm.topi.nn.utils import get_pad_tuple_generic
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import known
from tilewright.te.tensor.expr import expr_of


@dataclass(frozen=True, eq=False)
class Slide:
    """A window's movement along one axis of the data."""

    axis: int
    extent: Any
    size: Any
    stride: int
    dilation: int
    before: Any
    after: Any
    overhang: int
    """How far the last window may pass the padding."""

    @property
    def positions(self) -> Any:
        slack = self.before + self.extent + self.after + self.overhang - (self.size - 1) * self.dilation - 1
        return slack // self.stride + 1

    def taps_within(self, position: Any, start: Any, end: Any) -> Any:
        """How many of a window's elements lie from `start` to below `end` of the padded axis."""
        first, last = (te.ceildiv(bound - position * self.stride, self.dilation) for bound in (start, end))
        return te.max(te.min(last, self.size) - te.max(first, 0), 0)


class Window:
    def __init__(
        self,
        who: str,
        data: Any,
        axes: Sequence[int],
        sizes: Sequence[Any],
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: bool = False,
    ) -> None:
        strides = per_axis(stride, len(axes), f"the stride of {who}")
        dilations = per_axis(dilation, len(axes), f"the dilation of {who}")
        spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=True)]
        extents, overhangs = [data.shape[axis] for axis in axes], [s - 1 if ceil_mode else 0 for s in strides]
        columns = axes, extents, sizes, strides, dilations, *get_pad_tuple_generic(padding, spans), overhangs
        self.data, self.axes, self.slides = data, axes, [Slide(*row) for row in zip(*columns, strict=True)]
        if any((count := known(slide.positions)) is not None and count < 1 for slide in self.slides):
            raise InputError(
                f"the window of {who} spans {spans}, which does not fit in {extents} when padded"
            )

    @property
    def shape(self) -> list[Any]:
        """The data's, with the number of positions on each axis of the window."""
        return replaced(self.data.shape, self.axes, [slide.positions for slide in self.slides])

    def padded(self, name: str, value: Any = 0) -> Any:
        """The data itself, if there is no padding."""
        zeros = [0] * self.data.ndim
        before = replaced(zeros, self.axes, [slide.before for slide in self.slides])
        after = replaced(zeros, self.axes, [slide.after + slide.overhang for slide in self.slides])
        needed = any(known(side) != 0 for side in before + after)
        return pad(self.data, before, after, value, name) if needed else self.data

    def loops(self, names: Sequence[str]) -> list[Any]:
        return [
            te.reduce_axis((0, slide.size), name) for slide, name in zip(self.slides, names, strict=False)
        ]

    def indices(self, at: Sequence[Any], loops: Sequence[Any]) -> list[Any]:
        """Where the padded data is read, for the element of the result at `at`."""
        pairs = zip(self.slides, loops, strict=True)
        return replaced(
            at, self.axes, [_times(at[s.axis], s.stride) + _times(k, s.dilation) for s, k in pairs]
        )


def _times(index: Any, factor: int) -> Any:
    return expr_of(index) if factor == 1 else index * factor
