"""A real Dask scheduler and its workers, as processes on the loopback interface."""

import json
import logging
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from helpers.support import need_module

_LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@contextmanager
def local_cluster(folder, count, **options):
    """A Dask cluster object. Its workers have this process's environment, and so its cache."""
    # Dask sets OMP_NUM_THREADS in this process as it starts a worker.
    with (
        patch.dict(os.environ),
        need_module("distributed").LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            local_directory=str(folder),
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
    ):
        yield cluster


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


@dataclass
class DaskCluster:
    address: str
    client: object
    workers: dict
    """The processes, by their addresses."""
    caches: list


@contextmanager
def dask_cluster(folder, count=2, **environment):
    """Each worker has a cache of its own, as on a machine of its own."""
    distributed = need_module("distributed")
    file, caches = folder / "scheduler.json", [folder / f"cache{each}" for each in range(count)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    processes = []

    def start(role, *options, **more):
        command = [sys.executable, "-m", "dask", role, *_LOOPBACK, "--scheduler-file", file, *options]
        with open(folder / f"{role}{len(processes)}.log", "w") as log:
            processes.append(subprocess.Popen(command, env=environment | more, stdout=log, stderr=log))

    try:
        start("scheduler", "--port", "0")
        for cache in caches:
            options = "--no-nanny", "--nthreads", "1", "--local-directory", folder
            start("worker", *options, TILEWRIGHT_CACHE_DIR=str(cache))
        with distributed.Client(scheduler_file=str(file), timeout=60, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=60)
            by_id = {each.pid: each for each in processes}
            workers = {address: by_id[pid] for address, pid in sorted(client.run(os.getpid).items())}
            yield DaskCluster(json.loads(file.read_text())["address"], client, workers, caches)
    finally:
        for process in processes:
            process.kill()
            process.wait()
