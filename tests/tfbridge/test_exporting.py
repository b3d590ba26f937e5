"""Exports predict as the model does, in a process that cannot import this package."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.keras_models import (
    DIM,
    EDGE_IDS,
    ROWS,
    batched,
    hashed_data,
    hashed_model,
    keras,
    our_layer,
)

from embervault import storage
from embervault.tfbridge import Embedding, HashText, export, wrap_optimizer

SERVE = """
import sys
sys.modules["embervault"] = None
import numpy as np, tensorflow as tf
for folder in sys.argv[1:]:
    serve = tf.saved_model.load(folder).signatures["serving_default"]
    inputs = {name: tf.constant(value) for name, value in np.load(folder + ".npz").items()}
    (output,) = serve(**inputs).values()
    np.save(folder + ".npy", output)
"""


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.bags = Embedding(None, DIM, "normal", combiner="sqrtn", mask_zero=True)
        self.drop, self.head = keras.layers.Dropout(0.5), keras.layers.Dense(1)

    def call(self, ids):
        return self.head(self.drop(self.bags(ids)))


def text_model():
    words, kinds = (keras.Input((1,), dtype="string", name=name) for name in ("words", "kinds"))
    known = our_layer()(keras.layers.StringLookup(vocabulary=["x", "y"])(kinds))
    rows = keras.layers.Add()([Embedding(None, DIM)(HashText("words")(words)), known])
    return keras.Model({"words": words, "kinds": kinds}, keras.layers.Dense(1)(rows))


def test_exports_predict_the_same_without_this_package(tmp_path):
    ids = np.concatenate([hashed_data()[0], hashed_data(seed=9)[0]])
    text = {"words": np.array([[b"seen"], [b"new"]]), "kinds": np.array([[b"y"], [b"?"]])}
    functional, subclassed, textual = hashed_model(), Subclassed(), text_model()
    for model in functional, subclassed, textual:
        model.compile(wrap_optimizer(keras.optimizers.SGD(0.1)), "mse")
    functional.fit(batched(hashed_data()), verbose=0)
    subclassed.fit(batched(hashed_data()), verbose=0)
    textual.fit(batched(({name: v[:1] for name, v in text.items()}, [[[1.0]]])), verbose=0)

    signature = [tf.TensorSpec([None, None], tf.int64, "ids")]
    cases = [(functional, {"ids": ids}, None), (subclassed, {"ids": ids}, signature)]
    expected = {}
    for number, (model, inputs, signature) in enumerate([*cases, (textual, text, None)]):
        folder = str(tmp_path / str(number))
        export(model, folder, input_signature=signature)
        np.savez(folder, **inputs)
        tensors = {name: tf.constant(value) for name, value in inputs.items()}
        expected[folder] = model(tensors.get("ids", tensors))
    subprocess.run([sys.executable, "-c", SERVE, *expected], check=True)
    for folder, predictions in expected.items():
        np.testing.assert_allclose(np.load(f"{folder}.npy"), predictions, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_seen_and_unseen_rows_keep_their_bits(tmp_path, dtype):
    options = {"dtype": dtype} if dtype == "float64" else {"table_dtype": dtype}
    layer = Embedding(None, 5, storage.RandomNormal(0.1, 2), **options)
    stored = np.concatenate([EDGE_IDS[:3], np.arange(1, 100_000) << 32])
    layer.table.assign(stored, np.random.default_rng(0).normal(size=(len(stored), 5)))
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    export(model, tmp_path / "model")
    # The export reserves keys by drawing from this generator.
    reserved = np.random.default_rng(0).integers(2**63, size=16)
    ids = np.concatenate([stored, EDGE_IDS, reserved, np.arange(50_000)])
    loaded = tf.saved_model.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.serve(ids), layer.table.pull(ids))


def test_an_export_keeps_the_vocabulary_and_replaces_only_an_export(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), Embedding(ROWS, DIM)])
    export(model, tmp_path / "model")
    model.layers[0].table.assign([3], np.ones((1, DIM)))
    export(model, tmp_path / "model")
    loaded = tf.saved_model.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.serve([3, 4]), model(np.array([3, 4])))
    with pytest.raises(tf.errors.InvalidArgumentError, match="from 0 to 11"):
        loaded.serve([ROWS])
    with pytest.raises(FileExistsError):
        export(model, tmp_path)
    with pytest.raises(ValueError, match="input_signature"):
        export(Subclassed(), tmp_path / "other")


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_a_functional_model_of_bags_trains_and_exports(tmp_path, kind):
    bags = tf.ragged.constant([[1, 2], [], [-5]], tf.int64)
    bags = bags.to_sparse() if kind == "sparse" else bags
    inputs = keras.Input((None,), dtype="int64", **{kind: True})
    layer = Embedding(None, DIM, combiner="mean")
    model = keras.Model(inputs, layer(inputs))
    model.compile(wrap_optimizer("sgd"), "mse")
    model.fit(tf.data.Dataset.from_tensors((bags, tf.ones((3, DIM)))), verbose=0)
    export(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert len(layer.table) == 3
    np.testing.assert_allclose(loaded.serve(bags), model(bags), atol=1e-7)
