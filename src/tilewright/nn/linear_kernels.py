"""The operators behind linear layers: shared by all of one shape, and made as each count of rows is met."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from tilewright import gemm
from tilewright.core.dtypes import dtype_of
from tilewright.gemm.operator import GemmOperator
from tilewright.operators.pytorch import TORCH_THREADS
from tilewright.operators.tracing import enrol, untraced
from tilewright.runtime import forks

DTYPES = torch.float16, torch.bfloat16, torch.float32
# More rows than these take several calls, since verifying an operator needs memory for all of its rows.
_MAX_ROWS, _MAX_ELEMENTS = {"cpu": 512, "cuda": 16384}, {"cpu": 1 << 24, "cuda": 1 << 28}
_MIN_CHUNK = 64
_EPILOGUES: dict[tuple[str, ...], Any] = {
    (): None,
    ("bias",): lambda acc, bias: acc + bias,
    ("scale",): lambda acc, scale: acc * scale,
    ("scale", "bias"): lambda acc, scale, bias: acc * scale + bias,
}


class LinearShape(NamedTuple):
    n: int
    k: int
    b: str
    """As `gemm.tune` takes it; or only a layout, for weights of the activations' type."""
    extras: tuple[str, ...]


class LinearKernels:
    """It takes an x of shape (..., k) that is not empty, B and the extras, in any dtype on any device."""

    def __init__(self, shape: LinearShape) -> None:
        self.shape, self.key = shape, enrol(self)
        self._operators: dict[tuple[Any, ...], GemmOperator] = {}

    def __call__(self, x: Any, b: Any, *extras: Any, out: Any = None) -> Any:
        shape = x.shape
        rows = x if len(shape) == 2 else x.reshape(-1, shape[-1])
        if x.is_cpu:
            with TORCH_THREADS:
                y = self._call(rows, b, extras, out)
        else:
            y = self._call(rows, b, extras, out)
        return y if len(shape) == 2 else y.view(*shape[:-1], -1)

    def _call(self, x: Any, b: Any, extras: tuple[Any, ...], out: Any) -> Any:
        rows = x.shape[0]
        if operator := self._operators.get(
            (x.dtype, x.device, torch.get_num_threads(), (rows - 1).bit_length())
        ):
            return operator._call((x, b, *extras, out))
        return self._first_or_in_chunks(x, b, extras, out)

    @untraced
    def _first_or_in_chunks(self, x: Any, b: Any, extras: tuple[Any, ...], out: Any) -> Any:
        most = self.max_rows(x.device)
        if len(x) <= most:
            return self.operator_for(len(x), x.dtype, x.device)._call((x, b, *extras, out))
        out = x.new_empty(len(x), self.shape.n) if out is None else out
        for start in range(0, len(x), most):
            self._call(x[start : start + most], b, extras, out[start : start + most])
        return out

    def max_rows(self, device: Any) -> int:
        fitting = _MAX_ELEMENTS[device.type] // (self.shape.n + self.shape.k)
        return min(1 << max(fitting, _MIN_CHUNK).bit_length() - 1, _MAX_ROWS[device.type])

    def operator_for(self, rows: int, dtype: Any, device: Any, **search: Any) -> GemmOperator:
        """With no arguments for `gemm.tune`, it is the one that has been made, or else the heuristic's."""
        # One operator serves up to 1, 4, 16, 32, 64 rows and so on, as in a range of m.
        power = (min(rows, self.max_rows(device)) - 1).bit_length()
        powers = {1: (1, 2), 2: (1, 2), 3: (3, 4), 4: (3, 4)}.get(power, (power,))
        threads = torch.get_num_threads()
        if not search and (operator := self._operators.get((dtype, device, threads, powers[0]))):
            return operator
        (n, k, b, extras), own = self.shape, dtype_of(dtype).short_name
        operator = gemm.tune(
            ((1 << powers[0]) // 2 + 1, 1 << powers[-1]),
            *(n, k, None, f"{own}:row", b if ":" in b else f"{own}:{b}", f"{own}:row", device),
            epilogue=_EPILOGUES[extras],
            extras=dict.fromkeys(extras, "n"),
            threads=threads if device.type == "cpu" else None,
            **{"budget": 0, **search},
        )
        self._operators |= {(dtype, device, threads, each): operator for each in powers}
        return operator

    def __reduce__(self) -> tuple[Any, ...]:
        return kernels_for, tuple(self.shape)


_shared: WeakValueDictionary[LinearShape, LinearKernels] = WeakValueDictionary()
_lock = forks.reentrant_lock()


def kernels_for(n: int, k: int, b: str, extras: tuple[str, ...]) -> LinearKernels:
    """Users' pickles name this function, so it must keep its name, its module and its parameters."""
    with _lock:
        if (kernels := _shared.get(shape := LinearShape(n, k, b, extras))) is None:
            kernels = _shared[shape] = LinearKernels(shape)
        return kernels
