"""How each kind of product is called."""

from collections.abc import Sequence
from typing import Any

from tilewright.core.errors import InputError
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.lists import ListedOperator
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import Form


class PlainOperator(GemmOperator):
    _differentiable = "a", "b"

    def __call__(self, a: Any, b: Any, out: Any = None) -> Any:
        """Returns `a @ b`."""
        return self._product(a, b, out)


class GeluOperator(GemmOperator):
    _vector_names = ("bias",)
    _differentiable = "a", "b", "bias"

    def __call__(self, a: Any, b: Any, bias: Any = None, out: Any = None) -> Any:
        """Returns `gelu(a @ b + bias)`, in the tanh form."""
        return self._product(a, b, out, bias)


class ScaledOperator(GemmOperator):
    _vector_names = "scale", "per_token_scale"

    def __call__(
        self, a: Any, b: Any, scale: Any = None, per_token_scale: Any = None, out: Any = None
    ) -> Any:
        """Returns `(a @ b) * scale * per_token_scale[:, None]`, where the product is exact for any k."""
        return self._product(a, b, out, scale, per_token_scale)


class SlicedOperator(GemmOperator):
    _vector_names = ("group_ends",)
    _differentiable = ("a",)

    def __call__(self, a: Any, b: Any, group_ends: Any, out: Any = None) -> Any:
        """Returns the rows of `a` up to `group_ends[i]` times `b[i]`, and zeros for any past the last end."""
        if group_ends is None:
            raise InputError("group_ends is None; give the row at which each group ends")
        return self._product(a, b, out, group_ends)


_OPERATORS: dict[Form, type[GemmOperator]] = {
    Form.PLAIN: PlainOperator,
    Form.GELU: GeluOperator,
    Form.SCALED: ScaledOperator,
    Form.SLICED: SlicedOperator,
    Form.LISTED: ListedOperator,
}


def operator_of(buckets: Sequence[Bucket], least: int | None) -> GemmOperator:
    return _OPERATORS[buckets[-1].problem.form](buckets, least)
