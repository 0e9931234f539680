"""A matrix's pattern, and the operations over it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse as sp

from tilewright.core.dtypes import DTYPES, DType
from tilewright.core.program import Array
from tilewright.sparse.clusters import distinct_columns, grow_parts

FLOAT32 = DTYPES["float32"]
HALVES = DTYPES["float16"], DTYPES["bfloat16"]
BLOCK_DTYPES = *HALVES, FLOAT32, DTYPES["float64"]
_CLUSTER_ENTRIES, _ROW_WEIGHT = 4096, 2


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where a `Matrix` has its entries."""

    rows: int
    columns: int
    indptr: Array
    indices: Array

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.indptr)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.rows} {self.columns}".encode())
        digest.update(self.indptr.data)
        digest.update(self.indices.data)
        return digest.hexdigest()[:32]

    def with_values(self, values: Array) -> "sp.csr_array":
        return sp.csr_array((values, self.indices, self.indptr), shape=(self.rows, self.columns))

    def transposed(self) -> tuple["Pattern", Array]:
        """Also, for each of its entries, the index of the same entry here."""
        csc = self.with_values(np.arange(self.nnz, dtype=np.int32)).tocsc()
        indptr, indices = (each.astype(np.int32, copy=False) for each in (csc.indptr, csc.indices))
        return Pattern(self.columns, self.rows, indptr, indices), csc.data

    def order(self, clustered: bool) -> Array:
        """Of the rows. Only a square pattern has clusters."""
        return (
            self._clusters
            if clustered and self.rows == self.columns
            else np.arange(self.rows, dtype=np.int32)
        )

    @cached_property
    def _clusters(self) -> Array:
        return grow_parts(self.indptr, self.indices, 1 + self.nnz // _CLUSTER_ENTRIES, _ROW_WEIGHT)[0]

    @cached_property
    def reuse(self) -> float:
        """The entries for each distinct column among neighbouring rows."""
        return self.nnz / max(distinct_columns(self.indices, self.columns, _CLUSTER_ENTRIES), 1)

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.columns:,}, {self.nnz:,} nonzeros"


class Problem(NamedTuple):
    """What a search is for."""

    operation: Literal["product", "sddmm"]
    dtype: DType
    """Of the dense blocks."""
    k: int

    @property
    def real(self) -> DType:
        """The type of the sums."""
        return FLOAT32 if self.dtype in HALVES else self.dtype


class Variant(NamedTuple):
    """What else a program goes by. The configuration that was found for its problem serves all of them."""

    value_dtype: DType
    """Of a product's values, or of a sampled product's results."""
    batch: int = 1
    has_own_values: bool = False
    """Whether each product of the batch has."""
    alignment: int = 16
    is_indirect: bool = False
    """Whether the values are in the order of the pattern's transpose."""
    is_interleaved: bool = False
    """Whether the batch's blocks lie side by side, as an array of shape (rows, batch, k)."""
