"""A dense operator as a package to export."""

from collections.abc import Sequence

import numpy as np

from tilewright.core.program import Array
from tilewright.gemm import reference
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.operand import MAX_SIZE
from tilewright.gemm.pooled_output import PooledOutput
from tilewright.gemm.problem import CALL_SIGNATURE, TYPE_CODES, Form, Problem
from tilewright.gemm.signature import ALIGNED
from tilewright.gemm.spelling import description_of
from tilewright.gemm.table import ENTRY_BYTES, Table, writing_launch
from tilewright.operators.export.package import Example, ExampleCall, Package, Routine


def package(buckets: Sequence[Bucket], least: int | None, vector_names: Sequence[str]) -> Package:
    """The example calls each bucket at both its ends, on the first rows of one A."""
    problem, ends = buckets[-1].problem, [bucket.problem.m for bucket in buckets]
    check = reference.check(problem, np.random.default_rng(0))
    inputs = dict(zip(("a", "b", *vector_names), (check.a, check.b, check.first, check.second), strict=False))
    starts = [] if least is None else [max(least, 1), *(end + 1 for end in ends[:-1])]
    calls = [
        ExampleCall((m,), check.c.size if least is None else m * problem.n)
        for m in sorted({*starts, *ends}, reverse=True)
    ]
    types = ("int32", "int64") if problem.grouped else ("float16", "bfloat16", "float32")
    facts = {
        "form": problem.form.name,
        "least": least,
        "ends": ends,
        "vectors": vector_names,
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
    return Routine(description_of(bucket.case), CALL_SIGNATURE, bucket.launches)


def _facts(bucket: Bucket) -> dict[str, object]:
    on_cpu = bucket.device.info.kind == "cpu"
    alignments = [operand.itemsize if on_cpu else ALIGNED for operand in bucket.problem.operands]
    return {"problem": bucket.problem, "alignments": alignments}


def _example(
    problem: Problem, inputs: dict[str, Array], output: PooledOutput, calls: list[ExampleCall]
) -> Example:
    """A last expectation, of exactly zero, is for the padding of a C in blocks."""
    storage, size = problem.storages[2], output.size
    places = np.full(size, -1 if problem.form == Form.LISTED else output.expected.size, np.int32)
    for row, (start, length, pooled) in enumerate(zip(*output.lines, strict=True)):
        where: slice | Array = slice(start, start + length)
        if problem.c.blocked:
            line, along = (row, np.arange(length))[:: 1 if problem.c.by_row else -1]
            (group, inner), (piece, rest) = np.divmod(line, storage.group), np.divmod(along, storage.piece)
            where = group * storage.group_stride + piece * storage.piece_stride + inner * storage.piece + rest
        places[where] = pooled + output.places[:length]
    expected, bound = np.append(output.expected, 0), np.append(output.bound, 0)
    return Example(inputs, [("c", output.dtype, size)], calls, expected, bound, places)
