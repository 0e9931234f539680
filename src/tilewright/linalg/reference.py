"""What the solvers' kernels are held to on the host, since a compiler can get a right source wrong."""

from typing import Any, cast

import numpy as np

from tilewright.core.program import Array, Kernel
from tilewright.linalg.cycle import product_launches
from tilewright.linalg.launches import ELEMENT_FLAGS, Vectors
from tilewright.runtime.device import Device, DeviceInfo, LoadedProgram
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.packing.plan import ONE_VECTOR
from tilewright.sparse.problem import Matrix
from tilewright.sparse.program import with_smoothing
from tilewright.sparse.reference import checks
from tilewright.tuning.verify import WrongResult

# Odd, and past several vectors of any processor.
_SIZE = 211
_KEPT, _GAIN = 0.25, 1.5
_ROUNDINGS = 16
_passed: set[tuple[Kernel, DeviceInfo]] = set()


def verify_residual(matrix: Matrix, x: Array, b: Array, claimed: float) -> None:
    """The norm of b - A x may differ from the device's by the rounding of the product."""
    csr = matrix.as_scipy()
    wide, info = np.result_type(x.dtype, np.float64), np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        scale = float(abs(b).max()) or 1.0
        x, b = x.astype(wide) / scale, b.astype(wide) / scale
        residual = np.linalg.norm(b - csr @ x)
        sizes = (abs(csr) @ abs(x) + abs(b)) * (_ROUNDINGS + np.diff(matrix.indptr))
        bound = info.eps * np.linalg.norm(sizes) + 1e-3 * residual + info.smallest_normal / scale
    if abs(residual - claimed / scale) > bound:
        raise WrongResult(
            f"the solver's kernels give a residual of {claimed:.3g}, and it is {residual * scale:.3g}; "
            "the compiler may be at fault, so try another"
        )


def verify_elementwise(kernel: Kernel, dtype: np.dtype[Any], outer: np.dtype[Any], device: Device) -> None:
    """One of `elements.h`, on random vectors. It does not depend on their size.

    `outer` is the dtype of `b` and `out`, if the kernel has a second.
    """
    if (kernel, device.info) in _passed:
        return
    macros, rng = dict(kernel.macros), np.random.default_rng(0)
    flags, name = {each: int(macros[each]) for each in ELEMENT_FLAGS}, str(macros["ELEMENT"])
    drawn = rng.uniform(0.5, 1, (2, 5 + flags["SIZE"], _SIZE))
    q, change, e, b, out, *inverse = (drawn[0] + 1j * drawn[1] if dtype.kind == "c" else drawn[0]).astype(
        dtype
    )
    outer = dtype if macros["OUTER"] == macros["STORED"] else outer
    b, out = b.astype(outer), out.astype(outer)
    buffers = [device.upload(np.array(each)) for each in (inverse, q, change, e, b, out)]
    launch = Vectors(_SIZE, dtype, device.info).elementwise(
        name, (*buffers[:4], _KEPT, _GAIN, *buffers[4:]), outer, **flags
    )
    device.prepare([launch])(device.stream)

    if name == "solve_blocks":
        firsts = np.arange(_SIZE) // flags["SIZE"] * flags["SIZE"]
        out = sum(each * b[np.minimum(firsts + k, _SIZE - 1)] for k, each in enumerate(inverse))
    else:
        step = _GAIN * inverse[0] * (b if flags["FROM_ZERO"] else b - q) + flags["CONTINUES"] * _KEPT * change
        result = step if flags["FROM_ZERO"] else e + step
        q, change = b if flags["KEEPS_B"] else q, step if flags["IS_CONTINUED"] else change
        e, out = (e, result) if flags["ENDS"] else (result, out)
    for buffer, expected, own in zip(
        buffers[1:], (q, change, e, b, out), [dtype] * 3 + [outer] * 2, strict=True
    ):
        device.read(buffer, found := np.empty(_SIZE, own))
        if not np.all(
            abs(found - expected) <= _ROUNDINGS * (4 + flags["SIZE"]) * flags["SIZE"] * np.finfo(dtype).eps
        ):
            raise WrongResult(
                f"the kernel {name} is wrong on {device.info}; the compiler may be at fault, so try another"
            )
    _passed.add((kernel, device.info))


def verify_smoothing(op: SparseOperator, outer: np.dtype[Any]) -> None:
    """The kernels of `with_smoothing`: a residual, and a step that ends its level."""
    device, dtype, size = op._device, op.dtype, op.shape[0]
    launches = with_smoothing(cast(LoadedProgram, op._loaded(ONE_VECTOR, device)).launches, outer)
    if all((each.kernel, device.info) in _passed for each in launches):
        return
    check: Any = checks(op._task(op._matrix).planner.whole, 0)[0]
    x, product = check[0].view(dtype).ravel(), check[1].expected.view(np.result_type(dtype, float)).ravel()
    with np.errstate(all="ignore"):
        # b and the inverse go by each row's size, so that no term is lost in another.
        scale = np.clip(abs(product), 1e-18, 1e18)
        b, inverse = (x[::-1] * scale).astype(dtype), (np.roll(x, 1) / scale).astype(dtype)
        rounding = _ROUNDINGS * np.finfo(dtype).eps
        slack = check[1].bound.sum(axis=1) + rounding * (abs(b) + abs(product))
        residual = b - product, slack
        step = x + _GAIN * inverse * residual[0], _GAIN * abs(inverse) * slack + rounding * abs(x)
    x, b, inverse = map(device.upload, (x, b.astype(outer), inverse))
    for ends, (expected, bound) in enumerate([residual, step]):
        found = np.full(size, np.nan, outer if ends else dtype)
        y = device.upload(found)
        complete = product_launches(launches, dtype, x, y, ends * _GAIN, 0, inverse, ends, b, y)
        program = device.prepare(complete)
        program(device.stream)
        device.read(y, found)
        with np.errstate(all="ignore"):
            if np.any(np.isfinite(bound) & ~(abs(found - expected) <= bound)):
                raise WrongResult(
                    f"the smoother is wrong on {device.info}; the compiler may be at fault, so try another"
                )
    _passed.update((each.kernel, device.info) for each in launches)
