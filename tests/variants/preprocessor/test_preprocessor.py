import random

import pytest
from fuzz import preprocessor as preprocessor_fuzz
from helpers.checking import write

from tilewright.variants.planning.axes import Axis, Grid, rows_of
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expansion import Expansion


def expand(path, grid, rows, language="c"):
    environment = IncludeEnvironment(language, [], [], lambda header, asked: {})
    return Expansion(environment, grid.table_of(rows), (1 << len(rows)) - 1, str(path), len(rows))


def words(expansion, row=0):
    tokens = (token for piece in expansion.pieces if piece.variants >> row & 1 for token in piece.tokens)
    return [token for token in tokens if token[0] != "\n"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_conditions_agree_with_the_c_preprocessor(seed, tmp_path):
    rng = random.Random(seed)
    conditions = [preprocessor_fuzz.expression(rng) for _ in range(700)]
    grid = Grid(
        (("X", "(1 - 2)"), ("Y", "1 + 1")),
        (Axis("A", "values", (None, "7")), Axis("N", "values", ("-3", "4u"))),
    )
    rows = rows_of([(0, 0), (0, 1), (1, 0), (1, 1)], 2)
    path = write(
        tmp_path / "all.c", "".join(f"#if {text}\nyes{n}\n#endif\n" for n, text in enumerate(conditions))
    )
    ours = [
        expand(write(tmp_path / "one.c", f"#if {text}\nyes\n#endif\n"), grid, rows) for text in conditions
    ]
    for place, row in enumerate(rows):
        done = preprocessor_fuzz.preprocess(
            path, *(f"-D{name}={text}" for name, text in grid.definitions(row))
        )
        taken = set(done.stdout.split())
        assert 100 < len(taken) < 600
        for number, (text, expansion) in enumerate(zip(conditions, ours, strict=True)):
            # A division by zero is left to the compiler.
            is_refused = f"all.c:{3 * number + 1}:" in done.stderr
            assert bool(expansion.unsure >> place & 1) == is_refused, text
            assert is_refused or bool(words(expansion, place)) == (f"yes{number}" in taken), text


@pytest.mark.slow
def test_random_sources_come_out_as_the_c_preprocessor_has_them(tmp_path):
    assert sum(preprocessor_fuzz.check(seed, tmp_path) for seed in range(40)) > 200


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("-1 < 0u", False),
        ("-7 / 2 == -3 && -7 % 2 == -1", True),
        ("(1 ? -1 : 0u) > 0", True),
        ("0 && 1 / 0", False),
        ("0x7fffffffffffffff + 1u > 0", True),
        ("~0u == 0xffffffffffffffff", True),
        ("1 ? 0 : 1 ? 1 : 1", False),
        ("true", False),
    ],
)
def test_arithmetic_is_that_of_c(condition, holds, tmp_path):
    expansion = expand(
        write(tmp_path / "k.c", f"#if {condition}\nyes\n#endif"), Grid((), ()), rows_of([()], 0)
    )
    assert (expansion.unsure, words(expansion)) == (0, ["yes"] * holds)


def test_cuda_has_the_words_and_literals_of_cplusplus(tmp_path):
    source = '#if true and not false and 1\'000 == 1000\nR"x(\n#endif\n)x"\n#endif'
    expansion = expand(write(tmp_path / "k.cu", source), Grid((), ()), rows_of([()], 0), "cuda")
    assert (expansion.unsure, words(expansion)) == (0, ['R"x(\n#endif\n)x"'])


@pytest.mark.parametrize(
    "source",
    [
        "#if 1 +\n#endif",
        "#if 1",
        "#endif",
        '#include "absent.h"',
        '#include "k.c"',
        "#line 5",
        '#pragma push_macro("A")',
    ],
)
def test_what_cannot_be_followed_keeps_variants_apart(source, tmp_path):
    grid = Grid((), (Axis("A", "values", (None, "1")),))
    expansion = expand(write(tmp_path / "k.c", source), grid, rows_of([(0,), (1,)], 1))
    assert expansion.unsure == 0b11
    assert {0b01, 0b10} <= {piece.variants for piece in expansion.pieces}
