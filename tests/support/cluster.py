"""Shard servers inside the test process, which start in milliseconds."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from support.system import needs

from embervault.ps import connect
from embervault.ps.security import split_address
from embervault.ps.server import Server
from embervault.ps.shard import Shard

CLIENT_OPTIONS = ("checkpoint_seconds", "checkpoint_steps", "partition", "hold_pushes", "timeout")


class LocalServer:
    """One shard. A test may replace `handler` to lose, repeat or delay messages."""

    def __init__(self, folder, listening=None, **options):
        self.folder, self._listening, self._options = folder, listening or {}, options
        self.start(port=0)

    def start(self, port=None):
        port = split_address(self.address)[1] if port is None else port
        self.handler = self.shard = Shard(self.folder, **self._options)
        self.server = Server(lambda request: self.handler(request), port=port, **self._listening)
        self.address = self.server.address

    def stop(self):
        """Like a crash, it loses all that followed the last cut."""
        if self.server is not None:
            self.server.stop(0)
            self.shard.close()
            self.server = None

    def restart(self):
        self.stop()
        self.start()


@contextmanager
def local_cluster(folder, shards, **options):
    """`LocalServer`s on `folder/shard-0`, `folder/shard-1` and so on."""
    with ExitStack() as stack:
        servers = []
        for position in range(shards):
            servers.append(LocalServer(folder / f"shard-{position}", **options))
            stack.callback(servers[-1].stop)
        yield servers


def addresses_of(servers):
    return [server.address for server in servers]


@contextmanager
def running_servers(folder, shards, **options):
    """The addresses of a `local_cluster`."""
    with local_cluster(folder, shards, **options) as servers:
        yield addresses_of(servers)


@contextmanager
def connected_store(folder, shards, **options):
    """One worker's store. `options` are those of `Store`, and `CLIENT_OPTIONS`."""
    client = {name: options.pop(name) for name in CLIENT_OPTIONS if name in options}
    with (
        running_servers(folder, shards, **options) as addresses,
        connect(addresses, **client) as store,
    ):
        yield store


def on_workers(addresses, world_size, work, **options):
    """The results of `work(store)` on a connected store for each rank, each on a thread."""

    def run(rank):
        with connect(addresses, rank=rank, world_size=world_size, **options) as store:
            return work(store)

    options.setdefault("timeout", 30)
    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run, range(world_size)))


def make_certificate(folder, *hosts):
    """A new self-signed certificate for these IP addresses, and its key."""
    needs("openssl")
    folder.mkdir(exist_ok=True)
    cert, key = folder / "cert.pem", folder / "key.pem"
    names = ",".join(f"IP:{host}" for host in hosts)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", f"subjectAltName={names}", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return cert, key
