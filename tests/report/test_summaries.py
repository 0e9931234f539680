"""Summaries of the families' operators, and how a notebook shows them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import uneven

import tilewright as tw
from tilewright.report.summary import KernelSummary, Node
from tilewright.sparse import summary as sparse
from tilewright.tuning.records import Result, Trial

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def op():
    design = "cpu(threads=1) > bands(64) { thread(rows=1) } { warp(rows=1) }"
    return tw.sparse.tune(uneven(), "cpu", design=design)


def row_counts(matrix, bins):
    lengths = np.diff(matrix.indptr)
    inside = [lengths[(each.least <= lengths) & (lengths <= each.most)] for each in bins]
    assert sum(map(len, inside)) == len(lengths)
    return [(len(each), each.sum()) for each in inside]


def test_a_sparse_summary_tells_its_matrix_and_design(op):
    matrix, summary = uneven(), op._summary()
    assert (summary.flops, summary.shape) == (2 * matrix.nnz, matrix.shape)
    assert [(each.rows, each.entries) for each in summary.row_lengths] == row_counts(
        matrix, summary.row_lengths
    )
    shades = np.array([list(map(int, line)) for line in summary.pattern.split()])
    cells = np.histogram2d(*matrix.nonzero(), [np.arange(144) * 5, np.arange(161) * 938])[0]
    np.testing.assert_array_equal(shades > 0, cells > 0)
    assert (np.diff(shades.ravel()[cells.ravel().argsort()]) >= 0).all()
    assert summary.graph == Node(
        ("cpu(threads=1)", "bands(64)"),
        (Node(("thread(rows=1)", "sum(thread)")), Node(("warp(rows=1)", "sum(thread, warp)"))),
    )


def test_a_sample_keeps_every_long_row_and_the_shares_of_short_ones(monkeypatch):
    lengths = np.tile([1, 5], 20_000)
    lengths[[7, 39_999]] = 1024, 30_000
    indptr = np.r_[0, lengths.cumsum()]
    indices = np.arange(indptr[-1]) - np.repeat(indptr[:-1], lengths)
    matrix = sp.csr_array((np.ones(len(indices)), indices, indptr))
    monkeypatch.setattr(sparse, "_SAMPLE", 4000)
    summary = tw.sparse.tune(matrix, "cpu", design="cpu(threads=1) > thread(rows=1)")._summary()
    assert summary.pattern_sampled
    assert summary.row_lengths_sampled
    found = [(each.rows, each.entries) for each in summary.row_lengths]
    np.testing.assert_allclose(found, row_counts(matrix, summary.row_lengths), rtol=0.05)
    assert summary.pattern.split()[-1].count("0") == 0


def test_a_summary_survives_json_with_keys_missing_or_added(op):
    summary = replace(op._summary(), source="é" * 50_000, facts=(("a", "b"),))
    text = json.dumps(summary.to_json())
    assert len(text) < 10_000
    assert KernelSummary.from_json(json.loads(text) | {"later": 1}) == summary
    assert KernelSummary.from_json({"note": "n", "graph": None}) == KernelSummary(note="n")
    with pytest.raises(tw.Error, match="damaged summary"):
        KernelSummary.from_json({"source": "not compressed"})
    for record in (
        KernelSummary(source="a" * 17_000_000).to_json(),
        KernelSummary(pattern="x").to_json(),
        {"flops": "many"},
    ):
        with pytest.raises(tw.Error, match="damaged summary"):
            KernelSummary.from_json(record)


def test_a_sparse_summary_has_its_kernel(op):
    assert "#define REAL double" in op._summary().source
    assert "void spmv(" in op._summary().source


def test_a_gemm_summary_counts_its_work_and_has_its_kernel():
    mm = tw.gemm.tune(8, 16, 32, a="fp32:row", b="fp32:row", c="fp32:row", device="cpu", budget=0)
    summary = mm._summary()
    assert (summary.flops, summary.nbytes) == (2 * 8 * 16 * 32, 4 * (8 * 32 + 32 * 16 + 8 * 16))
    assert "#define LANES " in summary.source
    assert "void gemm(" in summary.source


def test_operators_show_themselves_in_a_notebook(op):
    assert all(words in op._repr_html_() for words in ("bands(64)", "data:image/png", f"{op.nnz:,} nonzeros"))
    mm = tw.gemm.tune(8, 16, 32, a="fp32:row", device="cpu", trials=1, budget=99)
    assert all(words in mm._repr_html_() for words in (mm.description, "GFLOP/s", "1 trial"))


def test_a_plan_shows_its_classes_and_its_tag_as_text():
    a, x, y = (tw.ragged.RaggedArray([np.ones(shape)] * 2, device="cpu") for shape in ((3, 4), 4, 3))
    plan = tw.ragged.plan_gemv(1, a, [0, 1], x, [0, 1], 0, y, budget=0, tag=MARKUP)
    assert (plan._summary().flops, plan._summary().nbytes) == (2 * 2 * 12, 2 * 8 * (12 + 4 + 3))
    assert "2 of 3 x 4" in plan._repr_html_()
    assert "&lt;script&gt;" in plan._repr_html_()
    assert MARKUP not in plan._repr_html_()


def test_a_result_is_short_at_the_prompt_and_in_a_notebook():
    trials = tuple(Trial({"tile": i, "tag": MARKUP}, "ok", i * 1e-3, score=i * 1e-3) for i in range(1, 2001))
    result = Result(trials[1], (*trials, Trial({}, "crash")), 0, 1.0, title="blur")
    assert repr(result) == (
        "<tilewright result of blur: 2,001 trials (2,000 ok, 1 crash); "
        f"best 2.00 ms with tile=2, tag={MARKUP}>"
    )
    html = result._repr_html_()
    assert html.count("<tr>") == 11
    assert html.index("chosen") < html.index("2.00 ms") < html.index("1.00 ms")
    assert MARKUP not in html
    empty = Result(None, (), 0, 0.0)
    assert "no trial was run" in repr(empty)
    assert "no trial was run" in empty._repr_html_()
