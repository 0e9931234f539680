"""A linear layer with quantized weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.nn.linear import as_step, autocast_dtype, check_features, gradients, has_kernels
from tilewright.nn.linear_kernels import DTYPES, LinearKernels, kernels_for
from tilewright.nn.storage import Storage
from tilewright.operators.pytorch import step


@step
def dequantized(kernels: LinearKernels, codes: Any, scales: Any, out: Any, *state: int) -> None:
    out.copy_(Storage.from_state(torch.tensor(state, device="cpu")).dequantize(codes, scales, *out.shape))


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """`tied` is the weight that the codes stand for, of shape (k, n), or None."""

    @staticmethod
    def forward(ctx: Any, x: Any, tied: Any, bias: Any, layer: "QuantizedLinear") -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, bias)
        ctx.layer = layer
        return as_step(layer._kernels, x, *layer._operands())

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (x, bias), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return *gradients(gradient, x, ctx.layer.dequantize().T if wanted[0] else None, bias, wanted), None


class _LazyWeight(torch.Tensor):  # type: ignore[misc]
    """Models ask their layers' weights for a dtype on every call, which must not unpack them."""

    _FACTS = "dtype", "device", "shape", "ndim", "is_cuda", "is_cpu", "is_meta", "requires_grad", "layout"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(function, "__self__", None), "__name__", "") not in cls._FACTS:
            args, kwargs = tree_map_only(cls, lambda each: each.layer.dequantize(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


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

    weight_codes: Any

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
        self.out_features, self.in_features = weight.shape
        self._storage = storage = Storage.of(weights, group_size, zero_point, weight.dtype)
        codes, scales = (
            storage.empty(self.out_features, self.in_features, "meta")
            if weight.is_meta
            else storage.quantize(weight)
        )
        self.register_buffer("weight_codes", codes)
        self.register_buffer("weight_scales", scales)
        self.register_buffer("weight_format", torch.tensor(storage.state, device=weight.device))
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach().clone())
        self.register_parameter("bias", bias)
        extras = ("scale",) * (scales is not None) + ("bias",) * (bias is not None)
        self._kernels = kernels_for(*weight.shape, storage.operand, extras)  # type: ignore[call-arg]
        self._is_transposed = False
        """Whether a weight of floats, in a checkpoint or tied to it, is of shape (in, out)."""
        self._followed: Any = None

    def tie(self, weight: Any) -> None:
        """Keeps and follows the parameter that it was made from, which another module has too."""
        self._parameters["weight"] = weight
        self._followed = _mark_of(weight)

    def _follow(self) -> None:
        tied = self._parameters.get("weight")
        if tied is None or tied.is_meta or self._followed == _mark_of(tied):
            return
        weight = tied.T if self._is_transposed else tied
        if weight.shape != (self.out_features, self.in_features):
            raise InputError(
                "a quantized layer's tied weight has changed its shape; convert the model after resizing it"
            )
        self._take(self._storage.quantize(weight))
        self._followed = _mark_of(tied)

    def _take(self, quantized: tuple[Any, Any]) -> None:
        """In place, since a CUDA graph may read the buffers."""
        with torch.inference_mode():
            for own, new in zip((self.weight_codes, self.weight_scales), quantized, strict=True):
                if own is not None:
                    own.copy_(new)

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or name in self._parameters:
            return super().__getattr__(name)
        if torch.compiler.is_compiling():
            return self.dequantize().T if self._is_transposed else self.dequantize()
        shape = (self.out_features, self.in_features)[:: -1 if self._is_transposed else 1]
        empty = torch.empty((), dtype=self._storage.torch_dtype, device=self.weight_codes.device)
        lazy = empty.expand(shape).as_subclass(_LazyWeight)
        lazy.layer = _Transposed(self) if self._is_transposed else self
        return lazy

    def dequantize(self) -> Any:
        """The weight that it multiplies by, of shape (out, in)."""
        out = self.weight_codes.new_empty(
            (self.out_features, self.in_features), dtype=self._storage.torch_dtype
        )
        dequantized(self._kernels.key, [self.weight_codes, self.weight_scales], [out], self._storage.state)
        return out

    def _operands(self) -> tuple[Any, ...]:
        codes, scales, bias = (
            self._buffers["weight_codes"],
            self._buffers["weight_scales"],
            self._parameters["bias"],
        )
        first = (codes,) if scales is None else (codes.T, scales)
        return first if bias is None else (*first, bias)

    def forward(self, input: Any) -> Any:
        check_features(input, self.in_features)
        storage, result_dtype = self._storage, autocast_dtype(input)
        if result_dtype is None:
            return self._product(input)
        # Packed scales are in the layer's own type.
        return self._product(input.to(storage.torch_dtype if storage.group_size else result_dtype)).to(
            result_dtype
        )

    def _product(self, x: Any) -> Any:
        is_compiled, tied = torch.compiler.is_compiling(), self._parameters.get("weight")
        if tied is not None and not is_compiled:
            self._follow()
        b, *extras = self._operands()
        bias = self._parameters["bias"]
        if self._storage.group_size and x.dtype != self._storage.torch_dtype:
            raise InputError(
                f"x is {x.dtype}, and the layer is {self._storage.torch_dtype}; convert one with to()"
            )
        needs_gradient = torch.is_grad_enabled() and any(
            each is not None and each.requires_grad for each in (x, tied, bias)
        )
        is_trained = needs_gradient and self.training and tied is not None and tied.requires_grad
        if is_trained or not has_kernels(x, b):
            weight = (tied.T if self._is_transposed else tied) if is_trained else self.dequantize()
            return torch.nn.functional.linear(
                x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
            )
        if needs_gradient:
            return _Product.apply(x, tied if tied is None or self._is_transposed else tied.T, bias, self)
        if is_compiled:
            return as_step(self._kernels, x, b, *extras)
        return self._kernels(x.reshape(-1, self.in_features), b, *extras).view(
            *x.shape[:-1], self.out_features
        )

    def train(self, mode: bool = True) -> Self:
        """Compiled code cannot see that a tied weight has changed, so this looks too."""
        self._follow()
        return super().train(mode)  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """The buffers move, and keep their types."""
        self._follow()
        held = dict(self._buffers)
        probe = fn(torch.empty(0, dtype=self._storage.torch_dtype, device=self.weight_codes.device))
        if probe.dtype not in DTYPES:
            raise InputError(f"a quantized layer must be in float16, bfloat16 or float32, not {probe.dtype}")
        self._buffers.update(dict.fromkeys(held))
        super()._apply(fn, recurse)
        for name, buffer in held.items():
            moved = None if buffer is None else fn(buffer)
            self._buffers[name] = (
                moved if moved is None or moved.dtype == buffer.dtype else buffer.to(probe.device)
            )
        if probe.dtype != self._storage.torch_dtype:
            self._storage, self.weight_codes = self._storage.in_dtype(
                dtype_of(probe.dtype).short_name, self.weight_codes
            )
            self.weight_format = torch.tensor(self._storage.state, device=probe.device)
        if (tied := self._parameters.get("weight")) is not None:
            self._followed = _mark_of(tied)
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """A checkpoint may have floats, or codes for another dtype of the layer."""
        own, codes, scales = self._storage, f"{prefix}weight_codes", f"{prefix}weight_scales"
        if codes in state:
            if (numbers := state.get(f"{prefix}weight_format")) is None:
                raise InputError(f"the checkpoint has {codes}, and no weight_format beside it")
            if replace(saved := Storage.from_state(numbers), dtype=own.dtype) != own:
                raise InputError(
                    f"the checkpoint's {codes} are {saved}, and the layer is {own}; "
                    "use convert(model, checkpoint=)"
                )
            state[codes] = saved.in_dtype(own.dtype, state[codes])[1]
        elif (weight := state.get(f"{prefix}weight")) is not None:
            state[codes], quantized_scales = own.quantize(weight.T if self._is_transposed else weight)
            state |= {} if quantized_scales is None else {scales: quantized_scales}
        if codes in state:
            state[f"{prefix}weight_format"] = torch.tensor(own.state, device=state[codes].device)
            if "weight" not in self._parameters:
                state.pop(f"{prefix}weight", None)
        super()._load_from_state_dict(state, prefix, *rest)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._follow()
        super()._save_to_state_dict(*args)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weights={self._storage}"


class _Transposed:
    def __init__(self, layer: QuantizedLinear) -> None:
        self.dequantize = lambda: layer.dequantize().T


def _mark_of(weight: Any) -> tuple[int, int]:
    """It changes when the weight does, unless that is through `.data`."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version
