"""Random extras for an epilogue, and its results in float64, each with a bound on a right kernel's error."""

from collections.abc import Sequence

import numpy as np

from tilewright.core.program import Array
from tilewright.gemm.epilogues.epilogue import Epilogue
from tilewright.ir import expr as ir
from tilewright.ir.error_bounds import WIDE, ZERO, Analysis, Bounded
from tilewright.ir.on_arrays import evaluate_on_arrays


def random_extras(
    epilogue: Epilogue,
    shapes: Sequence[tuple[int, ...]],
    typical_sum: float,
    dtypes: Sequence[object],
    rng: np.random.Generator,
) -> list[Array]:
    """Those that multiply the sum bring it to about 1, and the others are about as large as it then is.

    Each of the two sorts has one of `dtypes`.
    """
    scales = [i for i in range(len(shapes)) if _multiplies_sum(epilogue, epilogue.variables_of(i)[0])]
    unit = typical_sum ** (-1 / len(scales)) if scales else min(typical_sum, 1e4)
    return [
        np.array(rng.uniform(0.5, 2, shape) * unit, dtypes[0])  # type: ignore[call-overload]
        if i in scales
        else np.array(rng.standard_normal(shape) * (1 if scales else unit), dtypes[1])  # type: ignore[call-overload]
        for i, shape in enumerate(shapes)
    ]


def _multiplies_sum(epilogue: Epilogue, extra: ir.Var) -> bool:
    def factors(node: ir.Expr) -> tuple[ir.Expr, ...]:
        return node.children if isinstance(node, ir.Binary) and node.op == "*" else ()

    products = (set(ir.nodes([node], factors)) for node in ir.nodes([epilogue.expression]))
    return any(extra in each and not each.isdisjoint(epilogue.sums) for each in products)


def results_of(
    epilogue: Epilogue, sums: Array, error: Array, extras: Sequence[Array | None]
) -> tuple[Array, Array]:
    """The arrays broadcast together, with the columns last. A result that is no number is not checked."""
    values: dict[ir.Var, Array] = {}

    def given(array: Array) -> ir.Var:
        values[variable := ir.Var("given", WIDE)] = array.astype(np.float64)
        return variable

    # A sum of integers is rounded to a float.
    error, step = error + 2.0**-24 * np.abs(sums), 1 + epilogue.gated
    known = {
        each: Bounded(given(sums[..., i::step]), given(error[..., i::step]))
        for i, each in enumerate(epilogue.sums)
    }
    for position, (extra, array) in enumerate(zip(epilogue.extras, extras, strict=True)):
        pair = epilogue.variables_of(position)
        for i, each in enumerate(pair):
            known[each] = Bounded(
                given(np.array(extra.absent) if array is None else array[..., i :: len(pair)])
            )
    result = Analysis({}, known)(epilogue.expression)
    found = evaluate_on_arrays([result.value, result.error or ZERO], values)
    expected, bound = (np.broadcast_to(each, sums[..., ::step].shape) for each in found)
    is_known = np.isfinite(expected) & np.isfinite(bound)
    return np.where(is_known, expected, 0), np.where(is_known, bound, np.inf)
