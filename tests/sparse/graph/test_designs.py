"""Designs as users write them, and the white list that a search starts from."""

import random
from itertools import islice

import numpy as np
import pytest
import scipy.sparse as sp
from helpers.support import H100, assert_product, uneven, vector, with_lengths

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.sparse import gallery, program
from tilewright.sparse.graph.operators import Cpu
from tilewright.sparse.graph.syntax import parse
from tilewright.sparse.intake import as_matrix
from tilewright.sparse.space.skeleton_space import SKELETONS
from tilewright.sparse.task import SpmvTask
from tilewright.tuning.strategies.candidates import draws

BY_HAND = """
bands(64) {
    sort(window=256) > warp(nonzeros=256) > interleave(2) > sum(thread, warp)
} {
    block(chunk=1024) > warp(chunk=256) > sum(thread, warp, shared, pass)
}"""


@pytest.mark.slow
def test_a_design_written_by_hand_is_built_with_no_search_and_prints_as_written(device):
    matrix = uneven()
    op, x = tw.sparse.tune(matrix, device, design=BY_HAND), vector(matrix.shape[1])
    assert_product(op @ x, matrix, x)
    assert op.tuning.trials == ()
    assert str(op.design) == f"{'cpu' if device == 'cpu' else 'gpu'} > {BY_HAND.strip()}"
    for given in (op.design, str(op.design)):
        assert tw.sparse.tune(matrix, device, design=given).design == op.design


@pytest.mark.parametrize(
    "text",
    [
        BY_HAND.upper(),
        "\ufeff" + BY_HAND.replace("\n", "  # why\r\n\r\n"),
        BY_HAND.replace(" > ", "\n").replace("(", " ( ").replace("=", " = "),
        "bands(longest=64){sort(window=256)interleave(ways=2)warp(nonzeros=256)}{block(chunk=1_024)warp(chunk=256)}",
    ],
)
def test_spelling_that_changes_nothing(text):
    assert parse(text, Cpu()) == parse(BY_HAND, Cpu())


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "must say who takes its entries"),
        ("wrap(rows=1)", "no operator 'wrap'; use warp"),
        ("warp(rows=3)", "cannot have rows=3; it takes 1, 2, 4"),
        ("warp(chunk=1,024)", "does not take '024'"),
        ("warp(rows=1; abort)", "cannot have rows=1; abort"),
        ("warp(rows=1", r"cannot make sense of 'warp\('"),
        ("warp(rows=1, chunk=4)", "exactly one of"),
        ("warp(rows=1, rows=2)", "rows= twice"),
        ("warp(rows=1) thread(rows=1)", "cannot have both"),
        ("warp(rows=8)", "more rows than its 4 lanes"),
        ("warp(rows=1) sum(thread)", r"needs sum\(warp\)"),
        ("thread(rows=1) sum(warp)", "nothing to add"),
        ("thread(rows=1) sum(pass)", "no row leaves its block"),
        ("thread(chunk=4) sum(thread)", "nothing adds the pieces"),
        ("thread(chunk=4) sum(shared)", "needs block"),
        ("block(chunk=64) warp(chunk=8) sum(warp, shared)", "spreads a row over blocks"),
        ("thread(nonzeros=4) sum(pass)", "need each other"),
        ("thread(rows=1) sort", "must come before the operators of a part"),
        ("sort blocks(2, 2) thread(rows=1)", "blocks must come first"),
        ("bands(4) { thread(rows=1) }", "needs two designs"),
        ("thread(rows=1) }", "after the end"),
        ("panels(count=2) panels(count=2) thread(rows=1)", "make panels once"),
        ("split(hot=9) { thread(rows=1) } { thread(rows=1) }", "needs stage"),
        ("by_column(100)", "by_column needs block"),
        ("1" * 20_000, "cannot make sense of '1'"),
        ("sort " * 200, "more than 100 operators"),
        ("gpu thread(rows=1)", "not a design for cpu"),
        ("thread(rows=1) values(single)", "needs a matrix with one value"),
        ("pad(longest) thread(rows=1)", "padding stores"),
    ],
    ids=lambda text: text[:40],
)
def test_a_design_that_makes_no_sense_is_refused_with_the_reason(text, reason):
    with pytest.raises(tw.InputError, match=reason):
        tw.sparse.tune(uneven(), "cpu", design=text)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"design": 3}, "must be text"),
        ({"design": "warp(chunk=8) sum(warp, atomic)", "deterministic": True}, "not deterministic"),
        ({"deterministic": np.ones(3)}, "True, False or None"),
        ({"max_padding": 0.5}, "1 or more"),
    ],
)
def test_bad_options(options, reason):
    with pytest.raises(tw.InputError, match=reason):
        tw.sparse.tune(sp.eye_array(2), "cpu", **options)


