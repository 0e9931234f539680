"""Users' kernels that scale a vector, rightly or with the fault that FAULT names."""

import numpy as np

import tilewright as tw

FAULTS = [
    "none",
    "syntax",
    "wrong",
    "past_end",
    "before_start",
    "in_place_past_end",
    "unwritten",
    "stray_read",
]
BODY = f"""
enum {{ {", ".join(FAULTS)}, crash, hang }};
#define SCALE(i) do {{ \\
    if (i < n - (FAULT == unwritten)) y[i] = 2 * x[i] + (FAULT == wrong && i == 7) * 1e-3f; \\
    if (i == 0 && FAULT == past_end) y[n] = x[n]; \\
    if (i == 0 && FAULT == before_start) y[-3] = 0; \\
    if (i == 0 && FAULT == in_place_past_end) y[n + 100] += 1; \\
    if (i == 0 && FAULT == stray_read) y[0] += 1e-30f * x[n]; \\
    if (i == 0 && FAULT == crash) y[1L << 40] = 0; \\
    while (FAULT == hang && *(volatile SPACE const float *)x != 0) {{}} \\
}} while (0)
#define IS_syntax 1
#define JOIN(a, b) a##b
#define IS(name) JOIN(IS_, name)
#if IS(FAULT)
#error no such tile
#endif
"""
SOURCES = {
    "cpu": "#define SPACE\nvoid scale(float *y, const float *x, int n) "
    "{ for (int i = 0; i < n; i++) SCALE(i); }",
    "cuda": "#define SPACE\n__global__ void scale(float *y, const float *x, int n) "
    "{ const int i = blockIdx.x * BLOCK + threadIdx.x; SCALE(i); }",
    "opencl": "#define SPACE __global\n"
    "__kernel void scale(__global float *y, __global const float *x, int n) "
    "{ const int i = get_global_id(0); SCALE(i); }",
}


def scaling(device="cpu"):
    if device == "cpu":
        return tw.SourceKernel(BODY + SOURCES[device], "scale")
    return tw.SourceKernel(BODY + SOURCES[device], "scale", device, lambda BLOCK, n: -(-n // BLOCK), "BLOCK")


def tune(device="cpu", faults=("none",), blocks=(32,), n=1000, **options):
    x = np.random.default_rng(0).uniform(1, 2, n).astype(np.float32)
    options = {"args": [np.zeros_like(x), x, n], "expected": {0: 2 * x}} | options
    return tw.tune(scaling(device), tw.Space({"FAULT": faults, "BLOCK": blocks}), **options)
