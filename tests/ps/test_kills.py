"""Real processes, killed at random moments and restarted, end with the bits of a calm run."""

import queue
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
from support import cluster_worker
from support.cluster import on_workers, running_servers

from embervault.ps.launch import address_of, start_server
from embervault.ps.local import open_cluster
from embervault.ps.security import split_address

SERVERS, WORKERS, STEPS = 2, 2, 36
MOMENTS = {
    "push": ("step", "commit"),
    "checkpoint": ("checkpoint",),
    "recovery": ("join", "enter", "restore"),
}
VICTIMS = [("server", n) for n in range(SERVERS)] + [("worker", n) for n in range(WORKERS)]


class Job:
    """Plays the orchestrator: it starts the processes, and restarts the one that it kills."""

    def __init__(self, stack, folder):
        self._stack, self._gate = stack, folder / "gate"
        self.folders = folders = [folder / f"shard-{n}" for n in range(SERVERS)]
        self._requests = queue.SimpleQueue()
        self.servers = [self._own(start_server(folder)) for folder in folders]
        self.addresses = [address_of(server) for server in self.servers]
        self.workers = [self._start_worker(rank) for rank in range(WORKERS)]

    def _own(self, process):
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _start_worker(self, rank):
        arguments = map(str, (",".join(self.addresses), rank, WORKERS, STEPS, self._gate))
        command = [sys.executable, cluster_worker.__file__, *arguments]
        worker = self._own(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        threading.Thread(target=self._listen, args=(worker,), daemon=True).start()
        return worker

    def _listen(self, worker):
        with suppress(ValueError):  # the pipe is closed when the job ends
            for line in worker.stdout:
                self._requests.put(line.strip())

    def await_request(self, op, times):
        """Whether the workers sent it that often. If not, they have run out of steps."""
        while times:
            sent = self._requests.get(timeout=100)
            if sent == "contains":
                return False
            times -= op in sent.split()
        return True

    def kill_and_restart(self, victim):
        kind, number = victim
        process = (self.servers if kind == "server" else self.workers)[number]
        assert process.poll() is None
        process.kill()
        process.wait()
        while not self._requests.empty():
            self._requests.get()
        if kind == "worker":
            self.workers[number] = self._start_worker(number)
        else:
            port = str(split_address(self.addresses[number])[1])
            self.servers[number] = self._own(start_server(self.folders[number], ["--port", port]))

    def finish(self):
        self._gate.touch()
        assert [worker.wait(100) for worker in self.workers] == [0] * WORKERS
        for server in self.servers:
            server.terminate()
        assert [server.wait(100) for server in self.servers] == [0] * SERVERS


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    with running_servers(folder, SERVERS) as addresses:
        on_workers(addresses, WORKERS, lambda store: cluster_worker.train(store, STEPS, store.rank))
    with open_cluster(sorted(folder.iterdir()), readonly=True) as store:
        assert store.step == STEPS
        assert len(store.table("users")) > 100
        return cluster_worker.digest(store)


def run_with_kills(folder, seed, expected):
    """One kill in a push, one in a checkpoint, and one in the recovery from either."""
    chance, struck = random.Random(seed), Counter()
    moments = chance.sample(["push", "checkpoint"], 2)
    moments.insert(chance.randint(1, 2), "recovery")
    with ExitStack() as stack:
        job = Job(stack, folder)
        for moment in moments:
            times = {"push": chance.randint(1, 16), "checkpoint": chance.randint(1, 5)}
            in_time = job.await_request(chance.choice(MOMENTS[moment]), times.get(moment, 1))
            time.sleep(chance.random() ** 2 * 0.004)
            victim = chance.choice(VICTIMS)
            job.kill_and_restart(victim)
            struck[moment if in_time else "after the last step", victim[0]] += 1
        job.finish()
    with open_cluster(job.folders, readonly=True) as store:
        assert cluster_worker.digest(store) == expected, f"seed {seed}: {struck}"
    print(f"seed {seed}: {dict(struck)}")


@pytest.mark.parametrize("seed", range(1000, 1003))
def test_kills_change_no_bit(tmp_path, undisturbed, seed):
    run_with_kills(tmp_path, seed, undisturbed)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(100))
def test_kills_change_no_bit_a_hundred_times(tmp_path, undisturbed, seed):
    run_with_kills(tmp_path, seed, undisturbed)
