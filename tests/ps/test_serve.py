"""`embervault serve`, as a process."""

import resource
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from support.cluster import local_cluster
from support.command import run

from embervault.ps import ClusterError, connect
from embervault.ps.launch import address_of, local_servers, start_server
from embervault.storage import StorageError, Store


def scrape(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.filterwarnings("ignore::embervault.storage.UncommittedStepWarning")
def test_it_listens_reports_and_ends_at_its_last_cut(tmp_path):
    with start_server(tmp_path, ["--metrics-port", "0", "--cache", "1MiB"]) as server:
        try:
            metrics, address = server.stdout.readline().split()[-1], address_of(server)
            assert address.startswith("127.0.0.1:")
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.SERVING
            store = connect([address], retries=0)
            table = store.table("t", 2)
            table.assign([1, 2], table.pull([1, 2]))
            store.checkpoint()
            table.assign([3], [[0, 0]])
            figures = scrape(metrics)
        finally:
            server.terminate()
    assert server.returncode == 0
    with pytest.raises(ClusterError):
        store.close()
    assert figures["embervault_call_seconds_count", "assign"] == 2
    assert [figures[f"embervault_{name}",] for name in ("rows", "version", "workers")] == [3, 1, 1]
    with Store(tmp_path, readonly=True) as stored:
        assert len(stored.table("t")) == 2


@pytest.mark.filterwarnings("ignore::embervault.storage.UncommittedStepWarning")
def test_a_shard_whose_disk_was_full_recovers_without_a_restart(tmp_path):
    ids = np.arange(2000)
    with start_server(tmp_path / "a") as server, local_cluster(tmp_path, 1) as (other,):
        try:
            with connect([other.address, address_of(server)]) as store:
                table = store.table("t", 256)
                store.checkpoint().wait()
                limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
                resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (2**16, limits[1]))
                with pytest.raises(StorageError, match="too large"):
                    table.assign(ids, np.ones((2000, 256)))
                    store.checkpoint().wait()
                resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
                store.recover()
                assert (len(table), store.version) == (0, 1)
                table.assign(ids, np.ones((2000, 256)))
                store.checkpoint().wait()
                assert (len(table), store.version) == (2000, 2)
        finally:
            server.terminate()


def test_stopping_lets_a_call_in_progress_finish(tmp_path):
    arrived, stopping = threading.Event(), threading.Event()
    with local_cluster(tmp_path, 1) as (server,):
        connect([server.address]).close()

        def slow(request):
            arrived.set()
            assert not stopping.wait(0.3)
            return server.shard(request)

        with (
            connect([server.address], readonly=True, retries=0) as store,
            ThreadPoolExecutor() as p,
        ):
            server.handler = slow
            stats = p.submit(store.stats)
            arrived.wait()
            server.server.stop()
            stopping.set()
            assert stats.result().rows == 0


def test_local_servers_start_and_stop_together(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    with local_servers(folders) as addresses, connect(addresses) as store:
        store.table("t", 1).assign(range(50), [[1]] * 50)
        with pytest.raises(ClusterError, match="ended with status 3"), local_servers(folders[:1]):
            pass
    sizes = []
    for folder in folders:
        with Store(folder, autocommit=False) as shard:
            sizes.append(len(shard.table("t")))
    assert sum(sizes) == 50
    assert min(sizes) > 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tls-cert", "cert.pem"], "both a certificate and its key"),
        (["--token-file", "missing"], "No such file"),
        (["--token", "on-the-command-line"], "No such option"),
        (["--keep", "1"], "--keep"),
        (["--shard", "0/2"], "--shard goes with --follow"),
    ],
)
def test_bad_options_create_nothing(tmp_path, options, message):
    result = run("serve", tmp_path / "new", "--port", "0", *options)
    assert (result.code, message in result.err) == (2, True), result.err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("option", ["--port", "--metrics-port"])
def test_a_taken_port_is_an_error(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        result = run("serve", tmp_path, "--port", "0", option, taken.getsockname()[1])
    assert (result.code, "cannot listen on" in result.err) == (4, True), result.err
