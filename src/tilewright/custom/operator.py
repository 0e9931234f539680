"""A tuned source kernel, as an operator."""

import math
import os
import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from operator import index
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np

from tilewright.core.dtypes import DTYPES, DType, dtype_of
from tilewright.core.errors import FileError, InputError
from tilewright.core.program import Kernel, Program
from tilewright.core.signature import Access, ArrayParameter, Parameter, ScalarParameter, Shape, Signature
from tilewright.custom.arguments import HostArgument
from tilewright.custom.constraints import ArgumentConstraints
from tilewright.custom.source import KINDS, Geometry, Recipe, SourceKernel, prune_reason
from tilewright.operators import saving
from tilewright.operators.binding import Binding, CallShape, OutputsOverlap
from tilewright.operators.deferred import DeferredOperator
from tilewright.operators.dispatch import Dispatch, Specialization
from tilewright.operators.export.by_signature import made_up
from tilewright.operators.tracing import untraced
from tilewright.runtime import affinity, forks
from tilewright.runtime.arrays import to_host
from tilewright.runtime.cache import digest
from tilewright.runtime.device import Executable, Stream
from tilewright.runtime.fingerprints import of_file
from tilewright.runtime.registry import open_device, parse_name
from tilewright.tuning.space import Config

# Version 2 added C++, the bytes of `__local` arguments, and constraints.
VERSION = 2
_OPENMP = re.compile(r"\bomp\b")


class TunedArguments(NamedTuple):
    """What a kernel's calls are held to: the arguments that it was verified on."""

    dtypes: Sequence[DType]
    shapes: Sequence[Shape | None]
    """None for a number."""
    numbers: Sequence[Any]
    """None for an array."""
    outputs: Collection[int]
    aliases: Collection[tuple[int, int]]

    @classmethod
    def on(cls, args: Sequence[HostArgument], outputs: Collection[int]) -> "TunedArguments":
        is_array = [isinstance(arg, np.ndarray) for arg in args]
        return cls(
            [dtype_of(arg.dtype) for arg in args],
            [arg.shape if array else None for arg, array in zip(args, is_array, strict=True)],
            [None if array else arg.item() for arg, array in zip(args, is_array, strict=True)],
            sorted(outputs),
            [(i, j) for j in range(len(args)) for i in range(j) if is_array[i] and args[i] is args[j]],
        )


