"""What a user's kernel must leave in its arrays, and how closely."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Number, Real
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.custom.arguments import HostArgument
from tilewright.custom.host_copies import host_copy, library_name
from tilewright.tuning.verify import WrongResult

RETURNED = "return"
"""Stands for what a Python kernel returns, in `expected` and `outputs`."""
_CHUNK = 1 << 16
# The factor by which an error may exceed its estimates, since those come from samples.
_MARGIN = 4
# Runs on changed inputs end after this many that excuse no further element.
_MAX_IDLE_RUNS = 8
# The range of float64's rounding errors, relative to the largest value. If all the small values are below
# that range, they are true results and not rounding errors.
_MIN_RESIDUE, _RESIDUE = 2.0**-60, 2.0**-50
finfo: Any = ml_dtypes.finfo


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name.startswith(("bfloat", "float"))


def same_bytes(one: Array, other: Array) -> bool:
    return np.array_equal(one.ravel().view(np.uint8), other.ravel().view(np.uint8))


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


Movements = Iterable[Iterable[Array]]
"""For each way of changing the inputs slightly, run by run: how far each element moves, for a change of 1."""


class Expectation:
    """The expected values of one array of type `dtype`, with their tolerances.

    With no `atol`, an element is held to `rtol` of its own size, however small it is beside the others.
    That is too strict for an element that is small because larger terms cancelled, since it keeps their
    rounding errors. So an element may be off by `rtol` of the array's median size besides, but only on one of
    these signs that it cancelled:

    - It should be zero, and is no further off than the elements that passed.
    - It moves that much when the inputs are changed by `rtol`, as a sum of terms of both signs does.
    - Other small elements have as large an error and still most of their digits. That is how digits fade in
      such as `1 - exp(-x)`, and a fault in the small elements leaves them none.

    `exact_zeros` says that a zero among the values is the true result, and not perhaps a lost one.
    """

    def __init__(
        self, name: str, values: Array, dtype: np.dtype[Any], tolerance: Tolerance, exact_zeros: bool = True
    ) -> None:
        self._name, self._values, self.shape = name, values.reshape(-1), values.shape
        self._wide = np.complex128 if dtype.kind == "c" else np.float64
        self._rtol, self._atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
        self._cancellation = 0.0
        """The further error that an element which cancelled may have."""
        self._zero = -1.0
        """Expected values up to this size stand for zero."""
        self._allowances: Array | None = None
        """The error that earlier candidates have shown to be excusable, for each element."""
        self._exact = not is_inexact(dtype)
        if self._exact:
            return
        if tolerance.rtol is None:
            self._rtol = default_rtol(dtype)
        if tolerance.atol is None and self._rtol:
            limits = finfo(dtype)
            sizes = np.abs(self._values[:: 1 + 2 * (self._values.size // _CHUNK)].astype(self._wide))
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            # Many values may be no more than the rounding errors of the float64 that they were found in.
            residues = sizes <= _RESIDUE * sizes.max(initial=0.0)
            has_residues = sizes[residues].max(initial=0.0) > _MIN_RESIDUE * sizes.max(initial=0.0)
            self._cancellation = self._rtol * (float(np.median(sizes)) if sizes.size else 0.0)
            if exact_zeros:
                self._zero = _RESIDUE * float(sizes.max()) if has_residues else 0.0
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
        """`noise` is the largest error of the elements that passed by their own size."""
        error, bound = self._errors(actual[places], self._values[places])
        size = np.abs(self._values[places].astype(self._wide))
        excused = (size <= self._zero) & (error <= max(_MARGIN * noise, self._zero))
        if self._allowances is not None:
            excused |= error <= self._allowances[places]
        if excused.all():
            return
        allowances = np.zeros(actual.size) if self._allowances is None else self._allowances.copy()
        for runs in movements:
            idle = 0
            for movement in runs if not excused.all() else ():
                # Unlike maximum, fmax passes over NaNs.
                np.fmax(allowances, _MARGIN * self._rtol * movement.reshape(-1), out=allowances)
                moved = ~excused & (error <= allowances[places])
                excused |= moved
                idle = 0 if moved.any() else idle + 1
                if excused.all() or idle == _MAX_IDLE_RUNS:
                    break
        fading = ~excused & (error <= np.cbrt(self._rtol) * size) & (error <= _MARGIN * noise)
        floor = _MARGIN * error.max(initial=0.0, where=fading)
        if (failed := np.flatnonzero(~excused & (error > floor))).size:
            way_out = f"; if errors this small do not matter, give an atol such as {self._cancellation:.1g}"
            raise WrongResult(f"{self._wrong(actual, places[failed[0]], bound[failed[0]])}{way_out}")
        allowances[places[~excused]] = floor
        self._allowances = allowances

    def _wrong(self, actual: Array, place: int, bound: float) -> WrongResult:
        within = f" within {bound:.3g}" if 0 < bound < np.inf else ""
        got, want = actual[place], self._values[place]
        return WrongResult(f"element {place} of {self._name} is {got!s}, and should be {want!s}{within}")


def expected_arrays(
    expected: Any, args: Sequence[HostArgument], names: Sequence[str], can_return: bool
) -> dict[int, Array]:
    """The expected arrays by position. Returned values have the positions after those of `args`."""
    if can_return and (library_name(expected) or isinstance(expected, tuple | Number)):
        expected = {RETURNED: expected}
    if not isinstance(expected, Mapping) or not expected:
        raise InputError(
            f"expected must map positions in args to values, as {{0: y}} does, or be a function; "
            f"it is {expected!r:.60}"
        )
    found = {}
    for key, values in expected.items():
        if can_return and key == RETURNED:
            for place, each in enumerate(values if isinstance(values, tuple) else [values], len(args)):
                found[place] = np.array(host_copy(each, "the expected result"), order="C")
            continue
        place = position(key, args, names, "expected")
        array, name = args[place], f"the expected value of argument {key}"
        values = host_copy(values, name)
        if values.shape not in (array.shape, (), (array.size,)) and array.shape != (values.size,):
            raise InputError(f"{name} has shape {values.shape}, and the argument has {array.shape}")
        if values.dtype.names != array.dtype.names or (values.dtype.kind == "c" != array.dtype.kind):
            raise InputError(f"{name} is {values.dtype}, and the argument is {array.dtype}")
        found[place] = np.full(array.shape, values) if not values.shape else np.array(values, order="C")
    return found


def position(key: object, args: Sequence[HostArgument], names: Sequence[str], what: str) -> int:
    place = names.index(key) if key in names else key
    if not isinstance(place, Integral) or not -len(args) <= int(place) < len(args):
        raise InputError(f"{what} names {key!r}, and the positions in args are 0 to {len(args) - 1}")
    if not isinstance(args[int(place)], np.ndarray):
        raise InputError(f"{what} names argument {key}, which is a number, and no kernel can change it")
    return int(place) % len(args)


def computed(
    function: Any, args: Sequence[HostArgument], copies: Sequence[Any], only: int | str | None
) -> Any:
    """What a function in `expected` makes of `copies` of the arguments. A single result stands for `only`."""
    answer = function(*copies)
    if isinstance(answer, Mapping):
        return answer
    # A function that works in place may return the argument too, as NumPy's do.
    if answer is None or only == RETURNED:
        after = {
            place: host_copy(copy, "an argument")
            for place, (arg, copy) in enumerate(zip(args, copies, strict=True))
            if isinstance(arg, np.ndarray)
        }
        changed = {
            place: each for place, each in after.items() if not same_bytes(np.asarray(args[place]), each)
        }
        if answer is not None and not any(answer is copies[place] for place in changed):
            return {**changed, RETURNED: answer}
        if changed:
            return changed
    elif only is not None and not isinstance(answer, bool | np.bool_):
        return {only: answer}
    raise InputError(
        "a function in expected is given copies of args, once, before any kernel runs; it must change them "
        f"as the kernel does, or return such as {{0: y}}, and it returned {answer!r:.60}; a "
        "function that judges the results goes in verify"
    )
