"""A linear layer with quantized weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.nn.computed_weight import ComputedWeight
from tilewright.nn.linear import (
    as_step,
    autocast_dtype,
    check_features,
    gradients,
    has_kernels,
    is_plain,
    is_recording,
)
from tilewright.nn.linear_kernels import DTYPES, LinearKernels, kernels_for
from tilewright.nn.storage import Storage
from tilewright.operators.pytorch import step

_tied_layers: WeakSet["QuantizedLinear"] = WeakSet()


def _after_step(*arguments: Any) -> None:
    """A fused optimizer changes parameters without counting it."""
    for layer in list(_tied_layers):
        if layer.weight.grad is not None:
            layer._followed = None


register_optimizer_step_post_hook(_after_step)


@step
def dequantized(kernels: LinearKernels, codes: Any, scales: Any, out: Any, *state: int) -> None:
    out.copy_(Storage.from_state(torch.tensor(state, device="cpu")).dequantize(codes, scales, *out.shape))


def _weight_of(kernels: LinearKernels, storage: Storage, codes: Any, scales: Any) -> Any:
    """Of shape (out, in). Compiled code has it as one step."""
    n, k = kernels.shape[:2]
    if not torch.compiler.is_compiling() or is_recording():
        return storage.dequantize(codes, scales, n, k)
    out = codes.new_empty((n, k), dtype=storage.torch_dtype)
    dequantized(kernels.key, [codes, scales], [out], storage.state)
    return out


def _operands(codes: Any, scales: Any, bias: Any) -> tuple[Any, ...]:
    first = (codes,) if scales is None else (codes.T, scales)
    return first if bias is None else (*first, bias)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """`tied` is the weight that the codes stand for, of shape (in, out), or None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Any,
        tied: Any,
        bias: Any,
        codes: Any,
        scales: Any,
        kernels: LinearKernels,
        storage: Storage,
    ) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, bias, codes, scales)
        ctx.kernels, ctx.storage = kernels, storage
        return as_step(kernels, x, *_operands(codes, scales, bias))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (x, bias, *held), wanted = ctx.saved_tensors, ctx.needs_input_grad
        b = _weight_of(ctx.kernels, ctx.storage, *held).T.to(gradient.dtype) if wanted[0] else None
        return *gradients(gradient, x, b, bias, wanted), None, None, None, None


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """`x @ weight.T + bias`, with the weight rounded to 4 or 8 bits. Only the bias trains.

    Args:
        weight: Of shape `(out, in)`. The layer has its dtype and device.
        bias: A vector, or None.
        weights, group_size, zero_point: As for `convert`.

    Example:
        layer = tw.nn.QuantizedLinear(dense.weight, dense.bias, "int4")
        y = layer(x)
    """

    # No buffer's name starts with "weight", which Transformers would take for a weight to tie.
    codes: Any
    scales: Any

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        weights: str = "int4",
        *,
        group_size: int | None = None,
        zero_point: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(weight, torch.Tensor) or weight.ndim != 2 or not weight.numel():
            raise InputError("weight must be a tensor of shape (out, in), with at least one element")
        if bias is not None and (not isinstance(bias, torch.Tensor) or bias.shape != weight.shape[:1]):
            raise InputError(f"bias must be None, or a tensor of {len(weight):,} elements")
        n, k = weight.shape
        self._storage = storage = Storage.of(weights, group_size, zero_point, weight.dtype)
        codes, scales = storage.empty(n, k, "meta") if weight.is_meta else storage.quantize(weight)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("quantization", torch.tensor(storage.state, device=weight.device))
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach().clone())
        self.register_parameter("bias", bias)
        self._is_transposed = False
        """Whether its weight as floats is of shape (in, out)."""
        self._followed: Any = None
        self._set_shape(n, k)

    def _set_shape(self, n: int, k: int) -> None:
        extras = ("scale",) * (self.scales is not None) + ("bias",) * (self.bias is not None)
        self.out_features, self.in_features = n, k
        self._kernels = kernels_for(n, k, self._storage.operand, extras)

    def _turned(self, weight: Any) -> Any:
        """Between the shape (out, in) and that of the layer that this one replaced."""
        return weight.T if self._is_transposed else weight

    def _tie(self, weight: Any) -> None:
        """Keeps the parameter that the codes stand for, to follow its changes."""
        self._parameters["weight"], self._followed = weight, _mark_of(weight)
        _tied_layers.add(self)

    def _follow(self) -> None:
        tied = self._parameters.get("weight")
        if tied is None or tied.is_meta or self._followed == _mark_of(tied):
            return
        with torch.inference_mode(False):
            codes, scales = self._storage.quantize(weight := self._turned(tied))
        if weight.shape != self._kernels.shape[:2] or codes.device != self.codes.device:
            self.codes, self.scales = codes, scales
            self._set_shape(*weight.shape)
        else:
            # In place, since a CUDA graph may read the buffers.
            with torch.inference_mode():
                self.codes.copy_(codes)
                if scales is not None:
                    self.scales.copy_(scales)
        self._tie(tied)

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or name in self._parameters:
            return super().__getattr__(name)
        if torch.compiler.is_compiling():
            return self._turned(self.dequantize())
        shape = self._kernels.shape[:2][:: -1 if self._is_transposed else 1]
        return ComputedWeight(
            shape, self._storage.torch_dtype, self.codes.device, lambda: self._turned(self.dequantize())
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            if name == "bias":
                self._set_shape(*self._kernels.shape[:2])
        elif isinstance(value, torch.nn.Parameter) and value.ndim == 2:
            self._parameters["weight"], self._followed = value, None
            self._follow()
        else:
            raise InputError("a quantized layer's weight can be set only to a matrix that is a Parameter")

    def dequantize(self) -> Any:
        """The weight that it multiplies by, of shape (out, in)."""
        return _weight_of(self._kernels, self._storage, self.codes, self.scales)

    def forward(self, input: Any) -> Any:
        storage, result_dtype = self._storage, autocast_dtype(input) if is_plain(input) else None
        if result_dtype is None:
            return self._product(input)
        # Packed scales are in the layer's own type.
        return self._product(input.to(storage.torch_dtype if storage.group_size else result_dtype)).to(
            result_dtype
        )

    def _product(self, x: Any) -> Any:
        tied, bias, is_compiled = (
            self._parameters.get("weight"),
            self._parameters["bias"],
            torch.compiler.is_compiling(),
        )
        needs_gradient = torch.is_grad_enabled()
        if tied is not None and needs_gradient and self.training and tied.requires_grad:
            return torch.nn.functional.linear(x, self._turned(tied), bias)
        if tied is not None and not is_compiled:
            self._follow()
        codes, scales, kernels, storage = (
            self._buffers["codes"],
            self._buffers["scales"],
            self._kernels,
            self._storage,
        )
        if not has_kernels(x, codes):
            return torch.nn.functional.linear(
                x, self.dequantize().to(x.dtype), None if bias is None else bias.to(x.dtype)
            )
        check_features(x, kernels.shape.k)
        if storage.group_size and x.dtype != storage.torch_dtype:
            raise InputError(f"x is {x.dtype}, and the layer is {storage.torch_dtype}; convert one with to()")
        if needs_gradient and any(each is not None and each.requires_grad for each in (x, tied, bias)):
            return _Product.apply(
                x, None if tied is None else self._turned(tied).T, bias, codes, scales, kernels, storage
            )
        operands = _operands(codes, scales, bias)
        return as_step(kernels, x, *operands) if is_compiled else kernels(x, *operands)

    def train(self, mode: bool = True) -> Self:
        """Compiled code cannot see that a tied weight has changed, so this looks too."""
        self._follow()
        return super().train(mode)  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """The buffers move, and keep their types."""
        probe = fn(torch.empty(0, dtype=self._storage.torch_dtype, device=self.codes.device))
        if probe.dtype not in DTYPES:
            raise InputError(f"a quantized layer must be in float16, bfloat16 or float32, not {probe.dtype}")
        held = dict(self._buffers)
        self._buffers.update(dict.fromkeys(held))
        super()._apply(fn, recurse)
        for name, buffer in held.items():
            moved = None if buffer is None else fn(buffer)
            self._buffers[name] = (
                moved if moved is None or moved.dtype == buffer.dtype else buffer.to(probe.device)
            )
        if probe.dtype != self._storage.torch_dtype:
            self._storage, self.codes = self._storage.in_dtype(dtype_of(probe.dtype).short_name, self.codes)
            self.quantization = torch.tensor(self._storage.state, device=probe.device)
        self._follow()
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """A checkpoint may have floats, or codes for another dtype of the layer."""
        codes, numbers = f"{prefix}codes", f"{prefix}quantization"
        if codes in state:
            if numbers not in state:
                raise InputError(f"the checkpoint has {codes}, and no {numbers}")
            saved = Storage.from_state(state[numbers])
            if replace(saved, dtype=self._storage.dtype) != self._storage:
                raise InputError(
                    f"the checkpoint's {codes} are {saved}, and the layer is {self._storage}; "
                    "use convert(model, checkpoint=)"
                )
            if metadata.get("assign_to_params_buffers"):
                self._storage = saved
            state[codes] = saved.in_dtype(self._storage.dtype, state[codes])[1]
        elif (weight := state.get(f"{prefix}weight")) is not None:
            state[codes], scales = self._storage.quantize(self._turned(weight))
            state |= {} if scales is None else {f"{prefix}scales": scales}
        if codes in state:
            state[numbers] = torch.tensor(self._storage.state, device=state[codes].device)
            if "weight" not in self._parameters:
                state.pop(f"{prefix}weight", None)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._follow()
        super()._save_to_state_dict(*args)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weights={self._storage}"


def _mark_of(weight: Any) -> tuple[Any, ...]:
    """It changes when the weight does, unless that is through `.data`."""
    return weight.data_ptr(), weight.shape, 0 if weight.is_inference() else weight._version
