"""Serving published models: replicas, their client, and the control API."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from embervault.ps.serving.client import ServedModel, ServedTable, connect_replicas
    from embervault.ps.serving.controller import Controller
    from embervault.ps.serving.directory import ModelNotFoundError
    from embervault.ps.serving.failover import VersionGoneError
    from embervault.ps.serving.replica import Replica

__all__ = [
    "Controller",
    "ModelNotFoundError",
    "Replica",
    "ServedModel",
    "ServedTable",
    "VersionGoneError",
    "connect_replicas",
]

_HOMES = {
    "Controller": "controller",
    "ModelNotFoundError": "directory",
    "Replica": "replica",
    "VersionGoneError": "failover",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a client does not load the web framework."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from embervault.storage.extras import require

    return getattr(require(f"{__name__}.{_HOMES.get(name, 'client')}", "serving"), name)
