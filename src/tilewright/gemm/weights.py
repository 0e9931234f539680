"""The layout of quantized weights, which `kernels/quantized.h` describes, for NumPy and PyTorch alike."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.integers import ceil_div
from tilewright.gemm.operand import DTYPES, Operand, Shape

BLOCK_COLUMNS, BLOCK_K = 64, 128
WHOLE_BLOCKS = f"a tile of quantized weights is whole blocks of {BLOCK_COLUMNS} along n and {BLOCK_K} along k"
_WORDS = 8


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    group: int
    """The elements of a column that have one scale in a block."""
    has_zeros: bool
    dtype: str
    """Of the scales, the zero points, and the weights that they give."""

    @classmethod
    def of(cls, operand: Operand, dtype: str) -> "WeightFormat":
        return cls(int(operand.dtype[3:]), operand.group, operand.layout == "asymmetric", dtype)

    @property
    def operand(self) -> Operand:
        return Operand(f"int{self.bits}", "asymmetric" if self.has_zeros else "symmetric", group=self.group)

    @property
    def code_bytes(self) -> int:
        return BLOCK_COLUMNS * BLOCK_K * self.bits // 8

    @property
    def block_bytes(self) -> int:
        factors = BLOCK_COLUMNS * BLOCK_K // self.group * (1 + self.has_zeros)
        return self.code_bytes + factors * DTYPES[self.dtype].itemsize

    def shape(self, sizes: Shape) -> tuple[int, int, int]:
        """Of the bytes that hold a matrix of k by n."""
        return ceil_div(sizes[1], BLOCK_COLUMNS), ceil_div(sizes[0], BLOCK_K), self.block_bytes

    def words_of(self, codes: Any) -> Any:
        """From int16 codes of shape (columns, k) to (columns, blocks, runs, words)."""
        fields = codes.reshape(len(codes), -1, self.bits, 16 // self.bits, _WORDS) & (1 << self.bits) - 1
        words = fields[..., 0, :] + 0
        for field in range(1, 16 // self.bits):
            words |= fields[..., field, :] << field * self.bits
        return words

    def pack(self, words: Any, factors: Any, library: Any) -> Any:
        """`factors` are of shape (columns, groups along k, 1 or 2): the scales, and any zero points."""
        panels, blocks = len(words) // BLOCK_COLUMNS, words.shape[1]
        codes = library.moveaxis(words.reshape(panels, BLOCK_COLUMNS, -1, _WORDS), 1, 2)
        factors = library.moveaxis(factors.reshape(panels, BLOCK_COLUMNS, -1), 1, 2)
        parts = (
            each.reshape(-1).view(library.uint8).reshape(panels, blocks, -1) for each in (codes, factors)
        )
        return library.concatenate(list(parts), 2)

    def unpack(self, packed: Any, dtype: Any, library: Any) -> tuple[Any, Any]:
        """The codes and the factors, as `words_of` and `pack` take them. `dtype` is the library's."""
        panels, columns = len(packed), len(packed) * BLOCK_COLUMNS
        words = packed[..., : self.code_bytes].reshape(-1).view(library.int16)
        words = library.moveaxis(words.reshape(panels, -1, BLOCK_COLUMNS, _WORDS), 2, 1)
        fields = [words << above >> 16 - self.bits for above in range(16 - self.bits, -1, -self.bits)]
        factors = packed[..., self.code_bytes :].reshape(-1).view(dtype).reshape(panels, -1, BLOCK_COLUMNS)
        factors = library.moveaxis(factors, 2, 1).reshape(columns, -1, 1 + self.has_zeros)
        return library.stack(fields, 3).reshape(columns, -1), factors

    def values(self, codes: Any, factors: Any, library: Any) -> Any:
        """The weights, of shape (columns, k). The difference is exact, and the product rounds once."""
        steps = cast(codes, factors.dtype).reshape(len(codes), -1, self.group)
        return ((steps - factors[..., 1:] if self.has_zeros else steps) * factors[..., :1]).reshape(
            codes.shape
        )


def cast(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if hasattr(array, "to") else array.astype(dtype)
