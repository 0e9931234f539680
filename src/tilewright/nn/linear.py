"""Linear layers whose weights stay as they are."""

from typing import Any

import torch

from tilewright.core.errors import InputError
from tilewright.nn.linear_kernels import DTYPES, LinearKernels, kernels_for
from tilewright.operators.pytorch import step

_PLAIN = torch.Tensor, torch.nn.Parameter


@step
def linear(kernels: LinearKernels, x: Any, b: Any, *rest: Any) -> None:
    *extras, out = rest
    kernels(x, b, *extras, out=out.view(-1, out.shape[-1]))


def as_step(kernels: LinearKernels, x: Any, b: Any, *extras: Any) -> Any:
    """The product as a step of PyTorch's graphs."""
    out = x.new_empty((*x.shape[:-1], kernels.shape.n))
    linear(kernels.key, [each.detach() for each in (x, b, *extras)], [out])
    return out


def gradients(gradient: Any, x: Any, b: Any, bias: Any, wanted: tuple[bool, ...]) -> tuple[Any, ...]:
    """Of x, b and the bias, in `x @ b + bias`. These are PyTorch's products, and have derivatives too."""
    rows = gradient.reshape(-1, gradient.shape[-1])
    return (
        gradient @ b.T if wanted[0] else None,
        (rows.T @ x.reshape(-1, x.shape[-1])).T if wanted[1] else None,
        rows.sum(0, dtype=torch.float32).to(bias.dtype) if wanted[2] else None,
    )


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, b: Any, bias: Any, kernels: LinearKernels) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, b, bias)
        return as_step(kernels, x, b, *([] if bias is None else [bias]))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        x, b, bias = ctx.saved_tensors
        return *gradients(gradient, x, b, bias, ctx.needs_input_grad), None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_recording() -> bool:
    """Whether the graph must run without us. In PyTorch 2.11, any traced code is told that it is exported."""
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())


def is_plain(x: Any) -> bool:
    return type(x) in _PLAIN


def has_kernels(x: Any, b: Any) -> bool:
    """Whether our kernels can take the call. Any other is PyTorch's, as under `torch.func`."""
    return (
        type(x) in _PLAIN
        and type(b) in _PLAIN
        and x.dtype in DTYPES
        and (x.is_cpu or x.is_cuda)
        and x.layout == torch.strided
        and not x.is_nested
        and x.numel() > 0
        and b.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not is_recording()
    )


def autocast_dtype(x: Any) -> Any:
    """None if autocast does not apply."""
    if not torch._C._is_any_autocast_enabled() or x.dtype not in DTYPES or not (x.is_cpu or x.is_cuda):
        return None
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def check_features(x: Any, count: int) -> None:
    if x.ndim == 0 or x.shape[-1] != count:
        raise InputError(f"x has shape {tuple(x.shape)}, and the layer needs a last axis of {count:,}")


class _DenseLayer(torch.nn.Module):  # type: ignore[misc]
    _kernels: LinearKernels | None = None

    def _follow(self, weight: Any, bias: Any) -> LinearKernels:
        """`weight` is of shape (n, k), and lies in either order."""
        layout = "column" if weight.stride(1) == 1 else "row"
        self._kernels = kernels_for(
            weight.shape[0], weight.shape[1], layout, () if bias is None else ("bias",)
        )
        return self._kernels

    def _product(self, x: Any, b: Any, bias: Any) -> Any:
        if not has_kernels(x, b) or b.dtype not in DTYPES:
            return torch.nn.functional.linear(x, b.T, bias)
        if (dtype := autocast_dtype(x)) is not None:
            x, b = x.to(dtype), b.to(dtype)
        if x.dtype != b.dtype:
            raise InputError(f"x is {x.dtype}, and the layer is {b.dtype}; convert one with to()")
        (k, n), kernels = b.shape, self._kernels
        check_features(x, k)
        is_compiled = torch.compiler.is_compiling()
        if kernels is None or kernels.shape[:2] != (n, k) or bool(kernels.shape.extras) == (bias is None):
            # The parameters have been replaced, as when a vocabulary grows.
            if is_compiled:
                return torch.nn.functional.linear(x, b.T, bias)
            kernels = self._follow(b.T, bias)
        extras = () if bias is None else (bias,)
        if torch.is_grad_enabled() and any(each.requires_grad for each in (x, b, *extras)):
            return _Product.apply(x, b, bias, kernels)
        if is_compiled:
            return as_step(kernels, x, b, *extras)
        return kernels(x, b, *extras)


class Linear(_DenseLayer, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` on Tilewright's kernels, with the same arguments, parameters and checkpoints.

    Args:
        in_features, out_features: The length of the last axis of the input, and of the output.
        bias: Whether to add a learned vector.
        device, dtype: Those of the parameters.

    Example:
        layer = tw.nn.Linear(768, 3072)
        y = layer(torch.randn(4, 100, 768))
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._follow(self.weight, self.bias)

    @classmethod
    def sharing(cls, weight: Any, bias: Any) -> "Linear":
        """Over another layer's very parameters."""
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, "meta")
        layer.weight, layer.bias = weight, bias
        layer._follow(weight, bias)
        return layer

    def forward(self, input: Any) -> Any:
        return self._product(input, self.weight.T, self.bias)


class Conv1D(_DenseLayer):
    """What `convert` makes of Transformers' layer of that name, whose weight is of shape (in, out)."""

    def __init__(self, weight: Any, bias: Any) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.nx, self.nf = weight.shape
        self._follow(weight.T, bias)

    def forward(self, x: Any) -> Any:
        return self._product(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}"
