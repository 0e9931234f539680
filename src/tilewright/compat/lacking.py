"""The parts of TVM that Tilewright does not have. They can be imported, and say so by name when used."""

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, NoReturn

from tilewright.core.errors import UnsupportedError

_TITLES = {"relay": "Relay", "relax": "Relax", "rpc": "RPC", "script": "TVMScript"}
_PARTS = {
    "tvm": "relay relax rpc meta_schedule script dlight micro ir ir_pass arith hybrid "
    "IRModule register_func get_global_func register_intrin_rule decl_tensor_intrin decl_buffer extern "
    "call_packed call_extern call_pure_extern call_pure_intrin ir_builder metal rocm vulkan",
    "tvm.autotvm": "RPCRunner register_topi_compute register_topi_schedule tophub graph_tuner",
    "tvm.autotvm.measure": "RPCRunner",
    "tvm.autotvm.record": "split_workload",
    "tvm.autotvm.task": "extract_from_program ApplyConfig",
    "tvm.nd": "from_dlpack",
    "tvm.tir": "Schedule PrimFunc BufferStore decl_buffer call_packed call_extern call_pure_extern "
    "call_intrin call_llvm_intrin call_llvm_pure_intrin ir_builder transform analysis stmt_functor",
    "tvm.transform": "Sequential module_pass",
}
# These have too many parts to list, so any name that is not here is taken for one of them.
_OPEN_ENDED = ("tvm.auto_scheduler", "tvm.contrib", "tvm.testing", "tvm.topi")
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_USES = (
    "call getitem setitem iter len contains enter exit mro_entries instancecheck subclasscheck "
    "index float fspath neg invert lt le gt ge"
)


def unsupported(name: str) -> UnsupportedError:
    title = _TITLES.get(name.split(".")[1])
    return UnsupportedError(
        f"{name}{f' ({title})' if title else ''} is not supported by Tilewright, "
        "which runs tensor expressions and their schedules"
    )


class Lacking(ModuleType):
    """A module, class or function of TVM's. Its attributes are lacking too, and all else raises."""

    def __getattr__(self, name: str) -> Any:
        if name == "__path__":
            return []
        # Python and its tools probe objects for such names.
        if name.startswith("_"):
            raise AttributeError(name)
        return lacking(f"{self.__name__}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not isinstance(value, Lacking):
            raise unsupported(f"{self.__name__}.{name}")
        super().__setattr__(name, value)

    def __bool__(self) -> bool:
        """Tools that walk `sys.modules` test each entry. Anything else may be a flag, with no value here."""
        return any(module is self for module in list(sys.modules.values())) or self._refuse()

    def __repr__(self) -> str:
        return f"<{self.__name__}, which Tilewright lacks>"

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise unsupported(self.__name__)


for _use in [*_USES.split(), *(side + name for name in _ARITHMETIC.split() for side in ("", "r"))]:
    setattr(Lacking, f"__{_use}__", Lacking._refuse)


@cache
def lacking(name: str) -> Lacking:
    return Lacking(name)


def missing_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module that stands for TVM's `module`."""

    def look_up(name: str) -> Any:
        if name == "__path__":
            # Most of TVM's modules are packages, from which a script may import further ones.
            return []
        if name in _PARTS.get(module, "").split() or (module.startswith(_OPEN_ENDED) and name[:1] != "_"):
            return lacking(f"{module}.{name}")
        raise AttributeError(f"Tilewright's {module} has no attribute {name!r}")

    return look_up
