"""The default tolerance, and searches in which the default configuration is the reference."""

import numpy as np
import pytest
from scipy.special import ndtr

import tilewright as tw

RNG = np.random.default_rng(0)


def statuses(result, name):
    return {trial.config[name]: trial.status for trial in result.trials}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("real", "dtype", "small"),
    [("float", np.float32, 1e-4), ("float", np.float32, 1e-20), ("double", float, 1e-12)],
)
def test_small_outputs_are_held_to_their_own_size(real, dtype, small):
    x = RNG.normal(0, 30, 64).astype(dtype)
    x[60:] = small
    source = f"""void k({real} *y, const {real} *x) {{
        for (int i = 0; i < 64; i++) y[i] = x[i] / 3 * (i < 60 ? 1 : FACTOR);
    }}"""
    result = tw.tune(
        tw.SourceKernel(source, "k"), {"FACTOR": [1, 0, 1.1]}, [0 * x, x], {0: x.astype(float) / 3}
    )
    assert statuses(result, "FACTOR") == {1: "ok", 0: "wrong", 1.1: "wrong"}
    assert all("give an atol" in trial.detail for trial in result.trials[1:])


PRODUCT = """
void k(float *c, const float *a, const float *b) {
    for (int i = 0; i < 256; i++)
        for (int j = 0; j < 256; j++) {
            float sums[WAYS] = {0}, sum = 0;
            for (int p = 0; p < 256; p++) sums[p % WAYS] += a[i * 256 + p] * b[j * 256 + p];
            for (int w = 0; w < WAYS; w++) sum += sums[w];
            c[i * 256 + j] = sum;
        }
}"""


@pytest.mark.slow
@pytest.mark.parametrize("given", [True, False])
def test_outputs_that_cancel_keep_the_error_of_their_terms(given):
    a, b = RNG.normal(size=(2, 256, 256)).astype(np.float32)
    # These products cancel to far less than the rounding of their terms, and often to exactly 0.
    b[:16] = np.linalg.svd(a[:128].astype(float))[2][-16:] * 16
    expected = {0: a.astype(float) @ b.T.astype(float)} if given else None
    result = tw.tune(tw.SourceKernel(PRODUCT, "k"), {"WAYS": [1, 8]}, [0 * a, a, b], expected)
    assert statuses(result, "WAYS") == {1: "ok", 8: "ok"}


SIZE = 1 << 14
NORMAL = RNG.normal(0, 3, SIZE).astype(np.float32)
STEPS = np.repeat(RNG.random(SIZE // 4), 4).astype(np.float32)
PIXELS = np.repeat(RNG.integers(0, 256, SIZE // 4), 4).astype(np.uint8)


def filtered(x):
    return 0.1 * x + 0.2 * np.roll(x, -1) - 0.3 * np.roll(x, -2)


FILTER = f"0.1f * x[i] + 0.2f * x[(i + 1) % {SIZE}] - 0.3f * x[(i + 2) % {SIZE}]"
TEXTBOOK = {
    "gelu": (NORMAL, "0.5f * x[i] * (1 + erff(x[i] * 0.70710678f))", lambda x: x * ndtr(x)),
    "softplus": (NORMAL, "logf(1 + expf(x[i]))", lambda x: np.logaddexp(0, x)),
    "filter of flat floats": (STEPS, FILTER, filtered),
    "filter of flat bytes": (PIXELS, FILTER, filtered),
    "table of sines": (
        STEPS,
        "sinf(i % 64 * 0.09817477f)",
        lambda x: np.sin(np.arange(SIZE) % 64 * np.pi / 32),
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", TEXTBOOK)
def test_textbook_formulas_whose_small_results_lose_digits_pass(name):
    x, formula, exact = TEXTBOOK[name]
    kind = "float" if x.dtype == np.float32 else "unsigned char"
    source = f"float erff(float), expf(float), logf(float), sinf(float);\nvoid k(float *y, const {kind} *x) "
    source += f"{{ for (int i = 0; i < {SIZE}; i++) y[i] = {formula}; }}"
    assert tw.tune(tw.SourceKernel(source, "k"), {}, [0 * NORMAL, x], {0: exact(x.astype(float))}).best


# Each tile that does not divide 60 gets the remainder wrong: it is skipped, or set to REST.
TILED = """
void k(float *y, const float *x) {
    const int whole = 60 / TILE * TILE;
    for (int i = 0; i < whole; i++) y[i] = x[i] / 3 + (UNROLL - 1) * 1e-7f * x[i];
#ifdef REST
    for (int i = whole; i < 60; i++) y[i] = REST;
#endif
}"""
X = np.linspace(1, 2, 60, dtype=np.float32)


def tiled(tiles, unrolls=(1,), x=X, rest=None, **options):
    kernel = tw.SourceKernel(TILED, "k", options=[] if rest is None else [f"-DREST={rest}"])
    return tw.tune(kernel, {"TILE": tiles, "UNROLL": unrolls}, [0 * x, x], **options)


@pytest.mark.slow
@pytest.mark.parametrize(("tiles", "unrolls"), [([8, 4, 6], [1]), ([8, 4], [1, 2])])
def test_candidates_that_agree_against_the_default_stop_the_search(tiles, unrolls):
    with pytest.raises(tw.TuningError, match=r"default configuration \(TILE=8.* agree with each other"):
        tiled(tiles, unrolls, rest=7)


def test_a_default_that_drops_small_outputs_is_outvoted():
    with pytest.raises(tw.TuningError, match="agree with each other"):
        tiled([8, 4, 6], x=np.float32([*range(1, 57), *[1e-6] * 4]), rest=0)


@pytest.mark.slow
def test_one_candidate_that_writes_what_the_default_skips_stops_the_search_however_many_skip_it():
    assert tiled([8, 7, 14, 4], trials=1).best.config["TILE"] == 8
    # The second call would otherwise take the first one's answer from the store.
    for limit in None, 1:
        with pytest.raises(tw.TuningError, match=r"\(TILE=4.*\) writes elements that it leaves"):
            tiled([8, 7, 14, 4], trials=limit)
    assert statuses(tiled([4, 8]), "TILE") == {4: "ok", 8: "wrong"}


def test_a_default_that_writes_what_the_array_held_has_not_skipped_it():
    assert statuses(tiled([8, 4], rest=0), "TILE") == {8: "ok", 4: "wrong"}


@pytest.mark.slow
@pytest.mark.parametrize("tiles", [[4, 8, 9], [4, 5, 6, 7, 8]])
def test_wrong_candidates_that_differ_or_are_outnumbered_are_only_wrong(tiles):
    assert statuses(tiled(tiles), "TILE") == {tile: "wrong" if 60 % tile else "ok" for tile in tiles}
