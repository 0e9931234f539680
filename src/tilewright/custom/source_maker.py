"""A user's source with macros, as a maker of candidates."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.program import Launch
from tilewright.custom.arguments import code_of, taken
from tilewright.custom.constraints import ArgumentConstraints
from tilewright.custom.headers import Headers
from tilewright.custom.operator import TunedArguments, TunedKernel
from tilewright.custom.source import Recipe, SourceKernel, included_files, prune_reason
from tilewright.custom.task import Maker
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.fingerprints import of_file
from tilewright.tuning.space import Config, Space, config_text


class SourceMaker(Maker):
    def __init__(
        self, kernel: SourceKernel, space: Space, args: Any, device: DeviceInfo, on_cluster: bool
    ) -> None:
        parameters, self._device, self._on_cluster = kernel._parameters, device, on_cluster
        self.title, self.names = kernel.entry, [each.name for each in parameters or ()]
        self.args = taken(args, parameters, kernel.entry)
        self.written = [
            place
            for place, arg in enumerate(self.args)
            if isinstance(arg, np.ndarray) and not (parameters and parameters[place].is_const)
        ]
        self._recipe = Recipe(kernel, space.parameters, "".join(map(code_of, self.args)))
        self._headers = Headers(device, compiled_here=not on_cluster)

    def identity(self) -> object:
        return self._recipe.identity()

    def launches(self, config: Config) -> Sequence[Launch]:
        launch = self._recipe.launch(config, self.args)
        return [replace(launch, kernel=self._headers.tied(launch.kernel))]

    def design(self, config: Config) -> str:
        launch = self._recipe.launch(config, self.args)
        facts = []
        if self._device.kind != "cpu":
            grid, block = (
                "x".join(map(str, each)).removesuffix("x1").removesuffix("x1")
                for each in (launch.grid, launch.block)
            )
            facts.append(f"{grid} blocks of {block}")
        if launch.shared_bytes:
            facts.append(f"{launch.shared_bytes} shared bytes")
        if launch.local_bytes:
            facts.append(f"{'+'.join(str(size) for _, size in launch.local_bytes)} local bytes")
        if callable(self._recipe.kernel.options) and (options := self._recipe.options(config)):
            # In one word, since designs are compared whatever the order of their words.
            facts.append(f"options {';'.join(options)}")
        if not prune_reason(launch, self._device) and (
            fingerprint := self._headers.fingerprint(launch.kernel)
        ):
            facts.append(f"source {fingerprint[:12]}")
        return (config_text(config, " ") + (f" ({', '.join(facts)})" if facts else "")).strip()

    def read_ahead(self, configs: Sequence[Config]) -> None:
        self._headers.read_ahead(
            [self._recipe.compilable(each) for each in configs if not self.prune_reason(each)]
        )

    def require_unchanged(self, config: Config) -> None:
        self._headers.require_unchanged(self._recipe.compilable(config))

    def tried(self, config: Config) -> None:
        if not self._headers.compiler_checks:
            self.require_unchanged(config)

    def shared_files(self, config: Config) -> Sequence[Path]:
        if self._on_cluster and self._recipe.compilable(config).reads_files:
            return included_files(self._recipe.kernel, config, system=False)
        return ()

    def close(self) -> None:
        self._headers.close()

    def prune_reason(self, config: Config) -> str | None:
        return prune_reason(self._recipe.launch(config, self.args), self._device)

    def callable(self, config: Config, outputs: Collection[int], where: ArgumentConstraints) -> TunedKernel:
        [launch] = self.launches(config)
        files = included_files(self._recipe.kernel, config, system=False) if launch.kernel.reads_files else ()
        headers = {str(path.absolute()): of_file(path) or "" for path in files}
        tuned = TunedArguments.on(self.args, outputs)
        return TunedKernel(self._recipe, config, launch.kernel, tuned, self._device.name, headers, where)
