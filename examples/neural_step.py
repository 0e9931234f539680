"""A ring of neural ensembles of uneven sizes, each of which hears its two neighbours. A step is two plans.

python examples/neural_step.py [DEVICE]
"""

import sys
import time

import numpy as np

import tilewright as tw
from tilewright.ragged import RaggedArray

ENSEMBLES, STEPS, DECAY = 500, 20, 0.9
device = sys.argv[1] if len(sys.argv) > 1 else "cpu"

rng = np.random.default_rng(0)
neurons, dimensions = rng.choice([50, 100, 400], ENSEMBLES), rng.choice([1, 4], ENSEMBLES)
own = range(ENSEMBLES)
heard = [[(i - 1) % ENSEMBLES, (i + 1) % ENSEMBLES] for i in own]
encoders = [rng.normal(size=(neurons[i], dimensions[j])) for i in own for j in heard[i]]
decoders = [rng.normal(size=(d, n)) / n for n, d in zip(neurons, dimensions, strict=True)]
biases, values = rng.uniform(-1, 1, ENSEMBLES), [rng.normal(size=d) for d in dimensions]

E, D, V, J = (RaggedArray(each, device) for each in (encoders, decoders, values, map(np.zeros, neurons)))
encode = tw.ragged.plan_gemv(1, E, np.arange(len(E)).reshape(-1, 2), V, heard, 0, J, gamma=biases, budget=0)
decode = tw.ragged.plan_gemv(1 - DECAY, D, own, J, own, DECAY, V, budget=0)
step = tw.ragged.sequence([encode, decode])

start = time.perf_counter()
for _ in range(STEPS):
    step()
results, middle = V.to_host(), time.perf_counter()

for _ in range(STEPS):
    currents = [
        biases[i] + encoders[2 * i] @ values[left] + encoders[2 * i + 1] @ values[right]
        for i, (left, right) in enumerate(heard)
    ]
    values = [DECAY * values[i] + (1 - DECAY) * (decoders[i] @ currents[i]) for i in own]
end = time.perf_counter()

np.testing.assert_allclose(np.concatenate(results), np.concatenate(values), rtol=1e-9, atol=1e-12)
print(
    f"{STEPS} steps match NumPy's, in {1e3 * (middle - start):.1f} ms against {1e3 * (end - middle):.1f} ms"
)
for each in (*encode.classes, *decode.classes):
    print(f"{each.outputs:5} outputs of {each.shapes}: {each.design}")
