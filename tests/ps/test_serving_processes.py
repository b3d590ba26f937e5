"""Training, publishing and serving as separate processes."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from support.pieces import eventually, new_store, train
from support.serving import IDS, Trainer, is_healthy, listening, running

from embervault.ps.serving import connect_replicas
from embervault.storage.pieces import Publisher, list_pieces, publish


def replica(url, *options):
    return listening("serve", "--follow", url, "--port", 0, *options)


@contextmanager
def under_load(look_up, threads=2):
    """Yields the growing list of results. Any failed call fails the test."""
    done, results = threading.Event(), []

    def loop():
        while not done.is_set():
            results.append(look_up())

    with ThreadPoolExecutor(threads) as pool:
        loops = [pool.submit(loop) for _ in range(threads)]

        def wait_for(condition):
            eventually(lambda: any(loop.done() and loop.result() for loop in loops) or condition())

        try:
            yield results, wait_for
        finally:
            done.set()
        for loop in loops:
            loop.result()


def test_every_answer_during_training_is_a_published_version(tmp_path):
    url, wanted, by_step = tmp_path / "model", {"items": IDS, "users": IDS[::-1]}, {}
    random = np.random.default_rng(0)
    with ExitStack() as stack:
        store = stack.enter_context(new_store(tmp_path / "store", checkpoint_steps=2, keep=20))

        def step():
            for table in store.tables.values():
                table.push(random.choice(IDS, 50), random.normal(size=(50, 4)))
                table.delete(random.choice(IDS, 5))
            by_step[store.step + 1] = store.pull_many(wanted)
            store.end_step()

        for name in wanted:
            train(store, [1], name=name)
        by_step[store.step] = store.pull_many(wanted)
        publisher = stack.enter_context(
            running("publish", store.path, url, "--watch", "--keep", 99)
        )
        shards = [stack.enter_context(replica(url, "--shard", f"{i}/2")) for i in range(2)]
        model = stack.enter_context(connect_replicas([s.address for s in shards], timeout=60))

        def look_up():
            rows, version = model.lookup(wanted)
            assert all(np.array_equal(rows[name], by_step[version.step][name]) for name in wanted)
            return version

        with under_load(look_up, threads=1) as (answers, wait_for):
            wait_for(lambda: step() or len(set(answers)) >= 8)
            store.checkpoint().wait()
            wait_for(lambda: answers[-1].step == store.step)
        publisher.terminate()
        assert publisher.wait() == 0
    assert set(answers) <= {(piece.number, piece.step, piece.id) for piece in list_pieces(url)}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_losing_one_of_two_replicas_fails_no_request(tmp_path, ending):
    with ExitStack() as stack:
        trainer = stack.enter_context(closing(Trainer(tmp_path)))
        first, second = (stack.enter_context(replica(trainer.url, tmp_path / n)) for n in "ab")
        eventually(lambda: is_healthy(first.address) and is_healthy(second.address))
        model = stack.enter_context(connect_replicas([[first.address, second.address]], timeout=30))
        with under_load(lambda: trainer.check(model)) as (versions, wait_for):
            wait_for(lambda: len(versions) > 30)
            first.send_signal(ending)
            trainer.publish()
            wait_for(lambda: versions.count(2) > 30)
            if ending == signal.SIGTERM:
                assert first.wait() == 0
                assert not any((tmp_path / "a" / "replica-scratch").iterdir())
            if ending != signal.SIGKILL:
                return

            port = first.address.rpartition(":")[2]
            stack.enter_context(replica(trainer.url, tmp_path / "a", "--port", port))
            wait_for(lambda: is_healthy(first.address))
            second.kill()
            trainer.publish()
            wait_for(lambda: versions.count(3) > 30)


def usage(process, scratch):
    status = Path(f"/proc/{process.pid}/status").read_text()
    memory = int(status.partition("RssAnon:")[2].split()[0]) * 1024
    maps = Path(f"/proc/{process.pid}/maps").read_text().count("\n")
    disk = sum(f.stat().st_size for f in scratch.rglob("*") if f.is_file())
    return np.array([memory, len([*Path(f"/proc/{process.pid}/fd").iterdir()]), maps, disk])


@pytest.mark.parametrize("switches", [240, pytest.param(2400, marks=pytest.mark.soak)])
@pytest.mark.parametrize("cache", ["1MiB", pytest.param("1GiB", marks=pytest.mark.soak)])
def test_a_replica_levels_off_over_hundreds_of_switches(tmp_path, switches, cache):
    url, scratch, random = tmp_path / "model", tmp_path / "scratch", np.random.default_rng(0)
    with ExitStack() as stack:
        store = stack.enter_context(new_store(tmp_path / "store"))
        train(store, range(6000), dim=64)
        publish(store, url)
        process = stack.enter_context(replica(url, scratch, "--cache", cache))
        model = stack.enter_context(connect_replicas([process.address], timeout=60))
        publisher = stack.enter_context(Publisher(url))
        peaks = []
        for number in range(2, switches + 1):
            train(store, random.integers(6000, size=2000), dim=64)
            publisher.publish(store, base=number % 40 == 0)
            if number % 10 == 0:
                eventually(lambda number=number: model.version.number == number)
                time.sleep(0.05)
                peaks.append(usage(process, scratch))
        assert np.array_equal(model.table("items").pull(IDS), store.table("items").pull(IDS))
    # A leak of each delta's rows would be 430 KiB a switch.
    third = len(peaks) // 3
    early, late = np.max(peaks[third : 2 * third], axis=0), np.max(peaks[2 * third :], axis=0)
    assert (late - early <= [12 * 2**20, 8, 40, 12 * 2**20]).all(), (early, late)


def test_the_control_command_loads_and_stops_a_node(tmp_path):
    with ExitStack() as stack:
        trainer = stack.enter_context(closing(Trainer(tmp_path)))
        options = "--model-root", tmp_path, "--port", 0
        node = stack.enter_context(listening("serve", *options))
        control = stack.enter_context(listening("control", node.address, *options))
        http = stack.enter_context(
            httpx.Client(base_url=f"http://{control.address}", trust_env=False)
        )
        assert http.post("/models", json={"url": "model"}).json()["id"] == trainer.store.id
        assert trainer.check(stack.enter_context(connect_replicas(node.address))) == 1
        assert http.delete(f"/nodes/{node.address}?force=true").status_code == 202
        control.terminate()
        assert (node.wait(), control.wait()) == (0, 0)
