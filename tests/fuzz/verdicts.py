"""Random faulty kernels, whose verdicts by function must be those of compiling each variant whole.

PYTHONPATH=tests python -m fuzz.verdicts FIRST_SEED STOP_SEED
"""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from tilewright.variants.compilers import messages
from tilewright.variants.compilers.clang import Clang
from tilewright.variants.compilers.pool import Pool
from tilewright.variants.planning.plan import VariantPlan
from tilewright.variants.settings import Settings
from tilewright.variants.verdicts.resolver import VerdictResolver

CLANG = Clang((), "CL1.2", None)
FLAGS = "ABCDEFG"
SOUND = [
    "x[0] += 1;",
    "x[1] = helper(x[0]);",
    "real r = 2; x[2] = r;",
    "x[3] = SCALE(x[0]);",
    "{ int shadow = 1; }",
    "#pragma unroll\nfor (int i = 0; i < 2; i++) x[i] = M_PI_F;",
]
DOUBTFUL = [
    "x[0] = nowhere;",
    "x[0] = extra;",
    "missing(x);",
    "x[0] = 1",
    "real v = 0; x[0] = v.y;",
    "x[0] = helper(1, 2);",
    "half h = 1; x[0] = h;",
    "x[0] = SCALE(\n1,\n2);",
    "int g(int); g(1);",
    "float g(float);",
    "#undef SCALE",
    "#define extra 3",
    "#undef M_PI_F",
    "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
    "x[0] = table[0];",
    "}",
]
OUTSIDE = [
    "constant float table[2] = {1, 2};",
    "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
    "kernel void k1(global int *x);",
    "kernel void k0(global float *x) {}",
    "constant int extra = 1;",
    "#define k2 k1",
    "void missing(global float *x) {}",
    "int broken = ;",
]
BLOCKS = [
    ("{", "}"),
    ("if (x[0]) {", "}"),
    ("if (x[1]) x[0] = 0; else {", "}"),
    ("#pragma unroll\nfor (int i = 0; i < 2; i++) {", "}"),
    ("do {", "} while (x[0]);"),
    ("x[0] = ({", "1; });"),
]
IN_BLOCKS = ["x[0] += 1;", "x[1] = SCALE(v);", "{ float2 v = 1; x[0] = v.y; }", "x[2] = M_PI_F;"]
DOUBTFUL_IN_BLOCKS = [
    *["x[0] = nowhere;", "x[0] = v.y;", "float2 v = 0;", "x[0] = i;", "break;", "x[0] = list[1];"] * 3,
    "int list[] = {1, 2};",
    "struct pair { int a; struct { int b; } c; } p; p.c.b = 1;",
    "int sized[sizeof((int[]){1, 2}) == 8 ? 1 : -1];",
    "again: x[0] = 1;",
    "goto again;",
    "else { }",
    "missing(x);",
    "x[0] = 1; \\ // Stray.",
    "x[0] = (1 };",
    "#undef M_PI_F",
]


def branches(rng, inside, otherwise="", terms=1):
    condition = " && ".join(f"{rng.choice(['', '!'])}defined({flag})" for flag in rng.sample(FLAGS, terms))
    return f"#if {condition}\n{inside}\n#else\n{otherwise}\n#endif"


def nested_source(rng):
    """One kernel, whose variants share blocks."""

    def statements(depth):
        lines = [branches(rng, *rng.sample(IN_BLOCKS, 2)), rng.choice(IN_BLOCKS)]
        if rng.random() < 0.4:
            lines.append(branches(rng, rng.choice(DOUBTFUL_IN_BLOCKS), terms=2))
        for opening, closing in rng.sample(BLOCKS, depth):
            if rng.random() < 0.1:
                closing = branches(rng, *[f"{closing} x[0] = v.y;"] * 2)
            lines.append(f"{opening}\n{statements(depth - 1)}\n{closing}")
        return "\n".join(rng.sample(lines, len(lines)))

    variable = branches(rng, "float2 v = 0;\n#undef SCALE\n#define SCALE(a) a.x", "float v = 0;", 2)
    return f'#include "common.h"\nkernel void k(global float *x) {{\n{variable}\n{{\n{statements(2)}\n}}\n}}'


def source(rng):
    maybe = partial(branches, rng)
    lines = ['#include "common.h"', maybe("typedef float2 real;", "typedef float real;", 4)]
    lines.append(maybe("float helper(float a, float b) {", "float helper(float a) {", 4) + "\nreturn a;\n}")
    for number in range(3):
        lines += [maybe(rng.choice(OUTSIDE), terms=2)] * (rng.random() < 0.4)
        lines += (
            f"kernel void {rng.choice([f'k{number}'] * 30 + ['main', 'dot'])}(global float *x",
            maybe(", int extra"),
            ") {",
        )
        body = [
            f"#ifdef {flag}\nx[{place}] = {number};\n#endif"
            for place, flag in enumerate(rng.sample(FLAGS, 6))
        ]
        body += rng.sample(SOUND, 2) + [
            maybe(rng.choice(DOUBTFUL), terms=2) for _ in range(rng.randint(0, 3))
        ]
        lines += *rng.sample(body, len(body)), "}"
    return "\n".join(lines)


def telling(verdict):
    """What a compiler says until an error makes it lose its place, or declare a function of its own."""
    upsetting = (messages.breaks_parsing(said) or messages.is_implicit_declaration(said) for said in verdict)
    stop = next((place + 1 for place, upsets in enumerate(upsetting) if upsets), None)
    return verdict[:stop]


def check(seed, folder, pool):
    """Returns the variants, those that failed, and the compiler's runs."""
    path = Path(folder, f"{seed}.cl")
    path.write_text((nested_source if seed % 2 else source)(random.Random(seed)))
    Path(folder, "common.h").write_text("#pragma once\n#define SCALE(a) ((a) * 2)\n")
    resolver = VerdictResolver(str(path), Settings(), CLANG, pool, lambda: None)
    plan = VariantPlan(str(path), resolver.environment, Settings().grid, (), vary=True)
    batch = resolver.batch(plan.grid, next(plan.selections())[1])
    outcomes = resolver.resolve(batch)
    wholes = [
        pool.submit(CLANG, resolver.job(batch.definitions(variant)), 30)
        for variant in range(len(batch.accepted))
    ]
    for variant, whole in enumerate(wholes):
        inferred = outcomes.verdicts[outcomes.numbers[variant]]
        assert telling(inferred) == telling(whole.result().verdict), (
            seed,
            batch.definitions(variant),
            inferred,
            whole.result(),
        )
    return len(wholes), sum(bool(whole.result().verdict) for whole in wholes), resolver.runs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Pool(2) as workers:
        results = [check(seed, scratch, workers) for seed in range(*map(int, sys.argv[1:]))]
    print("{} variants agree, {} of them failing, from {} runs".format(*map(sum, zip(*results, strict=True))))
