"""The manual's own commands for a cluster, with every machine's address replaced by 127.0.0.1."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import psutil
import pytest
import scipy.io
from helpers.cluster import wait_until
from helpers.support import ROOT, absent, need_module, with_lengths

import tilewright as tw
from tilewright.tuning.cluster import connection

HOST = "127.0.0.1"


def shell(script, folder, **options):
    """`folder` is the home folder too."""
    environment = {
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.Popen(
        ["sh", "-ec", script], cwd=folder, env=os.environ | environment, start_new_session=True, **options
    )


def listening(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return {each.laddr for member in family for each in member.net_connections() if each.status == "LISTEN"}


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    need_module("distributed")
    if not shutil.which("openssl"):
        absent("openssl", "openssl is not installed")
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    text = re.sub(r"10\.0\.0\.\d", HOST, (ROOT / "docs/cluster.md").read_text()).replace("8786", str(port))
    setup, scheduler, worker, client = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    # Nothing is started that might listen anywhere else.
    for command in scheduler, worker:
        assert re.search(rf"--host (tls://)?{HOST}\b.* --dashboard-address {HOST}:", command)
    folder, processes = tmp_path_factory.mktemp("home"), []
    assert shell(setup, folder).wait() == 0
    try:
        with open(log := folder / "dask.log", "a") as file:
            processes += [
                shell(each + "true", folder, stdout=file, stderr=file) for each in (scheduler, worker)
            ]
        wait_until(lambda: "Registered to" in log.read_text())
        sockets = [listening(each) for each in processes]
        yield SimpleNamespace(folder=folder, port=port, setup=setup, client=client, sockets=sockets)
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.slow
def test_every_socket_is_on_the_given_address(manual):
    # The scheduler and its HTTP server; the nanny, the worker and its HTTP server.
    assert [[each.ip for each in sockets] for sockets in manual.sockets] == [[HOST] * 2, [HOST] * 3]


def greets(port, certificate):
    """Whether Dask sends its opening message to a client with this certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(certificate)
    try:
        with socket.create_connection((HOST, port), 1) as plain, context.wrap_socket(plain) as secure:
            return bool(secure.recv(1))
    except OSError:
        return False


@pytest.mark.slow
def test_every_port_needs_the_certificate_or_serves_no_page(manual, tmp_path):
    assert shell(manual.setup, tmp_path).wait() == 0
    own, foreign = (folder / "dask-tls/cluster.pem" for folder in (manual.folder, tmp_path))
    ports = {each.port for sockets in manual.sockets for each in sockets}
    command_ports = {port for port in ports if greets(port, own)}
    assert len(command_ports) == 3
    assert not any(greets(port, certificate) for port in command_ports for certificate in (None, foreign))
    for port in ports - command_ports:
        with closing(HTTPConnection(HOST, port, timeout=10)) as server:
            server.request("GET", "/sitemap.json")
            assert json.load(server.getresponse())["paths"] == ["/sitemap.json"]


@pytest.mark.parametrize("scheme", ["tls", "tcp"])
def test_a_client_without_the_certificate_is_told_what_it_needs(manual, scheme, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECTING_SECONDS", 0.5)
    with pytest.raises(tw.Error, match=r"cannot reach.*certificate"):
        tw.gemm.tune(8, 8, 8, device="cpu", cluster=f"{scheme}://{HOST}:{manual.port}")


@pytest.mark.slow
def test_a_search_runs_by_address_and_by_scheduler_file(manual):
    address, matrices = f"tls://{HOST}:{manual.port}", manual.folder / "matrices"
    matrices.mkdir()
    (manual.folder / "scheduler.json").write_text(json.dumps({"address": address}))
    for rows, cluster in (40, address), (50, "scheduler.json"):
        scipy.io.mmwrite(matrices / "a.mtx", with_lengths([3] * rows, 50))
        script = manual.client.replace(address, cluster).strip() + " --device cpu --trials 1 --budget 99"
        command = shell(script, manual.folder, stderr=subprocess.PIPE, text=True)
        messages = command.communicate()[1]
        assert command.returncode == 0, messages
        assert tw.load(manual.folder / "operators/a.mtx.twk").shape == (rows, 50)