class TunedKernel(DeferredOperator):
    """Takes the arguments that it was tuned with, or others of their types, and returns nothing."""

    _noun = "the kernel"
    _drops_programs = True

    def __init__(
        self,
        recipe: Recipe,
        config: Config,
        kernel: Kernel,
        tuned: TunedArguments,
        device: str,
        headers: Mapping[str, str],
        where: ArgumentConstraints,
        fixed: Collection[int] = (),
    ) -> None:
        """`headers` maps the path of each of the user's headers to its digest.

        `fixed` has the positions of the numbers that must keep their tuned values.
        """
        self._recipe, self._kernel, self._tuned = recipe, kernel, tuned
        self._headers, self._fixed, self.config = headers, fixed, dict(config)
        self._config, self._where = config, where
        super().__init__(_signature_of(recipe, tuned), device)
        self._openmp_pins = affinity.openmp_pins_threads()
        self._may_use_openmp = device == "cpu" and (kernel.reads_files or bool(_OPENMP.search(kernel.source)))

    @property
    def source(self) -> str:
        """With its macros defined."""
        return self._recipe.text(self._config)

    def __repr__(self) -> str:
        return f"TunedKernel({self._recipe.kernel.entry}, {self._device_name}, {self.config})"

    def _specialize(self, shape: CallShape) -> Specialization:
        """A program is named by its geometry."""
        recipe, parameters = self._recipe, self._signature.parameters
        for position in self._fixed:
            if shape.numbers[position] != (tuned := self._tuned.numbers[position]):
                raise InputError(
                    f"{parameters[position].name} must be {tuned}: the kernel was saved with a grid or a "
                    "constraint that a Python function gave for that; write them as strings, or pickle it"
                )
        self._where.require(self._config, shape.numbers)
        depends_on = [
            *self._fixed,
            *self._where.positions.values(),
            *(recipe.numbers[name] for name in recipe.numbers_used),
            *self._sizes_given(shape),
        ]
        return Specialization(recipe.geometry(self._config, shape.numbers), [self._arguments()], depends_on)

    def _sizes_given(self, shape: CallShape) -> list[int]:
        """An array of another size needs an integer to tell the kernel so.

        Returns the one relied on, if any.
        """
        tuned, parameters = self._tuned, self._signature.parameters
        integers = [position for position, number in enumerate(tuned.numbers) if isinstance(number, int)]
        changed = [position for position in integers if shape.numbers[position] != tuned.numbers[position]]
        for parameter, given, before in zip(parameters, shape.shapes, tuned.shapes, strict=True):
            if given is None or before is None or math.prod(given) == math.prod(before):
                continue
            is_smaller = math.prod(given) < math.prod(before)
            if not integers or (is_smaller and not changed):
                raise InputError(
                    f"{parameter.name} has shape {given}, and the kernel was verified on {before} with "
                    f"{'these same integers' if integers else 'no integer that gives a size'}; tune "
                    "it for this size"
                )
            if is_smaller:
                return changed[:1]
        return []

    def _build(self, key: Geometry) -> Program:
        launch = key.launch(self._kernel)
        if reason := prune_reason(launch, self._device.info):
            raise InputError(f"cannot launch {self._recipe.kernel.entry} for these arguments: {reason}")
        return Program(self._signature, [launch])

    @untraced
    def _checked_call(self, arguments: tuple[Any, ...]) -> Any:
        try:
            return super()._checked_call(arguments)
        except OutputsOverlap:
            # An input that is not const may have been taken for an output. A run on copies tells.
            copies = [
                each if shape is None else np.array(to_host(each, "an array"))
                for each, shape in zip(arguments, self._tuned.shapes, strict=True)
            ]
        before = deepcopy(copies)
        self._call(tuple(copies))
        changed = [
            i
            for i, shape in enumerate(self._tuned.shapes)
            if shape is not None and copies[i].tobytes() != before[i].tobytes()
        ]
        if changed:
            signature = _signature_of(self._recipe, self._tuned._replace(outputs=changed))
            binding = Binding(signature, arguments, self._device, self._noun, self._spare)
            with binding.queueing() as stream:
                self._dispatch(binding).queue(stream)
        return None

    def _dispatch(self, binding: Binding) -> Dispatch:
        work = super()._dispatch(binding)
        if self._may_use_openmp and (forks.is_child or self._openmp_pins):
            return Dispatch(
                [run._replace(executable=partial(_beside_openmp, run.executable)) for run in work.runs]
            )
        return work

    def export(self, folder: str | os.PathLike[str], name: str = "kernel", *, args: Any = None) -> None:
        """By default the example has the tuned shapes and numbers, with made-up contents."""
        if args is None:
            tuned = zip(self._signature.parameters, self._tuned.shapes, self._tuned.numbers, strict=True)
            args = made_up(
                [
                    replace(each, shape=shape)
                    if isinstance(each, ArrayParameter)
                    else replace(each, default=number)
                    for each, shape, number in tuned
                ]
            )
        super().export(folder, name, args=args)

    def __copy__(self) -> Self:
        """It stays the code that was verified, whatever has become of its headers."""
        parts = self._recipe, self._config, self._kernel, self._tuned, self._device_name
        return type(self)(*parts, self._headers, self._where, self._fixed)

    def _saved(self) -> saving.Saved:
        """A file holds no Python, so what a function gives is kept as its value."""
        recipe, source, tuned = self._recipe, self._recipe.kernel, self._tuned
        geometry: Sequence[Any] = source.grid, source.block, source.shared_bytes
        fixed, rules = set(self._fixed), self._where.rules
        if not source._is_for_cpu and not all(map(_is_plain, geometry)):
            grid, block, shared_bytes, local_bytes = recipe.geometry(self._config, tuned.numbers)
            sizes = {name: dict(local_bytes)[place] for name, place in source._locals.items()}
            geometry = grid, block, sizes or shared_bytes
            fixed |= {recipe.numbers[name] for name in recipe.numbers_used}
        if not all(map(_is_plain, rules)):
            rules, fixed = [], fixed | set(self._where.positions.values())
        facts = {
            "source": source.source,
            "entry": source.entry,
            "language": source.language,
            "options": recipe.options(self._config),
            "file": [str(source._folder), source._name],
            "headers": self._headers,
            "geometry": geometry,
            "where": rules,
            "fixed": sorted(fixed),
            "config": self._config,
            "dtypes": [
                each.name if each.name in DTYPES else np.lib.format.dtype_to_descr(each.numpy)
                for each in tuned.dtypes
            ],
            **{name: getattr(tuned, name) for name in ("shapes", "numbers", "outputs", "aliases")},
        }
        return saving.Saved("kernel", facts, {}, version=VERSION)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle keeps the functions too."""
        saved, source = self._saved(), self._recipe.kernel
        functions = cloudpickle.dumps((source.grid, source.block, source.shared_bytes))
        facts = {
            **saved.facts,
            "functions": functions,
            "rules": cloudpickle.dumps(self._where.rules),
            "fixed": sorted(self._fixed),
        }
        return replace(saved, facts=facts).reduced(self._device_name)


def restore(saved: saving.Saved, device: Any, threads: int | None, limits: bool) -> TunedKernel:
    """Its own headers must be where and as they were, since nothing here can verify it again."""
    facts = saved.facts
    with saved.parsing():
        grid, block, shared_bytes = (
            pickle.loads(facts["functions"]) if "functions" in facts else facts["geometry"]
        )
        source = SourceKernel(
            facts["source"],
            facts["entry"],
            facts["language"],
            grid,
            block,
            shared_bytes=shared_bytes,
            options=facts["options"],
        )
        source._folder, source._name = Path(facts["file"][0]), facts["file"][1]
        tuned = TunedArguments(
            [dtype_of(np.lib.format.descr_to_dtype(each)) for each in facts["dtypes"]],
            [None if each is None else tuple(each) for each in facts["shapes"]],
            list(facts["numbers"]),
            list(map(index, facts["outputs"])),
            [(i, j) for i, j in facts["aliases"]],
        )
        config = {name: _with_tuples(value) for name, value in facts["config"].items()}
        codes = (
            dtype.struct_code if shape is None else "P"
            for dtype, shape in zip(tuned.dtypes, tuned.shapes, strict=True)
        )
        recipe, headers = Recipe(source, config, "".join(codes)), dict(facts["headers"])
        rules = pickle.loads(facts["rules"]) if "rules" in facts else facts.get("where")
        where = ArgumentConstraints(rules, config, recipe.numbers)
        fixed = [range(len(tuned.numbers))[each] for each in facts["fixed"]]
        if len(tuned.numbers) != len(tuned.dtypes):
            raise ValueError("its numbers and its types do not agree")
    kind = KINDS[source.language]
    if threads is not None or parse_name(device or kind)[0] != kind:
        raise InputError(
            f"{saved.path} holds a {source.language} kernel; load it on {kind}, with no threads="
        )
    for path, before in headers.items():
        if of_file(path) != before:
            raise FileError(
                f"cannot load {saved.path}: its header {path} is missing or has changed; restore it, or "
                "tune again"
            )
    kernel = recipe.compilable(config)
    if kernel.reads_files:
        # So that no binary of other headers can stand in for it.
        kernel = replace(kernel, source=f"{kernel.source}\n// Headers {digest(headers)}\n")
    target = open_device(device or kind)
    loaded = TunedKernel(recipe, config, kernel, tuned, target.info.name, headers, where, fixed)
    target.compile(kernel)
    return loaded


def _signature_of(recipe: Recipe, tuned: TunedArguments) -> Signature:
    declared, parameters = recipe.parameters, list[Parameter]()
    # A grid that no number of the call shapes covers only the arrays that it was written for.
    has_fixed_grid = not recipe.kernel._is_for_cpu and not recipe.numbers_used
    for position, (dtype, shape) in enumerate(zip(tuned.dtypes, tuned.shapes, strict=True)):
        name = declared[position].name if declared else f"argument {position}"
        if shape is None:
            parameters.append(ScalarParameter(name, dtype))
            continue
        access = Access.UPDATE if position in tuned.outputs else Access.MUTABLE
        if declared and declared[position].is_const:
            access = Access.READ
        parameters.append(ArrayParameter(name, dtype, shape if has_fixed_grid else None, access))
    return Signature(tuple(parameters), aliases=frozenset(tuned.aliases))


def _beside_openmp(executable: Executable, stream: Stream, *values: Any) -> None:
    """OpenMP may pin the calling thread, and hangs on the thread that forked."""
    with affinity.restoring():
        forks.off_the_forking_thread(partial(executable, stream, *values))


def _is_plain(geometry: Any) -> bool:
    if isinstance(geometry, dict):
        geometry = list(geometry.values())
    return (
        all(map(_is_plain, geometry)) if isinstance(geometry, list | tuple) else type(geometry) in (int, str)
    )


def _with_tuples(value: Any) -> Any:
    """JSON has made lists of them."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value
