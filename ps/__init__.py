"""Parameter servers: one store's interface, over many shards."""

from embervault.ps.errors import ClusterError, RolledBackError, UnreachableError

__all__ = ["ClusterError", "RolledBackError", "UnreachableError"]
