"""The one form in which the family holds a matrix."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.program import Array

MAX_SIZE = 2**31 - 1
"""The most rows, columns or stored entries: indices are 32-bit."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """CSR in contiguous arrays: int32 indices in range, sorted within a row, with no duplicates."""

    rows: int
    columns: int
    indptr: Array
    indices: Array
    values: Array

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def same_structure(self, other: "Matrix") -> bool:
        pairs = (self.indptr, other.indptr), (self.indices, other.indices)
        return self.columns == other.columns and all(a is b or np.array_equal(a, b) for a, b in pairs)

    def structure_digest(self) -> str:
        digest = hashlib.sha256(f"{self.rows} {self.columns} {self.dtype}".encode())
        digest.update(self.indptr.data)
        digest.update(self.indices.data)
        return digest.hexdigest()[:32]

    def as_scipy(self, copy: bool = False) -> Any:
        """A CSR array, over the same memory unless `copy` is set."""
        return sp.csr_array(
            (self.values, self.indices, self.indptr), shape=(self.rows, self.columns), copy=copy
        )

    def astype(self, dtype: np.dtype[Any]) -> "Matrix":
        return replace(self, values=self.values.astype(dtype))

    def owned(self) -> "Matrix":
        """The same matrix in arrays that nobody else can change."""
        return replace(
            self, indptr=self.indptr.copy(), indices=self.indices.copy(), values=self.values.copy()
        )

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.columns:,}, {self.nnz:,} nonzeros, {self.dtype}"
