"""How native code, such as the TensorFlow ops, reaches any table."""

from typing import Any

from embervault.ffi.calls import Batch, Update
from embervault.ffi.ports import CallbackPort, Port
from embervault.storage.protocol import Rows, TableLike
from embervault.storage.table import Table

__all__ = ["Port", "port_of"]


def _bags(batch: Batch) -> dict[str, Any]:
    return {"combiner": batch.combiner, "weights": batch.weights, "padding_id": batch.padding_id}


def port_of(table: TableLike) -> Port:
    """Straight into the engine for an embedded table, and through Python for any other."""
    if isinstance(table, Table):
        return table.port

    def pull(batch: Batch) -> Rows:
        if batch.offsets is None:
            return table.pull(batch.ids)
        return table.pull_pooled(batch.ids, batch.offsets, **_bags(batch))

    def push(batch: Batch, update: Update) -> None:
        grads, rate, shows, clicks, _ = update
        if batch.offsets is None:
            table.push(batch.ids, grads, rate, shows=shows, clicks=clicks)
        else:
            rest = {"learning_rate": rate, "shows": shows, "clicks": clicks, **_bags(batch)}
            table.push_pooled(batch.ids, batch.offsets, grads, **rest)

    return CallbackPort(table.dim, table.spec.compute_dtype, pull, push)
