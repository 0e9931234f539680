"""A solver as a package to export."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Launch, Scratch
from tilewright.linalg.cycle import product_launches
from tilewright.linalg.launches import Vectors
from tilewright.linalg.layout import APART, DIAGONAL, Layout
from tilewright.linalg.methods import BICGSTAB, Method, Product
from tilewright.linalg.plan import preconditioning_of
from tilewright.linalg.solving import Limits, Solution, patience_of
from tilewright.linalg.state import REASONS, Status, state_dtype
from tilewright.linalg.system import System
from tilewright.operators.export.package import Example, ExampleCall, Package, Routine
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.packing.plan import ONE_VECTOR

# Another compiler's x may differ from ours by this many times our own error, or by this many roundings.
_ERRORS, _ROUNDINGS = 10, 64


def package(title: str, method: Method, system: System, restart: int, limits: Limits, solve: Any) -> Package:
    """`solve(b)` is the same solve in Python."""
    info, kind, preconditioner = system.device.info, preconditioning_of(system), system.preconditioner
    vectors = Vectors(system.size, system.dtype, info)
    diagonal = preconditioner._diagonal() if kind == DIAGONAL else None
    layout, packed = Layout(method, vectors, kind, restart, Scratch, diagonal), dict[int, Sequence[Launch]]()

    def launches_of(op: SparseOperator) -> Sequence[Launch]:
        """Each matrix is stored once."""
        if id(op) not in packed:
            packed[id(op)] = op._build(ONE_VECTOR).launches
        return packed[id(op)]

    cycle = preconditioner._launches(launches_of) if kind == APART else []

    def resolved(step: Launch | Product) -> list[Launch]:
        if isinstance(step, Launch):
            return [step]
        ends = layout.memory[step.source], layout.memory[step.target]
        if step.operator == "A":
            return product_launches(launches_of(system.matrix), system.dtype, *ends)
        return [replace(each, args=(*each.args, *ends)[: len(each.kernel.codes)]) for each in cycle]

    phases = dict(layout.phases)
    phases["restart"] = phases["restart"] + phases.pop("begin")
    routines = [
        Routine(name, "", [launch for step in steps for launch in resolved(step)])
        for name, steps in phases.items()
        if steps
    ]
    routines.append(Routine("copy", "PP", [layout.copy]))
    iteration = next(each.launches for each in routines if each.design == "iteration")
    constants = {
        id(arg): arg.nbytes for each in iteration for arg in each.args if isinstance(arg, np.ndarray)
    }
    facts = {
        "vectors": vectors,
        "alignment": np.finfo(system.dtype).dtype.itemsize,
        "phases": [each.design for each in routines],
        "record": layout.record,
        "memory": layout.memory,
        "state": state_dtype(vectors.real),
        "statuses": list(Status),
        "reasons": REASONS,
        "rtol": float(limits.rtol),
        "atol": float(limits.atol),
        "max_iterations": limits.iterations,
        "restart": restart,
        "patience": patience_of(method, system.size) if method is BICGSTAB else 0,
        "batch": 1 if info.kind == "cpu" else layout.batch(len(iteration), sum(constants.values())),
    }
    return Package(title, info, "solve", facts, routines, _example(system, solve))


def _example(system: System, solve: Any) -> Example:
    """The exported solve checks its own residual. Its x is also held to ours."""
    truth = np.random.default_rng(0).standard_normal(system.size).astype(system.dtype)
    b: Array = system.matrix @ truth
    solution: Solution = solve(b)
    if not solution.converged:
        raise InputError(f"cannot export a solver that fails on A times a random vector: {solution.reason}")
    real = np.finfo(system.dtype)
    expected = solution.x.view(real.dtype).astype(np.float64)
    bound = _ERRORS * abs(solution.x - truth).max() + _ROUNDINGS * real.eps * abs(truth).max()
    outputs, calls = [("x", real.dtype, expected.size)], [ExampleCall((), expected.size)]
    return Example(
        {"b": b}, outputs, calls, expected, np.full(expected.size, float(bound)), is_own_result=True
    )
