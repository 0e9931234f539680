import pytest
from helpers.support import need_module

import tilewright as tw
from tilewright.core.program import Kernel


@pytest.fixture
def nvrtc():
    module = need_module("tilewright.runtime.nvrtc", "nvrtc")
    module.header_folders.cache_clear()
    yield module
    module.header_folders.cache_clear()


def test_a_capability_is_supported_if_it_compiles(nvrtc):
    def compiles(capability):
        kernel = Kernel('extern "C" __global__ void nothing() {}', "nothing", "")
        try:
            return bool(nvrtc.cubin(kernel, nvrtc.architecture_of(capability)))
        except tw.CompileError:
            return False

    capabilities = 35, 61, 70, 75, 90, 990
    assert [nvrtc.supports(each) for each in capabilities] == [compiles(each) for each in capabilities]
    assert (nvrtc.supports(35), nvrtc.supports(90)) == (False, True)


def test_the_headers_of_another_major_release_are_passed_over(nvrtc, tmp_path, monkeypatch):
    major = nvrtc.version()[0]
    for name, release in ("wheel", major), ("toolkit", major + 1):
        (tmp_path / name / "cccl").mkdir(parents=True)
        (tmp_path / name / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {release}080\n")
    folders = {"cudart": "wheel", "nvcc": "toolkit", "cccl": "toolkit/cccl"}
    monkeypatch.setattr(
        "cuda.pathfinder.find_nvidia_header_directory", lambda name: str(tmp_path / folders[name])
    )
    assert nvrtc.header_folders() == (str(tmp_path / "wheel"),)
