import os
import time
from collections import Counter
from contextlib import suppress

import pytest
from helpers.quiet import hide_noise
from helpers.support import ROOT, need_device
from hypothesis import HealthCheck, settings

from tilewright.tuning import store

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

KEPT_BINARIES = ROOT / "build" / "test-binaries"
KEPT_DAYS = 14
DEVICE_KINDS = "cpu", "opencl", "cuda"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Turns `slow_after` into `slow`, before `-m` selects by that."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("slow_after"):
            kinds = [kind for kind in DEVICE_KINDS if kind in item.callspec.id.split("-")]
            seen[group := (item.function, *kinds)] += 1
            if seen[group] > mark.args[0]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _shared_binaries(tmp_path_factory):
    """Each process has its own trial store. Compiled kernels are shared, and kept for the next run."""
    KEPT_BINARIES.mkdir(parents=True, exist_ok=True)
    for path in KEPT_BINARIES.glob("*.bin"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                path.unlink()
    folder = tmp_path_factory.mktemp("cache")
    (folder / "binaries").symlink_to(KEPT_BINARIES)
    os.environ["TILEWRIGHT_CACHE_DIR"] = str(folder)


@pytest.fixture(autouse=True)
def _empty_store():
    store.clear()


@pytest.fixture(autouse=True)
def _quiet_machine(request, monkeypatch):
    if not request.node.get_closest_marker("noise"):
        hide_noise(monkeypatch.setattr)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=DEVICE_KINDS)
def device(request):
    return need_device(request.param)
