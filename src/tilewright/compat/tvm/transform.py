"""`tvm.transform`."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from tilewright.compat.lacking import missing_names, unsupported

__getattr__ = missing_names("tvm.transform")


def refuse_passes(options: Mapping[str, Any]) -> None:
    """A custom pass changes what a program computes, so it cannot be passed over as a hint can."""
    if any(key.endswith("add_lower_pass") and passes for key, passes in options.items()):
        raise unsupported("tvm.tir.add_lower_pass")


class PassContext(nullcontext["PassContext"]):
    """Its options are hints to TVM's passes, and change nothing here."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Any = None,
        disabled_pass: Any = None,
        instruments: Any = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(self)
        self.opt_level, self.config = opt_level, dict(config or {})
        refuse_passes(self.config)
