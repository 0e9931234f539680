"""The problems that `tilewright gemm` is given: one shape, the buckets of a range of m, or a file's list."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.cli.batch.outputs import Outputs, export_files, in_new_folders
from tilewright.core.errors import InputError
from tilewright.gemm.problem import Problem
from tilewright.gemm.shapes import read_shapes
from tilewright.gemm.shapes.configuration import Configuration, read_configuration
from tilewright.gemm.shapes.shape import Options
from tilewright.gemm.sizes import ranged_sizes
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.task import require_room
from tilewright.gemm.tuning import bucket_budgets
from tilewright.operators import export
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.files import check_outputs, user_path

FILE_OPTIONS = "--shapes, --space, --cluster and the outputs"
_DEFAULT_SIZES = 256, 512, 1024


class Shapes:
    """A shape has a catalogue of cases for each kind and set of operands that the options select."""

    def __init__(
        self,
        sizes: tuple[str | None, int | None, int | None],
        file: Path | None,
        options: Options,
        device: DeviceInfo,
    ) -> None:
        is_model = file is not None and file.suffix.lower() == ".json"
        if file and any(size is not None for size in sizes[is_model:]):
            raise InputError(f"--shapes gives the sizes; leave out {'' if is_model else '--m, '}--n and --k")
        m, n, k = (usual if size is None else size for size, usual in zip(sizes, _DEFAULT_SIZES, strict=True))
        selection, asked = Selection(None, *options), ranged_sizes(_rows(str(m)), n, k)
        if file and is_model:
            model = read_configuration(file)
            selection = Selection(None, *options._replace(operands=_operands_of(model, options.operands)))
            self._by_shape = []
            for name, n, k in model.layers:
                print(f"{file}: n = {n} and k = {k} for {name}", file=sys.stderr)
                self._by_shape += [selection.catalogues(end, n, k, device) for end, *_ in asked.buckets]
        elif file:
            listed = read_shapes(file)
            self._by_shape = listed.catalogues(options, device)
            for note in listed.notes:
                print(f"{file}: {note}", file=sys.stderr)
        else:
            self._by_shape = [selection.catalogues(*each, device) for each in asked.buckets]
        self.catalogues = [catalogue for shape in self._by_shape for catalogue in shape]
        self.least_m, self._device = asked.least, device
        self._bucket_count, self._has_file = len(asked.buckets), file is not None
        self.operators: dict[Problem, list[Problem]] = {}
        """The buckets of each operator, under the problem that `operator_for` gives."""
        for each in self.catalogues:
            self.operators.setdefault(self.operator_for(each.problem), []).append(each.problem)
        for each in self.catalogues:
            asked.require_served(each.problem)
        if options.group_count is not None and not any(each.problem.grouped for each in self.catalogues):
            print("--group_count is for the grouped kinds; --kernels=grouped selects them", file=sys.stderr)

    def operator_for(self, problem: Problem) -> Problem:
        return problem if self.least_m is None else replace(problem, m=1)

    def files_to_save(self, path: Path) -> dict[Problem, Path]:
        """For each operator. Several that `--shapes` gives go in a folder, and are named by their sizes."""
        if not self._has_file or (len(self.operators) == 1 and not user_path(path).is_dir()):
            return dict.fromkeys(self.operators, path)
        files, counts = {}, Counter[str]()
        for key, (*_, last) in self.operators.items():
            counts[name := f"{last.m}x{last.n}x{last.k}"] += 1
            files[key] = path / (f"{name}.twk" if counts[name] == 1 else f"{name}-{counts[name]}.twk")
        return files

    def budgets(self, budget: float) -> list[float]:
        """For each catalogue. A shape's catalogues share its budget, and a range's buckets share one too."""
        shares = bucket_budgets(self._bucket_count, budget) * (len(self._by_shape) // self._bucket_count)
        return [
            share / len(shape) for shape, share in zip(self._by_shape, shares, strict=True) for _ in shape
        ]

    def check(self, inputs: list[Path | None], outputs: Outputs) -> None:
        """Refuses outputs that do not suit these problems, and problems too large for the device."""
        count = len(self.catalogues)
        if outputs.t4 and count > 1:
            raise InputError(f"--t4 takes the trials of one problem, and this run has {count}")
        if (outputs.export or (outputs.save and not self._has_file)) and len(self.operators) > 1:
            raise InputError(
                f"--{'export' if outputs.export else 'save'} takes one operator, "
                f"and this run has {len(self.operators)} shapes, kinds or sets of operands"
            )
        written = []
        if outputs.save and outputs.save not in (saved := self.files_to_save(outputs.save).values()):
            if user_path(outputs.save).is_file():
                raise InputError(
                    f"--save needs a folder for {len(saved)} operators, and {outputs.save} is a file"
                )
            outputs, written = replace(outputs, save=None), list(saved)
        if outputs.export:
            export.check(outputs.export, "gemm", self._device)
            written += export_files(outputs.export, "gemm")
        check_outputs(inputs, [*outputs.files, *in_new_folders(written)], FILE_OPTIONS)
        for each in self.catalogues:
            require_room(each.problem, self._device)


def _operands_of(model: Configuration, given: Sequence[str | None]) -> list[str | None]:
    """The options go before the configuration."""
    a, b, c = given
    a = a or f"{model.dtype or 'fp16'}:row"
    return [a, b or f"{a.partition(':')[0]}:{model.layout}", c]


def _rows(text: str) -> int | list[int]:
    try:
        first, *others = map(int, text.split(":", 1))
    except ValueError:
        raise InputError(f"--m must be a whole number, or a range such as 1:512, not {text!r}") from None
    return [first, *others] if others else first
