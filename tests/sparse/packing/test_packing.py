"""What each operator does to the bytes, the tables and the launches."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import H100, uneven, vector, with_lengths
from hypothesis import given
from hypothesis import strategies as st

from tilewright.runtime.registry import open_device
from tilewright.sparse import program
from tilewright.sparse.graph.operators import Gpu
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.packing.plan import Planner
from tilewright.sparse.packing.tables import Formula, fit, table
from tilewright.sparse.scattering import constants_of
from tilewright.sparse.summary import bytes_moved
from tilewright.tuning.task import Pruned


def plan(matrix, text, **options):
    return Planner(as_matrix(matrix), 1, **options).plan(parse(text, Gpu()), H100)


def bytes_an_entry(matrix, text):
    constants = constants_of(program.launches(plan(matrix, text)))
    moved = bytes_moved(as_matrix(matrix), parse(text, Gpu()), constants)
    return (moved - sum(matrix.shape) * matrix.dtype.itemsize) / matrix.nnz


def banded(values=None):
    matrix = sp.diags_array([1.0] * 64, offsets=range(0, 128, 2), shape=(4096, 4300), format="csr")
    matrix.data = vector(matrix.nnz) if values is None else np.resize(values, matrix.nnz)
    return matrix


@pytest.mark.parametrize(
    ("storage", "values", "expected"),
    [
        ("indices(32)", None, 12),
        ("indices(16)", None, 10),
        ("indices(deltas)", None, 9 + 4 / 64),
        ("indices(diagonals)", None, 8 + 4 / 32),
        ("values(float32)", np.arange(1000.0) / 8, 6),
        ("values(dictionary)", np.arange(255.0), 3),
        ("values(single)", [2.5], 2),
        ("indices(diagonals) values(single)", [2.5], 8 / 32),
    ],
)
def test_bytes_an_entry(storage, values, expected):
    assert bytes_an_entry(banded(values), f"thread(rows=1) {storage}") == pytest.approx(expected, abs=0.01)


def test_a_few_far_columns_do_not_cost_a_band_its_16_bits():
    matrix = sp.hstack([banded(), sp.csr_array((4096, 90_000)), np.ones((4096, 2))], "csr")
    sizes = [bytes_an_entry(matrix, f"thread(rows=1) indices({form})") for form in (16, "hot")]
    assert sizes == pytest.approx([12, 10], abs=0.01)


def test_dense_blocks_have_one_index_each():
    matrix = sp.csr_array(sp.kron(with_lengths([8] * 2048, 500), np.ones((3, 3))))
    assert bytes_an_entry(matrix, "blocks(3, 3) thread(rows=1)") == pytest.approx(8 + 2 / 9)


def test_ell_has_no_tables_and_a_sorted_matrix_has_narrow_ones():
    [[ell]] = plan(with_lengths([3, 5, 4] * 2000, 900), "pad(longest) thread(rows=1)").stages
    assert [each.record_bytes for each in ell.tables.values()] == [0, 0, 0]
    lengths = np.random.default_rng(0).integers(0, 9, 70_000)
    matrix = sp.csr_array(
        (np.ones(lengths.sum()), np.concatenate([np.arange(n) for n in lengths]), np.r_[0, lengths.cumsum()])
    )
    sizes = [
        plan(matrix, f"{sort} thread(rows=1)").stages[0][0].tables["outputs"].record_bytes
        for sort in ("", "sort(window=512)", "sort")
    ]
    assert sizes == [0, 2, 4]


def evaluate(formula, count):
    i = np.arange(count)
    rounds, i = np.divmod(i, formula.period) if formula.period else (0, i)
    conditions = [i < line.end for line in formula.lines[:-1]] + [i >= 0]
    return (
        np.select(conditions, [line.start + line.slope * i for line in formula.lines]) + rounds * formula.jump
    )


@pytest.mark.parametrize(
    ("column", "lines", "period"),
    [
        (np.full(1000, -1), 1, 0),
        (7 + 32 * np.arange(1000), 1, 0),
        (np.r_[0:500, 9000:8000:-4, [3] * 250], 3, 0),
        (np.arange(1000) % 7 * 3 + np.arange(1000) // 7 * 100, 1, 7),
        (np.resize([5, 1, 1, 9], 1000), 2, 4),
    ],
)
def test_a_formula_replaces_a_column_that_it_fits_exactly(column, lines, period):
    formula = fit(column)
    assert (len(formula.lines), formula.period) == (lines, period)
    np.testing.assert_array_equal(evaluate(formula, len(column)), column)


@given(
    pattern=st.lists(st.integers(-3, 70_000), min_size=1, max_size=9),
    slope=st.sampled_from([0, 1, 5]),
    count=st.integers(1, 700),
    spoiled=st.lists(st.integers(0, 699), max_size=3),
)
def test_a_table_gives_back_every_number(pattern, slope, count, spoiled):
    column = np.resize(pattern, count) + slope * np.arange(count)
    column[[place % count for place in spoiled]] += 1
    made = table({"a": column, "b": column % 3})
    for field, expected in zip(made.fields.values(), (column, column % 3), strict=True):
        if isinstance(field, Formula):
            found = evaluate(field, count)
        else:
            code = {"uchar": "u1", "ushort": "u2", "int": "i4"}[field.c_type]
            stored = np.ndarray(count, code, made.records, field.offset, made.record_bytes)
            found = stored + (field.start + field.slope * np.arange(count))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (
            "bands(8) { thread(rows=1) } { bands(200) { warp(rows=1) } { block(chunk=512) warp(chunk=64) } }",
            1,
        ),
        ("split(width=2) { thread(rows=1) } { warp(chunk=256) }", 2),
        ("panels(count=2) warp(rows=1)", 2),
    ],
)
def test_parts_share_a_launch_unless_they_share_rows(text, count):
    assert len(program.launches(plan(uneven(), text))) == count


def test_padding_past_the_bound_is_pruned_before_packing():
    matrix = with_lengths([60, 0, 0, 0, 0, 0, 0, 0] * 2048, 100)
    with pytest.raises(Pruned, match=r"padding stores 8\.00x the entries, over 4x"):
        plan(matrix, "thread(rows=1)", max_padding=4)
    assert plan(matrix, "thread(rows=1)", max_padding=8).stages
    assert bytes_an_entry(matrix, "sort thread(rows=1)") < 10.5


def test_the_padding_of_diagonals_counts_too():
    rows = np.arange(40_000)
    matrix = sp.csr_array((1.0 + rows % 7, (rows, rows + rows % 2 * 10)), shape=(40_000, 40_100))
    with pytest.raises(Pruned, match=r"padding stores 2\.00x"):
        plan(matrix, "thread(rows=1) indices(diagonals) values(dictionary)", max_padding=1.5)


def test_unrolling_stops_where_registers_would():
    [[step]] = plan(banded(), "gpu(unroll=16) blocks(6, 6) thread(rows=1) interleave(4)").stages
    assert step.macros["UNROLL"] == 1


@pytest.mark.parametrize("odd", [0.1, 2.0**24 + 1, 2.0**-127, 2.0**128, np.inf, np.nan, 1j])
def test_values_that_floats_do_not_hold(odd):
    matrix = banded(np.array([1.0], type(odd)))
    matrix.data[-1] = odd
    text = "thread(rows=1) values(float32)"
    with pytest.raises(Pruned, match="float64 values that are exact in float32"):
        Planner(as_matrix(matrix), 1).plan(parse(f"cpu {text}", None), open_device("cpu").info)
    if isinstance(odd, complex):
        with pytest.raises(Pruned, match="needs a float64 matrix"):
            plan(matrix, text)
    else:
        # A GPU then reads its doubles.
        [floats] = (
            each for each in constants_of(program.launches(plan(matrix, text))) if each.dtype == np.float32
        )
        assert floats[:1].view(np.int32)[0] == 1


@pytest.mark.parametrize("values", [np.arange(256.0), [1.0, np.inf], [np.nan], [1j]])
def test_values_that_no_dictionary_holds(values):
    with pytest.raises(Pruned, match="at most 255 distinct values, real and finite"):
        plan(banded(values), "thread(rows=1) values(dictionary)")
