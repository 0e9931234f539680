"""The summary of a tuned sparse product, as a record and as text."""

import math
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from tilewright.core.units import counted, duration, significant
from tilewright.report.trials import search_line


@dataclass(frozen=True)
class SpmvSummary:
    matrix: str
    rows: int
    columns: int
    nnz: int
    dtype: str
    device: str
    hardware: str
    design: str
    skeleton: str | None
    time_us: float
    bytes_moved: int
    bandwidth_gbs: float
    error: float
    peer: str | None
    peer_time_us: float | None
    tuning_seconds: float
    trials: int
    new_trials: int
    statuses: dict[str, int]
    interrupted: bool
    given: bool = False
    """Whether the user gave the design."""

    @property
    def gflops(self) -> float:
        return (8 if "complex" in self.dtype else 2) * self.nnz / self.time_us / 1e3

    @property
    def bandwidth_share(self) -> float:
        return self.bytes_moved / self.time_us / 1e3 / self.bandwidth_gbs

    @property
    def speedup(self) -> float | None:
        return self.peer_time_us and self.peer_time_us / self.time_us

    @property
    def break_even_products(self) -> int | None:
        if self.peer_time_us is None or self.peer_time_us <= self.time_us:
            return None
        return math.ceil(self.tuning_seconds * 1e6 / (self.peer_time_us - self.time_us))

    def to_json(self) -> dict[str, Any]:
        derived = "gflops", "bandwidth_share", "speedup", "break_even_products"
        return asdict(self) | {name: getattr(self, name) for name in derived}

    def to_text(self, width: int) -> str:
        lines = {
            "Matrix": f"{self.matrix}: {self.rows:,} x {self.columns:,}, {self.nnz:,} nonzeros, {self.dtype}",
            "Device": self.hardware,
            "Search": search_line(
                vars(self), "the design was given" if self.given else "chosen by heuristic"
            ),
            "Design": self.design,
            "Time": f"{duration(self.time_us / 1e6)} a product, {significant(self.gflops)} GFLOP/s",
            "Bandwidth": f"{self.bandwidth_share:.0%} of the {significant(self.bandwidth_gbs)} GB/s measured"
            + " (the data stays in cache)" * (self.bandwidth_share > 1),
            "Speed-up": "unknown: no peer was run (cuSPARSE comes with the extra [peers])",
            "Error": f"{self.error:.1e} against float64, relative to |A||x|, in the worst row",
        }
        if self.peer_time_us is not None:
            lines["Speed-up"] = f"{self.speedup:.2f}x over {self.peer} ({duration(self.peer_time_us / 1e6)})"
            products = self.break_even_products
            lines["Pays off"] = (
                f"after {counted(products, 'product')}" if products else "never: the peer is faster"
            )
        return "\n".join(
            textwrap.fill(
                text,
                width,
                initial_indent=f"{label:11}",
                subsequent_indent=" " * 11,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for label, text in lines.items()
        )
