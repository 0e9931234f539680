"""A solve's gradient for b, which is a solve with the adjoint. This imports PyTorch."""

from dataclasses import replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tilewright.core.errors import Error, InputError
from tilewright.linalg.solving import Limits, Observer, Solution


class _Solved(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, b: Any, x: Any, solver: Any, limits: Limits) -> Any:
        ctx.solver, ctx.limits, ctx.version = solver, limits, solver.operator._version
        ctx.shape, ctx.is_complex = b.shape, b.is_complex()
        return x.clone()

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if ctx.version is not ctx.solver.operator._version:
            raise InputError("the matrix has new values since the solve; call backward before update_values")
        solution = ctx.solver._of_adjoint()._solve(gradient.resolve_conj().resolve_neg(), None, ctx.limits)
        if not solution.converged:
            raise Error(f"the solve for the gradient did not converge: {solution.reason}")
        return (solution.x if ctx.is_complex else solution.x.real).reshape(ctx.shape), None, None, None


def with_gradient(solver: Any, b: Any, x0: Any, limits: Limits, observer: Observer) -> Solution:
    """The solution does not depend on its first guess, so that gets no gradient."""
    guess = x0.detach() if isinstance(x0, torch.Tensor) else x0
    solution: Solution = solver._solve(b.detach(), guess, limits, observer)
    # The gradient's size has nothing to do with b's, so it is held to the same accuracy in relative terms.
    relative = max(limits.rtol, limits.atol / norm) if (norm := float(b.detach().norm())) else limits.rtol
    x = _Solved.apply(b, solution.x, solver, replace(limits, rtol=min(relative, 0.1), atol=0.0))
    return replace(solution, x=x)
