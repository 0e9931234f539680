"""`tvm.autotvm.measure`. Of its options only the runner's timeout and its cache flush change anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.autotvm.space import Config
from tilewright.core.errors import InputError

__getattr__ = missing_names("tvm.autotvm.measure")

ERROR_NUMBERS = {"ok": 0, "pruned": 1, "compile_error": 1, "crash": 4, "wrong": 5, "timeout": 7}


class MeasureInput(NamedTuple):
    target: Any
    task: Any
    config: Config


class MeasureResult(NamedTuple):
    costs: Sequence[Any]
    """Seconds, or for a failure its message."""
    error_no: int
    all_cost: float
    timestamp: float


class LocalBuilder:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Candidates always compile on every core."""


class LocalRunner:
    def __init__(
        self,
        timeout: float = 10,
        number: int = 4,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        cooldown_interval: float = 0.1,
        enable_cpu_cache_flush: bool = False,
        module_loader: Any = None,
    ) -> None:
        self.timeout, self.cache = timeout, "cold" if enable_cpu_cache_flush else "warm"


def measure_option(builder: Any, runner: Any) -> dict[str, Any]:
    builder = LocalBuilder() if builder == "local" else builder
    runner = LocalRunner() if runner == "local" else runner
    if not isinstance(builder, LocalBuilder) or not isinstance(runner, LocalRunner):
        raise InputError('builder and runner must be "local", or a LocalBuilder and a LocalRunner')
    return {"builder": builder, "runner": runner}
