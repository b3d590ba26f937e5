import json

import pytest

from embervault.tfbridge.cluster import Task, find_task

CLUSTER = {"worker": ["w0:1", "w1:1"], "chief": ["c:1"], "ps": ["p0:2", "p1:2"]}
WORKERS, SERVERS = ("c:1", "w0:1", "w1:1"), ("p0:2", "p1:2")


def configure(monkeypatch, job, index):
    task = {"type": job, "index": index}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": CLUSTER, "task": task}))


def test_a_process_that_no_launcher_started_works_alone():
    task = find_task()
    assert (task.role, task.rank, task.world_size, task.servers) == ("worker", 0, 1, ())
    with pytest.raises(ValueError, match="only under mpirun or srun"):
        find_task(server_tasks=1)


@pytest.mark.parametrize(
    ("job", "index", "role", "rank"),
    [("chief", 0, "worker", 0), ("worker", 1, "worker", 2), ("ps", 1, "server", 1)],
)
def test_tf_config_gives_roles(monkeypatch, job, index, role, rank):
    configure(monkeypatch, job, index)
    assert find_task() == Task(role, rank, WORKERS, SERVERS)


@pytest.mark.parametrize(
    ("job", "index", "message"), [("evaluator", 0, "not 'evaluator'"), ("worker", 2, "no task 2")]
)
def test_a_task_outside_the_cluster_is_refused(monkeypatch, job, index, message):
    configure(monkeypatch, job, index)
    with pytest.raises(ValueError, match=message):
        find_task()


@pytest.mark.parametrize("text", ["{", "7", '{"cluster": {"worker": 3}}'])
def test_a_malformed_tf_config_is_named(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match="TF_CONFIG cannot be used"):
        find_task()


@pytest.mark.parametrize(("process", "role", "rank"), [(1, "worker", 1), (2, "server", 0)])
def test_slurm_tasks_keep_slurms_order(monkeypatch, process, role, rank):
    monkeypatch.setenv("SLURM_PROCID", str(process))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    monkeypatch.setenv("SLURM_STEP_NODELIST", "node[9-10]")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2,1")
    expected = Task(role, rank, ("node9:8888", "node9:8889"), ("node10:8888",))
    assert find_task(server_tasks=1) == expected
    with pytest.raises(ValueError, match="leave no worker"):
        find_task(server_tasks=3)
