"""`tvm.autotvm`: its templates and logs, over Tilewright's tuner."""

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.autotvm import callback, measure, record, task, tuner
from tilewright.compat.tvm.autotvm.measure import (
    LocalBuilder,
    LocalRunner,
    MeasureInput,
    MeasureResult,
    measure_option,
)
from tilewright.compat.tvm.autotvm.record import apply_history_best
from tilewright.compat.tvm.autotvm.task import get_config, template

__all__ = [
    "LocalBuilder",
    "LocalRunner",
    "MeasureInput",
    "MeasureResult",
    "apply_history_best",
    "callback",
    "get_config",
    "measure",
    "measure_option",
    "record",
    "task",
    "template",
    "tuner",
]
__getattr__ = missing_names("tvm.autotvm")
