"""What a user's kernel must leave in its arrays, and how closely."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.custom.arguments import Argument, on_host
from tilewright.errors import InputError
from tilewright.runtime.kernel import Array
from tilewright.tuning.verify import WrongResult

_CHUNK = 1 << 16
finfo: Any = ml_dtypes.finfo


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name.startswith(("bfloat", "float"))


def same_bytes(one: Array, other: Array) -> bool:
    return np.array_equal(one.reshape(-1).view(np.uint8), other.reshape(-1).view(np.uint8))


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected|`. None takes it from the type and the values."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < np.inf):
                raise InputError(f"{name} must be a number, 0 or more, not {value!r}")


class Expectation:
    """Of one array, whose type is `dtype`."""

    def __init__(self, name: str, values: Array, dtype: np.dtype[Any], tolerance: Tolerance) -> None:
        self._name, self._values = name, values.reshape(-1)
        self._wide = np.complex128 if dtype.kind == "c" else np.float64
        self._rtol, self._atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
        self._exact = not is_inexact(dtype)
        if self._exact:
            return
        limits = finfo(dtype)
        if tolerance.rtol is None:
            # Two thirds of the digits: room for sums in another order, and none for a lost term.
            self._rtol = float(limits.eps) ** (2 / 3)
        if tolerance.atol is None:
            # An element that cancels to near zero has the error of its neighbours.
            sizes = np.abs(self._values[:: 1 + 2 * (self._values.size // _CHUNK)].astype(self._wide))
            usual = sizes[np.isfinite(sizes) & (sizes > 0)]
            self._atol = self._rtol * (float(np.median(usual)) if usual.size else 0.0)
            self._atol += float(limits.smallest_subnormal) * bool(self._rtol)

    def compare(self, actual: Array) -> float:
        """The largest error as a share of its bound. Raises `WrongResult` past 1."""
        worst, actual = 0.0, actual.reshape(-1)
        for start in range(0, actual.size, _CHUNK):
            got, want = actual[start : start + _CHUNK], self._values[start : start + _CHUNK]
            if (equal := got == want).all():
                continue
            share, bound = np.where(equal, 0.0, np.inf), np.zeros(got.size)
            if not got.dtype.names and (self._rtol or self._atol or not self._exact):
                with np.errstate(all="ignore"):
                    a, b = got.astype(self._wide), want.astype(self._wide)
                    bound = self._atol + self._rtol * np.abs(b)
                    share = np.where(equal | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b) / bound)
            if (bad := np.flatnonzero(~(share <= 1))).size:
                i = bad[0]
                within = f" within {bound[i]:.3g}" * bool(0 < bound[i] < np.inf)
                raise WrongResult(
                    f"element {start + i} of {self._name} is {got[i]!s}, and should be {want[i]!s}{within}"
                )
            worst = max(worst, float(share.max()))
        return worst


def expected_arrays(
    expected: Any, args: Sequence[Argument], names: Sequence[str], written: Sequence[int]
) -> dict[int, Array]:
    """By position. `written` are those that the kernel may write, for a function that returns one array."""
    if callable(expected):
        expected = _computed(expected, args, written)
    if not isinstance(expected, Mapping) or not expected:
        raise InputError(
            f"expected must map positions in args to values, as {{0: y}} does, or be a function; "
            f"it is {expected!r:.60}"
        )
    found = {}
    for key, values in expected.items():
        place = position(key, args, names, "expected")
        array, name = args[place], f"the expected value of argument {key}"
        values = on_host(values, name)
        if values.shape not in (array.shape, (), (array.size,)) and array.shape != (values.size,):
            raise InputError(f"{name} has shape {values.shape}, and the argument has {array.shape}")
        if values.dtype.names != array.dtype.names or (values.dtype.kind == "c" != array.dtype.kind):
            raise InputError(f"{name} is {values.dtype}, and the argument is {array.dtype}")
        found[place] = np.full(array.shape, values) if not values.shape else np.array(values, order="C")
    return found


def position(key: object, args: Sequence[Argument], names: Sequence[str], what: str) -> int:
    place = names.index(key) if key in names else key
    if not isinstance(place, Integral) or not -len(args) <= int(place) < len(args):
        raise InputError(f"{what} names {key!r}, and the positions in args are 0 to {len(args) - 1}")
    if not isinstance(args[int(place)], np.ndarray):
        raise InputError(f"{what} names argument {key}, which is a number, and no kernel can change it")
    return int(place) % len(args)


def _computed(function: Any, args: Sequence[Argument], written: Sequence[int]) -> Any:
    copies = {id(arg): arg.copy() for arg in args}
    given = [copies[id(arg)] for arg in args]
    answer = function(*given)
    if answer is None:
        changed = {
            place: after
            for place, (before, after) in enumerate(zip(args, given, strict=True))
            if isinstance(before, np.ndarray) and not same_bytes(before, np.asarray(after))
        }
        if changed:
            return changed
    elif isinstance(answer, Mapping):
        return answer
    elif len(written) == 1 and not isinstance(answer, bool | np.bool_):
        return {written[0]: answer}
    raise InputError(
        "a function in expected is given copies of args, once, before any kernel runs; it must change them "
        f"as the kernel does, or return such as {{0: y}}, and it returned {answer!r:.60}"
    )
