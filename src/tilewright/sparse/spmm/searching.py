"""`tune` with `columns`: the searches for an operator's blocks, and what a saved file keeps of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from tilewright.core.dtypes import DTYPES, dtype_of
from tilewright.core.errors import InputError
from tilewright.report.summary import KernelSummary, of_kernels, store_summary
from tilewright.sparse.spmm.library import Library
from tilewright.sparse.spmm.operator import MAX_COLUMNS
from tilewright.sparse.spmm.problem import BLOCK_DTYPES, HALVES, Problem, Variant
from tilewright.sparse.spmm.task import BlockTask
from tilewright.sparse.task import SpmvTask
from tilewright.tuning.records import Result
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings

OPERATIONS = "product", "transpose", "sddmm"
_MAX_SAVED = 256


@dataclass(frozen=True)
class Request:
    columns: int
    operations: Sequence[str]
    half: str | None
    """The blocks' dtype, if it is not the matrix's."""

    @classmethod
    def checked(cls, columns: Any, operations: Any, dtype: Any) -> "Request | None":
        if columns is None:
            if operations != OPERATIONS[0]:
                raise InputError("operations are searched for one width of blocks; pass columns too")
            return None
        if (
            isinstance(columns, bool)
            or not isinstance(columns, Integral)
            or not 1 <= int(columns) <= MAX_COLUMNS
        ):
            raise InputError(f"columns must be a whole number from 1 to {MAX_COLUMNS:,}, not {columns!r}")
        listed = list(operations) if isinstance(operations, list | tuple | set) else [operations]
        if not listed or any(each not in OPERATIONS for each in listed):
            raise InputError(f"operations must be one or more of {', '.join(OPERATIONS)}, not {operations!r}")
        return cls(int(columns), [each for each in OPERATIONS if each in listed], _half_named(dtype))


def _half_named(dtype: Any) -> str | None:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return next((each.name for each in HALVES if name in (each.name, each.short_name)), None)


def search_blocks(
    library: Library, matrix: SpmvTask, request: Request, settings: Settings, base: KernelSummary
) -> tuple[Result, KernelSummary]:
    """The operations share the budget equally. It returns the first one's search and summary."""
    dtype, share = dtype_of(request.half or matrix.matrix.dtype), settings.budget / len(request.operations)
    if dtype not in BLOCK_DTYPES:
        raise InputError("columns is for real matrices; a complex one's blocks get a design by heuristic")
    found: list[tuple[Result, KernelSummary]] = []
    for operation in request.operations:
        own, device = library.T if operation == "transpose" else library, library.device
        problem = Problem("sddmm" if operation == "sddmm" else "product", dtype, request.columns)
        has_slices = operation == "product" and not request.half and request.columns > 1
        task = BlockTask(own.pattern, problem, device.info, settings.seed, matrix if has_slices else None)
        is_skipped = not own.pattern.nnz or any(each.interrupted for each, _ in found)
        limits = replace(
            settings, budget=0 if is_skipped else share, started=math.nan if found else settings.started
        )
        own.adopt(problem, result := search(task, device.info, limits))
        launches = own.launches(problem, Variant(problem.real), device) if own.pattern.nnz else []
        kernels = of_kernels((each.kernel for each in launches), device.info)
        design = task.describe(result.best.config if result.best else task.priors()[0])
        facts = {"title": task.title, "design": design, "source": kernels.source, "graph": None}
        summary = replace(base, **facts, flops=2 * own.pattern.nnz * problem.k, nbytes=task.bytes)  # type: ignore[arg-type]
        if result.new_trials:
            store_summary(result, summary)
        found.append((result, summary))
    first, summary = found[0]
    return replace(
        first, seconds=settings.elapsed, interrupted=any(each.interrupted for each, _ in found)
    ), summary


def saved_choices(library: Library) -> list[list[Any]]:
    libraries = [library, library.T] if library.has_transpose else [library]
    listed = [
        [
            each is not library,
            problem.operation,
            problem.dtype.name,
            problem.k,
            sliced,
            each.searched.get(problem),
        ]
        for each in libraries
        for problem, sliced in each.sliced.items()
    ]
    return listed[:_MAX_SAVED]


def restore_choices(library: Library, listed: Iterable[Any]) -> None:
    """A configuration that this device does not have gives way to the heuristic."""
    for is_transposed, operation, name, k, sliced, config in list(listed)[:_MAX_SAVED]:
        if (
            operation not in ("product", "sddmm")
            or DTYPES[name] not in BLOCK_DTYPES
            or not 1 <= int(k) <= MAX_COLUMNS
        ):
            raise ValueError("it names a product that does not exist")
        own, problem = library.T if is_transposed else library, Problem(operation, DTYPES[name], int(k))
        space, config = BlockTask(own.pattern, problem, own.device.info).own_space, dict(config or {})
        if "threads" in config and config not in space:
            config["threads"] = own.device.info.units
        if config in space:
            own.searched[problem] = space.own(config)
        if config in space or not config:
            own.sliced[problem] = bool(sliced)
