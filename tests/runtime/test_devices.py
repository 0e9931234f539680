import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.support import need_device, need_module

import tilewright as tw
from tilewright.core.program import Kernel, Launch, Scratch
from tilewright.runtime import cache, registry
from tilewright.runtime.registry import open_device
from tilewright.runtime.sources import PRELUDES, read_source

C = "void add(const float *a, float *sum, int n, float *y, double k) {"
C += "for (int i = 0; i < n; i++) y[i] = sum[i] += k * a[i]; }"
SIMT = "KERNEL(32) add(GLOBAL const float *a, GLOBAL float *sum, int n, GLOBAL float *y, double k) {"
SIMT += "if (THREAD_ID < n) y[THREAD_ID] = sum[THREAD_ID] += k * a[THREAD_ID]; }"


def kernel_for(device, extra=""):
    source = C if device == "cpu" else read_source(PRELUDES / "simt.h") + SIMT
    return Kernel(source + extra, "add", "PPiPd", (("REAL", "float"),))


def test_a_program_keeps_its_data_and_its_scratch_starts_at_zero(device):
    target = open_device(device)
    data, result = np.arange(5, dtype=np.float32), np.empty(5, np.float32)
    program = target.prepare([Launch(kernel_for(device), (data, Scratch(20), 5), 1, 32)])
    y = target.allocate(20)
    program(target.stream, y.handle, 2.0)
    program(target.stream, y.handle, 0.5)
    target.read(y, result)
    np.testing.assert_array_equal(result, 2.5 * data)
    assert 0 < target.clock(lambda stream: program(stream, y.handle, 1.0), 10)() < 1


def test_a_compile_error_carries_the_compilers_message(device):
    with pytest.raises(tw.CompileError, match="no such tile"):
        open_device(device).compile(kernel_for(device, "\n#error no such tile\n"))


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cpu:1", "", 0])
def test_an_unknown_device_lists_the_known(name):
    with pytest.raises(tw.InputError, match="cpu, cuda"):
        open_device(name)


@pytest.mark.parametrize("name", ["cuda:99", "opencl:99"])
def test_an_absent_device_is_its_own_error(name):
    with pytest.raises(tw.DeviceMissingError):
        open_device(name)


@pytest.mark.parametrize(("name", "threads"), [("cpu", 0), ("cpu", 1.5), ("cpu", 5000), ("cuda", 2)])
def test_bad_threads_are_refused(name, threads):
    with pytest.raises(tw.InputError, match="threads"):
        open_device(name, threads)


def test_a_missing_compiler_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(tw.DeviceMissingError, match="install GCC"):
        open_device("cpu")


@pytest.mark.parametrize("is_pocl", [False, True])
def test_opencl_binaries_are_kept_and_run_unless_the_driver_is_pocl(is_pocl, own_cache, monkeypatch):
    target = open_device(need_device("opencl"))
    # Whichever driver is here plays both parts.
    monkeypatch.setattr("tilewright.runtime.opencl._POCL", target.native.platform.name if is_pocl else "")
    data, result, y = np.arange(5, dtype=np.float32), np.empty(5, np.float32), target.allocate(20)
    for factor in (2.0, 3.0):
        program = target.prepare([Launch(kernel_for("opencl"), (data, Scratch(20), 5), 1, 32)])
        program(target.stream, y.handle, factor)
        target.read(y, result)
        np.testing.assert_array_equal(result, factor * data)
        assert len(cache.binaries()) == (not is_pocl)


def test_cuda_is_the_callers_current_gpu(monkeypatch):
    """With a stand-in for PyTorch on a machine of four."""
    need_module("cuda.bindings", "nvrtc")
    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 3)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(registry, "_accelerator", lambda kind, index: f"{kind}:{index}")
    assert [open_device(name) for name in (None, "cuda", "cuda:0")] == ["cuda:3", "cuda:3", "cuda:0"]


def test_a_gpu_that_is_too_old_is_passed_over_with_the_reason(monkeypatch):
    """With a stand-in for the driver of a GPU of compute capability 3.3."""
    need_module("cuda.bindings", "nvrtc")
    backend = registry.backend("cuda")
    for name, answer in [
        ("cuInit", 0),
        ("cuDeviceGetCount", 1),
        ("cuDeviceGet", 0),
        ("cuCtxGetDevice", 0),
        ("cuDeviceGetAttribute", 3),
    ]:
        monkeypatch.setattr(backend.cu, name, lambda *arguments, answer=answer: (0, answer))
    monkeypatch.setattr(backend.forks, "driver_started", lambda name: None)
    monkeypatch.setattr(registry, "_accelerator", registry._accelerator.__wrapped__)
    with pytest.warns(UserWarning, match="using the CPU: cuda:0 has compute capability 3.3"):
        assert open_device().info.kind == "cpu"
    with pytest.raises(tw.DeviceMissingError, match=r"capability 3.3.*\[cuda12\]"):
        open_device("cuda")


def test_memory_that_pytorch_holds_unused_is_asked_for(monkeypatch):
    """The driver first answers as it does when the memory is full."""
    target, torch, backend = open_device(need_device("cuda")), need_module("torch"), registry.backend("cuda")
    torch.empty(1 << 28, device="cuda")
    held, allocate = torch.cuda.memory_reserved(), backend.cu.cuMemAlloc

    def when_there_is_room(nbytes):
        is_full = torch.cuda.memory_reserved() == held
        return (backend.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None) if is_full else allocate(nbytes)

    monkeypatch.setattr(backend.cu, "cuMemAlloc", when_there_is_room)
    assert target.allocate(1 << 20).handle
