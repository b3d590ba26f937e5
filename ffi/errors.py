"""The exceptions that the engine's status codes become."""


class StorageError(Exception):
    """The store cannot do what was asked: it is closed or read-only, or its device failed."""


class CorruptionError(StorageError):
    """Stored data is damaged or missing. The message names the file."""
