"""Safe defaults and bad messages, against servers that the tests start on loopback."""

import json
import logging
import ssl
import struct
import urllib.error
import urllib.request

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cluster import local_cluster, make_certificate

from embervault.ps import ClusterError, UnreachableError, connect, wire
from embervault.ps.changes import CHANGES
from embervault.ps.channel import GrpcLink
from embervault.ps.reads import Reader
from embervault.ps.security import Security, is_loopback
from embervault.storage import SGD

TOKEN = "a-token-that-only-this-test-knows"


@pytest.fixture
def guarded(tmp_path):
    cert, key = make_certificate(tmp_path / "tls", "127.0.0.1")
    listening = {"security": Security(TOKEN, cert, key), "metrics_port": 0}
    with local_cluster(tmp_path, 1, listening=listening) as (server,):
        yield server, cert


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("plain"), 1) as (server,):
        with connect([server.address]) as store:
            store.table("t", 4096, optimizer=SGD()).assign([1], np.ones((1, 4096)))
        yield server


def still_serves(server):
    with connect([server.address], readonly=True) as store:
        return (store.table("t").pull([1]) == 1).all()


def raw_call(server, data):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        return wire.decode(channel.unary_unary(f"/{wire.SERVICE}/Call")(data, 30))


def framed(header, rest=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return b"EVP1" + struct.pack("<I", len(text)) + text + rest


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_beyond_loopback_needs_both_tls_and_a_token(host, tmp_path):
    pem = tmp_path / "unread.pem"
    for security in (Security(), Security(TOKEN), Security(None, pem, pem, pem)):
        for check in (security.check_listening, security.check_dialling):
            with pytest.raises(ValueError, match=r"needs TLS .* and a token"):
                check(host)


def test_what_counts_as_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.8.9.1", "::1", "localhost", "LOCALHOST"]))


@pytest.mark.parametrize("token", ["short", "sixteen or more, with spaces", "é" * 20])
def test_weak_or_unsendable_tokens_are_refused_without_being_shown(token):
    with pytest.raises(ValueError, match="16 to 1024") as refusal:
        Security(token)
    assert token not in str(refusal.value)


def test_tls_and_the_token_may_come_from_the_environment(guarded, monkeypatch, caplog, capfd):
    server, cert = guarded
    monkeypatch.setenv("EMBERVAULT_TOKEN", TOKEN + "\n")
    monkeypatch.setenv("EMBERVAULT_TLS_CA", str(cert))
    with caplog.at_level(logging.DEBUG), connect([server.address]) as store:
        store.table("t", 1).assign([1], [[2]])
        assert store.table("t").pull([1]) == 2
    assert TOKEN not in caplog.text + str(capfd.readouterr()) + repr(Security.load())


@pytest.mark.parametrize("token", [None, TOKEN[:-1], TOKEN + "x"])
def test_a_wrong_token_is_refused_at_once(guarded, token):
    server, cert = guarded
    with pytest.raises(ClusterError, match="token is missing or wrong") as refusal:
        connect([server.address], ca=cert, token=token)
    assert TOKEN[:-1] not in str(refusal.value)


def test_a_server_with_another_certificate_or_name_is_refused_at_once(guarded, tmp_path):
    server, cert = guarded
    other, _ = make_certificate(tmp_path / "other", "127.0.0.1")
    for address, ca in [
        (server.address, other),
        (server.address.replace("127.0.0.1", "localhost"), cert),
    ]:
        with pytest.raises(ClusterError, match="refused the call"):
            connect([address], ca=ca, token=TOKEN, timeout=10)


def test_a_server_with_tls_takes_no_plain_text(guarded):
    with pytest.raises(UnreachableError):
        connect([guarded[0].address], token=TOKEN, retries=0)


def test_metrics_are_guarded_like_the_rows(guarded):
    server, cert = guarded
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert))
    opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))
    url = f"https://{server.server.metrics.address}/metrics"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        opener.open(url)
    with opener.open(
        urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
    ) as r:
        assert b"embervault_refusals_total" in r.read()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x80\x04not ours",
        b"EVP1\xff\xff\xff\xff",
        framed(b"{not json"),
        framed(b"[" * 100_000),
        framed(["pull", [], []]),
        framed(["pull", {}, []], b"left over"),
        framed(["pull", {}, [["|O", [1]]]], bytes(32)),
        framed(["pull", {}, [["<i8", [-1]]]], bytes(32)),
        framed(["pull", {}, [["<i8", [2**40]]]], bytes(32)),
        framed(["pull", {}, [["<i8", [2**62, 2**62, 0]]]], bytes(16)),
    ],
    ids=lambda data: repr(data[8:40]),
)
def test_malformed_messages_get_an_error(plain, data):
    with pytest.raises(ValueError, match="malformed message"):
        wire.checked(raw_call(plain, data))
    assert still_serves(plain)


