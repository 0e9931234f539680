"""Iterative solvers and preconditioners, whose loops run on the device."""

from tilewright.linalg.choosing import solver
from tilewright.linalg.krylov import ConvergenceWarning, bicgstab, cg, gmres
from tilewright.linalg.preconditioners import amg, block_jacobi, chebyshev, jacobi

__all__ = [
    "ConvergenceWarning",
    "amg",
    "bicgstab",
    "block_jacobi",
    "cg",
    "chebyshev",
    "gmres",
    "jacobi",
    "solver",
]
