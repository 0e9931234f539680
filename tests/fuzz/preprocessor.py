"""Random sources, whose every variant must come out as the C preprocessor has it.

PYTHONPATH=tests python -m fuzz.preprocessor FIRST_SEED STOP_SEED
"""

import itertools
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tilewright.variants.planning.axes import Axis, Grid, rows_of
from tilewright.variants.preprocessor.environment import IncludeEnvironment
from tilewright.variants.preprocessor.expansion import Expansion

GRID = Grid(
    (("SUM(a,b)", "(a+b)"),),
    (
        Axis("A", "values", (None, "1")),
        Axis("B", "values", (None, "", "1 || 0")),
        Axis("N", "values", ("-3", "4u")),
    ),
)
NUMBERS = [
    *(
        "0",
        "1",
        "2",
        "3",
        "7",
        "010",
        "0x10",
        "0b11",
        "63",
        "5u",
        "0U",
        "9L",
        "4ull",
        "'a'",
        r"'\n'",
        r"'\377'",
    ),
    *("0x7fffffffffffffff", "0xffffffffffffffff", "9223372036854775807", "4294967296", "'ab'", r"L'\x41'"),
]
BINARY = ["+", "-", "*", "/", "%", "&", "|", "^", "&&", "||", "==", "!=", "<", ">", "<=", ">="]
NAMES = ["A", "N", "X", "Y", "ABSENT"]
BODIES = [*NUMBERS[:5], "N", "(N + 1)", "A", "X", "Y + 1", "2 - 1"]
VARIADIC_BODIES = ["f(a, __VA_ARGS__)", "f(a, ## __VA_ARGS__)", "#__VA_ARGS__"]
TOKEN = re.compile(r""""(?:\\.|[^"])*"|'(?:\\.|[^'])*'|\w+|\S""")


def expression(rng, depth=4, names=NAMES):
    def operand():
        return expression(rng, depth - 1, names)

    if depth == 0 or rng.random() < 0.15:
        name = rng.choice(names)
        return rng.choice([rng.choice(NUMBERS)] * 3 + [name, name, f"defined {name}", f"defined( {name} )"])
    return rng.choice(
        [
            *[lambda: f"{operand()} {rng.choice(BINARY)} {operand()}"] * 6,
            *[lambda: f"({operand()})"] * 2,
            lambda: f"{rng.choice('!~-+')} {operand()}",
            lambda: f"({operand()} {rng.choice(['<<', '>>'])} {rng.choice(['0', '1', '31', '63', '2u'])})",
            lambda: f"{operand()} ? {operand()} : {operand()}",
        ]
    )()


def _words(rng, extra=()):
    simple = [
        "x",
        "y",
        "1",
        "+",
        "+ +",
        "++",
        ";",
        "A",
        "B",
        "N",
        "X",
        "Y",
        "F",
        "G",
        '"A /* B"',
        "'\"'",
        *extra,
    ]

    def argument():
        return " ".join(rng.choices([*simple, "(x, y)", "G(1)"], k=rng.randint(0, 2)))

    calls = [
        f"F({argument()},{argument()})",
        f"G ({argument()})",
        f"SUM({argument()}, 2)",
        f"V({argument()}, y, 1)",
        "V(x)",
    ]
    return " ".join(rng.choices([*simple, *calls, *calls], k=rng.randint(1, 4)))


def _definition(rng):
    return rng.choice(
        [
            lambda: f"#define {rng.choice('XY')} {rng.choice(BODIES)}",
            lambda: f"#define F(a, b) {_words(rng, ['a', 'b', 'a', '#a', 'v ## 1', 'G(a)'])}",
            lambda: f"#define F(a, b) {rng.choice(['b a', 'CAT(w, N) a', 'G', '(a)*(b)'])}",
            lambda: f"#define G(a) {_words(rng, ['a', '# a', 'TEXT(a)'])}",
            lambda: f"#define V(a, ...) {rng.choice(VARIADIC_BODIES)}",
            lambda: f"#undef {rng.choice('XYAFG')}",
        ]
    )()


