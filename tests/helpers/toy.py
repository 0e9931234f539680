"""A task whose candidates do as they are told: double a vector, slowly or wrongly, or crash or hang."""

import os
import time

import numpy as np

from tilewright.core.program import Kernel, Launch
from tilewright.runtime.registry import open_device
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Space, Union
from tilewright.tuning.task import Pruned, Task, Timing
from tilewright.tuning.verify import Output

FAULTS = ["none", "syntax", "segfault", "hang", "wrong", "unwritten", "chatty", "pruned", "padded", "exit"]
FAULTS += ["overrun", "changes_input"]
C_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#if FAULT == 1
#error no such tile
#endif
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}
void twice(int microseconds, const double *x, double *y) {
    for (double end = now() + microseconds; FAULT == 3 || now() < end;) {}
    if (FAULT == 2) *(volatile int *)0 = 0;
    if (FAULT == 6) puts("hello"), fflush(stdout);
    if (FAULT == 9) exit(3);
    for (int i = 0; i < 8 - (FAULT == 5); i++) y[i] = 2 * x[i] + (FAULT == 4 && i == 6) * 1e-9;
    if (FAULT == 10) y[8] = 0;
    if (FAULT == 11) ((double *)x)[7] = 0;
}
"""
CUDA_SOURCE = """
extern "C" __global__ void twice(int microseconds, const double *x, double *y) {
    if (FAULT == 2) y += 1LL << 40;
    while (FAULT == 3 && *(volatile const double *)x != 0) {}
    y[threadIdx.x] = 2 * x[threadIdx.x];
}
"""


class Toy(Task):
    title = "toy"

    def __init__(self, delays=(20,), faults=("none",), source=C_SOURCE, timeout=2.0):
        self.delays, self.faults, self.source = list(delays), list(faults), source
        self.timing = Timing(timeout=timeout)

    def identity(self):
        return "toy", self.source

    def space(self):
        return Union((Space({"fault": self.faults, "delay": self.delays}),))

    def priors(self):
        return [{"fault": self.faults[0], "delay": self.delays[0]}]

    def prune_reason(self, config):
        return "asked to" if config["fault"] == "pruned" else None

    def build(self, config):
        if config["fault"] == "padded":
            raise Pruned("too much padding")
        return [Launch(self.kernels(config)[0], (config["delay"],), 1, 8)]

    def kernels(self, config):
        return [Kernel(self.source, "twice", "iPP", (("FAULT", FAULTS.index(config["fault"])),))]

    def checks(self):
        x = np.arange(1.0, 9.0)
        return [(x, Output(x.dtype, np.nan, 2 * x, np.full(8, 1e-12)))]


class Logged(Toy):
    """Notes in a file when each candidate is on the device, and under which Dask worker."""

    def __init__(self, log, delays):
        super().__init__(delays)
        self.log = log

    def build(self, config):
        start = time.time()
        time.sleep(0.05)
        with open(self.log, "a") as file:
            print(os.getppid(), start, time.time(), file=file)
        return super().build(config)


def run(task, budget=60, device="cpu", threads=None, **options):
    return search(
        task, open_device(device, threads).info, Settings(budget, **{"strategy": "exhaustive", **options})
    )
