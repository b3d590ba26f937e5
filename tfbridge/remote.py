"""A SavedModel that holds the dense graph, and reads its rows from serving replicas.

Each run of the graph first asks which version is current, and every lookup of that run names it.
The ops call back into Python through ports, whose addresses `load_remote` puts in variables.
"""

import json
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tensorflow as tf

from embervault.ffi.ports import CallbackPort
from embervault.storage.pieces.manifest import check_model_id
from embervault.storage.pieces.source import NO_IDS
from embervault.storage.protocol import Ids, Rows, TableLike
from embervault.tfbridge.compat import HOST
from embervault.tfbridge.embedding import bindings_of
from embervault.tfbridge.exporting import export
from embervault.tfbridge.kernels import pull_op
from embervault.tfbridge.steps import host_variable

if TYPE_CHECKING:
    from embervault.ps.serving import ServedModel
    from embervault.ps.serving.directory import Addresses

_UNBOUND = "this model reads its rows from replicas: load it with embervault.tfbridge.load_remote"
_SNAPSHOTS_MAX = 256


def _call_port(port: Any, ids: Any, dim: int, dtype: Any) -> Any:
    with tf.device(HOST):
        address = port.value()
        with tf.control_dependencies([tf.debugging.Assert(address[0] != 0, [_UNBOUND])]):
            return pull_op(port.handle, address, tf.zeros([0, dim], dtype), ids, offsets=[])


class _RemoteVersion(tf.Module):
    """The number of a model's current version, read once in each run."""

    def __init__(self, model_id: str) -> None:
        super().__init__(name="remote_version")
        self.model_id = host_variable(check_model_id(model_id), tf.string)
        self.port = host_variable([0, 0], tf.int64)
        self._traced = SimpleNamespace(graph=None, number=None)  # which TensorFlow does not save

    def __call__(self) -> Any:
        graph = tf.compat.v1.get_default_graph()
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        if self._traced.graph is not graph:
            with graph.as_default():
                number = _call_port(self.port, tf.zeros([1], tf.int64), 1, tf.float64)
                self._traced.graph, self._traced.number = graph, tf.cast(number[0], tf.int64)
        return self._traced.number


class _RemoteTable(tf.Module):
    """Sends the version's number ahead of the ids, and drops the row that comes back for it."""

    def __init__(self, table: TableLike, version: _RemoteVersion) -> None:
        super().__init__(name="remote_table")
        self._dim, self._dtype = table.dim, table.spec.compute_dtype.name
        self.version = version
        self.facts = host_variable(json.dumps([table.name, self._dim, self._dtype]), tf.string)
        self.port = host_variable([0, 0], tf.int64)

    def __call__(self, ids: Any) -> Any:
        asked = tf.concat([self.version(), ids], 0)
        return _call_port(self.port, asked, self._dim, self._dtype)[1:]


def export_remote(
    model: Any,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    model_id: str | None = None,
) -> None:
    """`export(remote=True)`. Each table is bound to `model_id`, or else to its store's id."""
    bindings = bindings_of(model)
    stores = {id(binding.store): binding.store for binding in bindings}
    if model_id is not None and len(stores) > 1:
        raise ValueError("each store is published as a model of its own: leave model_id out")
    versions = {key: _RemoteVersion(model_id or store.id) for key, store in stores.items()}
    by_table = {id(binding.table): versions[id(binding.store)] for binding in bindings}
    export(
        model,
        path,
        input_signature=input_signature,
        lookup=lambda table: _RemoteTable(table, by_table[id(table)]),
    )


class _Snapshots:
    """Answers the graph's calls for one model."""

    def __init__(self, served: "ServedModel") -> None:
        self.served = served
        self._lock = threading.Lock()
        self._by_number: dict[int, ServedModel] = {}

    def current(self, _: Ids) -> Rows:
        snapshot = self.served.snapshot()
        number = snapshot.version.number
        with self._lock:
            self._by_number[number] = snapshot
            if len(self._by_number) > _SNAPSHOTS_MAX:
                del self._by_number[next(old for old in self._by_number if old != number)]
        return np.full((1, 1), number, np.float64)

    def rows(self, name: str, dim: int, ids: Ids) -> Rows:
        rows = self._by_number[int(ids[0])].pull_many({name: ids[1:]})[name]
        if rows.shape[1] != dim:
            raise ValueError(f"table {name!r} is served with dim {rows.shape[1]}, not {dim}")
        return np.concatenate([np.zeros((1, dim), rows.dtype), rows])


def _refuse_push(*_: object) -> None:
    raise ValueError("replicas are read-only")


def _bind(variable: Any, dim: int, dtype: str, pull: Callable[[Ids], Rows]) -> None:
    port = CallbackPort(dim, dtype, lambda batch: pull(batch.ids), _refuse_push)
    variable.handle.port = port  # Graphs capture the handle, and so keep the port alive.
    variable.assign([port.address, dim * np.dtype(dtype).itemsize])


class RemoteModel:
    """A remote export, connected. `serve` and `signatures` are the SavedModel's."""

    def __init__(self, loaded: Any, connections: ExitStack) -> None:
        self.serve, self.signatures = loaded.serve, loaded.signatures
        self._loaded, self._connections = loaded, connections

    def close(self) -> None:
        """Close the connections to the replicas."""
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_remote(path: str | os.PathLike[str], replicas: "Addresses", **options: Any) -> RemoteModel:
    """Load what `export(remote=True)` wrote. `options` are those of `connect_replicas`.

    Raises:
        ModelNotFoundError: The replicas hold no model of the exported id.
    """
    from embervault.ps.serving import connect_replicas

    loaded = tf.saved_model.load(os.fspath(path))
    tables = getattr(loaded, "tables", None)
    if tables is None or not all(hasattr(table, "facts") for table in tables):
        raise ValueError(f"{path} was not exported with remote=True: use tf.saved_model.load")
    models: dict[str, _Snapshots] = {}
    with ExitStack() as connections:
        for table in tables:
            model_id = table.version.model_id.numpy().decode()
            if model_id not in models:
                served = connections.enter_context(connect_replicas(replicas, model_id, **options))
                models[model_id] = _Snapshots(served)
                _bind(table.version.port, 1, "float64", models[model_id].current)
            name, dim, dtype = json.loads(table.facts.numpy())
            pull = partial(models[model_id].rows, name, dim)
            pull(np.array(models[model_id].current(NO_IDS)[0], np.int64))  # Is the table served?
            _bind(table.port, dim, dtype, pull)
        return RemoteModel(loaded, connections.pop_all())