def _disguised(rng, line):
    """The same to a preprocessor."""
    if line.startswith("#") and rng.random() < 0.3:
        line = rng.choice(["  # ", "/* \xb9\xfe */ #", "#/**/", "%:", "/* two\nlines */#"]) + line[1:]
    if rng.random() < 0.2:
        cut = rng.randrange(len(line))
        line = line[:cut] + "\\\n" + line[cut:]
    return line + rng.choice(["", "", "", " // #endif \\\n#else", " /* it's\n#ifdef A */", "\n"])


def _block(rng, depth, may_include):
    for _ in range(rng.randint(1, 4)):
        kind = rng.random()
        if kind < 0.35 and depth:
            name = rng.choice([*NAMES, "B", "F"])
            yield rng.choice(
                [
                    f"#ifdef {name}",
                    f"#ifndef {name}",
                    f"#if {expression(rng, 2)}",
                    f"#if SUM({(name != 'F' and 'N') or 1}, 3)",
                    "#if defined B && !defined(A)",
                ]
            )
            yield from _block(rng, depth - 1, may_include)
            for line in [f"#elif {expression(rng, 1)}", "#else"]:
                if rng.random() < 0.4:
                    yield line
                    yield from _block(rng, depth - 1, may_include)
            yield "#endif"
        elif kind < 0.6:
            yield _definition(rng)
        elif kind < 0.67 and may_include:
            yield rng.choice(['#include "one.h"', "#include <one.h>", "#include TEXT(one.h)"])
        elif kind < 0.68 and depth < 3:
            yield "#error don't"
        else:
            yield _words(rng)


def _write(rng, path, lines):
    text = "\n".join(_disguised(rng, line) for line in lines).replace("\n", rng.choice(["\n", "\r\n"]))
    path.write_bytes(rng.choice([b"", b"\xef\xbb\xbf"]) + text.encode("latin-1"))


def preprocess(path, *flags):
    return subprocess.run(
        ["cc", "-E", "-P", "-w", "-nostdinc", *flags, path], capture_output=True, encoding="latin-1"
    )


def check(seed, folder):
    """Returns how many variants were compared in full."""
    rng, main = random.Random(seed), Path(folder, "main.c")
    helpers = ["#define JOIN(a,b) a##b", "#define CAT(a,b) JOIN(a,b)", "#define TEXT(a) #a"]
    _write(rng, Path(folder, "one.h"), [*["#pragma once"] * rng.randint(0, 1), *_block(rng, 2, False)])
    _write(
        rng,
        main,
        [*helpers, *(_definition(rng) for _ in range(4)), *_block(rng, 3, True), *_block(rng, 3, True), ";"],
    )
    rows = rows_of(list(itertools.product(*map(range, GRID.sizes))), len(GRID.axes))
    environment = IncludeEnvironment("c", [str(folder)], [], lambda header, asked: {})
    ours = Expansion(environment, GRID.table_of(rows), (1 << len(rows)) - 1, str(main), len(rows))
    compared = 0
    for number, row in enumerate(rows):
        done = preprocess(main, f"-I{folder}", *(f"-D{head}={text}" for head, text in GRID.definitions(row)))
        context = f"seed {seed}, {GRID.definitions(row)}: {done.stderr}"
        if ours.rejected >> number & 1:
            assert "#error" in done.stderr, context
        elif not ours.unsure >> number & 1:
            assert done.returncode == 0, context
            tokens = [
                token for piece in ours.pieces if piece.variants >> number & 1 for token in piece.tokens
            ]
            text = " ".join(token for token in tokens if token[0] != "\n")
            assert TOKEN.findall(text) == TOKEN.findall(done.stdout), f"{context}\n{text}\n{done.stdout}"
            compared += 1
    return compared


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(sum(check(seed, scratch) for seed in range(*map(int, sys.argv[1:]))), "variants agree")