def test_the_padding_bound_is_an_option():
    matrix, x = with_lengths([60, 0, 0, 0] * 1000, 100), vector(100)
    with pytest.raises(tw.InputError, match="over 2x"):
        tw.sparse.tune(matrix, "cpu", design="thread(rows=1)", max_padding=2)
    assert_product(tw.sparse.tune(matrix, "cpu", design="thread(rows=1)") @ x, matrix, x)


@pytest.fixture(scope="module")
def matrices():
    made = [
        gallery.generate(name, 0.02) for name in ("stencil7", "elasticity", "documents", "linear_program")
    ]
    made += [each + each.T for each in made[:2]]
    diagonals = sp.diags_array([1.0, 2, 3], offsets=[-1, 0, 1], shape=(20_000, 20_000))
    made += [diagonals + sp.random_array(diagonals.shape, density=2e-5, rng=0)]
    return [
        as_matrix(each)
        for each in [*made, with_lengths([100, 200, 150] * 300, 1000), with_lengths([3000, 5000] * 30, 9000)]
    ]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_skeleton_suits_some_matrix_and_all_its_parameters_make_sense(matrices, kind):
    seen, rng = set(), random.Random(0)
    for matrix in matrices:
        task = SpmvTask(matrix, H100 if kind == "cuda" else open_device("cpu").info, atomics=True)
        assert all(prior in task.space() for prior in task.priors())
        for space in task.space().members:
            for config in (space.sample(rng) for _ in range(20)):
                assert parse(task.describe(config), Cpu()) == task.design(config)
                seen.add(config["skeleton"])

    elsewhere = {"even"} if kind == "cpu" else {"upper_blocks"}
    assert seen == {skeleton.__name__ for skeleton in SKELETONS} - elsewhere


def test_the_nine_classic_skeletons_are_nine_different_programs():
    texts = [
        "pad(longest) thread(rows=1)",
        "thread(rows=1)",
        "block(rows=16) thread(chunk=8)",
        "block(nonzeros=2048) thread(chunk=8)",
        "warp(chunk=64)",
        "block(rows=4) warp(chunk=64)",
        "block(nonzeros=512) warp(chunk=64)",
        "block(chunk=128) warp(chunk=64)",
        "thread(nonzeros=8)",
    ]

    planner = SpmvTask(
        as_matrix(with_lengths(np.random.default_rng(0).integers(90, 200, 2000), 3000)), H100
    ).planner
    programs = set()
    for text in texts:
        [launch] = program.launches(planner.plan(parse(f"gpu {text}", Cpu()), H100))[:1]
        programs.add(
            (launch.kernel.source, *(arg.nbytes for arg in launch.args if isinstance(arg, np.ndarray)))
        )
    assert len(programs) == 9


def test_a_search_tries_atomics_only_when_allowed(matrices):
    for atomics in (False, True):
        task = SpmvTask(matrices[-1], H100, atomics=atomics)
        drawn = islice(draws(task.space(), random.Random(0)), 200)
        assert any(not task.design(config).deterministic for config in drawn) == atomics


def test_limits_of_the_device_and_the_bytes_prune_before_packing(matrices):
    task = SpmvTask(matrices[0], H100)
    ell = next(config for config in task.priors() if config["skeleton"] == "ell")
    small = type(H100)(**vars(H100) | {"block_threads": 64})
    assert "at most 64 threads" in SpmvTask(matrices[0], small).prune_reason(ell | {"block": 128})
    packed = sum(
        arg.nbytes for arg in task.build(ell | {"indices": 32})[0].args if isinstance(arg, np.ndarray)
    )
    no_cache = SpmvTask(matrices[0], type(H100)(**vars(H100) | {"cache_bytes": 0}))
    moved = no_cache.least_time(ell | {"indices": 32}) * H100.peak_bandwidth
    assert moved == pytest.approx(packed + 8 * matrices[0].rows, rel=0.01)
