"""New values that are written straight into the packed matrix."""

import copy
import subprocess

import numpy as np
import pytest
import scipy.sparse as sp
from fuzz import sparse as fuzz
from helpers.support import assert_product, need_device, need_module, uneven, vector

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.sparse import operator


def with_data(matrix, data):
    return type(matrix)((data, matrix.indices, matrix.indptr), shape=matrix.shape)


@pytest.mark.slow_after(6)
@pytest.mark.parametrize("seed", range(30))
def test_any_plain_design_takes_new_values(device, seed):
    matrix, _, design, _ = fuzz.case(seed, open_device(device).info)
    op = tw.sparse.tune(matrix, device, design=design.with_values("plain"), max_padding=1e9)
    matrix, x = op.tocsr(), vector(op.shape[1], op.dtype)
    for step in range(3):
        changed = with_data(matrix, vector(op.nnz, op.dtype, step))
        op.update_values(changed)
        assert_product(op @ x, changed, x)
        np.testing.assert_array_equal(op.tocsr().data, changed.data)


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_later_updates_pack_nothing_and_reach_every_product(device, form, dtype, monkeypatch):
    matrix = uneven(dtype).asformat(form)
    matrix.sum_duplicates()
    op = tw.sparse.tune(matrix, device, budget=0)
    x, block, u = vector(op.shape[1], dtype), vector((op.shape[1], 3), dtype), vector(op.shape[0], dtype)
    bound = op.bind(x)
    op @ block, u @ op
    op.update_values(2 * matrix.data)
    changed = with_data(matrix, vector(matrix.nnz, dtype))
    with monkeypatch.context() as patch:
        patch.setattr(operator, "launches_for", None)
        op.update_values(changed.data)
        assert_product(bound(), changed, x)
        np.testing.assert_array_equal([op.diagonal(), op.T.diagonal()], [changed.diagonal()] * 2)
        assert_product(op @ block, changed, block)
        assert_product(u @ op, changed.T, u)
    for each, expected in (op, changed), (op.T, changed.T), (copy.copy(op), changed):
        assert (each.tocsr() != expected).nnz == 0
    wider = vector((op.shape[1], 9), dtype)
    for factor in 1, 3, 5:
        op.update_values(factor * changed.data)
        assert_product(op @ wider, factor * changed, wider)


def test_the_callers_array_may_change_afterwards_and_a_negative_zero_is_an_entry(device):
    op = tw.sparse.tune(sp.csr_array([[1.5, 2.0], [0, 3.0]]), device, budget=0)
    for _ in range(2):
        op.update_values(data := np.array([-0.0, 4.0, 5.0]))
        data[:] = 9
        np.testing.assert_array_equal(op @ np.array([np.inf, 1.0]), [np.nan, 5.0])
        np.testing.assert_array_equal(op.tocsr().data, [0, 4, 5])


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_strided_tensor_on_the_device(name):
    torch, matrix = need_module("torch"), uneven()
    op, x = tw.sparse.tune(matrix, need_device(name), budget=0), vector(matrix.shape[1])
    for factor in 2, 3:
        op.update_values(torch.tensor(np.repeat(factor * matrix.data, 2), device=name)[::2])
        assert_product(op @ x, factor * matrix, x)


UPDATING = r"""
#include <stdio.h>
#include "spmv.h"
int main(void) {
    static double values[SPMV_ENTRIES], x[SPMV_COLUMNS], y[SPMV_ROWS];
    for (int i = 0; i < SPMV_ENTRIES; i++) values[i] = i % 97;
    for (int i = 0; i < SPMV_COLUMNS; i++) x[i] = i % 5;
    spmv_operator *op;
    if (spmv_load(&op, "spmv.bin") || spmv_update_values(op, NULL) != SPMV_ERROR_ARGUMENT) return 1;
    if (spmv_update_values(op, values) || spmv_run(op, x, y, 1, 0)) return 2;
    for (int i = 0; i < SPMV_ROWS; i++) printf("%.17g\n", y[i]);
}
"""


@pytest.mark.slow
def test_an_export_takes_new_values_even_if_the_operator_stores_none(tmp_path):
    op = tw.sparse.tune(with_data(matrix := uneven(), np.ones(matrix.nnz)), "cpu", budget=0)
    assert "single" in str(op.design)
    op.export(tmp_path, updatable=True)
    (tmp_path / "main.c").write_text(UPDATING)
    command = "make -s -j2 check >&2 && cc main.c libspmv.a -pthread -lm && ./a.out"
    printed = subprocess.run(command, shell=True, cwd=tmp_path, check=True, capture_output=True).stdout
    expected = with_data(op.tocsr(), np.arange(op.nnz) % 97) @ (np.arange(op.shape[1]) % 5)
    np.testing.assert_array_equal(np.array(printed.split(), float), expected)
