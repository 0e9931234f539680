"""The operator for a list of independent products."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from tilewright.core.dtypes import DTYPES
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.exporting import list_package
from tilewright.gemm.operand import MAX_SIZE
from tilewright.gemm.operator import GemmOperator
from tilewright.gemm.problem import Problem, shapes_of
from tilewright.gemm.signature import ALIGNED, matrix_parameter
from tilewright.gemm.table import ENTRY_BYTES, Table, element_counts, entries_of, writing_launch
from tilewright.gemm.task import heuristic
from tilewright.operators.binding import Binding
from tilewright.operators.dispatch import Dispatch, Run
from tilewright.operators.export.package import Package
from tilewright.operators.ordering import StreamOrder, Use
from tilewright.operators.sequence import CallSequence
from tilewright.operators.tracing import is_tracing, untraced
from tilewright.runtime.arrays import Library, library_of
from tilewright.runtime.device import Device, DeviceInfo, Executable, Stream

_NAMES = "a", "b", "out"
# The most elements of C in one launch, so that no count of tiles passes 31 bits.
_MAX_ELEMENTS = 1 << 32
_SIGNATURES_KEPT = 16
_TABLE_WRITER = "table writer"


class ListedOperator(GemmOperator):
    """It takes products of any sizes, and is fastest on those it was tuned for."""

    def __call__(self, a: Sequence[Any], b: Sequence[Any], out: Sequence[Any] | None = None) -> list[Any]:  # type: ignore[override]
        """Returns `[x @ y for x, y in zip(a, b)]`."""
        _require_lists(a, b, out)
        results: list[Any] = self._call((a, b, out)) if a else []
        return results

    def bind(self, a: Sequence[Any], b: Sequence[Any], out: Sequence[Any] | None = None) -> CallSequence:
        _require_lists(a, b, out)
        if not a:
            raise InputError("there is nothing to bind, since the lists are empty")
        lists = a, b, self._results(self._bind((a, b, None)), a) if out is None else out
        return CallSequence([(self, tuple(map(list, lists)))])

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        if is_tracing():
            from tilewright.gemm.pytorch import call_list

            return call_list(self, *arguments)
        return self._checked_call(arguments)

    @untraced
    def _checked_call(self, arguments: tuple[Any, ...]) -> Any:
        a, b, out = arguments
        if (results := self._all_at_once(a, b, out)) is not None:
            return results
        binding = self._bind(arguments)
        work = self._dispatch(binding)
        with binding.queueing() as stream:
            work.queue(stream)
        return self._results(binding, a) if out is None else list(out)

    def _results(self, binding: Binding, a: Sequence[Any]) -> list[Any]:
        given = [a[0], *[None] * (3 * len(a) - 1)]
        return [binding.result(position, given) for position in range(2 * len(a), 3 * len(a))]

    def _bind(self, arguments: Sequence[Any]) -> Binding:
        a, b, out = arguments
        signature = _list_signature(self._problem, len(a), self._device.info)
        flat = *a, *b, *([None] * len(a) if out is None else out)
        # Device memory for so many matrices is not kept between calls.
        return Binding(signature, flat, self._device, self._noun, {})

    def _dispatch(self, binding: Binding) -> Dispatch:
        count, like = len(binding.values) // 3, binding.operands[0]
        sizes = np.array([[binding.sizes[f"{axis}{i}"] for axis in "mnk"] for i in range(count)], np.int64)
        handles = (
            np.array(binding.values, np.int64 if binding.device.has_addresses else object).reshape(3, -1).T
        )
        if binding.device.has_addresses:
            return self._dispatch_at(handles, sizes, like.library, like.array)
        runs = [
            Run(partial(self._run_gathered, binding.device, handles[some], sizes[some]), ())
            for some in _launches(sizes, self._problem.groups)
        ]
        return Dispatch(runs)

    def _dispatch_at(self, addresses: Array, sizes: Array, library: Library, like: Any) -> Dispatch:
        """For matrices at those addresses, of which there is a row for each product."""
        device, runs = self._device, []
        for some in _launches(sizes, self._problem.groups):
            entries = entries_of(addresses[some], sizes[some])
            table: Any = entries
            if device.reads_host_memory:
                at = entries.ctypes.data
            elif library.is_staged:
                table = device.upload(entries)
                at = table.handle
            else:
                # The arrays' own allocator knows about streams and graphs. Unlike a copy, a kernel's
                # arguments never wait for the stream, and a graph captures the entries and not their address.
                table = library.allocator(like, entries.shape, DTYPES["int64"], False)(like)
                at, step = library.view(table, "the table").address, writing_launch(self._problem.groups)[0]
                for first in range(0, len(entries), step):
                    part = entries[first : first + step]
                    values = at + ENTRY_BYTES * first, part.size, part.tobytes()
                    runs.append(Run(self._loaded(_TABLE_WRITER, device), values))
            runs.append(
                Run(
                    self._loaded(self._bucket_for(sizes[some]), device),
                    (0, 0, 0, at, 0, len(some)),
                    owner=table,
                )
            )
        return Dispatch(runs)

    def _load(self, key: Any, device: Device) -> Executable:
        if key is _TABLE_WRITER:
            return device.prepare([writing_launch(self._problem.groups)[1]])
        return super()._load(key, device)

    def _run_gathered(self, device: Device, handles: Array, sizes: Array, stream: Stream) -> None:
        """OpenCL has no addresses to put in a table, so the matrices go end to end."""
        table = Table.end_to_end(self._problem, sizes.tolist())
        itemsizes = [operand.itemsize for operand in self._problem.operands]
        wholes = [
            device.allocate(size * itemsize) for size, itemsize in zip(table.elements, itemsizes, strict=True)
        ]
        starts, nbytes = ((each * itemsizes).tolist() for each in (table.starts, element_counts(sizes)))
        for row, start, size in zip(handles, starts, nbytes, strict=True):
            for side in 0, 1:
                device.copy(stream, wholes[side], Buffer(row[side], size[side]), (start[side], 0))
        entries = device.upload(table.entries)
        program = self._loaded(self._bucket_for(sizes), device)
        program(stream, *(each.handle for each in wholes), entries.handle, 0, len(sizes))
        for row, start, size in zip(handles, starts, nbytes, strict=True):
            device.copy(stream, Buffer(row[2], size[2]), Buffer(wholes[2].handle, size[2]), (0, start[2]))

    def _all_at_once(self, a: Sequence[Any], b: Sequence[Any], out: Sequence[Any] | None) -> list[Any] | None:
        """The usual call, whose matrices C describes and NumPy checks. None leaves it to the binder.

        The binder takes several times as long for each matrix.
        """
        device, library = self._device, library_of(a[0])
        if (
            library is None
            or not device.has_addresses
            or (library.is_staged and not device.reads_host_memory)
        ):
            return None
        parameters: Any = self._signature.parameters
        lists = [a, b] if out is None else [a, b, out]
        if any(library_of(each[0]) is not library for each in lists):
            return None
        tables = [
            self._surveyed(library, each, parameter)
            for each, parameter in zip(lists, parameters, strict=False)
        ]
        if any(each is None for each in tables):
            return None
        (_, m, k), (_, other_k, n), *given = (np.asarray(each).T for each in tables)
        sizes = np.column_stack([m, n, k])
        if (
            (k != other_k).any()
            or sizes.max() > MAX_SIZE
            or any((each[1:] != [m, n]).any() for each in given)
        ):
            return None
        if out is None:
            parameter = parameters[2]
            new = [
                library.allocator(a[0], (m, n), parameter.dtype, parameter.transposed)(a[0])
                for m, n, _ in sizes.tolist()
            ]
            tables.append(self._surveyed(library, new, parameter))
            if tables[-1] is None:
                return None
        addresses = np.column_stack([np.asarray(each)[:, 0] for each in tables])
        nbytes = element_counts(sizes) * [operand.itemsize for operand in self._problem.operands]
        if out is not None and not _apart(addresses, nbytes):
            return None
        work = self._dispatch_at(addresses, sizes, library, a[0])
        order = StreamOrder(
            device, [Use(library, a[0], False), *(Use(library, each, True) for each in out or ())]
        )
        work.queue((streams := order.begin())[0])
        order.end(streams)
        return new if out is None else list(out)

    def _surveyed(self, library: Library, matrices: Sequence[Any], parameter: ArrayParameter) -> Array | None:
        """The address, rows and columns of each, if all are as the kernel needs them."""
        first = library.view(matrices[0], f"{parameter.name}[0]")
        on_device = library.is_staged or first.place == self._device.info.name
        if not on_device or first.dtype != parameter.dtype or not (first.writable or not parameter.is_output):
            return None
        table = self._fast.survey(library, self._device, matrices)
        if table is None:
            return None
        address, rows, columns, row_stride, column_stride = table.T
        if parameter.transposed:
            rows, columns, row_stride, column_stride = columns, rows, column_stride, row_stride
        unit = parameter.dtype.itemsize
        fits = ((column_stride == unit) | (columns == 1)) & ((row_stride == columns * unit) | (rows == 1))
        fits &= address % max(parameter.alignment, unit) == 0
        return table[:, :3] if (fits | (rows * columns == 0)).all() else None

    def _package(self) -> Package:
        general = None if self._device.info.kind == "cpu" else self._general
        return list_package(self._buckets[0], general, self._lines)

    def _bucket_for(self, sizes: Array) -> Bucket:
        """A GPU's kernel counts on lines that are as well aligned as those it was tuned for."""
        along, multiples = self._lines
        suits = self._device.info.kind == "cpu" or not (sizes[:, along] % multiples).any()
        return self._buckets[0] if suits else self._general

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


