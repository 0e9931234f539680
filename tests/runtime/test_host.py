import json
import math
import os

import pytest
from helpers.support import output_of, python

import tilewright as tw
from tilewright.runtime import affinity, cgroups, host

GB = 10**9


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Makes a machine of 64 cores with these control groups."""

    def make(membership, mounts, files):
        lines = [f"1 2 0:3 {root} {tmp_path / folder} rw - {kind}" for folder, root, kind in mounts]
        texts = {"self/cgroup": membership, "self/mountinfo": "\n".join(lines), **files}
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "_PROCESS", tmp_path / "self")
        monkeypatch.setattr(affinity, "usable_cores", lambda: frozenset(range(64)))
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    return make


def test_version_2_limits_of_every_group_above_count(groups):
    files = {
        "v2/job/cpu.max": "250000 100000",
        "v2/job/memory.max": 2 * GB,
        "v2/job/memory.current": 15 * GB // 10,
        "v2/job/memory.stat": f"anon {GB}\nactive_file {GB // 5}\ninactive_file {3 * GB // 10}",
        "v2/job/step/cpu.max": "max 100000",
        "v2/job/step/memory.max": "max",
        "v2/other/cpu.max": "1000 100000",
    }
    groups("0::/job/step", [("v2", "/", "cgroup2 cgroup2 rw")], files)
    assert (host.cores(), host.default_threads(), host.total_memory()) == (3, 3, 2 * GB)
    host.require_memory(GB, "this")
    with pytest.raises(tw.InputError, match=r"1\.0 GB is available"):
        host.require_memory(GB + 1, "this")


def test_version_1_limits_count_in_a_container_that_mounts_part_of_the_tree(groups):
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/inner/cpu.cfs_quota_us": 50000,
        "cpu/inner/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": GB,
        "memory/memory.usage_in_bytes": GB // 2,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB // 4}",
        "memory/inner/memory.limit_in_bytes": 9223372036854771712,
    }
    mounts = [
        ("cpu", r"/b\134ox", "cgroup cgroup rw,cpu,cpuacct"),
        ("memory", "/box", "cgroup cgroup rw,memory"),
    ]
    groups("4:memory:/box/inner\n3:cpuset:/\n2:cpu,cpuacct:/b\\ox/inner\n0::/", mounts, files)
    assert (host.cores(), host.total_memory(), cgroups.memory_left()) == (1, GB, 3 * GB // 4)


def test_with_no_limits_the_machine_decides(groups):
    groups("0::/", [("v2", "/", "cgroup2 cgroup2 rw")], {})
    assert (host.cores(), cgroups.memory_left()) == (64, math.inf)


def arm(part, number=0):
    return (
        f"processor\t: {number}\nmodel name\t: ARMv8 Processor rev 1 (v8l)\nCPU implementer\t: 0x41\n"
        f"CPU architecture: 8\nCPU variant\t: 0x1\nCPU part\t: {part}\nCPU revision\t: 1\n\n"
    )


def test_processors_of_other_models_have_other_names():
    assert host.model_in(arm("0xd0c") + arm("0xd0c", 1)) == "Arm [0x41/0xd0c/0x1]"
    assert host.model_in(arm("0xd40") + arm("0xd05", 1)) == "Arm [0x41/0xd05/0x1] + Arm [0x41/0xd40/0x1]"
    x86 = "processor\t: 0\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\ncpu MHz\t: 2450\n\n"
    assert host.model_in(2 * x86) == "AMD EPYC [25/1]"
    assert host.model_in("processor\t: 0\ncpu\t\t: POWER9\n\ntimebase\t: 512000000\n") == "POWER9"


CORES_OF_THREADS = """
import ctypes, json, os, sys
before = os.sched_getaffinity(0)
if sys.argv[1] == "pinned by another library":
    ctypes.CDLL("libgomp.so.1")
caller = os.sched_getaffinity(0)
import numpy as np, scipy.sparse as sp, tilewright as tw
from tilewright.runtime import host
others = set(os.listdir("/proc/self/task"))

op = tw.sparse.tune(sp.eye_array(300_000), "cpu", budget=0)
op @ np.ones(300_000)
source = '''#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
void cores(int *y) {
    cpu_set_t set;
    sched_getaffinity(0, sizeof set, &set);
    *y = CPU_COUNT(&set) + !omp_get_max_threads();
}'''
tuned = tw.tune(tw.SourceKernel(source, "cores"), {}, [np.zeros(1, "i4")], {0: len(before)})
tuned.kernel(np.zeros(1, "i4"))
helpers = [os.sched_getaffinity(int(each)) for each in set(os.listdir("/proc/self/task")) - others]
unchanged = os.sched_getaffinity(0) == caller
print(json.dumps([len(caller), unchanged, host.cores(), [each == before for each in helpers]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["free", "pinned by another library"])
def test_openmps_binding_pins_neither_the_caller_nor_our_threads_nor_our_workers(caller, monkeypatch):
    if host.cores() < 2:
        pytest.skip("it needs two cores")
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    callers_cores, unchanged, cores, helpers = json.loads(output_of(python(CORES_OF_THREADS, caller)))
    assert callers_cores == (len(os.sched_getaffinity(0)) if caller == "free" else 1)
    assert (unchanged, cores) == (True, host.cores())
    assert helpers
    assert all(helpers)
