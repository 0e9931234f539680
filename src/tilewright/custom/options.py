"""A source kernel's compiler options, which may differ from one configuration to the next."""

import re
from collections.abc import Callable, Collection
from typing import Any

from tilewright.core.errors import InputError
from tilewright.tuning.space import Config, config_text
from tilewright.tuning.space.formulas import formula

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def checked_options(options: Any, where: str = "") -> tuple[str, ...]:
    if not isinstance(options, list | tuple) or not all(isinstance(each, str) for each in options):
        raise InputError(f'options must be a list of strings, such as ["-O2"], not {options!r}{where}')
    return tuple(options)


def options_by_config(given: Any, names: Collection[str]) -> Callable[[Config], tuple[str, ...]]:
    """From a function of the parameters, or from strings in which `{NAME}` stands for a parameter's value."""
    if callable(given):
        function = formula(given, "options", names)
        return lambda config: checked_options(function(config), f" for {config_text(config)}")
    return lambda config: tuple(word for option in given for word in _filled(option, config))


def _filled(option: str, config: Config) -> list[str]:
    """A placeholder by itself stands for several options if it is a tuple, and for none if it is empty."""
    if (whole := _PLACEHOLDER.fullmatch(option)) and whole[1] in config:
        value = config[whole[1]]
        return [
            str(each) for each in (value if isinstance(value, tuple) else [value]) if each not in ("", None)
        ]
    # Braces in a definition are C's own, and the parameter in them is a macro already.
    if option.startswith("-D"):
        return [option]
    return [_PLACEHOLDER.sub(lambda match: str(config.get(match[1], match[0])), option)]