def _require_lists(a: Any, b: Any, out: Any) -> None:
    for name, each in zip(_NAMES, (a, b, a if out is None else out), strict=True):
        if not isinstance(each, list | tuple):
            raise InputError(f"{name} must be a list of matrices, not a {type(each).__name__}")
        if len(each) != len(a):
            raise InputError(f"a has {len(a)} matrices and {name} has {len(each)}; give one for each product")


@lru_cache(_SIGNATURES_KEPT)
def _list_signature(problem: Problem, count: int, device: DeviceInfo) -> Signature:
    """Every a, then every b, then every output."""
    parameters = [
        matrix_parameter(f"{name}[{i}]", operand, (f"{rows}{i}", f"{columns}{i}"), device, access)
        for name, operand, (rows, columns), access in zip(
            _NAMES,
            problem.operands,
            (("m", "k"), ("k", "n"), ("m", "n")),
            (Access.READ, Access.READ, Access.WRITE),
            strict=True,
        )
        for i in range(count)
    ]
    limits = {f"{axis}{i}": range(MAX_SIZE + 1) for axis in "mnk" for i in range(count)}
    return Signature(tuple(parameters), limits=limits)


def _apart(addresses: Array, nbytes: Array) -> bool:
    """Whether no output meets another matrix."""
    used = np.flatnonzero(nbytes)
    order = used[addresses.ravel()[used].argsort()]
    starts, is_output = addresses.ravel()[order], order % 3 == 2
    ends = starts + nbytes.ravel()[order]
    of_any, of_outputs = (np.maximum.accumulate(each)[:-1] for each in (ends, ends * is_output))
    return not (starts[1:] < np.where(is_output[1:], of_any, of_outputs)).any()


def _launches(sizes: Array, most: int) -> Iterator[Array]:
    """The products that have an output, in runs that one launch can take."""
    left = np.flatnonzero(elements := sizes[:, 0] * sizes[:, 1])
    while left.size:
        count = max(1, int(elements[left[:most]].cumsum().searchsorted(_MAX_ELEMENTS, "right")))
        yield left[:count]
        left = left[count:]
