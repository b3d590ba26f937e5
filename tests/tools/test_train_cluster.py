"""`embervault train` as real clusters, all inside a private network."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.command import Outcome, run
from support.system import needs
from support.training import (
    contents,
    criteo_rows,
    digest,
    result_of,
    tf_config,
    wait_for_step,
    write_rows,
)
from support.zygote import Zygote

from embervault.tools.training import local_cluster

# 1,281 examples train, so each epoch's last batch leaves one worker with nothing.
EXAMPLES, STEPS = 1423, 2 * 41


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clusters")


@pytest.fixture(scope="module")
def zygote(folder):
    with Zygote(folder) as started:
        yield started


@pytest.fixture(scope="module")
def command(folder):
    data = write_rows(folder / "clicks.tsv", criteo_rows(EXAMPLES))
    options = "--batch-size 32 --epochs 2 --dim 4 --checkpoint-steps 5 --json"
    return ["train", str(data), *options.split()]


class Job:
    """Plays the orchestrator: gives each task its TF_CONFIG, and restarts what has died."""

    def __init__(self, zygote, command, store, servers):
        self._zygote, self._command, self._servers = zygote, [*command, "--store", store], servers
        names = [*(("ps", i) for i in range(servers)), ("worker", 0), ("worker", 1)]
        self.tasks = {name: self._start(name) for name in names}

    def _start(self, name):
        return self._zygote.command(*self._command, TF_CONFIG=tf_config(*name, 2, self._servers))

    def restart(self, *names):
        for name in names:
            self.tasks[name].kill()
            self.tasks[name].wait()
        self.tasks |= {name: self._start(name) for name in names}

    def crash(self, name, *, patient):
        """If `patient`, the other workers must end by themselves; else they are killed too."""
        workers = [("worker", 0), ("worker", 1)]
        self.tasks[name].kill()
        if name not in workers:
            self.restart(name)
        for other in workers if patient else ():
            outcome = self.tasks[other].wait(60)
            if other != name:
                assert outcome.code == 4 and "Traceback" not in outcome.err, outcome.err
        self.restart(*workers)

    def finish(self):
        outcomes = [self.tasks["worker", i].wait() for i in range(2)]
        for task in self.tasks.values():
            task.kill()
            task.wait()
        assert (outcomes[1].code, outcomes[1].out) == (0, ""), outcomes[1].err
        return outcomes[0]


@pytest.fixture(scope="module")
def alone(zygote, command, folder):
    return result_of(zygote.command(*command, "--store", folder / "alone").wait()), folder / "alone"


@pytest.fixture(scope="module")
def pair(zygote, command, folder):
    """The result and the bits of two undisturbed workers."""
    return result_of(Job(zygote, command, folder / "pair", 2).finish()), digest(folder / "pair")


def test_one_worker_gets_the_same_bits_from_servers(zygote, command, alone, tmp_path):
    servers = [zygote.command("serve", tmp_path / f"{i}", "--port", 4000 + i) for i in range(3)]
    addresses = ",".join(f"localhost:{4000 + i}" for i in range(3))
    outcome = zygote.command(*command, "--servers", addresses).wait()
    for server in servers:
        server.kill()
    assert (result_of(outcome), digest(tmp_path)) == (alone[0], digest(alone[1]))


def test_two_workers_match_one_on_the_joined_batch(alone, pair, folder):
    assert pair[0] == pytest.approx(alone[0], abs=1e-4) and pair[0]["step"] == STEPS
    (ids, records, _), (expected_ids, expected, _) = contents(folder / "pair"), contents(alone[1])
    assert (ids == expected_ids).all()
    np.testing.assert_allclose(records["weights"], expected["weights"], atol=1e-5)


def check_crashes(job, store, pair, victims, moments, *, patient):
    for victim, step in zip(
        victims, sorted(moments.sample(range(5, 60), len(victims))), strict=True
    ):
        if patient or moments.random() < 0.7:
            wait_for_step(store / "shard-0", step, job.tasks["worker", 0])
            time.sleep(moments.uniform(0, 0.05))
        else:
            time.sleep(moments.uniform(0, 3))  # while they meet or restore
        job.crash(victim, patient=patient)
    outcome = job.finish()
    assert (result_of(outcome), digest(store)) == pair
    return outcome.json["resumed_from_step"]


@pytest.mark.parametrize(
    ("servers", "victims"), [(2, [("ps", 1), ("worker", 0)]), (0, [("worker", 1)])], ids=str
)
def test_a_crash_stops_everyone_and_changes_no_bit(
    zygote, command, pair, tmp_path, servers, victims
):
    job = Job(zygote, command, tmp_path, servers)
    assert 0 < check_crashes(job, tmp_path, pair, victims, random.Random(0), patient=True) < STEPS


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(34))
def test_many_crashes_change_no_bit(zygote, command, pair, tmp_path, seed):
    moments = random.Random(seed)
    job = Job(zygote, command, tmp_path, servers=2 * (seed % 2))
    check_crashes(
        job, tmp_path, pair, moments.choices(list(job.tasks), k=3), moments, patient=False
    )


def test_workers_with_different_options_are_refused(zygote, command, tmp_path):
    workers = [
        zygote.command(
            *command, "--store", tmp_path, "--seed", i, TF_CONFIG=tf_config("worker", i, 2)
        )
        for i in range(2)
    ]
    outcomes = [worker.wait() for worker in workers]
    assert all(o.code == 2 and "different data or options" in o.err for o in outcomes)
    assert not any(tmp_path.iterdir())


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def test_a_local_cluster_is_private_and_repeats_exactly(command, pair, tmp_path):
    options = ["--store", tmp_path, "--local-servers", "2", "--workers", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", "embervault.tools", *command, *options], **pipes
    ) as launcher:
        wait_for_step(tmp_path / "shard-0", 5, launcher)
        members = children_of(launcher.pid)
        networks = {Path(f"/proc/{pid}/ns/net").readlink() for pid in members}
        out, err = launcher.communicate()
    assert (result_of(Outcome(launcher.returncode, out, err)), digest(tmp_path)) == pair
    assert len(members) == 4 and Path("/proc/self/ns/net").readlink() not in networks
    assert err.count("Label:") == 1


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("victim", ["launcher", "server"])
def test_a_local_cluster_ends_as_a_whole(command, tmp_path, victim):
    options = ["--store", tmp_path, "--local-servers", "1", "--workers", "2"]
    arguments = [sys.executable, "-m", "embervault.tools", *command, *options]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as launcher:
        while len(members := children_of(launcher.pid)) < 3:
            time.sleep(0.01)
        os.kill(launcher.pid if victim == "launcher" else members[0], 9)
        _, err = launcher.communicate(timeout=20)
    assert victim == "launcher" or (launcher.returncode == 4 and "server 0 was stopped" in err)
    time.sleep(0.2)
    assert not any(map(is_running, members))


def test_workers_never_open_ports_unasked(command, tmp_path, monkeypatch):
    def forbid():
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(local_cluster, "enter_private_network", forbid)
    for place in ["--store", tmp_path / "run"], ["--servers", "localhost:1"]:
        outcome = run(*command, *place, "--workers", 2)
        assert outcome.code == 2 and "--open-ports" in outcome.err
    assert not any(tmp_path.iterdir())


def test_a_store_of_another_shape_is_refused(command, alone, pair, folder):
    for store, message in (
        (folder / "pair", "has 2 shards, not 3"),
        (alone[1], "not a folder of shards"),
    ):
        before = sorted(store.iterdir())
        outcome = run(*command, "--store", store, "--local-servers", 3)
        assert outcome.code == 2 and message in outcome.err
        assert sorted(store.iterdir()) == before


def mpirun(zygote, tasks, *arguments):
    needs("mpirun")
    launch = [shutil.which("mpirun"), "-n", tasks, sys.executable, "-m", "embervault.tools"]
    words = list(map(str, [*launch, *arguments]))
    open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    return zygote.call("os:execv", words[0], words, **open_mpi).wait(200)


def test_mpirun_gives_roles(zygote, command, pair, tmp_path):
    outcome = mpirun(zygote, 3, *command, "--store", tmp_path, "--server-tasks", 1)
    assert (result_of(outcome), digest(tmp_path)) == pair


def test_a_failed_worker_ends_the_mpi_job(zygote, command, tmp_path):
    outcome = mpirun(zygote, 2, *command, "--store", tmp_path, "--server-tasks=1", "--ignore=C99")
    assert outcome.code == 2 and "has no column C99" in outcome.err
