"""The default tolerance, and searches in which the default configuration is the reference."""

import numpy as np
import pytest

import tilewright as tw

RNG = np.random.default_rng(0)


def statuses(result, name):
    return {trial.config[name]: trial.status for trial in result.trials}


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
        tw.SourceKernel(source, "k"), {"FACTOR": [1, 0, 2]}, [0 * x, x], {0: x.astype(float) / 3}
    )
    assert statuses(result, "FACTOR") == {1: "ok", 0: "wrong", 2: "wrong"}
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


@pytest.mark.parametrize("given", [True, False])
def test_outputs_that_cancel_keep_the_error_of_their_terms(given):
    a, b = RNG.normal(size=(2, 256, 256)).astype(np.float32)
    # These products cancel to far less than the rounding of their terms, and often to exactly 0.
    b[:16] = np.linalg.svd(a[:128].astype(float))[2][-16:] * 16
    expected = {0: a.astype(float) @ b.T.astype(float)} if given else None
    result = tw.tune(tw.SourceKernel(PRODUCT, "k"), {"WAYS": [1, 8]}, [0 * a, a, b], expected)
    assert statuses(result, "WAYS") == {1: "ok", 8: "ok"}


def test_a_function_that_cancels_against_a_constant_passes():
    x = RNG.uniform(1e-5, 3, 1 << 16).astype(np.float32)
    source = "#include <math.h>\nvoid k(float *y, const float *x) "
    source += "{ for (int i = 0; i < 1 << 16; i++) y[i] = 1 - expf(-x[i]); }"
    assert tw.tune(tw.SourceKernel(source, "k"), {}, [0 * x, x], {0: -np.expm1(-x.astype(float))}).best


TILED = """
void k(float *y, const float *x) {
    for (int i = 0; i < 60 / TILE * TILE; i++) y[i] = x[i] / 3 + (UNROLL - 1) * 1e-7f * x[i];
}"""


def tiled(tiles, unrolls=(1,), x=None):
    x = RNG.uniform(1, 2, 60).astype(np.float32) if x is None else x
    return tw.tune(tw.SourceKernel(TILED, "k"), {"TILE": tiles, "UNROLL": unrolls}, [0 * x, x])


@pytest.mark.parametrize(("tiles", "unrolls"), [([8, 4, 6], [1]), ([8, 4], [1, 2])])
def test_candidates_that_agree_against_the_default_stop_the_search(tiles, unrolls):
    x = np.linspace(1, 2, 60, dtype=np.float32)
    # Also when the trials come from the store.
    for _ in range(2):
        with pytest.raises(tw.TuningError, match=r"default configuration \(TILE=8.* agree with each other"):
            tiled(tiles, unrolls, x)


def test_a_default_that_drops_small_outputs_is_outvoted():
    x = np.float32([*range(1, 57), *[1e-6] * 4])
    with pytest.raises(tw.TuningError, match="agree with each other"):
        tiled([8, 4, 6], x=x)


@pytest.mark.parametrize("tiles", [[4, 8, 9], [4, 5, 6, 7, 8]])
def test_wrong_candidates_that_differ_or_are_outnumbered_are_only_wrong(tiles):
    assert statuses(tiled(tiles), "TILE") == {tile: "wrong" if 60 % tile else "ok" for tile in tiles}
