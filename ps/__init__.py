"""Parameter servers: one store's interface, over many shards. Only `connect` imports gRPC."""

from embervault.ps.client import connect
from embervault.ps.errors import ClusterError, RolledBackError, UnreachableError
from embervault.ps.store import ClusterStore

__all__ = ["ClusterError", "ClusterStore", "RolledBackError", "UnreachableError", "connect"]
