"""Server processes on this machine."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from embervault.ps.errors import ClusterError
from embervault.ps.security import FilePath

LISTENING = "listening on "


def start_server(folder: FilePath, options: Sequence[str] = ()) -> subprocess.Popen[str]:
    """Start `embervault serve` on a free loopback port, unless `options` name another."""
    command = [sys.executable, "-m", "embervault.tools", "serve", "--port", "0", *options]
    return subprocess.Popen([*command, "--", folder], stdout=subprocess.PIPE, text=True)


def address_of(server: subprocess.Popen[str]) -> str:
    """Wait until a server listens, and return where."""
    for line in server.stdout or ():
        if line.startswith(LISTENING):
            return line.removeprefix(LISTENING).strip()
    raise ClusterError(f"a server ended with status {server.wait()} before it listened")


@contextmanager
def local_servers(folders: Sequence[FilePath], options: Sequence[str] = ()) -> Iterator[list[str]]:
    """Run a server for each folder, and yield their addresses. They end with the block."""
    with ExitStack() as stack:
        servers = []
        for folder in folders:
            servers.append(stack.enter_context(start_server(folder, options)))
            stack.callback(servers[-1].terminate)
        yield [address_of(server) for server in servers]
