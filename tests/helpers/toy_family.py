"""A whole family of kernels, for `weights * flip(x)`. It has no code for calling, saving or export."""

from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import DTYPES
from tilewright.core.program import Kernel, Launch
from tilewright.core.signature import Access, ArrayParameter, Signature
from tilewright.operators.task_operator import TaskOperator
from tilewright.operators.tuning import tune_operator
from tilewright.runtime.cache import digest
from tilewright.runtime.registry import open_device
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Space, Union
from tilewright.tuning.task import Task
from tilewright.tuning.verify import Output

SOURCE = """
#if defined __OPENCL_VERSION__
#define ENTRY kernel
#define GLOBAL global
#define FIRST get_global_id(0) * ITEMS
#define END FIRST + ITEMS
#elif defined __CUDACC__
#define ENTRY extern "C" __global__
#define GLOBAL
#define FIRST blockIdx.x * ITEMS
#define END FIRST + ITEMS
#else
#define ENTRY
#define GLOBAL
#define FIRST 0
#define END size
#endif

ENTRY void weigh(GLOBAL const float *weights, int size, GLOBAL const float *x, GLOBAL float *out) {
    // Backwards, so that it would be wrong in place.
    for (int i = FIRST; i < END && i < size; i++) out[i] = weights[i] * x[size - 1 - i];
}
"""


@dataclass(eq=False)
class WeighTask(Task):
    weights: np.ndarray
    title = "weigh"

    @property
    def signature(self):
        shape, dtype = self.weights.shape, DTYPES["float32"]
        out = ArrayParameter("out", dtype, shape, Access.WRITE, optional=True)
        return Signature((ArrayParameter("x", dtype, shape), out))

    def identity(self):
        return str(self.weights.shape), digest(SOURCE)

    def space(self):
        return Union((Space({"items": [1, 4]}),))

    def priors(self):
        return [{"items": 4}]

    def build(self, config):
        kernel = Kernel(SOURCE, "weigh", "PiPP", (("ITEMS", config["items"]),))
        return [Launch(kernel, (self.weights, self.weights.size), -(-self.weights.size // config["items"]))]

    def checks(self):
        x = np.random.default_rng(0).random(self.weights.shape, np.float32)
        expected = self.weights.astype(float) * np.flip(x)
        return [(x, Output(x.dtype, np.nan, expected, 1e-7 * abs(expected)))]


class Weigh(TaskOperator, family="weigh", task=WeighTask):
    pass


def tune(weights, device, budget):
    task, target = WeighTask(np.array(weights, np.float32)), open_device(device)
    return tune_operator(task, target.info, Settings(budget), lambda config: Weigh(task, config, target))
