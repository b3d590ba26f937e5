"""Who this process is in a job that Kubernetes, Slurm or `mpirun` started, and joining the rest."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from embervault.ps.errors import ClusterError
from embervault.ps.security import join_address
from embervault.storage import hash_text
from embervault.storage.extras import require

_resolvers = tf.distribute.cluster_resolver
_WORKER_JOBS = ("chief", "master", "worker")  # in the order of their ranks
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_SLURM_TASKS_MAX = 4096  # on one node


@dataclass(frozen=True)
class Task:
    """One process of a job.

    Attributes:
        rank: Its place in `workers` or in `servers`, according to `role`.
        workers: Every worker's `HOST:PORT`. A process that runs alone has none.
    """

    role: Literal["worker", "server"] = "worker"
    rank: int = 0
    workers: tuple[str, ...] = ()
    servers: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        """The number of workers."""
        return max(len(self.workers), 1)

    def join(self) -> Any:
        """Wait for all workers, and return their strategy. Call it before TensorFlow runs any op.

        With several workers, TensorFlow listens on every interface, with no TLS and no token.
        """
        if self.role != "worker":
            raise ValueError("only workers join the strategy")
        if self.world_size == 1:
            return tf.distribute.get_strategy()
        # Servers are left out: they run no TensorFlow, which would wait for them.
        cluster = tf.train.ClusterSpec({"worker": list(self.workers)})
        resolver = _resolvers.SimpleClusterResolver(
            cluster, task_type="worker", task_id=self.rank, rpc_layer="grpc"
        )
        with cluster_errors():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver)


@contextmanager
def cluster_errors() -> Iterator[None]:
    """Report a failed collective in one line. After one, TensorFlow runs no other."""
    try:
        yield
    except tf.errors.OpError as error:
        cause = " ".join(error.message.rpartition("}} ")[2].split())[:200]
        raise ClusterError(f"the workers lost touch; start them all again ({cause})") from error


def find_task(resolver: Any = None, *, server_tasks: int = 0) -> Task:
    """This process's task: from `resolver`, or else from `TF_CONFIG`, `mpirun` or `srun`.

    A resolver's `ps` tasks are the servers. Under `mpirun` and `srun`, which give no roles, the
    last `server_tasks` processes are.
    """
    if resolver is None and not os.environ.get("TF_CONFIG"):
        if under_mpi():
            return _task_by_rank(*_mpi_addresses(), server_tasks)
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            return _task_by_rank(*_SlurmResolver().addresses(), server_tasks)
    if server_tasks:
        raise ValueError("server tasks are chosen by number only under mpirun or srun")
    if resolver is not None:
        return _resolved_task(resolver)
    if not os.environ.get("TF_CONFIG"):
        return Task()
    try:
        return _resolved_task(_resolvers.TFConfigClusterResolver())
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"TF_CONFIG cannot be used: {error}") from None


def under_mpi() -> bool:
    """Whether `find_task` asks MPI."""
    several = any(int(os.environ.get(size, 1)) > 1 for size in _MPI_SIZES)
    return several and not os.environ.get("TF_CONFIG")


def wait_for_mpi_job() -> None:
    """Block until every process of the MPI job has called this."""
    arrival = _mpi_world().Ibarrier()
    while not arrival.Test():  # A blocking barrier would spin.
        time.sleep(0.1)


def all_agree(strategy: Any, text: str) -> bool:
    """Whether every worker has passed the same `text`."""
    if strategy.num_replicas_in_sync == 1:
        return True
    own = tf.constant(hash_text([text]))
    with cluster_errors():
        everyone = tf.function(
            lambda: strategy.gather(strategy.run(lambda: own), 0), autograph=False
        )()
    return bool(tf.reduce_all(everyone == own))


def _resolved_task(resolver: Any) -> Task:
    jobs = resolver.cluster_spec().as_dict()
    if not jobs:
        return Task()
    job, index = resolver.task_type, resolver.task_id
    if job not in (*_WORKER_JOBS, "ps"):
        raise ValueError(f"the task's type must be chief, worker or ps, not {job!r}")
    if index is None or not 0 <= index < len(jobs.get(job, ())):
        raise ValueError(f"the cluster has no task {index} of type {job}")
    workers = tuple(address for name in _WORKER_JOBS for address in jobs.get(name, ()))
    servers = tuple(jobs.get("ps", ()))
    if job == "ps":
        return Task("server", index, workers, servers)
    before = sum(len(jobs.get(name, ())) for name in _WORKER_JOBS[: _WORKER_JOBS.index(job)])
    return Task("worker", before + index, workers, servers)


def _task_by_rank(rank: int, addresses: Sequence[str], server_tasks: int) -> Task:
    workers = len(addresses) - server_tasks
    if not 0 < workers <= len(addresses):
        raise ValueError(f"{server_tasks} servers among {len(addresses)} tasks leave no worker")
    places = tuple(addresses[:workers]), tuple(addresses[workers:])
    return (
        Task("worker", rank, *places) if rank < workers else Task("server", rank - workers, *places)
    )


def _mpi_world() -> Any:
    return require("mpi4py.MPI", "mpi").COMM_WORLD


def _mpi_addresses() -> tuple[int, list[str]]:
    world = _mpi_world()
    with socket.socket() as reserved:  # Held until all have chosen, so that no two ports agree.
        reserved.bind(("127.0.0.1", 0))
        own = f"{socket.gethostname()} {reserved.getsockname()[1]}".encode().ljust(320)
        everyone = bytearray(len(own) * world.size)
        world.Allgather(own, everyone)  # The lower-case `allgather` would unpickle.
    words = everyone.decode().split()
    hosts, ports = words[::2], map(int, words[1::2])
    if len(set(hosts)) == 1:
        hosts = ["127.0.0.1"] * len(hosts)
    return world.rank, list(map(join_address, hosts, ports))


class _SlurmResolver(_resolvers.SlurmClusterResolver):  # type: ignore[name-defined]
    """TensorFlow's resolver, made to work with no GPUs and with `node9` before `node10`."""

    def __init__(self) -> None:
        # It lists a node's tasks by their GPUs, so each is said to have one.
        super().__init__(gpus_per_node=_SLURM_TASKS_MAX, gpus_per_task=1, auto_set_gpu=False)

    def addresses(self) -> tuple[int, list[str]]:
        """This task's rank, and every task's address in the order of Slurm's ranks."""
        order = {host: i for i, host in enumerate(self._resolve_hostlist())}
        listed = self.cluster_spec().job_tasks("worker")
        return self._resolve_own_rank(), sorted(listed, key=lambda a: order[a.rpartition(":")[0]])
