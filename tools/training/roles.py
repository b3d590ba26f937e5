"""Running a job as whatever this process is: alone, one of several workers, or a server."""

import os
import signal
import sys
import threading
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from embervault.ps.security import is_loopback, split_address
from embervault.storage.extras import require
from embervault.tools.cli import exit_code_of
from embervault.tools.console import ExitCode
from embervault.tools.training import report
from embervault.tools.training.job import Job, shard_folder
from embervault.tools.training.plan import Plan

if TYPE_CHECKING:
    from embervault.tfbridge.cluster import Task

_TENSORFLOW_DEFAULTS = {
    # How a product is split among threads decides its last bits, and cores differ by machine.
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_DETERMINISTIC_OPS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "KERAS_BACKEND": "tensorflow",
}


def prepare_tensorflow() -> None:
    """Set what TensorFlow reads when it is imported, unless the user has."""
    for name, value in _TENSORFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)


def run(job: Job) -> None:
    """Do this process's part."""
    # Bad data is reported without the wait for TensorFlow. A server, though, may have no data.
    may_serve = job.server_tasks or os.environ.get("TF_CONFIG")
    plan = None if may_serve else Plan.of(job)
    prepare_tensorflow()
    from embervault.tfbridge import cluster

    try:
        task = cluster.find_task(server_tasks=job.server_tasks)
        if task.role == "server":
            _serve(job, task)
        else:
            _work(plan or Plan.of(job), task)
    except BaseException as error:
        if cluster.under_mpi():  # An ordinary exit would wait for the others, and they for us.
            require("mpi4py.run", "mpi").set_abort_status(exit_code_of(error) or ExitCode.FAILED)
        raise


def _work(plan: Plan, task: "Task") -> None:
    from embervault.tfbridge import cluster
    from embervault.tools.training.worker import work

    if task.rank == 0:
        report.describe(plan)
    result = work(plan, task)
    if task.rank == 0:
        report.show(plan, result)
    if task.servers and cluster.under_mpi():
        cluster.wait_for_mpi_job()


def _serve(job: Job, task: "Task") -> None:
    from embervault.tfbridge import cluster
    from embervault.tools.commands.serve import serve

    def stop_after_the_workers() -> None:
        cluster.wait_for_mpi_job()
        os.kill(os.getpid(), signal.SIGTERM)

    if cluster.under_mpi():  # `mpirun` waits for every process.
        threading.Thread(target=stop_after_the_workers, daemon=True).start()
    host, port = split_address(task.servers[task.rank])
    with redirect_stdout(sys.stderr):
        serve(
            shard_folder(job.folder, task.rank, len(task.servers)),
            # A service's name need not resolve to an address of this machine.
            host if is_loopback(host) else "0.0.0.0",
            port,
            tls_cert=job.tls_cert,
            tls_key=job.tls_key,
            cache=job.cache,
            backend=job.backend,
        )
