"""The tuned dense product."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Program
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.engines.case import Kind
from tilewright.gemm.exporting import package
from tilewright.gemm.gradients import Role, derived_bucket, differentiable
from tilewright.gemm.problem import KernelArguments, Scheduler
from tilewright.gemm.quantizing import QuantizedWeights
from tilewright.gemm.signature import signature_of
from tilewright.gemm.spelling import description_of
from tilewright.gemm.summary import summarize
from tilewright.gemm.weights import WeightFormat
from tilewright.operators import export, saving
from tilewright.operators.binding import CallShape
from tilewright.operators.dispatch import Argument, Specialization
from tilewright.operators.export.package import Package
from tilewright.operators.operator import Operator
from tilewright.operators.sequence import CallSequence
from tilewright.report.summary import KernelSummary
from tilewright.runtime.device import Device, Executable

FORMAT_VERSION = 4
"""It added epilogues, batches, FP8 and quantizing."""


class GemmOperator(Operator):
    """A product for one n and k, one m or a range of them, one set of types and one device."""

    # Its programs are named by their buckets.

    def __init__(self, buckets: Sequence[Bucket], least: int | None = None) -> None:
        """With `least`, each bucket serves the m up to its own that no earlier one does."""
        self._buckets, self._least = buckets, least
        self._ends = [bucket.problem.m for bucket in buckets]
        self._problem = problem = buckets[-1].problem
        super().__init__(signature_of(problem, least, buckets[-1].device.info), buckets[-1].device)
        self._no_vectors = (None,) * (len(self._signature.parameters) - 3)
        self._optional_count = sum(extra.absent is not None for extra in problem.extras)
        front = (problem.groups,) if problem.grouped else ()
        self._weights_outline = _outline(problem.weights, (*front, problem.k, problem.n))
        self._derived_operators: dict[tuple[Bucket, Role], GemmOperator] = {}
        self._differentiable, self._has_epilogue = differentiable(problem), problem.epilogue is not None

    def __call__(self, a: Any, b: Any, *rest: Any, out: Any = None, **named: Any) -> Any:
        """Multiplies `a` by `b`, and applies any epilogue.

        Args:
            a, b: The matrices, in the dtypes and layouts that it was tuned for.
            rest, named: Any `group_ends`, and then the epilogue's extras, by position or by name.
            out: The array for the result.

        Returns:
            `out` if it is given, or else a new array of the same library as `a`, in the layout of C.

        Example:
            c = mm(a, b, bias=bias)
        """
        if isinstance(b, QuantizedWeights):
            b = self._bytes_of(b)
        if not rest and not named and len(self._no_vectors) == self._optional_count:
            return self._call((a, b, *self._no_vectors, out))
        if out is not None:
            named["out"] = out
        return self._call(self._signature.in_order(self._noun, (a, b, *rest), named))

    def bind(self, *args: Any, **named: Any) -> CallSequence:
        def plain(each: Any) -> Any:
            return self._bytes_of(each) if isinstance(each, QuantizedWeights) else each

        return super().bind(*map(plain, args), **{name: plain(each) for name, each in named.items()})

    def _bytes_of(self, b: QuantizedWeights) -> Any:
        """Their shape does not show all of their format, such as the type of the scales."""
        if _outline(b.format, b.shape) != self._weights_outline:
            problem = self._problem
            raise InputError(
                f"b is {b.operand} for {b.format.dtype}, of shape {b.shape}, and the operator needs "
                f"{problem.given[1]} for {problem.given[0].dtype}, of {problem.k} x {problem.n}"
            )
        return b.data

    def _specialize(self, shape: CallShape) -> Specialization:
        """`kernels/arguments.h` has the kernels' arguments."""
        m, out = shape.sizes.get("m", self._problem.m) or 0, len(shape.shapes) - 1
        arrays, codes = list[Any]([] if self._problem.scheduler == Scheduler.SLICED else [0]), 0
        for position, dtype in enumerate(shape.dtypes[2:out], 2):
            codes |= dtype.kernel_code << 4 * len(arrays) if dtype else 0
            arrays.append(Argument(position) if dtype else 0)
        call = KernelArguments(
            Argument(0), Argument(1), Argument(out), arrays[0], codes, m, tuple(arrays[1:])
        ).flat
        return Specialization(self._bucket_of(m), [list(call)] if m else [])

    def _bucket_of(self, m: int) -> Bucket:
        return self._buckets[bisect_left(self._ends, m)]

    def _build(self, key: Bucket | None) -> Program:
        """With no key, that of the last bucket."""
        return Program(self._signature, (key or self._buckets[-1]).launches)

    def _load(self, key: Bucket, device: Device) -> Executable:
        return key.program if device is key.device else super()._load(key, device)

    def _in_pytorch(self, arguments: tuple[Any, ...]) -> Any:
        from tilewright.gemm.pytorch import call

        return call(self, arguments)

    def _derived(self, role: Role, m: int) -> "GemmOperator":
        """A product that a gradient takes. It serves any smaller m too if this operator has a range."""
        key = self._bucket_of(m), role
        if key not in self._derived_operators:
            is_ranged = self._least is not None and role != "b"
            made = GemmOperator([derived_bucket(*key, is_ranged)], 0 if is_ranged else None)
            self._derived_operators.setdefault(key, made)
        return self._derived_operators[key]

    @property
    def shape(self) -> tuple[int, int, int]:
        """m, n and k, or the largest of them."""
        return self._problem.m, self._problem.n, self._problem.k

    @property
    def description(self) -> str:
        """The chosen kernel's name, which `tune` takes as `kernels=`."""
        return description_of(self._buckets[-1].case)

    @property
    def buckets(self) -> dict[range, str]:
        """The description that serves each range of m."""
        starts = [self._problem.m if self._least is None else self._least, *(end + 1 for end in self._ends)]
        return {
            range(start, bucket.problem.m + 1): description_of(bucket.case)
            for start, bucket in zip(starts, self._buckets, strict=False)
        }

    @property
    def group_count(self) -> int | None:
        """The number of products, for a grouped or batched kind."""
        return self._problem.groups if self._problem.grouped else None

    def _summary(self) -> KernelSummary:
        return summarize(self._buckets[-1], self.buckets)

    def __repr__(self) -> str:
        rows = "" if self._least is None else f"{self._least} to "
        return f"<GEMM {rows}{self._problem} on {self.device}: {self.description}>"

    def __copy__(self) -> Self:
        """Buckets never change, so the copies of a model can share them."""
        other = type(self)(self._buckets, self._least)
        other.tuning = self.tuning
        return other

    def _saved(self) -> saving.Saved:
        facts: dict[str, Any] = {
            "shape": self.shape,
            "description": self.description,
            "group_count": self._problem.groups,
            "least_m": self._least,
            "smaller_buckets": [
                (bucket.problem.m, description_of(bucket.case)) for bucket in self._buckets[:-1]
            ],
            **saving.device_facts(self._device),
        }
        if (epilogue := self._problem.epilogue) and not Kind.of(self._problem).epilogue:
            facts["epilogue"] = epilogue.facts
        arrays = {"listed": np.array(self._problem.listed, np.int64)} if self._problem.listed else {}
        return saving.Saved("gemm", facts, arrays, version=FORMAT_VERSION)

    def export(self, folder: str | os.PathLike[str], name: str = "gemm") -> None:  # type: ignore[override]
        """Writes it as C or CUDA that needs no Python: `name`.h, sources, data, an example and a Makefile."""
        export.check(folder, name, self._device.info)
        export.write(folder, name, self._package())

    def _package(self) -> Package:
        return package(self._buckets, self._least)


def _outline(weights: WeightFormat | None, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """In plain values, which PyTorch's compiler can compare."""
    return (weights.bits, weights.group, weights.has_zeros, weights.dtype, *shape) if weights else ()
