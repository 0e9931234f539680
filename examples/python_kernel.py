"""Tunes a NumPy function: the block size with which to find each point's nearest neighbour."""

import numpy as np

import tilewright as tw


def nearest(queries, points, ROWS):
    """Small blocks keep the distances in cache, and large ones make fewer calls."""
    norms = (points**2).sum(1)
    blocks = [queries[start : start + ROWS] for start in range(0, len(queries), ROWS)]
    return np.concatenate([(norms - 2 * block @ points.T).argmin(1) for block in blocks])


def is_nearest(queries, points, result):
    """Two points may be equally near, so this compares distances and not indices."""
    distances = np.linalg.norm(queries[:50, None] - points, axis=2)
    return len(result) == len(queries) and np.allclose(distances[range(50), result[:50]], distances.min(1))


queries, points = np.random.default_rng(0).random((2, 2000, 8))
space = {"ROWS": [1, 4, 16, 64, 256, 2000]}
result = tw.tune(tw.PythonKernel(nearest), space, [queries, points], verify=is_nearest, budget=10)
for trial in result.trials:
    print(trial.config, f"{trial.time * 1e3:.1f} ms" if trial.time else trial.status)
print("best:", result.best.config, result.kernel(queries[:3], points))
