import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tilewright.core.program import Kernel, Launch
from tilewright.runtime.registry import open_device
from tilewright.runtime.sources import PRELUDES, read_source

COUNT = """
static void count(void *counts, int member) {
    const int before = ((volatile int *)counts)[member];
    for (volatile int i = 0; i < 300; i++) {}
    ((volatile int *)counts)[member] = before + 1;
}
void rounds(int members, int *counts) {
    for (int round = 0; round < 500; round++) run_team(members, count, counts);
}
"""


@pytest.mark.parametrize("members", [1, 2, 7])
@pytest.mark.parametrize("callers", [1, 4])
def test_each_member_runs_once_a_call_whether_helpers_are_awake_asleep_or_busy(members, callers):
    kernel = Kernel(read_source(PRELUDES / "team.h") + COUNT, "rounds", "iP")
    program = open_device("cpu").prepare([Launch(kernel, (members,))])

    def call(_):
        counts = np.zeros(members + 1, np.int32)
        for pause in (0, 0.002, 0.01, 0):
            time.sleep(pause)
            program(None, counts.ctypes.data)
        return counts.tolist()

    with ThreadPoolExecutor(callers) as pool:
        assert list(pool.map(call, range(callers))) == [[2000] * members + [0]] * callers
