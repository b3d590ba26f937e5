"""A SavedModel of stock ops, which loads where EmberVault is not installed."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from embervault.storage.protocol import TableLike
from embervault.tfbridge.checkpointing import ShardWriter
from embervault.tfbridge.compat import KERAS_3, layers_of
from embervault.tfbridge.embedding import bindings_of
from embervault.tfbridge.frozen import FrozenTable
from embervault.tfbridge.tables import replacing_lookups


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    remote: bool = False,
    model_id: str | None = None,
    lookup: Callable[[TableLike], Any] = FrozenTable,
) -> None:
    """Write `model` for inference, with the endpoint `serve` and the signature `serving_default`.

    An earlier export at `path` is replaced only once the new one is whole.

    Args:
        input_signature: A list with the `tf.TensorSpec`s of each argument of the model. A
            Functional or Sequential model knows its own.
        remote: Leave the rows out: the model then reads them from serving replicas.
        model_id: With `remote`, the model's name on those replicas.
        lookup: Makes a table's stand-in: a `tf.Module` from flat int64 ids to rows.
    """
    if remote:
        from embervault.tfbridge.remote import export_remote

        export_remote(model, path, input_signature=input_signature, model_id=model_id)
        return
    if model_id is not None:
        raise ValueError("model_id names a model on serving replicas: pass remote=True with it")
    target = Path(path)
    if target.exists() and not (target / "saved_model.pb").exists() and any(target.iterdir()):
        raise FileExistsError(f"{target} holds something other than a SavedModel")
    signature = _signature(model) if input_signature is None else input_signature
    tables = [binding.table for binding in bindings_of(model)]
    stand_ins = {id(table): lookup(table) for table in tables}

    @tf.function(input_signature=signature)
    def serve(*inputs: Any) -> Any:
        with replacing_lookups(lambda table, ids: stand_ins[id(table)](ids)):
            return model(*inputs, training=False)

    root = tf.Module()
    root.serve, root.tables = serve, list(stand_ins.values())
    of_tables = {id(variable) for table in root.tables for variable in table.variables}
    root.dense = [v for v in serve.get_concrete_function().variables if id(v) not in of_tables]
    root.vocabularies = _vocabularies(model)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        staged = Path(scratch, "new")
        _save(root, staged)
        if target.exists():
            target.rename(Path(scratch, "old"))
        staged.rename(target)


def _signature(model: Any) -> list[Any]:
    inputs = getattr(getattr(model, "_functional", None) or model, "inputs", None)
    if not inputs:
        raise ValueError(
            "a subclassed model does not know its inputs: pass, for example, "
            "input_signature=[tf.TensorSpec([None, 26], tf.int64)]"
        )
    return [tf.nest.map_structure(_spec_of, (getattr(model, "_functional", None) or model).input)]


def _spec_of(tensor: Any) -> Any:
    name = tensor.name if KERAS_3 else tensor._keras_history.layer.name
    kind = type(tensor).__name__
    if getattr(tensor, "ragged", False) or kind == "RaggedKerasTensor":
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype)
    if getattr(tensor, "sparse", False) or kind == "SparseKerasTensor":
        return tf.SparseTensorSpec(tensor.shape, tensor.dtype)
    return tf.TensorSpec(tensor.shape, tensor.dtype, name)


def _vocabularies(model: Any) -> list[Any]:
    """The resources of layers such as `StringLookup`, which a SavedModel must own."""
    values = (value for layer in layers_of(model) for value in vars(layer).values())
    return [v for v in values if isinstance(v, tf.saved_model.experimental.TrackableResource)]


def _save(root: Any, folder: Path) -> None:
    """Rows go to disk first, a slice at a time, and then take the place of the empty variables."""
    final, draft = folder.with_name("variables"), folder / "variables"
    writer = ShardWriter(str(final / "variables"))
    streamed = set()
    for number, table in enumerate(root.tables):
        if isinstance(table, FrozenTable) and table.count:
            key = f"tables/{number}/rows/.ATTRIBUTES/VARIABLE_VALUE"
            _write_rows(writer, key, table)
            streamed.add(key)
    tf.saved_model.save(root, str(folder), {"serving_default": root.serve.get_concrete_function()})
    reader = tf.train.load_checkpoint(str(draft / "variables"))
    keys = set(reader.get_variable_to_shape_map())
    if not streamed <= keys:
        raise RuntimeError(f"TensorFlow {tf.__version__} names saved variables in an unknown way")
    for key in sorted(keys - streamed):
        writer.write(key, reader.get_tensor(key))
    writer.finish()
    shutil.rmtree(draft)
    final.rename(draft)


def _write_rows(writer: ShardWriter, key: str, table: FrozenTable) -> None:
    start = 0
    for rows in table.stream_rows():
        if len(rows):
            writer.write(key, rows, f"{table.count} {rows.shape[1]} {start},{len(rows)}:-")
        start += len(rows)
