"""The parts of TVM that Tilewright does not have, which say so by name."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tilewright.core.errors import UnsupportedError

_TITLES = {"relay": "Relay", "relax": "Relax", "rpc": "RPC", "script": "TVMScript"}
_PARTS = {
    "tvm": "relay relax topi rpc auto_scheduler meta_schedule script dlight micro ir ir_pass arith hybrid "
    "IRModule register_func get_global_func register_intrin_rule decl_tensor_intrin decl_buffer extern "
    "call_packed call_extern call_pure_extern call_pure_intrin ir_builder metal rocm vulkan",
    "tvm.autotvm": "RPCRunner register_topi_compute register_topi_schedule tophub graph_tuner",
    "tvm.autotvm.measure": "RPCRunner",
    "tvm.autotvm.record": "split_workload",
    "tvm.autotvm.task": "extract_from_program ApplyConfig",
    "tvm.contrib": "cblas cublas cudnn graph_executor graph_runtime tedd download",
    "tvm.nd": "from_dlpack",
    "tvm.testing": "main requires_cuda requires_gpu requires_llvm uses_gpu parametrize_targets",
    "tvm.tir": "Schedule PrimFunc BufferStore decl_buffer call_packed call_extern call_pure_extern "
    "call_intrin call_llvm_intrin call_llvm_pure_intrin ir_builder transform analysis stmt_functor",
    "tvm.transform": "Sequential module_pass",
}


def unsupported(name: str) -> UnsupportedError:
    title = _TITLES.get(name.split(".")[1])
    return UnsupportedError(
        f"{name}{f' ({title})' if title else ''} is not supported by Tilewright, "
        "which runs tensor expressions and their schedules"
    )


def importable(module: str) -> ModuleType:
    """For a module that scripts often import and do not use. It says what it lacks when they do."""

    def look_up(name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else unsupported(f"{module}.{name}")

    made = ModuleType(module)
    vars(made)["__getattr__"] = look_up
    return made


def missing_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module that stands for TVM's `module`."""

    def look_up(name: str) -> Any:
        if name in _PARTS.get(module, "").split():
            raise unsupported(f"{module}.{name}")
        raise AttributeError(f"Tilewright's {module} has no attribute {name!r}")

    return look_up
