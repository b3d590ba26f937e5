"""`convert_model`."""

import numpy as np
import pytest
from support.keras_models import (
    FIELDS,
    ROWS,
    around,
    assert_same_weights,
    batched,
    covering_batches,
    keras,
    state_of,
    stock_layer,
)

from embervault.storage import Store
from embervault.tfbridge import CrashRecovery, Embedding, convert_model, wrap_optimizer

layers = keras.layers
IDS, LABELS = covering_batches(4)


def nested_model():
    shared = layers.Embedding(2000, 4, mask_zero=True, name="shared")
    frozen = layers.Embedding(3000, 4, trainable=False, name="shared")
    pool = layers.GlobalAveragePooling1D
    inner = keras.Sequential([keras.Input((FIELDS,), dtype="int64"), frozen, pool()], name="inner")
    inputs = {name: keras.Input((FIELDS,), dtype="int32", name=name) for name in "ab"}
    small = pool()(layers.Embedding(ROWS, 4, name="small")(inputs["a"]))
    parts = [small, inner(inputs["b"]), *(pool()(shared(ids)) for ids in inputs.values())]
    scale = layers.Normalization()
    scale.adapt(np.random.default_rng(0).normal(1, 2, (9, 16)))
    hidden = layers.BatchNormalization()(scale(layers.Concatenate()(parts)))
    return keras.Model(inputs, layers.Dense(1)(hidden))


def test_nested_shared_small_and_frozen_layers(tmp_path):
    stock, data = nested_model(), {"a": IDS, "b": IDS[::-1].copy()}
    stock.compile("sgd", "mse")
    stock.fit(data, LABELS, verbose=0)
    before = stock.predict(data, verbose=0)
    with Store(tmp_path) as store:
        ours = convert_model(stock, store)
        assert sorted(len(table) for table in store.tables.values()) == [2000, 3000]
        assert type(ours.get_layer("small")) is layers.Embedding
        np.testing.assert_array_equal(ours.predict(data, verbose=0), before)

        ours.compile(wrap_optimizer("sgd"), "mse")
        ours.fit(data, LABELS, verbose=0, shuffle=False)
        np.testing.assert_array_equal(stock.predict(data, verbose=0), before)
        stock.fit(data, LABELS, verbose=0, shuffle=False)
        np.testing.assert_allclose(ours(data), stock(data), atol=1e-5)
        assert sorted(table.pushes for table in store.tables.values()) == [0, 1]


def test_a_converted_model_trains_as_the_stock_one():
    stock = around(stock_layer(embeddings_regularizer="l2"))
    ours = convert_model(stock, min_rows=ROWS)
    assert isinstance(ours.get_layer("items"), Embedding)
    for model, optimizer in (ours, wrap_optimizer("sgd")), (stock, "sgd"):
        model.compile(optimizer, "mse")
        model.fit(batched(covering_batches(100)), verbose=0)
    assert_same_weights(ours, stock)


def test_a_sequential_that_was_never_built():
    ours = convert_model(keras.Sequential([layers.Embedding(5000, 4, "ones"), layers.Flatten()]))
    assert isinstance(ours.layers[0], Embedding)
    np.testing.assert_array_equal(ours(IDS), np.ones((len(IDS), 4 * FIELDS)))


def test_a_script_can_convert_and_then_resume(tmp_path):
    def script(path, epochs):
        keras.utils.set_random_seed(0)
        with Store(path) as store:
            model = convert_model(around(layers.Embedding(1000, 4)), store)
            model.compile(wrap_optimizer("adam"), "mse")
            model.fit(batched((IDS, LABELS)), epochs=epochs, verbose=0, callbacks=[CrashRecovery()])
            return state_of(model)

    script(tmp_path / "resumed", 1)
    assert script(tmp_path / "resumed", 2) == script(tmp_path / "whole", 2)


def test_what_cannot_be_converted_is_reported():
    class Subclassed(keras.Model):
        pass

    class Holder(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = layers.Embedding(5000, 4, name="hidden_inside")

        def call(self, ids):
            return self.inner(ids)

    with pytest.raises(TypeError, match="subclassed"):
        convert_model(Subclassed())
    with pytest.warns(UserWarning, match="hidden_inside"):
        convert_model(around(Holder()))
    with pytest.raises(ValueError, match="embeddings_constraint"):
        convert_model(around(layers.Embedding(5000, 4, embeddings_constraint="unit_norm")))
