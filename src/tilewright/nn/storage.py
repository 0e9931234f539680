"""How a layer holds quantized weights: as codes with a scale for each output, or packed in groups."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright import gemm
from tilewright.core.dtypes import BY_SHORT_NAME, dtype_of
from tilewright.core.errors import InputError
from tilewright.gemm.operand import FLOATS, WEIGHT_GROUPS
from tilewright.gemm.quantizing import QuantizedWeights, column_runs, group_of
from tilewright.gemm.weights import BLOCK_K, WeightFormat

STATE_VERSION = 1
_KINDS = "int4", "int8", "fp8"
_LARGEST = {"int8": 127, "fp8": 448}


@dataclass(frozen=True)
class Storage:
    weights: str
    group_size: int
    """0 for a scale for each output, in which case the activations are quantized too."""
    zero_point: bool
    dtype: str
    """The layer's, by its short name."""

    @classmethod
    def of(cls, weights: Any, group_size: Any, zero_point: Any, dtype: Any) -> "Storage":
        """From a user's arguments."""
        if weights not in _KINDS:
            raise InputError(f"weights must be int4, int8, fp8 or None, not {weights!r:.60}")
        if weights == "fp8" and group_size is not None:
            raise InputError("fp8 has a scale for each output, and takes no group_size")
        if (own := dtype_of(dtype).short_name) not in FLOATS:
            raise InputError(f"a layer to quantize must be in float16, bfloat16 or float32, not {dtype}")
        if group_size is None and weights != "int4":
            return cls(weights, 0, False, own)
        return cls(
            weights, group_of(BLOCK_K if group_size is None else group_size, 1 << 30), bool(zero_point), own
        )

    @classmethod
    def from_state(cls, numbers: Any) -> "Storage":
        match numbers.flatten()[:6].tolist():
            case [1, int(kind), int(group), 0 | 1 as zeros, 1 | 2 | 3 as code] if 0 <= kind < len(_KINDS):
                dtype = next(name for name in FLOATS if BY_SHORT_NAME[name].kernel_code == code)
                return cls.of(_KINDS[kind], group or None, zeros, BY_SHORT_NAME[dtype].numpy)
        raise InputError(
            "the checkpoint's record of its quantization is damaged, or is from a later release of Tilewright"
        )

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return self.weights + groups + " with zero points" * self.zero_point

    @property
    def state(self) -> list[int]:
        """What a checkpoint records of it."""
        code = BY_SHORT_NAME[self.dtype].kernel_code
        return [STATE_VERSION, _KINDS.index(self.weights), self.group_size, int(self.zero_point), code]

    @property
    def torch_dtype(self) -> Any:
        return getattr(torch, BY_SHORT_NAME[self.dtype].name)

    @property
    def _format(self) -> WeightFormat:
        return WeightFormat(
            int(self.weights[3:]), min(self.group_size, WEIGHT_GROUPS[-1]), self.zero_point, self.dtype
        )

    @property
    def operand(self) -> str:
        return str(self._format.operand) if self.group_size else f"{self.weights}:column"

    def empty(self, n: int, k: int, device: Any) -> tuple[Any, Any]:
        """The codes and the scales, which packed codes do not need."""
        if self.group_size:
            return torch.empty(self._format.shape((k, n)), dtype=torch.uint8, device=device), None
        dtype = getattr(torch, BY_SHORT_NAME[self.weights].name)
        return torch.empty(n, k, dtype=dtype, device=device), torch.empty(
            n, dtype=torch.float32, device=device
        )

    def quantize(self, weight: Any) -> tuple[Any, Any]:
        """From a weight of shape (n, k)."""
        weight, (n, k) = weight.detach(), weight.shape
        if self.group_size:
            options = {"group_size": self.group_size, "zero_point": self.zero_point, "dtype": self.dtype}
            return gemm.quantize(weight.T, self.weights, **options).data, None  # type: ignore[arg-type]
        codes, scales = self.empty(n, k, weight.device)
        for rows in column_runs(n, k, weight):
            part = weight[rows].float()
            scales[rows] = (part.abs().amax(1) / _LARGEST[self.weights]).clamp(min=2.0**-120)
            part = part / scales[rows, None]
            codes[rows] = part.round_() if self.weights == "int8" else part
        if not scales.isfinite().all():
            raise InputError("the weight has a NaN or an infinity, and cannot be quantized")
        return codes, scales

    def dequantize(self, codes: Any, scales: Any, n: int, k: int) -> Any:
        if self.group_size:
            return QuantizedWeights(codes, (k, n), self._format).dequantize().T
        return (codes.float() * scales[:, None]).to(self.torch_dtype)

    def in_dtype(self, dtype: str, codes: Any) -> tuple["Storage", Any]:
        """The same codes, with any scales that are packed among them rounded to that type."""
        other = replace(self, dtype=dtype)
        if not self.group_size or dtype == self.dtype:
            return other, codes
        cut = self._format.code_bytes
        factors = codes[..., cut:].contiguous().view(self.torch_dtype).to(other.torch_dtype)
        return other, torch.cat([codes[..., :cut], factors.view(torch.uint8)], -1)
