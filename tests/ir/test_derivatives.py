import numpy as np
import pytest

from tilewright.ir import expr as ir
from tilewright.ir.arithmetic import FUNCTIONS, evaluate
from tilewright.ir.derivatives import derivative
from tilewright.ir.on_arrays import evaluate_on_arrays

X, Y = ir.Var("x", "float64"), ir.Var("y", "float64")
OF_TWO = "pow", "fmod", "hypot", "copysign", "atan2"
EXPRESSIONS = {name: ir.Call(name, (X, Y) if name in OF_TWO else (X,)) for name in FUNCTIONS}
EXPRESSIONS |= {op: ir.Binary(op, X, Y) for op in ("+", "-", "*", "/", "min", "max")}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_derivative_is_the_slope_of_the_values_and_arrays_agree_with_numbers(name):
    root, at = EXPRESSIONS[name], {X: 1.7 if name == "acosh" else 0.7, Y: 0.3}
    assert evaluate_on_arrays([root], {key: np.full(2, each) for key, each in at.items()})[
        0
    ] == pytest.approx(evaluate(root, at))
    for variable in X, Y:
        low, high = (evaluate(root, at | {variable: at[variable] + step}) for step in (-1e-6, 1e-6))
        assert evaluate(derivative(root, variable), at) == pytest.approx(
            (high - low) / 2e-6, rel=1e-5, abs=1e-8
        )
