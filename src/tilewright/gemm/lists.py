"""The operator for a list of independent products."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.gemm.arguments import ALIGNED, Matrix, reach, target_for
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.operand import MAX_SIZE
from tilewright.gemm.operator import GemmOperator, Route
from tilewright.gemm.problem import shapes_of
from tilewright.gemm.table import Table, TableWriter, entries_of
from tilewright.gemm.task import heuristic
from tilewright.operators.tracing import is_tracing
from tilewright.runtime.arrays import Library, OpenclArrays, adopt

if TYPE_CHECKING:
    from tilewright.operators.export.package import Package

_NAMES = "a", "b", "out"
# The most elements of C in one launch, so that no count of tiles passes 31 bits.
_MOST_ELEMENTS = 1 << 32


class _Matrices(NamedTuple):
    """One of a call's three lists, each matrix contiguous in the operand's layout."""

    arrays: Sequence[Any]
    facts: Array
    """The address, rows and columns of each."""


class ListedOperator(GemmOperator):
    """It takes products of any sizes, and is fastest on those it was tuned for."""

    def __call__(self, a: Sequence[Any], b: Sequence[Any], out: Sequence[Any] | None = None) -> list[Any]:
        """Returns `[x @ y for x, y in zip(a, b)]`."""
        for name, each in zip(_NAMES, (a, b, a if out is None else out), strict=True):
            if not isinstance(each, list | tuple):
                raise InputError(f"{name} must be a list of matrices, not a {type(each).__name__}")
            if len(each) != len(a):
                raise InputError(
                    f"a has {len(a)} matrices and {name} has {len(each)}; give one for each product"
                )
        if not a:
            return []
        if type(a[0]) is not np.ndarray and is_tracing():
            from tilewright.gemm.pytorch import call_list

            return call_list(self, a, b, out)
        route = self._routes.get(type(a[0])) or self._route(a[0])
        if route is None:
            view, restore = adopt(a[0], "a[0]")
            results = self([view, *a[1:]], b, out)
            return list(map(restore, results) if out is None else out)

        left, right = self._inputs(route, a[0], a, 0), self._inputs(route, a[0], b, 1)
        sizes = np.array([left.facts[:, 1], right.facts[:, 2], left.facts[:, 2]], np.int64).T
        if (unequal := sizes[:, 2] != right.facts[:, 1]).any() or sizes.max() > MAX_SIZE:
            i = (unequal | (sizes.max(1) > MAX_SIZE)).argmax()
            raise InputError(
                f"a[{i}] has shape {tuple(left.arrays[i].shape)} and b[{i}] {tuple(right.arrays[i].shape)}; "
                f"they must be m x k and k x n, each size at most {MAX_SIZE:,}"
            )
        views: Sequence[Any] = ()
        if out is None:
            result = self._new_outputs(route, a[0], sizes)
        else:
            views, result = self._given_outputs(route, a[0], out, sizes)
            self._require_apart(left, right, result)
        for some in _launches(sizes, self._problem.groups):
            self._run(route, (left, right, result), some, sizes[some])
        for view, target in zip(views, result.arrays, strict=False):
            if view is not None:
                route.libraries.c.assign(view, target)
        return list(result.arrays if out is None else out)

    def _package(self) -> "Package":
        from tilewright.gemm.exporting import list_package

        general = None if self._device.info.kind == "cpu" else self._general
        return list_package(self._buckets[0], general, self._lines)

    def _surveyed(self, route: Route, given: Sequence[Any], place: int) -> _Matrices | None:
        """All at once, if they are as the first is and need no copy."""
        if any(self._routes.get(kind) is not route for kind in set(map(type, given))):
            return None
        library, alignment = route.libraries.of_place(place), route.libraries.alignment
        facts = library.survey(given, not self._problem.operands[place].by_row, place == 2)
        return (
            None
            if facts is None or (alignment and (facts[:, 0] % alignment).any())
            else _Matrices(given, facts)
        )

    def _placed(self, library: Library, place: int, stored: Sequence[tuple[Any, Any]]) -> _Matrices:
        """From each as it lies in memory, with what `locate` gave."""
        by_row = self._problem.operands[place].by_row
        arrays = [array if by_row else array.T for array, _ in stored]
        facts = [(library.address(at), *array.shape) for array, (_, at) in zip(arrays, stored, strict=True)]
        return _Matrices(arrays, np.array(facts, object if isinstance(library, OpenclArrays) else np.int64))

    def _inputs(self, route: Route, like: Any, given: Sequence[Any], place: int) -> _Matrices:
        library = route.libraries.of_place(place)

        def reached(i: int) -> tuple[Any, Any]:
            array = self._like(route, like, given[i], name := f"{_NAMES[place]}[{i}]")
            if array.ndim != 2:
                raise InputError(f"{name} has shape {tuple(array.shape)}; it must be a matrix")
            form = Matrix.of(name, self._problem.operands[place], tuple(array.shape))
            return reach(library, array, form, route.libraries.alignment)

        first = reached(0)
        return self._surveyed(route, given, place) or self._placed(
            library, place, [first, *map(reached, range(1, len(given)))]
        )

    def _new_outputs(self, route: Route, like: Any, sizes: Array) -> _Matrices:
        library, by_row = route.libraries.c, self._problem.c.by_row
        stored = [library.empty(like, (m, n) if by_row else (n, m)) for m, n, _ in sizes.tolist()]
        if isinstance(library, OpenclArrays):
            return self._placed(library, 2, stored)
        arrays, addresses = zip(*stored, strict=True)
        return _Matrices(
            arrays if by_row else [each.T for each in arrays], np.array([addresses, *sizes.T[:2]]).T
        )

    def _given_outputs(
        self, route: Route, like: Any, out: Sequence[Any], sizes: Array
    ) -> tuple[Sequence[Any], _Matrices]:
        """With each of `out` that the kernel cannot write itself, and None for the others."""
        library = route.libraries.c

        def reached(i: int) -> tuple[Any, tuple[Any, Any]]:
            form = Matrix.of(f"out[{i}]", self._problem.c, tuple(sizes[i, :2].tolist()))
            array = self._like(route, like, out[i], form.name)
            view, target, at = target_for(library, array, form, route.libraries.alignment)
            return None if target is view else array, (target, at)

        first = reached(0)
        if (all_at_once := self._surveyed(route, out, 2)) and (
            all_at_once.facts[:, 1:] == sizes[:, :2]
        ).all():
            return (), all_at_once
        views, stored = zip(first, *map(reached, range(1, len(out))), strict=True)
        return views, self._placed(library, 2, stored)

    def _require_apart(self, *lists: _Matrices) -> None:
        """No output may meet another matrix. All are contiguous by now, so their extents tell."""
        count, facts = len(lists[0].facts), np.concatenate([each.facts for each in lists])
        itemsizes = np.repeat([operand.itemsize for operand in self._problem.operands], count)
        used = np.flatnonzero(nbytes := facts[:, 1] * facts[:, 2] * itemsizes)
        order = used[facts[used, 0].argsort(kind="stable")]
        starts, written = facts[order, 0], order >= 2 * count
        ends = starts + nbytes[order]
        farthest, of_outputs = (np.maximum.accumulate(each)[:-1] for each in (ends, ends * written))
        for late in np.flatnonzero(starts[1:] < np.where(written[1:], farthest, of_outputs))[:1] + 1:
            early = (ends[:late] * (written[:late] | written[late])).argmax()
            one, other = (f"{_NAMES[i // count]}[{i % count}]" for i in order[[late, early]])
            raise InputError(
                f"{one} overlaps {other}, so one would be overwritten while it is in use; use another array"
            )

    def _run(self, route: Route, lists: Sequence[_Matrices], some: Array, sizes: Array) -> None:
        bucket = self._buckets[0] if self._suits(sizes) else self._general
        program = route.programs.get(bucket) or self._program_for(route, bucket)
        if route.staged or isinstance(route.libraries.a, OpenclArrays):
            stored = [
                [each.arrays[i] if operand.by_row else each.arrays[i].T for i in some]
                for each, operand in zip(lists, self._problem.operands, strict=True)
            ]
            return self._run_gathered(route, program, Table.end_to_end(self._problem, sizes.tolist()), stored)
        entries, like = (
            entries_of(np.array([each.facts[some, 0] for each in lists]).T, sizes),
            lists[0].arrays[0],
        )
        stream, at = route.libraries.a.stream(like, like), entries.ctypes.data
        if self._device.info.kind == "cuda":
            # The arrays' own allocator knows about streams and graphs.
            _table, at = _of_entries(route).empty(like, entries.shape)
            self._writer.write(stream, at, entries)
        program(stream, 0, 0, 0, at, 0, 0, len(sizes))
        return None

    def _run_gathered(self, route: Route, program: Any, table: Table, arrays: list[list[Any]]) -> None:
        """OpenCL has no addresses, and the host's mean nothing to a GPU, so the matrices go end to end."""
        libraries, like = route.libraries, arrays[0][0]
        wholes, handles = zip(
            *(each.empty(like, (size,)) for each, size in zip(libraries[:3], table.elements, strict=True)),
            strict=True,
        )
        for whole, each, starts in zip(wholes[:2], arrays, table.starts.T.tolist(), strict=False):
            for array, start in zip(each, starts, strict=True):
                if array.size:
                    libraries.a.assign(whole[start : start + array.size], array.reshape(-1))
        entries, at = _of_entries(route).empty(like, table.entries.shape)
        entries[:] = table.entries
        call = *handles, at, 0, 0, len(table.entries)
        if route.staged:
            self._staging.run(program, call, [each.nbytes for each in (*wholes, entries)], 2)
        else:
            program(libraries.stream([*wholes[:2], entries], wholes[2]), *call)
        for array, start in zip(arrays[2], table.starts[:, 2].tolist(), strict=True):
            if array.size:
                libraries.c.assign(array, wholes[2][start : start + array.size].reshape(array.shape))

    def _suits(self, sizes: Array) -> bool:
        """A GPU's kernel counts on lines that are as well aligned as those it was tuned for."""
        if self._device.info.kind == "cpu":
            return True
        along, multiples = self._lines
        return not (sizes[:, along] % multiples).any()

    @cached_property
    def _lines(self) -> tuple[list[int], list[int]]:
        """For A, B and C: which of m, n and k is the length of a line, and what must divide that."""
        tuned = self._problem
        along = [axes[each.by_row] for axes, each in zip(shapes_of((0, 1, 2)), tuned.operands, strict=True)]
        return along, [math.gcd(multiple, ALIGNED) for multiple in tuned.line_multiples]

    @cached_property
    def _general(self) -> Bucket:
        """For lines of any length. It is chosen for the tuned sizes, made odd."""
        tuned = self._problem
        listed = tuple((m | 1, n | 1, k | 1) for m, n, k in tuned.products)
        problem = replace(tuned, m=tuned.m | 1, n=tuned.n | 1, k=tuned.k | 1, listed=listed)
        return Bucket(problem, heuristic(problem, self._device.info), self._device)

    @cached_property
    def _writer(self) -> TableWriter:
        return TableWriter(self._device, self._problem.groups)


def _of_entries(route: Route) -> Library:
    """The library for int64."""
    return [*route.libraries.vectors.values()][-1][0]


def _launches(sizes: Array, most: int) -> Iterator[Array]:
    """The products that have an output, in runs that one launch can take."""
    left = np.flatnonzero(elements := sizes[:, 0] * sizes[:, 1])
    while left.size:
        count = max(1, int(elements[left[:most]].cumsum().searchsorted(_MOST_ELEMENTS, "right")))
        yield left[:count]
        left = left[count:]
