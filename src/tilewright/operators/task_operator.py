"""The operator of a family that needs nothing of its own."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np

from tilewright.core.program import Program
from tilewright.operators import saving
from tilewright.operators.operator import Operator
from tilewright.runtime.device import Device
from tilewright.tuning.space import Config


class TaskOperator(Operator):
    """Runs the one program that a task builds for a configuration.

    The task has a `signature`, and is a dataclass whose fields are arrays or JSON values, which is what is
    saved.

    Example:
        class Scale(TaskOperator, family="scale", task=ScaleTask): ...
    """

    _family: ClassVar[str]
    _task_type: ClassVar[Any]

    def __init_subclass__(cls, family: str, task: type) -> None:
        cls._family, cls._task_type = family, task
        saving.RESTORERS[family] = cls._restore

    def __init__(self, task: Any, config: Config, device: Device) -> None:
        super().__init__(task.signature, device)
        self._task, self.config = task, config

    def _build(self, key: None) -> Program:
        return Program(self._signature, self._task.build(self.config))

    def _saved(self) -> saving.Saved:
        fields = {each.name: getattr(self._task, each.name) for each in dataclasses.fields(self._task)}
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        problem = {name: value for name, value in fields.items() if name not in arrays}
        facts = {"problem": problem, "config": self.config, **saving.device_facts(self._device)}
        return saving.Saved(self._family, facts, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        """It names the class, so that another process imports the family."""
        return type(self)._restore, (self._saved(), None, None, False)

    @classmethod
    def _restore(cls, saved: saving.Saved, device: Any, threads: int | None, limits: bool) -> Self:
        target = saved.open_device(device, threads)
        with saved.parsing():
            task, config = (
                cls._task_type(**saved.facts["problem"], **saved.arrays),
                dict(saved.facts["config"]),
            )
            if config not in task.space():
                raise ValueError("its configuration is not in the family's space")
        task.verify(config, target.info)
        return cls(task, config, target)
