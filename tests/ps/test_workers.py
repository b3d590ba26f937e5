"""Several workers, on threads of this process."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cluster import addresses_of, local_cluster, on_workers, running_servers
from support.cluster_worker import contents

from embervault.ps import ClusterError, RolledBackError, connect
from embervault.storage import SGD, Adagrad, Adam, Lifecycle, StorageError, Store, Zeros


@pytest.fixture
def addresses(tmp_path):
    with running_servers(tmp_path, 2) as addresses:
        yield addresses


def zeros(store, optimizer=None, **settings):
    return store.table("t", 1, optimizer=optimizer or SGD(1.0), initializer=Zeros(), **settings)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD(1.0), [-2, -3, -2, -3]),
        (Adagrad(1.0), [-g / np.sqrt(0.1 + g * g) for g in (2, 3, 2, 3)]),
    ],
)
def test_overlapping_pushes_are_applied_once(addresses, optimizer, expected):
    def work(store):
        table = zeros(store, optimizer)
        table.push([[0, 1, 1, 3, 3], [0, 1, 2, 2, 3]][store.rank], np.ones((5, 1)))
        assert not table.pull([0, 1, 2, 3]).any()
        store.end_step()
        assert (store.step, table.pushes) == (1, 1)
        return table.pull([0, 1, 2, 3]).ravel()

    for rows in on_workers(addresses, 2, work):
        np.testing.assert_allclose(rows, expected, rtol=1e-6)


def test_gradients_add_up_in_rank_order_not_in_order_of_arrival(addresses):
    def work(store):
        table = zeros(store)
        time.sleep(0.05 * (2 - store.rank))
        table.push(np.arange(8), np.full((8, 1), [2.0**30, -(2.0**30), 1.0][store.rank]))
        store.end_step()
        return table.pull(np.arange(8)).ravel().tolist()

    assert on_workers(addresses, 3, work) == [[-1.0] * 8] * 3


def regression(store, ranks):
    lifecycle = Lifecycle(min_count=2)
    table = store.table("t", 4, optimizer=Adam(0.05), lifecycle=lifecycle, average_duplicates=True)
    bias = store.dense("bias", (4,), optimizer=SGD(0.001))
    for step in range(12):
        ids = np.random.default_rng(step).integers(0, 40, (2, 32))[ranks].ravel()
        error = table.pull(ids) + bias.pull() - np.cos(ids)[:, None]
        table.push(ids, error)
        bias.push(error.sum(axis=0))
        store.end_step()
    bias.decay(0.5)
    return table.pull_records(np.arange(40)).records, bias.pull(), contents(store)


def test_two_workers_match_one_on_the_joined_batch_and_repeat_exactly(tmp_path):
    with Store(tmp_path / "one") as store:
        records, bias, _ = regression(store, [0, 1])
    runs = []
    for shards in (1, 3):
        with running_servers(tmp_path / str(shards), shards) as addresses:
            runs += on_workers(addresses, 2, lambda store: regression(store, [store.rank]))
    assert all(run[2] == runs[0][2] for run in runs)
    np.testing.assert_allclose(runs[0][1], bias, atol=1e-6)
    for field in records.dtype.names:
        np.testing.assert_allclose(runs[0][0][field], records[field], atol=1e-5)


def test_a_worker_with_an_empty_batch_or_no_push_completes_the_step(addresses):
    def work(store):
        table = zeros(store)
        ids = np.arange([3, 0, 0][store.rank])
        assert table.pull(ids).shape == (len(ids), 1)
        if store.rank < 2:
            table.push(ids, np.ones((len(ids), 1)))
        store.end_step()
        return store.step, table.pull([0, 1, 2]).ravel().tolist()

    assert on_workers(addresses, 3, work) == [(1, [-1, -1, -1])] * 3


def test_an_overflow_in_the_sum_fails_the_step_for_all_and_changes_nothing(addresses):
    def work(store):
        table = zeros(store, dtype="float16")
        before = contents(store)
        for _ in range(2):
            table.push(np.arange(20), np.where(np.arange(20) == 7, 20000, 1)[:, None])
        with pytest.raises(ValueError, match="7"):
            store.end_step()
        assert contents(store) == before
        for _ in range(2):
            table.push([7], [[1]])
        store.end_step()
        return table.pull([7]).item(), table.pushes

    assert on_workers(addresses, 2, work) == [(-4, 2)] * 2


def test_workers_assign_their_own_rows_and_merge_their_attachments(addresses):
    def work(store):
        table = zeros(store)
        table.assign([store.rank, 9], [[10], [store.rank]])
        store.checkpoint(attachments={"both": bytes([store.rank]), str(store.rank): b"own"}).wait()
        return table.pull([0, 1, 9]).ravel().tolist(), dict(store.attachments)

    expected = [10, 10, 1], {"both": b"\0", "0": b"own", "1": b"own"}
    assert on_workers(addresses, 2, work) == [expected] * 2


def test_a_step_of_many_tables_takes_three_messages_a_shard(tmp_path):
    with local_cluster(tmp_path, 2) as servers:
        seen, shard, meeting = [], servers[1].shard, threading.Barrier(2)

        def work(store):
            tables = [store.table(f"t{n}", 2, optimizer=SGD()) for n in range(26)]
            ids = np.arange(100) % 10
            meeting.wait()
            servers[1].handler = lambda request: seen.append(request) or shard(request)
            store.pull_many({table.name: ids for table in tables})
            for table in tables:
                table.push(ids, np.ones((100, 2)))
            store.end_step()
            meeting.wait()
            servers[1].handler = shard

        on_workers(addresses_of(servers), 2, work)
    ops = Counter(request.op for request in seen if request.op != "poll")
    assert ops == {"pull": 2, "step": 2, "commit": 2}
    sent = [ids for request in seen if request.op == "pull" for ids in request.arrays]
    assert all(len(ids) == len(set(ids.tolist())) for ids in sent)


def test_a_worker_that_closes_early_holds_up_nobody(addresses):
    def work(store):
        table = zeros(store)
        for _ in range([2, 7][store.rank]):
            table.push([1], [[1]])
            store.end_step()

    on_workers(addresses, 2, work, checkpoint_steps=3)
    with connect(addresses) as store:
        assert (store.step, store.table("t").pull([1]).item()) == (7, -9)


def test_asynchronous_pushes_apply_as_they_come(addresses):
    first_is_done = threading.Event()

    def work(store):
        table = zeros(store)
        if store.rank:
            assert first_is_done.wait(30)
            assert table.pull([5]).item() == -3
        for _ in range(3):
            table.push([5], [[1]])
            store.end_step()
        first_is_done.set()

    on_workers(addresses, 2, work, mode="async")
    with connect(addresses) as store:
        assert (store.step, store.table("t").pushes, store.table("t").pull([5])) == (6, 6, -6)


def test_asynchronous_cuts_hold_whole_steps(tmp_path):
    ids = np.arange(16)

    def work(store):
        table = zeros(store)
        for _ in range(15 + 10 * store.rank):
            table.push(ids, np.ones((16, 1)))
            store.end_step()
        store.set_day(1)

    with running_servers(tmp_path, 2, keep=100) as addresses:
        on_workers(addresses, 3, work, mode="async", checkpoint_steps=5)
        with connect(addresses) as store:
            versions = store.versions()
            assert len(versions) > 2
            assert versions[-1].step == 75
            for version in versions:
                store.revert(version.version)
                assert (store.table("t").pull(ids) == -version.step).all()


def test_workers_that_fall_out_of_step_are_told_so(addresses):
    def work(store):
        with pytest.raises(ClusterError, match=r"rank 0 .*end_step.* rank 1 .*set_day"):
            store.set_day(1) if store.rank else store.end_step()
        store.recover()
        store.end_step()
        return store.step, store.day

    assert on_workers(addresses, 2, work) == [(1, 0)] * 2


def test_workers_must_push_at_one_rate(addresses):
    def work(store):
        zeros(store).push([1], [[1]], learning_rate=1 + store.rank)
        with pytest.raises(ValueError, match="different rates"):
            store.end_step()

    on_workers(addresses, 2, work)


def test_a_worker_that_never_comes_is_named(addresses):
    with pytest.raises(ClusterError, match=r"rank 0, 2 for 0\.3 s"):
        connect(addresses, rank=1, world_size=3, timeout=0.3)
    assert on_workers(addresses, 2, lambda store: store.step) == [0, 0]


def test_a_silent_worker_is_named_but_a_busy_one_is_waited_for(addresses):
    given_up = threading.Event()

    def work(store):
        table, until = zeros(store), time.monotonic() + 3
        while store.rank and time.monotonic() < until:
            table.pull(np.arange(8))
            time.sleep(0.05)
        store.end_step()
        if store.rank == 0:
            with pytest.raises(ClusterError, match="no word from the workers of rank 1"):
                store.end_step()
            given_up.set()
        assert given_up.wait(30)
        store.recover()

    on_workers(addresses, 2, work, timeout=2)


@pytest.mark.filterwarnings("ignore::embervault.storage.UncommittedStepWarning")
def test_a_worker_that_fails_releases_the_others_at_once(addresses):
    def work(store):
        zeros(store)
        if store.rank:
            return store.close(failed=True)
        with pytest.raises(RolledBackError, match="rank 1 has given up"):
            store.end_step()
        return store.close(failed=True)

    on_workers(addresses, 2, work)


@pytest.mark.parametrize(
    ("other", "message"),
    [({"rank": 1, "world_size": 3}, "disagree"), ({"world_size": 2}, "joined as rank 0")],
)
def test_workers_that_disagree_are_refused(addresses, other, message):
    with ThreadPoolExecutor(2) as pool:
        attempts = [
            pool.submit(connect, addresses, timeout=1.5, **role)
            for role in ({"world_size": 2}, other)
        ]
    assert any(message in str(attempt.exception()) for attempt in attempts)
    assert all(isinstance(attempt.exception(), ClusterError) for attempt in attempts)


def test_a_reader_watches_without_disturbing(addresses):
    with connect(addresses) as store, connect(addresses, readonly=True) as reader:
        store.end_step()
        zeros(store).push([3], [[1]])
        assert (reader.step, reader.table("t").pull([3]).item()) == (1, -1)
        with pytest.raises(StorageError, match="read-only"):
            reader.table("t").push([3], [[1]])
        connect(addresses, readonly=True).close()
        assert store.table("t").pull([3]).item() == -1