def test_oversized_messages_get_an_error(plain):
    with pytest.raises(grpc.RpcError) as refusal:
        raw_call(plain, bytes(wire.MESSAGE_BYTES_MAX + 1))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    ids = np.zeros(2**19, np.int64)  # 4 MiB of ids that ask for 8 GiB of rows
    for op in ("pull", "pull_records"):
        request = wire.Message(op, {"table": "t", "tables": ["t"]}, [ids])
        with pytest.raises(ValueError, match="split the batch"):
            wire.checked(raw_call(plain, wire.encode(request)))
    assert still_serves(plain)


@pytest.mark.parametrize(
    ("size", "pieces", "message"),
    [(2**40, 3, "split the batch"), (150, 1, "do not add up"), (150, 2, "do not add up")],
)
def test_streams_of_the_wrong_size_get_an_error(plain, size, pieces, message):
    sent = [struct.pack("<Q", size), *[bytes(100)] * pieces]
    with grpc.insecure_channel(plain.address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = channel.stream_unary(f"/{wire.SERVICE}/Upload")(iter(sent), 30)
    with pytest.raises(ValueError, match=message):
        wire.checked(wire.decode(reply))
    assert still_serves(plain)


@pytest.mark.parametrize("length", [0, 2**20 - 48, 2**20, 2**21 - 48, 3 * 2**20 + 5])
def test_pieces_join_to_the_message(length):
    arrays = [np.arange(length).astype(np.uint8), np.empty((0, 3)), np.ones((2, 3), np.float32)]
    for message in (wire.ok(arrays[0]), wire.ok(*arrays)):
        assert wire.join_pieces(wire.Encoded(message).pieces()) == wire.encode(message)


def test_senseless_requests_leave_the_server_up(plain):
    link = GrpcLink(plain.address, Security())
    ops = [*Reader.OPS, *CHANGES, "join", "enter", "holding", "interrupt", "poll", "commit", "x"]
    names = "table tables epoch rank args scan settings entered world_size cutoff ended_scans"
    values = st.sampled_from([None, 0, -1, 2**70, "t", "", [], ["t"], [[0]], {}, {"table": "t"}])
    fields = st.dictionaries(st.sampled_from(names.split()), values)
    arrays = st.lists(st.sampled_from([np.zeros(2, np.int64), np.zeros((1, 3), np.float32)]))
    numbers = iter(range(10**6))

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(st.sampled_from(sorted(ops)), fields, arrays)
    def send(op, fields, arrays):
        ticket = {"caller": "test", "sequence": next(numbers), "patience": 1}
        assert link.call(wire.Message(op, fields | ticket, arrays), 30).op in ("ok", "error")

    send()
    link.close()
    assert still_serves(plain)


def test_names_are_never_paths(tmp_path):
    name = "../escaped"
    with local_cluster(tmp_path / "inner", 1) as (server,), connect([server.address]) as store:
        store.table(name, 1).assign([1], [[1]])
        store.checkpoint(name, {str(tmp_path / "escaped"): b"x"}).wait()
        assert list(store.tables) == [name]
    assert not list(tmp_path.rglob("*escaped*"))
