"""A dense operator as a package to export."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.program import Array
from tilewright.gemm import reference
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.operand import MAX_SIZE
from tilewright.gemm.pooled_output import PooledOutput
from tilewright.gemm.problem import TYPE_CODES, Problem, Scheduler
from tilewright.gemm.signature import ALIGNED
from tilewright.gemm.spelling import description_of
from tilewright.gemm.table import ENTRY_BYTES, Table, writing_launch
from tilewright.operators.export.package import Example, ExampleCall, Package, Routine


class _Array(NamedTuple):
    """One that a call gives besides A, B and C."""

    name: str
    shape: tuple[int | str, ...]
    dtypes: tuple[str, ...]
    is_optional: bool = False


def _arrays_of(problem: Problem, is_ranged: bool) -> list[_Array]:
    """A user's extra gets a prefix, since its name may mean something in C."""
    prefix, floats = "" if Kind.of(problem).epilogue else "extra_", ("float16", "bfloat16", "float32")
    ends = [_Array("group_ends", (problem.groups,), ("int32", "int64"))]
    extras = (
        _Array(
            prefix + each.name,
            problem.shape_of(each, "m" if is_ranged else problem.m),
            floats,
            each.absent is not None,
        )
        for each in problem.extras
    )
    return [*(ends if problem.scheduler == Scheduler.SLICED else []), *extras]


def package(buckets: Sequence[Bucket], least: int | None) -> Package:
    """The example calls each bucket at both its ends, on the first rows of one A."""
    problem, ends = buckets[-1].problem, [bucket.problem.m for bucket in buckets]
    check = reference.check(problem, np.random.default_rng(0))
    arrays = _arrays_of(problem, least is not None)
    given = [*([check.table] if problem.scheduler == Scheduler.SLICED else []), *check.extras]
    inputs = {"a": check.a, "b": check.b} | {
        each.name: array for each, array in zip(arrays, given, strict=True)
    }
    starts = [] if least is None else [max(least, 1), *(end + 1 for end in ends[:-1])]
    calls = [
        ExampleCall((m,), check.c.size if least is None else m * problem.shapes[2][1])
        for m in sorted({*starts, *ends}, reverse=True)
    ]
    types = dict.fromkeys(name for each in arrays for name in each.dtypes)
    facts = {
        "kind": Kind.of(problem).name,
        "least": least,
        "ends": ends,
        "arrays": arrays,
        "types": {np.dtype(name): TYPE_CODES[name] for name in types},
    }
    title = f"the product {'' if least is None else f'{least} to '}{problem}"
    routines = [_routine(bucket) for bucket in buckets]
    example = _example(problem, inputs, check.c, calls)
    return Package(title, buckets[-1].device.info, "product", facts | _facts(buckets[-1]), routines, example)


def list_package(tuned: Bucket, general: Bucket | None, lines: tuple[list[int], list[int]]) -> Package:
    """On a GPU, `general` takes the lists whose `lines` are less aligned than the tuned ones."""
    problem, routines = tuned.problem, [_routine(tuned)]
    written, writer = writing_launch(problem.groups)
    if general:
        routines += [_routine(general), Routine("the list's table", writer.kernel.codes, [writer])]
    table = Table.end_to_end(problem, problem.products)
    facts = {
        "lines": list(zip(*lines, strict=True)),
        "written": written,
        "most_size": MAX_SIZE,
        "products": np.hstack([table.starts * [each.itemsize for each in problem.operands], table.sizes]),
    }
    check = reference.check(problem, np.random.default_rng(0))
    # Between the matrices lies whatever this process last kept there, which is not for a file.
    for (m, n, k), (a_at, b_at, _) in zip(problem.products, table.starts.tolist(), strict=True):
        for array, end in (check.a, a_at + m * k), (check.b, b_at + k * n):
            array[end : end + -end % (ALIGNED // array.itemsize)] = 0
    example = _example(problem, {"a": check.a, "b": check.b}, check.c, [ExampleCall((), check.c.size)])
    spare_bytes = ENTRY_BYTES * problem.groups if general else 0
    title = f"the products {problem}"
    return Package(title, tuned.device.info, "list", facts | _facts(tuned), routines, example, spare_bytes)


def _routine(bucket: Bucket) -> Routine:
    return Routine(description_of(bucket.case), bucket.problem.call_codes, bucket.launches)


def _facts(bucket: Bucket) -> dict[str, object]:
    on_cpu = bucket.device.info.kind == "cpu"
    alignments = [
        (1 if each.group else each.itemsize) if on_cpu else ALIGNED for each in bucket.problem.given
    ]
    return {"problem": bucket.problem, "alignments": alignments}


def _example(
    problem: Problem, inputs: dict[str, Array], output: PooledOutput, calls: list[ExampleCall]
) -> Example:
    """A last expectation, of exactly zero, is for the padding of a C in blocks."""
    storage, size = problem.storages[2], output.size
    places = np.full(size, -1 if problem.scheduler == Scheduler.LISTED else output.expected.size, np.int32)
    for row, (start, length, pooled) in enumerate(zip(*output.lines, strict=True)):
        where: slice | Array = slice(start, start + length)
        if problem.c.blocked:
            line, along = (row, np.arange(length))[:: 1 if problem.c.by_row else -1]
            (group, inner), (piece, rest) = np.divmod(line, storage.group), np.divmod(along, storage.piece)
            where = group * storage.group_stride + piece * storage.piece_stride + inner * storage.piece + rest
        places[where] = pooled + output.places[:length]
    expected, bound = np.append(output.expected, 0), np.append(output.bound, 0)
    return Example(inputs, [("c", output.dtype, size)], calls, expected, bound, places)
