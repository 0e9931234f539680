"""Asks constraints about a configuration of which only some parameters are chosen.

`lambda a, b, c: a * b == 64 and c % a == 0` refuses most a and b before it looks at c. So it is called with a
stand-in for c that gives up when touched, and a refusal rules out every c at once.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from tilewright.core.errors import InputError
from tilewright.tuning.space.formulas import Formula


class _Undecided(BaseException):
    """Not an Exception, which a constraint might catch."""


def _give_up(*_: object) -> NoReturn:
    raise _Undecided


_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = (
    "eq ne lt le gt ge bool hash int float index abs neg pos invert round trunc floor ceil len iter getitem"
)
_TOUCHES = f"{_BINARY} r{_BINARY.replace(' ', ' r')} {_OTHERS} contains str repr format getattribute"
_UNCHOSEN = type("Unchosen", (), {f"__{name}__": _give_up for name in _TOUCHES.split()})()


class Constraints:
    def __init__(self, rules: Sequence[Formula], parameters: Mapping[str, Sequence[Any]]) -> None:
        self._rules = rules
        self._by_name = {name: [rule for rule in rules if name in rule.names] for name in parameters}
        # A stand-in cannot intercept `is`, which is used on flags and None. So those parameters get none.
        self._compared_by_identity = {
            name for name, values in parameters.items() if {bool, type(None)} & set(map(type, values))
        }
        groups = [{name} for name in parameters]
        for rule in rules:
            touched = [group for group in groups if not group.isdisjoint(rule.names)]
            groups = [group for group in groups if group not in touched] + [set().union(*touched)]
        self.groups = [[name for name in parameters if name in group] for group in groups]
        """The parameters, in groups such that no constraint spans two."""

    def allow(self, config: Mapping[str, Any]) -> bool:
        return all(rule(config) for rule in self._rules)

    def may_allow(self, chosen: Mapping[str, Any], newest: str) -> bool:
        """False only if no values of the other parameters would do."""
        return all(self._may_hold(rule, chosen) for rule in self._by_name[newest])

    def _may_hold(self, rule: Formula, chosen: Mapping[str, Any]) -> bool:
        missing: Collection[str] = [name for name in rule.names if name not in chosen]
        if not self._compared_by_identity.isdisjoint(missing):
            return True
        try:
            return bool(rule({**chosen, **dict.fromkeys(missing, _UNCHOSEN)}))
        except (_Undecided, InputError):
            # An error may come of values that an earlier constraint refuses. If not, `allow` reports it.
            return True
