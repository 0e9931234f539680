"""`verify=`: a user's function that says whether a run's results are right."""

import dis
from collections.abc import Sequence
from functools import cached_property
from types import FunctionType
from typing import Any

from tilewright.core.errors import InputError
from tilewright.custom.functions import Packed, call_error
from tilewright.tuning.verify import WrongResult


def is_waiver(function: Any) -> bool:
    """Whether all that it does is to return True, which nobody writes by mistake."""
    if not isinstance(function, FunctionType):
        return False
    steps = [each for each in dis.get_instructions(function) if each.opname not in ("RESUME", "RETURN_VALUE")]
    return len(steps) == 1 and steps[0].argval is True


class Predicate:
    """The function passes a run by returning True, or by returning nothing from assertions that hold."""

    def __init__(self, function: Any, count: int, can_return: bool) -> None:
        """The kernel has `count` arguments."""
        if not callable(function):
            raise InputError(f"verify must be a function of the kernel's arguments, not {function!r:.60}")
        reason = call_error(function, count, {})
        self.takes_result = bool(can_return and reason and not call_error(function, count, {"result": None}))
        if reason and not self.takes_result:
            raise InputError(f"verify must take the kernel's {count} arguments: {reason}")
        self.is_waived = is_waiver(function)
        self._packed = Packed.of(function, "verify")
        self.digest = self._packed.digest

    @cached_property
    def _function(self) -> Any:
        return self._packed.open()

    def require(self, arguments: Sequence[Any], returned: Any) -> None:
        """Raises `WrongResult` unless it passes."""
        function = self._function
        try:
            answer = function(*arguments, result=returned) if self.takes_result else function(*arguments)
        except Exception as error:
            message = " ".join(str(error).split())
            raise WrongResult(f"verify raises {type(error).__name__}: {message:.1000}".rstrip(": ")) from None
        is_flag = "bool" in str(getattr(answer, "dtype", "")) and getattr(answer, "shape", ()) in ((), (1,))
        if not (answer is None or isinstance(answer, bool) or is_flag):
            raise InputError(f"verify must return True or False, not {answer!r:.60}; use such as np.allclose")
        if answer is not None and not answer:
            raise WrongResult(f"verify returns {answer}")
