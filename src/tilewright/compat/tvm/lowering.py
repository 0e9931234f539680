"""`tvm.lower`, whose result has the methods of TVM's `IRModule` that scripts use to print it."""

from typing import Any

from tilewright.te.lowering import lower as lowering


class IRModule(lowering.Lowered):
    def script(self, **style: Any) -> str:
        return str(self)

    astext = script

    def show(self, **style: Any) -> None:
        print(self)

    def __getitem__(self, key: Any) -> str:
        """A module's one function is looked up by name."""
        return self if key == self.function.name else super().__getitem__(key)


def lower(*args: Any, **options: Any) -> IRModule:
    module = IRModule(lowered := lowering.lower(*args, **options))
    vars(module).update(vars(lowered))
    return module
