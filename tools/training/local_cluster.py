"""A whole cluster on this machine: start its processes, and end them all if one fails."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from embervault.tools.console import ExitCode, note
from embervault.tools.training.isolation import dying_with_this_process, enter_private_network
from embervault.tools.training.job import Job, shard_folder


@dataclass(frozen=True)
class _Member:
    name: str
    process: subprocess.Popen[str]
    log: IO[str] | None  # its standard error, unless that is ours


def _isolate(job: Job) -> None:
    risk = (
        "TensorFlow's workers listen on every interface with no password, so anyone who can reach "
        "this machine could run code as you. If nobody can, pass --open-ports"
    )
    if job.servers:
        raise ValueError(f"--workers cannot reach --servers from a private network. {risk}")
    try:
        enter_private_network()
    except OSError as error:
        raise ValueError(
            f"no private network can be made here ({error.strerror}). {risk}"
        ) from None


def _check_shard_count(folder: Path, shards: int) -> None:
    from embervault.ps.folders import holding_of
    from embervault.storage.summary import is_store

    first = folder / "shard-0"
    stamp = holding_of(first).stamp if is_store(first) else None
    if stamp is not None and stamp.shards != shards:
        raise ValueError(
            f"{folder} has {stamp.shards} shards, not {shards}: start as many as before, or "
            "change their number with `embervault reshard`"
        )


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def _start(stack: ExitStack, name: str, arguments: Sequence[str], **options: Any) -> _Member:
    """Only the first worker speaks; the others would say the same."""
    log = None
    if name != "worker 0":
        log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    command = [sys.executable, "-m", "embervault.tools", *arguments]
    process = subprocess.Popen(
        command, stderr=log, text=True, preexec_fn=dying_with_this_process(), **options
    )
    stack.enter_context(process)
    stack.callback(process.kill)  # Nothing but a whole checkpoint counts, however a process ends.
    return _Member(name, process, log)


def _failure(member: _Member) -> int:
    status = member.process.wait()
    if member.log:
        member.log.seek(0)
        sys.stderr.write(member.log.read())
    if status > 0:
        return status
    note(f"error: {member.name} was stopped; run again to resume from the last checkpoint")
    return ExitCode.FAILED


def run_local_cluster(job: Job, servers: int, workers: int, *, open_ports: bool) -> int:
    """Run the job to its end or its first failure, and return the exit code.

    With no servers, each worker holds a shard.
    """
    if job.server_tasks or os.environ.get("TF_CONFIG") or (servers and job.servers):
        raise ValueError("--local-servers and --workers start a cluster, so name no other")
    if workers > 1 and not open_ports:
        _isolate(job)  # before NumPy starts threads
    from embervault.ps.errors import ClusterError
    from embervault.ps.launch import address_of
    from embervault.tools.training.plan import Plan

    Plan.of(job)  # Bad data is refused before a server makes its folder.
    if not job.servers:
        _check_shard_count(job.folder, servers or workers)
    with ExitStack() as stack:
        serving = []
        for position in range(servers):
            folder = str(shard_folder(job.folder, position, servers))
            arguments = ["serve", "--port=0", *job.arguments("cache", "backend"), "--", folder]
            serving.append(_start(stack, f"server {position}", arguments, stdout=subprocess.PIPE))
        addresses = []
        for server in serving:
            try:
                addresses.append(address_of(server.process))
            except ClusterError:
                return _failure(server)
        cluster = {"worker": _free_addresses(workers)} | ({"ps": addresses} if servers else {})
        working = []
        for rank in range(workers):
            task = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
            variables = os.environ | {"TF_CONFIG": json.dumps(task)}
            working.append(
                _start(stack, f"worker {rank}", ["train", *job.arguments()], env=variables)
            )
        return _supervise(serving, working)


def _supervise(servers: Sequence[_Member], workers: Sequence[_Member]) -> int:
    while any(worker.process.poll() != 0 for worker in workers):
        ended = [server for server in servers if server.process.poll() is not None]
        if failed := ended + [worker for worker in workers if worker.process.poll()]:
            return _failure(failed[0])
        time.sleep(0.05)
    return ExitCode.OK
