"""What can go wrong in a cluster, beyond what can in one store."""

from embervault.storage.errors import StorageError


class ClusterError(StorageError):
    """The shards or workers do not fit together, or one of them is missing."""


class UnreachableError(ClusterError):
    """A server gave no answer."""


class RolledBackError(ClusterError):
    """A server or worker was lost, and with it all that followed the newest cluster checkpoint.

    Every call raises this until `recover()`, after which `step` and `attachments` say where
    to go on from.
    """
