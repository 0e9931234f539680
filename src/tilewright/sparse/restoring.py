"""From a saved file of any format to the operator."""

import math
from dataclasses import replace
from typing import Any

from tilewright.core.errors import InputError
from tilewright.operators.saving import Saved, past_limit
from tilewright.sparse.graph.migration import from_format_1
from tilewright.sparse.graph.operators import Cpu
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import DTYPES, from_arrays
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.spmm.searching import restore_choices
from tilewright.sparse.task import SpmvTask
from tilewright.sparse.updating import Order, order_of
from tilewright.tuning.task import Pruned

# A file holds nothing for an empty column or for padding, so these bound what a small one can cost to load.
# Each is an allowance for any matrix, to which every stored entry adds `MAX_GROWTH_PER_ENTRY`.
MAX_COLUMNS = 1 << 24
MAX_PADDED_ENTRIES = 1 << 22
MAX_GROWTH_PER_ENTRY = 64


def restore(saved: Saved, device: Any, threads: int | None, limits: bool) -> SparseOperator:
    """A design that the device cannot run, or that pads past the limit, gives way to the heuristic."""
    with saved.parsing():
        text = saved.facts["design"]
        design = from_format_1(text) if saved.version == 1 else parse(text, Cpu())
        rows, columns = map(int, saved.facts["shape"])
        if saved.arrays["values"].dtype not in DTYPES:
            raise InputError("its values are not real or complex numbers of single or double precision")
        growth = MAX_GROWTH_PER_ENTRY * saved.arrays["values"].size
        if limits and columns > MAX_COLUMNS + growth:
            raise past_limit(
                saved.path,
                f"it has {columns:,} columns, and the limit for so few entries is {MAX_COLUMNS + growth:,}; "
                "if the file is your own, use tw.load(path, limits=False)",
            )
        matrix = from_arrays((rows, columns), *(saved.arrays[key] for key in ("indptr", "indices", "values")))
    target = saved.open_device(device, threads)
    if target.info.kind == "cpu" and isinstance(design.execution, Cpu):
        # A design that used every thread goes on doing so.
        used = design.execution.threads
        used = target.info.units if used == saved.facts["threads"] != 1 else min(used, target.info.units)
        design = replace(design, execution=replace(design.execution, threads=used))
    order = Order() if saved.facts.get("tuned_as_csr") else None
    if saved.facts.get("tuned_as_csc"):
        order = order_of(matrix.as_scipy().tocsc(), matrix)
    max_padding = MAX_GROWTH_PER_ENTRY + MAX_PADDED_ENTRIES / max(matrix.nnz, 1) if limits else math.inf
    try:
        made = SparseOperator(SpmvTask(matrix, target.info, max_padding=max_padding), design, target, order)
    except Pruned:
        made = SparseOperator(SpmvTask(matrix, target.info), None, target, order)
    with saved.parsing():
        restore_choices(made._library, saved.facts.get("blocks", ()))
    return made
