"""`tvm.auto_scheduler`, over Tilewright's own automatic scheduler."""

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.auto_scheduler.options import (
    EmptyPolicy,
    LocalBuilder,
    LocalRPCMeasureContext,
    LocalRunner,
    PreloadMeasuredStates,
    RandomModel,
    RecordToFile,
    SketchPolicy,
    TuningOptions,
    XGBModel,
)
from tilewright.compat.tvm.auto_scheduler.search_task import ComputeDAG, SearchTask, register_workload

__all__ = [
    "ComputeDAG",
    "EmptyPolicy",
    "LocalBuilder",
    "LocalRPCMeasureContext",
    "LocalRunner",
    "PreloadMeasuredStates",
    "RandomModel",
    "RecordToFile",
    "SearchTask",
    "SketchPolicy",
    "TuningOptions",
    "XGBModel",
    "register_workload",
]
__getattr__ = missing_names("tvm.auto_scheduler")
