"""Small Keras models and data, for whichever Keras `tf.keras` is."""

import importlib

import numpy as np
import tensorflow as tf

from embervault.tfbridge import Embedding, wrap_optimizer

KERAS_3 = hasattr(tf.keras, "ops")
keras = importlib.import_module("keras" if KERAS_3 else "tf_keras")

ROWS, DIM, FIELDS = 12, 4, 3
MATRIX = np.random.default_rng(0).normal(0, 0.5, (ROWS, DIM)).astype(np.float32)
EDGE_IDS = np.array([0, -1, -2, 2**63 - 1, -(2**63), 2**53 + 1])


def around(embedding, *middle, fields=FIELDS):
    """ids -> embedding -> `middle` -> one number, with the same dense weights every time."""
    ids = keras.Input((fields,), dtype="int64", name="ids")
    hidden = keras.layers.Flatten()(embedding(ids))
    for layer in middle:
        hidden = layer(hidden)
    kernel = np.linspace(-1, 1, hidden.shape[-1], dtype=np.float32)[:, None]
    head = keras.layers.Dense(1, dtype="float32", name="head")
    model = keras.Model(ids, head(hidden))
    head.set_weights([kernel, np.zeros(1, np.float32)])
    return model


def stock_layer(**options):
    layer = keras.layers.Embedding(ROWS, DIM, name="items", **options)
    layer.build((None, FIELDS))
    layer.set_weights([MATRIX])
    return layer


def our_layer(**options):
    return Embedding(ROWS, DIM, weights=[MATRIX], name="items", **options)


def hashed_model(store=None, optimizer="adam", *middle, **options):
    model = around(Embedding(None, DIM, store=store, **options), *middle)
    model.compile(wrap_optimizer(optimizer), "mse")
    return model


def covering_batches(steps, size=8):
    """Each batch holds every id, twice, so lazy and dense updates are the same mathematics."""
    random = np.random.default_rng(1)
    ids = [random.permutation(size * FIELDS) % ROWS for _ in range(steps)]
    ids = np.concatenate(ids).reshape(-1, FIELDS)
    return ids, np.sin(ids.sum(axis=1, keepdims=True)).astype(np.float32)


def hashed_data(count=64, seed=2):
    random = np.random.default_rng(seed)
    pool = np.concatenate([EDGE_IDS, random.integers(-(2**63), 2**63, 40)])
    ids = random.choice(pool, (count, FIELDS))
    return ids, (ids % 5).sum(axis=1, keepdims=True).astype(np.float32) / 6


def batched(data, size=8):
    return tf.data.Dataset.from_tensor_slices(data).batch(size)


def records_of(table):
    """Every row's bytes, optimizer state included, by id."""
    batches = (zip(ids.tolist(), records, strict=True) for ids, records in table.scan_records())
    return {id_: record.tobytes() for batch in batches for id_, record in batch}


def table_of(model):
    return next(layer for layer in model.layers if isinstance(layer, Embedding)).table


def state_of(model):
    """The bits of the table and of the dense weights."""
    dense = [v.numpy().tobytes() for v in model.weights if 0 not in tuple(v.shape)]
    return records_of(table_of(model)), table_of(model).pushes, dense


def assert_same_weights(ours, stock, tolerance=1e-5):
    for name in ("items", "head"):
        pairs = zip(*(m.get_layer(name).get_weights() for m in (ours, stock)), strict=True)
        for found, expected in pairs:
            np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)
    assert np.abs(ours.get_layer("items").get_weights()[0] - MATRIX).max() > 10 * tolerance
