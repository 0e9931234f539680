"""The problems that `tilewright gemm` is given: one shape, the buckets of a range of m, or a file's list."""

import sys
from pathlib import Path

from tilewright.cli.batch.outputs import Outputs, export_files, in_new_folders
from tilewright.core.errors import InputError
from tilewright.gemm.shapes import read_shapes
from tilewright.gemm.shapes.shape import Options
from tilewright.gemm.sizes import ranged_sizes
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.task import require_room
from tilewright.gemm.tuning import bucket_budgets
from tilewright.operators import export
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.files import check_outputs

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
        if file and sizes != (None, None, None):
            raise InputError("--shapes gives the sizes; leave out --m, --n and --k")
        m, n, k = (usual if size is None else size for size, usual in zip(sizes, _DEFAULT_SIZES, strict=True))
        selection, asked = Selection(None, *options), ranged_sizes(_rows(str(m)), n, k)
        if file:
            listed = read_shapes(file)
            self._by_shape = listed.catalogues(options, device)
            for note in listed.notes:
                print(f"{file}: {note}", file=sys.stderr)
        else:
            self._by_shape = [selection.catalogues(*each, device) for each in asked.buckets]
        self.catalogues = [catalogue for shape in self._by_shape for catalogue in shape]
        self.least_m, self._device = asked.least, device
        for each in self.catalogues:
            asked.require_served(each.problem)
        if options.group_count is not None and not any(each.problem.grouped for each in self.catalogues):
            print("--group_count is for the grouped kinds; --kernels=grouped selects them", file=sys.stderr)

    def budgets(self, budget: float) -> list[float]:
        """For each catalogue. A shape's catalogues share its budget, and a range's buckets share one too."""
        count = len(self._by_shape)
        shares = [budget] * count if self.least_m is None else bucket_budgets(count, budget)
        return [
            share / len(shape) for shape, share in zip(self._by_shape, shares, strict=True) for _ in shape
        ]

    def check(self, inputs: list[Path | None], outputs: Outputs) -> None:
        """Refuses outputs that do not suit these problems, and problems too large for the device."""
        count = len(self.catalogues)
        if outputs.t4 and count > 1:
            raise InputError(f"--t4 takes the trials of one problem, and this run has {count}")
        if outputs.export:
            export.check(outputs.export, "gemm", self._device)
            exported = in_new_folders(export_files(outputs.export, "gemm"))
            check_outputs(inputs, [*outputs.files, *exported], FILE_OPTIONS)
        operators = count if self.least_m is None else max(map(len, self._by_shape))
        if (outputs.save or outputs.export) and operators > 1:
            raise InputError(
                f"--{'save' if outputs.save else 'export'} takes one operator, "
                f"and this run has {operators} shapes, kinds or sets of operands"
            )
        for each in self.catalogues:
            require_room(each.problem, self._device)


def _rows(text: str) -> int | list[int]:
    try:
        first, *others = map(int, text.split(":", 1))
    except ValueError:
        raise InputError(f"--m must be a whole number, or a range such as 1:512, not {text!r}") from None
    return [first, *others] if others else first
