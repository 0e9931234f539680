import itertools

import pytest
from helpers.support import H100, ROOT

import tilewright as tw
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.space.user import read_spaces
from tilewright.gemm.spelling import description_of, parse_description
from tilewright.runtime.registry import open_device

RANGES = (ROOT / "examples" / "gemm_space.toml").read_text()
HEAD = "tilewright_gemm_00_basic_matmul_fp16xRowMajor_fp16xRowMajor_fp16xRowMajor_"
EXAMPLE = HEAD + "64x128x128_64x128x64_swizzle3x1"


@pytest.fixture
def catalogues(tmp_path):
    def read(text=None, name="space.toml", device=None, sizes=(256, 512, 1024), **options):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode())
        spaces = () if text is None else read_spaces(tmp_path / name)
        return Selection(spaces=spaces, **options).catalogues(*sizes, device or open_device("cpu").info)

    return read


def descriptions(catalogues):
    return [description_of(case) for each in catalogues for case in each.cases]


def test_ranges_are_inclusive_and_every_case_runs_on_the_cpu(catalogues):
    sides = range(32, 129, 16), range(128, 257, 16), range(128, 257, 16), (32, 48, 64)
    expected = [f"{HEAD}{m}x{n}x{k}_{m}x{n}x{l0_k}_swizzle3x0" for m, n, k, l0_k in itertools.product(*sides)]
    assert len(expected) == 1701
    assert descriptions(catalogues(RANGES)) == expected
    as_saved = "\ufeff" + RANGES.partition("# Optional")[0].upper().replace("\n", "\r\n\r\n")
    assert descriptions(catalogues(as_saved, "SPACE.TOML")) == expected


def test_a_gpu_prunes_what_it_cannot_hold_and_says_why(catalogues):
    [catalogue] = catalogues(RANGES.replace("k_range = [128, 256]", "k_range = [256, 384]"), device=H100)
    assert catalogue.generated == 1701 == len(catalogue.cases) + sum(catalogue.pruned.values())
    assert any("227 KB of shared memory" in reason for reason in catalogue.pruned)
    assert any("registers" in reason for reason in catalogue.pruned)
    assert {case.engine for case in catalogue.cases} == {"wgmma", "mma"}
    for case in catalogue.cases:
        assert 2 * (case.l1.m + case.l1.n) * case.l1.k * dict(case.options)["stages"] <= 227 << 10


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ((None, None, "fp32:column"), "fp16:row fp16:row fp32:column"),
        ((None, None, "bf16:row"), "bf16:row bf16:row bf16:row"),
        ((None, "fp32:column", None), "fp32:row fp32:column fp32:row"),
    ],
)
def test_operands_that_are_left_out_follow_the_inputs(catalogues, given, meant):
    assert " ".join(map(str, catalogues(operands=given)[0].problem.operands)) == meant


def test_l0_is_no_deeper_than_l1():
    shapes = tw.gemm.tile_shapes((16, 16), (16, 31), (16, 48), (32, 64))
    assert [(l1.k, l0.k) for l1, l0 in shapes] == [(32, 32), (48, 32), (48, 48)]


def test_a_space_replaces_the_default_of_its_own_kind_alone(catalogues):
    assert descriptions(catalogues(RANGES, kernels="06_optimized")) == descriptions(
        catalogues(kind="optimized_matmul")
    )
    assert len(descriptions(catalogues(RANGES, kernels="_64x128x128_"))) == 3
    assert descriptions(catalogues(RANGES, kernels="padding_ab"))
    for text in (EXAMPLE, "swizzle1x1"):
        with pytest.raises(tw.InputError, match="no case's description"):
            catalogues(RANGES, kernels=text)
    with pytest.raises(tw.InputError, match="no case of the kind, dtypes and layouts"):
        catalogues(RANGES, operands=("fp32:row", None, None))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("l1_tile_m_range", "l1_tile_m_rang", "did you mean l1_tile_m_range"),
        ('layout_c = "row"', "", "lacks layout_c"),
        ("step = 16", "step = 0", "step must be"),
        ("step = 16", "step = 16\nSTEP = 8", "differ only in case"),
        ("step = 16", "step = ", "line 18"),
        ("step = 16", "step = 1", "more than 100,000 cases"),
        ("[32, 128]", "[128, 32]", "runs backwards"),
        ("[32, 128]", "[32.5, 128]", "whole number"),
        ("[32, 128]", "32", "list of 2"),
        ("[32, 64]", "[512, 512]", "past every k"),
        ("[3, 0]", "[3, 2]", "direction"),
        ('data_type_b = "fp16"', 'data_type_b = "bf16"', "one dtype"),
        ("00_basic", "01_basic", "unknown kind"),
    ],
)
def test_bad_ranges_are_refused_with_the_cause(catalogues, old, new, message):
    with pytest.raises(tw.FileError, match=f"space.toml.*{message}"):
        catalogues(RANGES.replace(old, new))


