"""`update_values`: how new values reach a sparse operator, and all the operators that follow it."""

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.core.program import Array, Launch
from tilewright.operators.tracing import enrol
from tilewright.runtime.device import Device, LoadedProgram
from tilewright.sparse import scattering
from tilewright.sparse.choosing import design_after_update, launches_for
from tilewright.sparse.graph.design import Design
from tilewright.sparse.intake import transposed
from tilewright.sparse.packing.steps import Vectors
from tilewright.sparse.problem import Matrix
from tilewright.sparse.task import SpmvTask
from tilewright.sparse.updating import Order, ready_values, with_values
from tilewright.tuning.records import Result


class NewValues:
    """The part of `SparseOperator` that changes its values. The attributes are described there."""

    dtype: np.dtype[Any]
    tuning: Result | None
    _held: Matrix
    _design: Design
    _device: Device
    _order: Order | None
    _changing: Any
    _version: Array
    _programs: Any
    _partner: Callable[[], Any]
    _wider: dict[str, Any]
    _reordered: Callable[[], Any]
    _followers: weakref.WeakSet[Any]
    _mirrors: weakref.WeakSet[scattering.Mirror]
    _routes: dict[str, scattering.Route]
    _read_values: Callable[[], Array] | None

    if TYPE_CHECKING:

        @property
        def _matrix(self) -> Matrix: ...
        def _task(self, matrix: Matrix) -> SpmvTask: ...
        def _packed(self, vectors: Vectors, matrix: Matrix) -> list[Launch]: ...
        def _own_programs(self) -> dict[Any, Any]: ...
        def _adopt(self, task: SpmvTask, design: Design, launches: list[Launch]) -> None: ...
        def _verify(self, task: SpmvTask, loaded: LoadedProgram, vectors: Vectors) -> None: ...

    def update_values(self, data: Any) -> None:
        """Takes new values for the same entries, with no new search.

        Args:
            data: A sparse matrix; or an array, in the order of the `data` of the matrix that was tuned.

        Example:
            op.update_values(2 * A)
        """
        with self._changing:
            family, held = self._family(), self._held
            ready = ready_values(held, self._order, data, self._device)
            values, order = ready or (with_values(held, self._order, data).values, Order())
            route = self._routes.get(order.format)
            try:
                if route and route.programs == [[*each._programs.values()] for each in family]:
                    for each, read in zip(family, route.readers, strict=True):
                        each._read_values = read
                    route.write(values)
                else:
                    self._update_and_verify(values, order)
            finally:
                # An update that is undone replaces the programs too, which followers share.
                for each in family:
                    each._version = each._version + 1
                    for follower in list(each._followers):
                        follower._values_changed()

    def _update_and_verify(self, values: Any, order: Order) -> None:
        """Through a new route, which later updates can take unverified; or else by packing again."""
        changes = list(self._with_derived(with_values(self._held, order, values)))
        before = [(each, each._matrix) for each, _ in changes]
        try:
            if not all(each._can_scatter(self.dtype) for each, _ in changes):
                for each, new in changes:
                    each._revalue(new)
                return
            probe = with_values(self._held, order, scattering.probe_values(self._held.nnz, self.dtype))
            members = [
                scattering.Member(each._own_programs(), list(each._mirrors), each._packed, own, each._design)
                for each, own in self._with_derived(probe)
            ]
            route = scattering.Route(members, self._device)
            route.write(values)
            for each, new in changes:
                each._held = new
                for vectors, loaded in each._own_programs().items():
                    each._verify(each._task(new), loaded, vectors)
            self._routes[order.format] = route
        except BaseException:
            for each, old in before:
                each._revalue(old)
            raise

    def _family(self, source: "NewValues | None" = None) -> list["NewValues"]:
        """Those of `_with_derived`, in its order."""
        partner = self._partner()
        others = partner._family(self) if partner is not None and partner is not source else []
        others += [each for wider in self._wider.values() for each in wider._family()]
        reordered = self._reordered()
        return [self, *others] if reordered is None else [self, *others, reordered]

    def _can_scatter(self, dtype: np.dtype[Any]) -> bool:
        """Work in a caller's OpenCL context cannot be waited for, so programs there are made afresh."""
        is_plain = self.dtype == dtype and self._design.takes_any_values
        has_one_context = len(self._own_programs()) == len(self._programs)
        return is_plain and has_one_context and 0 < self._held.nnz <= scattering.MAX_ENTRIES

    def _with_derived(
        self, matrix: Matrix, source: "NewValues | None" = None
    ) -> Iterator[tuple["NewValues", Matrix]]:
        """This operator and all that follow its values, each with its own form of a new matrix."""
        yield self, matrix
        if (partner := self._partner()) is not None and partner is not source:
            yield from partner._with_derived(transposed(matrix), self)
        for wider in self._wider.values():
            yield from wider._with_derived(matrix.astype(wider.dtype))
        if (reordered := self._reordered()) is not None:
            yield reordered, reordered._reordering.applied(matrix)

    def _revalue(self, matrix: Matrix) -> None:
        task = self._task(matrix)
        design = design_after_update(self._design, self.tuning, task)
        launches = launches_for(task, design)
        if design != self._design and self._device.info.kind == "cuda":
            self._retire()
        self._adopt(task, design, launches)

    def _retire(self) -> None:
        """A captured graph may still run the old kernels: it gets NaNs, and not the old values."""
        task = self._task(self._matrix)
        task.planner.stores_nans = True
        for vectors, old in self._own_programs().items():
            launches = launches_for(task, self._design, vectors)
            for dictionary in (
                array for array in scattering.constants_of(launches) if array.dtype == self.dtype
            ):
                dictionary.fill(np.nan)
            old.reload(launches)
        # So that torch.compile captures its graphs again.
        self._key = enrol(self)
