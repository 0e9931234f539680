"""What a user's kernel must leave in its arrays, and how closely."""

from collections.abc import Iterable, Mapping, Sequence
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
# How far an error may pass the estimates of it, which come from samples.
_MARGIN = 4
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


def default_rtol(dtype: np.dtype[Any]) -> float:
    """Two thirds of the digits: room for sums in another order, and none for a lost term."""
    return float(float(finfo(dtype).eps) ** (2 / 3))


Movements = Iterable[Array]
"""How far each element moves, run by run, for a relative change of 1 in a random part of the inputs."""


class Expectation:
    """Of one array, whose type is `dtype`.

    With no `atol`, an element is held to `rtol` of its own size, however small it is beside the others.
    That is too strict for an element that is small because larger terms cancelled, since it keeps their
    rounding errors. So an element may instead be off by `rtol` of the array's median size, but only if it
    shows that it cancelled: by moving that much when the inputs are changed by `rtol`, or by having a correct
    leading digit and no more error than the elements that passed.

    `exact_zeros` says that a zero among the values is the true result, and not perhaps a lost one.
    """

    def __init__(
        self, name: str, values: Array, dtype: np.dtype[Any], tolerance: Tolerance, exact_zeros: bool = True
    ) -> None:
        self._name, self._values, self._exact_zeros = name, values.reshape(-1), exact_zeros
        self._wide = np.complex128 if dtype.kind == "c" else np.float64
        self._rtol, self._atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
        self._cancellation = 0.0
        """What an element that cancelled may be off by, besides."""
        self._allowances: Array | None = None
        """What earlier candidates have shown each element to need."""
        self._exact = not is_inexact(dtype)
        if self._exact:
            return
        if tolerance.rtol is None:
            self._rtol = default_rtol(dtype)
        if tolerance.atol is None and self._rtol:
            limits = finfo(dtype)
            sizes = np.abs(self._values[:: 1 + 2 * (self._values.size // _CHUNK)].astype(self._wide))
            usual = sizes[np.isfinite(sizes) & (sizes > 0)]
            self._cancellation = self._rtol * (float(np.median(usual)) if usual.size else 0.0)
            self._atol = float(limits.smallest_subnormal)
            if limits.bits >= 32:
                # Devices may flush subnormal numbers to zero.
                self._atol += min(float(limits.smallest_normal), self._cancellation)

    def compare(self, actual: Array, movements: Movements = ()) -> float:
        """The largest error as a share of its bound. Raises `WrongResult` past 1.

        `movements` is read only as far as is needed to excuse the elements that may have cancelled.
        """
        worst, noise, actual = 0.0, 0.0, actual.reshape(-1)
        doubtful = []
        for start in range(0, actual.size, _CHUNK):
            got, want = actual[start : start + _CHUNK], self._values[start : start + _CHUNK]
            if (equal := got == want).all():
                continue
            if got.dtype.names or (self._exact and not self._rtol and not self._atol):
                raise self._wrong(actual, start + int(np.argmin(equal)), 0.0)
            error, bound = self._errors(got, want)
            with np.errstate(all="ignore"):
                share = np.where(error == 0, 0.0, error / (bound + self._cancellation))
            if (bad := np.flatnonzero(~(share <= 1))).size:
                raise self._wrong(actual, start + bad[0], bound[bad[0]] + self._cancellation)
            worst = max(worst, float(share.max()))
            needs_excuse = error > bound
            noise = max(noise, float(error.max(initial=0.0, where=~needs_excuse)))
            doubtful.append(start + np.flatnonzero(needs_excuse))
        if doubtful:
            self._require_cancellation(actual, np.concatenate(doubtful), noise, movements)
        return worst

    def _errors(self, got: Array, want: Array) -> tuple[Array, Array]:
        """Each element's error, and its bound if it did not cancel."""
        with np.errstate(all="ignore"):
            a, b = got.astype(self._wide), want.astype(self._wide)
            error = np.where((got == want) | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b))
            return error, self._atol + self._rtol * np.abs(b)

    def _require_cancellation(self, actual: Array, places: Array, noise: float, movements: Movements) -> None:
        error, bound = self._errors(actual[places], self._values[places])
        size = np.abs(self._values[places].astype(self._wide))
        excused = (error <= _MARGIN * noise) & (error < size / 2)
        if self._exact_zeros:
            excused |= size == 0
        if self._allowances is not None:
            excused |= error <= self._allowances[places]
        if excused.all():
            return
        allowances = np.zeros(actual.size)
        for movement in movements:
            # Unlike maximum, fmax passes over NaNs.
            np.fmax(allowances, _MARGIN * self._rtol * movement.reshape(-1), out=allowances)
            excused |= error <= allowances[places]
            if excused.all():
                self._allowances = (
                    allowances if self._allowances is None else np.fmax(allowances, self._allowances)
                )
                return
        first = int(np.argmin(excused))
        way_out = f"; if errors this small do not matter, give an atol such as {self._cancellation:.1g}"
        raise WrongResult(f"{self._wrong(actual, places[first], bound[first])}{way_out}")

    def _wrong(self, actual: Array, place: int, bound: float) -> WrongResult:
        within = f" within {bound:.3g}" if 0 < bound < np.inf else ""
        got, want = actual[place], self._values[place]
        return WrongResult(f"element {place} of {self._name} is {got!s}, and should be {want!s}{within}")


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
