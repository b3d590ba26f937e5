"""`connect`: a cluster of servers as one store."""

from collections.abc import Sequence

from embervault.ps.links import TIMEOUT_SECONDS, Patience, Shards
from embervault.ps.partition import SHARDS_MAX, PartitionKind
from embervault.ps.security import FilePath, Security, split_address
from embervault.ps.session import Mode, Role, Session
from embervault.ps.store import ClusterStore
from embervault.storage.extras import require


def connect(
    addresses: str | Sequence[str],
    *,
    rank: int = 0,
    world_size: int = 1,
    partition: PartitionKind | None = "hash",
    mode: Mode = "sync",
    hold_pushes: bool = False,
    checkpoint_seconds: float | None = 60,
    checkpoint_steps: int | None = None,
    timeout: float = TIMEOUT_SECONDS,
    retries: int | None = None,
    token: str | None = None,
    ca: FilePath | None = None,
    readonly: bool = False,
    allow_older: bool = False,
) -> ClusterStore:
    """Wait until all `world_size` workers have connected, then restore the newest checkpoint.

    Args:
        addresses: `HOST:PORT` of every shard, always in one order; a list, or joined by commas.
        partition: Fixed by the first connection. `None` accepts what the cluster has.
        mode: `sync` sums all workers' pushes at `end_step()`; `async` applies each as it comes.
        hold_pushes: Send a step's pushes together, as several `sync` workers always do. An
            overflow is then reported by the next call, not by the push.
        timeout: Seconds to wait for a silent server or worker.
        retries: How often a request is sent again; by default, until the timeout.
        token: By default `$EMBERVAULT_TOKEN`.
        ca: The PEM file that the servers' certificates chain to, which turns on TLS. By default
            `$EMBERVAULT_TLS_CA`.
        readonly: Watch the live rows without joining, and so without disturbing, the workers.
        allow_older: If a shard has lost checkpoints, go back to one that all shards still have.
    """
    require("grpc", "ps")
    from embervault.ps.channel import GrpcLink

    role = Role(rank, world_size, mode, None if readonly else partition, readonly, allow_older)
    patience, security = Patience(timeout, retries), Security.load(token=token, ca=ca)
    links = [GrpcLink(address, security) for address in _checked_addresses(addresses)]
    return ClusterStore(
        Session(Shards(links, patience), role),
        hold_pushes=hold_pushes,
        checkpoint_seconds=checkpoint_seconds,
        checkpoint_steps=checkpoint_steps,
    )


def _checked_addresses(addresses: str | Sequence[str]) -> list[str]:
    listed = addresses.split(",") if isinstance(addresses, str) else list(addresses)
    if not all(isinstance(address, str) for address in listed):
        raise TypeError("addresses must be strings of the form HOST:PORT")
    if not 0 < len(listed) <= SHARDS_MAX:
        raise ValueError(f"a cluster has 1 to {SHARDS_MAX} servers, not {len(listed)}")
    if len({split_address(address) for address in listed}) < len(listed):
        raise ValueError("an address is listed twice: give each shard once")
    return listed
