"""What making an operator again takes from the cache, and what makes it work that out afresh."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.support import H100, need_device

import tilewright as tw
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.engines.cpu.engine import Cpu
from tilewright.gemm.engines.wgmma import Wgmma
from tilewright.gemm.space import remembering
from tilewright.gemm.space.catalogue import Selection
from tilewright.gemm.task import GemmTask
from tilewright.runtime import cache
from tilewright.tuning.verify import Verifier, WrongResult, passes

pytestmark = pytest.mark.usefixtures("own_cache")


def counting(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


@pytest.fixture
def verified(monkeypatch):
    return counting(monkeypatch, Verifier, "run")


def make(m=8, device="cpu", **options):
    return tw.gemm.tune(m, 16, 32, a="fp32:row", device=device, **{"budget": 0} | options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_operator_that_is_made_again_or_loaded_is_not_verified_again(device, verified, tmp_path):
    first = make(range(1, 9), need_device(device))
    assert len(verified) == 5
    first.save(tmp_path / "mm.tw")
    a, b = np.arange(96, dtype=np.float32).reshape(3, 32), np.ones((32, 16), np.float32)
    for again in make(range(1, 9), device), tw.load(tmp_path / "mm.tw"):
        assert again.buckets == first.buckets
        np.testing.assert_array_equal(again(a, b), a @ b)
    assert len(verified) == 5


def test_a_pass_does_not_count_for_other_sizes_threads_binaries_or_code(verified, monkeypatch):
    op = make(threads=1)

    def is_verified(m=8, threads=1):
        verified.clear()
        make(m, threads=threads, kernels=op.description)
        return bool(verified)

    assert not is_verified()
    assert is_verified(m=7)
    assert is_verified(m=range(6, 9))
    assert is_verified(threads=2)
    # The same source and compiler, and other bytes, as when a system header has changed.
    with cache.recording() as used:
        op._device.compile(op._buckets[0].launches[0].kernel)
    [(key, binary)] = used
    cache.keep(key, binary + b" ")
    assert is_verified()
    monkeypatch.setattr(passes, "code_digest", lambda *packages: "edited")
    assert is_verified()
    cache.clear_binaries()
    assert is_verified()


def test_a_pass_does_not_count_for_other_launches_and_a_failure_is_not_remembered(monkeypatch):
    [bucket], launches = make()._buckets, Cpu.launches

    def with_half_of_k(engine, case):
        return launches(Cpu(replace(engine.problem, k=16), engine.device), case)

    monkeypatch.setattr(Cpu, "launches", with_half_of_k)
    for _ in range(2):
        with pytest.raises(WrongResult):
            Bucket(bucket.problem, bucket.case, bucket.device)


def test_a_kernel_whose_binary_the_driver_hides_is_verified_every_time(verified):
    op = make(device=need_device("opencl"))
    if op._device.native.platform.name != "Portable Computing Language":
        pytest.skip("this driver shows its binaries")
    make(device="opencl")
    assert len(verified) == 2


def test_a_finished_search_is_reused_without_generating_its_space_again(monkeypatch):
    first = make(budget=60, trials=2)
    generated = counting(monkeypatch, Cpu, "cases")
    again = make(budget=60, trials=2)
    assert (again.description, again.tuning.new_trials, generated) == (first.description, 0, [])


def test_the_remembered_space_and_heuristic_are_those_that_the_engines_give(monkeypatch):
    sizes, selection = (96, 512, 1024), Selection(operands=("bf16:row", "bf16:column", None))
    with monkeypatch.context() as patch:
        patch.setattr("tilewright.gemm.space.catalogue.remembered_space", lambda *arguments: arguments[-1]())
        fresh = selection.catalogue(*sizes, H100)
    task = GemmTask(fresh.problem, fresh.distinct, H100)
    best = task.case(task.heuristic())
    selection.heuristic(*sizes, H100)
    estimated = counting(monkeypatch, Wgmma, "estimate")
    assert selection.catalogue(*sizes, H100) == fresh
    chosen = selection.heuristic(*sizes, replace(H100, name="cuda:1"))
    assert (chosen.problem, chosen.cases, estimated) == (fresh.problem, (best,), [])


def test_the_remembered_heuristic_lapses_with_the_request_the_device_and_the_code(monkeypatch):
    estimated = counting(monkeypatch, Wgmma, "estimate")

    def is_worked_out(m=16, device=H100, **options):
        estimated.clear()
        Selection(**options).heuristic(m, 64, 64, device)
        return bool(estimated)

    assert (is_worked_out(), is_worked_out()) == (True, False)
    assert is_worked_out(m=17)
    assert is_worked_out(operands=("bf16:row", None, None))
    assert is_worked_out(kind="matmul_gelu")
    assert is_worked_out(kernels="swap1")
    assert is_worked_out(device=replace(H100, units=114))
    monkeypatch.setattr(remembering, "code_digest", lambda *packages: "edited")
    assert is_worked_out()
