"""What can go wrong, other than a bad argument (`TypeError`, `ValueError`)."""

from embervault.ffi.errors import CorruptionError, StorageError


class StoreLockedError(StorageError):
    """Another writer has the store open."""


class UncommittedStepWarning(UserWarning):
    """A store closed in the middle of a step, so its last checkpoint stands."""


__all__ = ["CorruptionError", "StorageError", "StoreLockedError", "UncommittedStepWarning"]
