"""The operator behind graph attention's weights. `kernels/edge_softmax.h` describes its arrays."""

from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.core.dtypes import DTYPES, DType
from tilewright.core.integers import ceil_div, floor_pow2
from tilewright.core.program import Launch, Program
from tilewright.core.signature import Access, ArrayParameter, Parameter, ScalarParameter, Signature
from tilewright.operators.binding import CallShape
from tilewright.operators.dispatch import Specialization
from tilewright.operators.operator import Operator
from tilewright.runtime.device import Device
from tilewright.runtime.sources import read_kernel
from tilewright.sparse.spmm.problem import Pattern
from tilewright.sparse.spmm.program import WIDEST_LOAD

MAX_DEGREE = 128
"""A node with more entries is a hub, which takes a whole block of a GPU."""
_KERNELS = Path(__file__).parent / "kernels"
_LANES, _BLOCK = 8, 256
_SCORES_A_THREAD = 4000


class Adjacency(NamedTuple):
    """A graph's entries by rows, which are the targets, and then by columns. Each is an array of int32."""

    starts: Any
    columns: Any
    hubs: Any
    column_starts: Any
    by_column: Any
    """The entries in the order of their columns."""
    column_hubs: Any

    @classmethod
    def of(cls, pattern: Pattern) -> "Adjacency":
        transpose, by_column = pattern.transposed()
        hubs, column_hubs = (np.flatnonzero(each.lengths > MAX_DEGREE) for each in (pattern, transpose))
        arrays = pattern.indptr, pattern.indices, hubs, transpose.indptr, by_column, column_hubs
        return cls._make(each.astype(np.int32) for each in arrays)


class Sizes(NamedTuple):
    nodes: int
    entries: int
    heads: int
    hubs: int
    column_hubs: int


class SoftmaxOperator(Operator):
    """A call takes an `Adjacency`, whose indices it trusts, then `ends` and the slope, and then:

    - for the weights, `counts` (None unless `has_counts`) and `weights`;
    - with `is_backward`, `weights`, `gradient`, `of_scores` and `of_ends`.
    """

    _drops_programs = True

    def __init__(self, device: Device, dtype: DType, is_backward: bool, has_counts: bool = False) -> None:
        self._dtype, self._is_backward, self._has_counts = dtype, is_backward, has_counts
        lengths = "starts", "entries", "hubs", "starts", "entries", "column_hubs"
        parameters: list[Parameter] = [
            ArrayParameter(name, DTYPES["int32"], (length,))
            for name, length in zip(Adjacency._fields, lengths, strict=True)
        ]

        def array(name: str, *shape: int | str, access: Access = Access.READ) -> ArrayParameter:
            return ArrayParameter(name, dtype, shape, access, alignment=WIDEST_LOAD)

        parameters += [array("ends", "nodes", 2, "heads"), ScalarParameter("slope", dtype)]
        if is_backward:
            parameters += [
                array("weights", "heads", "entries"),
                array("gradient", "heads", "entries"),
                array("of_scores", "entries", "heads", access=Access.WRITE),
                array("of_ends", "nodes", 2, "heads", access=Access.WRITE),
            ]
        else:
            parameters += [
                ArrayParameter("counts", DTYPES["float32"], ("entries",), optional=not has_counts),
                array("weights", "heads", "entries", access=Access.WRITE),
            ]
        super().__init__(Signature(tuple(parameters)), device)

    def _specialize(self, shape: CallShape) -> Specialization:
        sizes = Sizes._make(shape.sizes[name] for name in Sizes._fields)
        return Specialization(sizes, [self._arguments()] if sizes.nodes * sizes.heads else [])

    def _build(self, key: Sizes) -> Program:
        passes = (
            {"TARGETS": key.hubs, "SOURCES": key.column_hubs} if self._is_backward else {"FORWARD": key.hubs}
        )
        return Program(self._signature, [self._launch(key, *each) for each in passes.items()])

    def _launch(self, sizes: Sizes, name: str, hubs: int) -> Launch:
        device, dtype = self._device.info, self._dtype
        group = min(sizes.heads & -sizes.heads, WIDEST_LOAD // dtype.itemsize)
        macros: dict[str, int | str] = {"REAL": dtype.c_name, "PASS": name, "GROUP": group}
        macros["HAS_COUNTS"] = int(self._has_counts)
        codes = "iiiiPPPPPPP" + dtype.struct_code + ("PPPP" if self._is_backward else "PP")
        args = sizes.nodes, sizes.entries, sizes.heads
        if device.kind == "cpu":
            threads = min(device.units, 1 + sizes.entries * sizes.heads // _SCORES_A_THREAD)
            return Launch(
                read_kernel(_KERNELS / "edge_softmax.c", "edge_softmax", codes, macros), (threads, *args)
            )
        block = min(_BLOCK, floor_pow2(device.block_threads))
        macros |= {"REAL_BYTES": dtype.itemsize, "CAPABILITY": device.capability}
        macros |= {"BLOCK": block, "LANES": _LANES, "MAX_DEGREE": MAX_DEGREE}
        kernel = read_kernel(_KERNELS / "edge_softmax.cu", "edge_softmax", codes, macros)
        blocks = (hubs + ceil_div(sizes.nodes, block // _LANES)) * (sizes.heads // group)
        return Launch(kernel, (hubs, *args), blocks, block, block * group * dtype.itemsize)

    def _saved(self) -> NoReturn:
        raise TypeError("this belongs to a graph; save that")
