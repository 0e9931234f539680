"""Clusters whose workers spill, pause, retire, or have yet to start."""

import shutil
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from helpers.checking import kernel, write
from helpers.cluster import dask_cluster, local_cluster, wait_until
from helpers.toy import Toy, run

import tilewright as tw
from tilewright.runtime.registry import open_device
from tilewright.tuning.batch import search_many
from tilewright.tuning.cluster import connection
from tilewright.tuning.settings import Settings
from tilewright.variants import check


def statuses(result):
    return [trial.status for trial in result.trials]


def children(client):
    """The processes that the Dask workers have started."""
    found = client.run(lambda: [each.pid for each in psutil.Process().children()])
    return {pid for pids in found.values() for pid in pids}


def set_paused(client, addresses, paused):
    """By the worker's own memory monitor, with a threshold that any process is above, or below."""

    def change(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if paused else 1.0

    client.run(change, workers=list(addresses))
    status = "paused" if paused else "running"
    wait_until(
        lambda: all(client.scheduler_info()["workers"][each]["status"] == status for each in addresses)
    )


@pytest.fixture(scope="module")
def spilling(tmp_path_factory):
    """Its workers write every result to disk at once."""
    with dask_cluster(
        tmp_path_factory.mktemp("cluster"), DASK_DISTRIBUTED__WORKER__MEMORY__TARGET="1e-12"
    ) as started:
        yield started


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "_SILENCE_SECONDS", 2)
    monkeypatch.setattr(connection, "_MAX_WAIT_SECONDS", 1)


@pytest.mark.slow
def test_spilling_neither_ends_a_search_nor_restarts_its_processes(spilling):
    client, seen, spilled = spilling.client, [], []

    def progress(_):
        seen.append(children(client))
        spilled.extend(client.run(lambda dask_worker: len(dask_worker.data.slow)).values())

    assert statuses(run(Toy([20, 30, 40]), cluster=client, progress=progress)) == ["ok"] * 3
    assert any(spilled)
    assert set() < seen[0] <= seen[-1]
    wait_until(lambda: not children(client), 10)


def test_a_process_ends_with_its_session_though_a_reply_is_still_held(spilling):
    client, replies, submit = spilling.client, [], spilling.client.submit

    def keeping_replies(function, *arguments, **options):
        future = submit(function, *arguments, **options)
        if function is connection.worker_side.call:
            replies.append(future)
        return future

    with patch.object(client, "submit", keeping_replies):
        run(Toy([20]), cluster=client)
    assert replies
    wait_until(lambda: not children(client), 10)


@pytest.mark.slow
def test_a_paused_workers_trials_go_to_another(spilling, impatient):
    client, first = spilling.client, list(spilling.workers)[:1]
    try:
        result = run(Toy([20, 30, 40]), cluster=client, progress=lambda _: set_paused(client, first, True))
    finally:
        set_paused(client, first, False)
    assert statuses(result) == ["ok"] * 3


@pytest.mark.slow
def test_paused_workers_are_waited_for_but_not_for_ever(spilling, impatient, monkeypatch):
    client, everyone = spilling.client, spilling.workers
    set_paused(client, everyone, True)
    resume = threading.Timer(1, set_paused, (client, everyone, False))
    try:
        with pytest.raises(tw.TuningError, match="paused"):
            run(Toy([20]), cluster=client)
    finally:
        resume.start()
    monkeypatch.setattr(connection, "_MAX_WAIT_SECONDS", 30)
    assert statuses(run(Toy([20]), cluster=client)) == ["ok"]
    resume.join()


@pytest.mark.slow
def test_a_retired_workers_trials_go_to_another(tmp_path):
    with dask_cluster(tmp_path) as cluster:
        retired = {}

        def progress(_):
            retired.update(retired or cluster.client.retire_workers(list(cluster.workers)[:1]))

        assert statuses(run(Toy([20, 30, 40]), cluster=cluster.client, progress=progress)) == ["ok"] * 3
        assert len(retired) == 1


@pytest.mark.slow
def test_an_adaptive_cluster_starts_replaces_and_releases_a_worker(tmp_path):
    outcomes, seen = {}, set()
    with local_cluster(tmp_path, 0) as cluster, cluster.get_client() as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms")

        def progress(result):
            seen.update(workers := list(client.nthreads()))
            if len(seen) == 1:
                cluster.sync(cluster.scale_down, list(cluster.workers))
                wait_until(lambda: workers[0] not in client.nthreads())

        jobs = [(lambda: Toy([20, 30, 40]), Settings(99, strategy="exhaustive", progress=progress))]
        with connection.connected(client) as connected:
            search_many(connected, open_device("cpu").info, jobs, outcomes.__setitem__)
        assert statuses(outcomes[0]) == ["ok"] * 3
        assert len(seen) == 2
        wait_until(lambda: not client.nthreads())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:no worker of the cluster")
def test_variants_are_checked_on_an_adaptive_cluster(tmp_path):
    write(tmp_path / "k.c", kernel("#ifdef A\nx[0] = 1 +;\n#endif"))
    with local_cluster(tmp_path, 0) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        [failure] = check(tmp_path / "k.c", cluster=cluster).failures
    assert failure.macros == {"A": "1"}


@pytest.mark.slow
def test_only_workers_that_were_asked_for_are_waited_for_longer(tmp_path, impatient, monkeypatch):
    monkeypatch.setattr(connection, "MAX_QUEUE_SECONDS", 2)
    with local_cluster(tmp_path, 0) as cluster:
        with pytest.raises(tw.TuningError, match="no worker for 1 s"):
            run(Toy([20]), cluster=cluster)
        monkeypatch.setattr(type(cluster), "requested", {"a job in the queue"})
        with (
            pytest.warns(match="waiting up to 2 s"),
            pytest.raises(tw.TuningError, match="no worker for 2 s"),
        ):
            run(Toy([20]), cluster=cluster)


@pytest.mark.slow
def test_a_worker_with_other_code_is_refused_even_if_that_changed_after_it_started(tmp_path):
    copy = shutil.copytree(Path(tw.__file__).parent, tmp_path / "site/tilewright")
    with dask_cluster(tmp_path, 1, PYTHONPATH=":".join([str(copy.parent), *sys.path])) as cluster:
        with connection.connected(cluster.client) as connected:
            assert connected.workers()
        with open(copy / "gemm/kernels/forms.h", "a") as header:
            header.write("// Changed.\n")
        with pytest.raises(tw.InputError, match="a worker now runs another Tilewright"):
            run(Toy([20]), cluster=cluster.client)
        cluster.client.run(lambda: connection.code_digest.cache_clear())
        with pytest.raises(tw.InputError, match=r"the worker at \S+ runs another Tilewright"):
            run(Toy([20]), cluster=cluster.client)