def test_a_python_space_crosses_its_lists_and_prunes_by_its_own_function(catalogues):
    text = (ROOT / "examples" / "gemm_space.py").read_text()
    found = catalogues(text, "space.py", sizes=(40, 512, 4096))
    assert [str(each.problem.b) for each in found] == ["fp16:row", "fp16:column"]
    for each in found:
        assert (each.generated, each.pruned) == (34, {"half of the tile is outside the matrix": 16})
        assert {(case.l1.m, case.swizzle) for case in each.cases} == {(64, (3, 0)), (64, (3, 1))}
    assert len(catalogues(text, "space.py", operands=(None, "fp16:column", None))) == 1


@pytest.mark.slow_after(4)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def tiles(): return 1 / 0", "line 3: ZeroDivisionError"),
        ("def tiles(rows): return []", "takes rows"),
        ("def tiles(): return [(16, 16, 16)]", "an L1 and an L0 tile"),
        ("def tiles(): return [((16, 16, 16), (8, 16, 16))]", "must be L1's"),
        ("def tiles(): return [((16, 16, 16), (16, 16, 32))]", "L0's k is more than L1's"),
        ("def tiles(): return []", "no case"),
        ("def tiles():\n while True: yield (8, 8, 8), (8, 8, 8)", "more than 100,000"),
        ("def tiles(:", "SyntaxError"),
    ],
)
def test_a_bad_python_space_is_refused_with_the_cause(catalogues, body, message):
    with pytest.raises(tw.InputError, match=message):
        catalogues(f"import tilewright as tw\n@tw.gemm.register('basic_matmul')\n{body}\n", "space.py")


def test_a_whole_description_selects_that_case_and_no_longer_one(catalogues):
    assert descriptions(catalogues(kernels=EXAMPLE)) == [EXAMPLE]
    other = EXAMPLE.replace("fp16xRowMajor", "bf16xColumnMajor")
    assert descriptions(catalogues(kernels=other)) == [other]
    [completed] = descriptions(catalogues(kernels=EXAMPLE, device=H100))
    assert completed.startswith(f"{EXAMPLE}_wgmma_stages")
    listed = descriptions(catalogues(device=H100))
    assert len(set(listed)) == len(listed)
    short = next(each for each in listed if f"{each}_swap1" in listed)
    assert descriptions(catalogues(kernels=short, device=H100)) == [short]


@pytest.mark.parametrize(
    "tail",
    [
        "wgmma",
        "wgmma_stages99",
        "wgmma_stages2_groups0",
        "wgmma_stages2_clusterm0",
        "wgmma_stages2_split0",
        "wgmma_stages2_clusterk0",
        "wgmma_groups1_stages2",
        "wgmma_stages2_swap2",
        "wgmma_stages2_stages2",
        "mma_stages2_warpsm0",
        "mma_stages2_fancy1",
        "simt_stages1",
    ],
)
def test_a_typed_description_that_cannot_run_is_refused(catalogues, tail):
    assert parse_description(f"{EXAMPLE}_{tail}")
    with pytest.raises(tw.InputError, match="no case can run"):
        catalogues(kernels=f"{EXAMPLE}_{tail}", device=H100)
