"""The ragged products that `ragged.py` times, as NumPy arrays."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw

NETWORKS = Path(__file__).parents[2] / "shared" / "workloads" / "nengo"


@dataclass(frozen=True)
class Call:
    """One ragged GEMV."""

    matrices: list
    a_js: list
    vectors: list
    x_js: list
    outputs: list
    alpha: float = 1.0
    beta: float = 0.0
    gamma: float = 0.0
    padded: bool = True

    def planned(self, device, **options):
        """A plan, once it has matched NumPy's float64 result."""
        a, x, y = (
            tw.ragged.RaggedArray(each, device) for each in (self.matrices, self.vectors, self.outputs)
        )
        if not self.padded:
            flat = tw.ragged.RaggedArray([np.concatenate([each.ravel() for each in self.matrices])], device)
            a = tw.ragged.RaggedArray.from_buffer(flat.buffer, shapes=a.shapes)
        plan = tw.ragged.plan_gemv(
            self.alpha, a, self.a_js, x, self.x_js, self.beta, y, gamma=self.gamma, **options
        )
        plan()
        for got, old, a_js, x_js in zip(y.to_host(), self.outputs, self.a_js, self.x_js, strict=True):
            pairs = zip(a_js, x_js, strict=True)
            total = sum(self.matrices[i].astype(float) @ self.vectors[j].astype(float) for i, j in pairs)
            exact = self.gamma + self.alpha * total + (self.beta * old if self.beta else 0)
            scale = np.sqrt(sum(len(self.vectors[j]) for j in x_js))
            np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-5 * scale, equal_nan=False)
        return plan


def network(name):
    """The calls of one step. The files count the distinct vectors; outputs of one width take them in turn."""
    rng, calls = np.random.default_rng(0), []
    for call in json.loads((NETWORKS / f"{name}.json").read_text())["calls"]:
        shapes = [shape for output in call["outputs"] for shape in output["terms"]]
        widths = [width for _, width in shapes]
        x_js, lengths = [0] * len(shapes), []
        for width in sorted(set(widths)):
            users = [i for i, each in enumerate(widths) if each == width]
            count = -(-len(users) * call["distinct_X"] // len(shapes))
            for turn, user in enumerate(users):
                x_js[user] = len(lengths) + turn % count
            lengths += [width] * count
        matrices, vectors, outputs = (
            [rng.standard_normal(shape, np.float32) for shape in each]
            for each in (shapes, lengths, [output["len"] for output in call["outputs"]])
        )
        a_js, factors = [[i] for i in range(len(shapes))], (call[name] for name in ("alpha", "beta", "gamma"))
        calls.append(Call(matrices, a_js, vectors, [[j] for j in x_js], outputs, *factors))
    return calls


# The least and most rows and columns, the type, the order, the most terms an output, and any padding.
MIXES = {
    "1 to 4096, float32": (1, 4096, np.float32, "C", 1),
    "1 to 4096, bf16": (1, 4096, ml_dtypes.bfloat16, "C", 1),
    "1 to 4096, float64, by columns": (1, 4096, np.float64, "F", 1),
    "16 to 512, float32, 1 to 4 terms": (16, 512, np.float32, "C", 4),
    "8 to 128, float32": (8, 128, np.float32, "C", 1),
    "16 to 1024, float32, unpadded": (16, 1024, np.float32, "C", 1, False),
    "16 to 1024, bf16, unpadded": (16, 1024, ml_dtypes.bfloat16, "C", 1, False),
}


def mixed(least, most, dtype, order, terms, padded=True, nbytes=256e6):
    """Every size is drawn evenly on a logarithmic scale, until the matrices have so many bytes."""
    rng = np.random.default_rng(0)
    real = np.float64 if dtype == np.float64 else np.float32
    numbers = rng.standard_normal(2 * most**2, real).astype(dtype)

    def size():
        return round(least * (most / least) ** rng.random())

    matrices, indices, vectors, outputs = [], [], [], []
    while nbytes > 0:
        height, first = size(), len(matrices)
        for width in [size() for _ in range(rng.integers(terms) + 1)]:
            chosen = numbers[rng.integers(most**2) :][: height * width]
            matrices.append(chosen.reshape(height, width, order=order))
            vectors.append(rng.standard_normal(width, real))
            nbytes -= chosen.nbytes
        indices.append(list(range(first, len(matrices))))
        outputs.append(np.full(height, np.nan, real))
    return Call(matrices, indices, vectors, indices, outputs, padded=padded)
