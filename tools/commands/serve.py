"""`embervault serve`"""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from embervault.tools.commands._listening import Host, Port, TlsCert, TlsKey, TokenFile
from embervault.tools.console import say
from embervault.tools.options import Backend, Cache

if TYPE_CHECKING:
    from embervault.ps.server import Server

Folder = Annotated[
    Path | None,
    typer.Argument(metavar="DIR", help="The shard's store. For a replica, scratch space."),
]
MetricsPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Serve Prometheus metrics on this port.")
]
Keep = Annotated[int | None, typer.Option(min=2, help="Unnamed versions to keep. [default: 3]")]
Threads = Annotated[int | None, typer.Option(min=1, help="The engine's threads.")]
Follow = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", help="Be a read-only replica of the model published there."),
]
ShardOption = Annotated[
    str | None, typer.Option("--shard", metavar="I/N", help="A replica's share. [default: 0/1]")
]
ModelRoot = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Be a replica that may be told to load models under this."),
]


def serve(
    folder: Folder = None,
    host: Host = "127.0.0.1",
    port: Port = 7070,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
    metrics_port: MetricsPort = None,
    cache: Cache = None,
    backend: Backend = None,
    keep: Keep = None,
    threads: Threads = None,
    follow: Follow = None,
    shard: ShardOption = None,
    model_root: ModelRoot = None,
) -> None:
    """Serve a store as one shard of a cluster, or published models as a replica.

    It prints `listening on HOST:PORT` when it is ready. SIGTERM lets the calls in progress
    finish; a shard then stays at its last cluster checkpoint.
    """
    from embervault.ps.launch import LISTENING
    from embervault.ps.security import Security

    security = Security.load(token_file=token_file, cert=tls_cert, key=tls_key)
    security.check_listening(host)
    listening = {"host": host, "port": port, "security": security, "metrics_port": metrics_port}
    tuning = {"backend": backend, "keep": keep, "threads": threads}
    tuning = {name: value for name, value in tuning.items() if value is not None}
    if shard is not None and not follow:
        raise ValueError("--shard goes with --follow; a store learns its place from its workers")
    with ExitStack() as stack:
        if follow or model_root:
            if tuning:
                raise ValueError(f"--{next(iter(tuning))} does not apply to a replica")
            options = {"model_root": model_root, "scratch": folder, "cache_bytes": cache}
            server = _replica(stack, follow or [], shard or "0/1", listening | options)
        elif folder is None:
            raise ValueError("name the store's folder, or a model to --follow")
        else:
            server = _shard(stack, folder, tuning | {"cache_bytes": cache}, listening)
        server.stop_on_signals()
        if server.metrics.address:
            say(f"metrics on {server.metrics.address}")
        say(LISTENING + server.address)
        server.wait()


def _shard(
    stack: ExitStack, folder: Path, options: dict[str, Any], listening: dict[str, Any]
) -> "Server":
    from embervault.storage.extras import require

    for module in ("grpc", "grpc_health", "prometheus_client"):
        require(module, "ps")
    from embervault.ps.server import Server
    from embervault.ps.shard import Shard

    shard = stack.enter_context(Shard(folder, **options))
    server = stack.enter_context(Server(shard, **listening))
    server.metrics.watch(shard.figures)
    return server


def _replica(stack: ExitStack, urls: list[str], share: str, options: dict[str, Any]) -> "Server":
    from embervault.ps.serving import Replica

    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", share)
    if match is None:
        raise ValueError(f"--shard must be I/N, such as 0/2, not {share!r}")
    replica = stack.enter_context(Replica(urls, shard=(int(match[1]), int(match[2])), **options))
    return replica.server
