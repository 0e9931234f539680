"""Solvers as C or CUDA, called from a program of a user's."""

import subprocess

import numpy as np
import pytest
from helpers.support import need_device, need_module
from helpers.systems import for_method, operator, relative_residual

import tilewright as tw
from tilewright.linalg.chosen import Solver

pytestmark = pytest.mark.slow
MAIN = r"""
#include <stdio.h>
#include "heat.h"
int main(void) {
    static double b[heat_size], x[heat_size];
    for (int i = 0; i < heat_size; i++) b[i] = 1;
    heat_operator *op;
    heat_options options = HEAT_DEFAULTS;
    heat_result result;
    options.max_iterations = 2;
    if (heat_load(&op, "heat.bin") || heat_run(op, b, b, NULL, NULL) != HEAT_ERROR_ARGUMENT) return 1;
    if (heat_run(op, b, x, &options, &result) != HEAT_ERROR_UNSOLVED || result.iterations != 2) return 2;
    options.max_iterations = 1000, options.has_guess = 1;
    if (heat_run(op, b, x, &options, &result)) return 3;
    printf("%.17g\n", result.residual);
    if (heat_run(op, b, x, &options, &result) || result.iterations) return 4;
    for (int i = 0; i < heat_size; i++) printf("%.17g\n", x[i]);
    heat_destroy(op);
}
""".replace("heat_size", "HEAT_SIZE")


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("method", "kind", "dtype"), [("cg", "amg", "f8"), ("bicgstab", "jacobi", "c8"), ("gmres", None, "f8")]
)
def test_an_exported_solver_solves(name, method, kind, dtype, tmp_path):
    kind == "amg" and need_module("pyamg")
    op = operator(matrix := for_method(method, dtype=np.dtype(dtype)), need_device(name))
    solver = Solver(op, method, kind and getattr(tw.linalg, kind)(op), 1e3 * np.finfo(dtype).eps, 0.0)
    solver.export(tmp_path, "heat")
    assert "right" in shell("make -s -j2 check", tmp_path)
    if (name, dtype) == ("cpu", "f8"):
        (tmp_path / "main.c").write_text(MAIN)
        residual, *x = map(float, shell("cc main.c libheat.a -pthread -lm && ./a.out", tmp_path).split())
        assert relative_residual(matrix, np.array(x), np.ones(576)) < 1.5 * solver.rtol
        assert 0 < residual <= 24 * solver.rtol
