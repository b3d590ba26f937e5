"""The layer's forward pass, its inputs, and what it refuses."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from support.keras_models import (
    DIM,
    EDGE_IDS,
    MATRIX,
    ROWS,
    around,
    hashed_data,
    hashed_model,
    keras,
    our_layer,
    records_of,
    stock_layer,
    table_of,
)

from embervault.storage import Store, hash_text
from embervault.tfbridge import Embedding, HashText, hash_strings, use_store, wrap_optimizer

BAGS = [[], [], [1], [], [2, 2, 0, 5], [0]]


def pooled(bags, combiner, skip_zero=False):
    bags = [[id_ for id_ in bag if id_ or not skip_zero] for bag in bags]
    power = {"sum": 0, "mean": 1, "sqrtn": 0.5}[combiner]
    return np.array([MATRIX[bag].sum(axis=0) / max(len(bag), 1) ** power for bag in bags])


@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 3), (2, 3, 2)])
def test_a_lookup_has_the_shape_of_its_ids(shape):
    ids = np.random.default_rng(0).integers(ROWS, size=shape)
    np.testing.assert_array_equal(our_layer()(tf.constant(ids)), MATRIX[ids])


def test_any_int64_is_an_id_and_evaluation_stores_nothing(tmp_path):
    with Store(tmp_path) as store:
        layer = Embedding(None, DIM, store=store, name="items")
        rows = tf.function(layer)(tf.constant(EDGE_IDS)).numpy()
        np.testing.assert_array_equal(rows, store.table("items").pull(EDGE_IDS))
        np.testing.assert_array_equal(rows, layer(tf.constant(EDGE_IDS.view(np.uint64))))
        assert len(np.unique(rows, axis=0)) == len(EDGE_IDS)
        assert len(layer.table) == 0


def test_the_mask_reaches_the_next_layer():
    ids = np.array([[1, 0, 0], [2, 3, 0]])
    layers = [our_layer(mask_zero=True), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((3,), dtype="int64"), *layers])
    np.testing.assert_allclose(model(ids), pooled([[1], [2, 3]], "mean"), atol=1e-6)


def test_ragged_and_sparse_ids_without_a_combiner():
    ragged = tf.ragged.constant(BAGS, tf.int64)
    assert our_layer()(ragged).to_list() == [MATRIX[bag].tolist() for bag in BAGS]
    np.testing.assert_array_equal(our_layer()(ragged.to_sparse()), MATRIX[ragged.to_tensor()])


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("mask_zero", [False, True])
def test_a_combiner_pools_and_trains_every_kind_of_input(combiner, mask_zero):
    ragged = tf.ragged.constant(BAGS, tf.int64)
    inputs = [(ragged, BAGS), (ragged.to_sparse(), BAGS), (ragged[None], BAGS)]
    for ids, bags in [*inputs, (ragged.to_tensor(), ragged.to_tensor().numpy().tolist())]:
        layer = our_layer(combiner=combiner, mask_zero=mask_zero)
        with tf.GradientTape() as tape:
            rows = layer(ids)
            rows = rows.flat_values if isinstance(rows, tf.RaggedTensor) else rows
            loss = tf.reduce_sum(rows**2) / 2
        expected = pooled(bags, combiner, mask_zero)
        np.testing.assert_allclose(rows, expected, atol=1e-6)

        (gradient,) = tape.gradient(loss, layer.trainable_weights)
        shares = np.zeros((ROWS, len(bags)))
        for number, bag in enumerate(bags):
            kept = [id_ for id_ in bag if id_ or not mask_zero]
            size = max(len(kept), 1) ** {"sum": 0, "mean": 1, "sqrtn": 0.5}[combiner]
            np.add.at(shares[:, number], kept, 1 / size)
        np.testing.assert_allclose(
            tf.math.unsorted_segment_sum(gradient.values, gradient.indices, ROWS),
            shares @ expected,
            atol=1e-5,
        )
        optimizer = wrap_optimizer(keras.optimizers.SGD(1.0))
        optimizer.apply_gradients([(gradient, layer.trainable_weights[0])])
        np.testing.assert_allclose(layer.get_weights()[0], MATRIX - shares @ expected, atol=1e-5)


def test_fit_takes_ragged_and_sparse_bags():
    labels = np.arange(len(BAGS), dtype=np.float32)[:, None]
    ragged = tf.ragged.constant(BAGS, tf.int64)

    class Bagged(keras.Model):
        def __init__(self):
            super().__init__()
            self.bags = our_layer(combiner="mean")

        def call(self, ids):
            return tf.reduce_sum(self.bags(ids), axis=1, keepdims=True)

    trained = []
    for ids in ragged, ragged.to_sparse():
        model = Bagged()
        model.compile(wrap_optimizer("sgd"), "mse")
        model.fit(tf.data.Dataset.from_tensors((ids, labels)), verbose=0)
        trained.append(model.bags.get_weights()[0])
    np.testing.assert_array_equal(*trained)
    assert np.flatnonzero((trained[0] != MATRIX).any(axis=1)).tolist() == [0, 1, 2, 5]


def test_a_frozen_layer_keeps_its_rows_and_needs_no_wrapper(tmp_path):
    with Store(tmp_path) as store:
        our_layer(store=store)
    with Store(tmp_path, readonly=True) as store:
        model = around(Embedding(ROWS, DIM, store=store, name="items", trainable=False))
        model.compile("sgd", "mse")
        model.fit(np.array([[1, 2, 3]]), np.ones(1), verbose=0)
        np.testing.assert_array_equal(model.get_layer("items").get_weights()[0], MATRIX)
        assert model.get_layer("head").get_weights()[1][0] != 0


def test_models_in_one_process_have_their_own_temporary_tables():
    first, second = hashed_model(name="items"), hashed_model(name="items")
    first.fit(*hashed_data(), verbose=0)
    assert len(table_of(first)) > 0
    assert len(table_of(second)) == 0


def test_a_temporary_table_goes_with_its_layer():
    layer = our_layer()
    store, name = layer.store, layer.table.name
    del layer
    gc.collect()
    our_layer()
    assert name not in store.tables


def test_a_rebuilt_model_finds_its_unnamed_tables(tmp_path):
    with Store(tmp_path) as store:
        model = hashed_model(store)
        model.fit(*hashed_data(), verbose=0)
        trained = records_of(table_of(model))
    with Store(tmp_path) as store, use_store(store):
        assert records_of(table_of(hashed_model())) == trained != {}


def test_initial_weights_do_not_overwrite_trained_rows(tmp_path):
    with Store(tmp_path) as store:
        our_layer(store=store).table.assign([1], np.ones((1, DIM)))
        assert our_layer(store=store).table.pull(1).tolist() == [1] * DIM


def test_a_constant_matrix_is_taken_as_the_weights():
    layer = Embedding(ROWS, DIM, keras.initializers.Constant(MATRIX))
    np.testing.assert_array_equal(layer.get_weights()[0], MATRIX)


@pytest.mark.parametrize(
    "name", ["uniform", "normal", "truncated_normal", "glorot_uniform", "he_normal"]
)
def test_initializers_have_the_stock_distribution(name):
    ours, stock = Embedding(4000, 8, name), keras.layers.Embedding(4000, 8, name)
    ids = tf.range(4000)
    expected = np.quantile(stock(ids), [0.1, 0.3, 0.5, 0.7, 0.9])
    found = np.quantile(ours(ids), [0.1, 0.3, 0.5, 0.7, 0.9])
    np.testing.assert_allclose(found, expected, atol=expected[-1] / 15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embeddings_initializer": "orthogonal"}, "one row at a time"),
        ({"embeddings_initializer": "glorot_uniform"}, "vocabulary_size"),
        ({"embeddings_constraint": "unit_norm"}, "embeddings_constraint"),
        ({"lora_rank": 2}, "lora_rank"),
        ({"combiner": "max"}, "combiner"),
        ({"weights": np.zeros((3, DIM + 1))}, "shape"),
        ({"store": "a/path"}, "open Store"),
    ],
)
def test_unsupported_arguments_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Embedding(None, DIM, **options)


def test_a_table_of_another_width_is_refused(tmp_path):
    with Store(tmp_path) as store:
        store.table("items", DIM + 1)
        with pytest.raises(ValueError, match="has dim 5"):
            Embedding(None, DIM, store=store, name="items")


@pytest.mark.parametrize("dtype", [None, "int32", "float64"])
def test_an_input_that_would_round_ids_is_refused(dtype):
    with pytest.raises(TypeError, match="dtype='int64'"):
        Embedding(None, DIM)(keras.Input((3,), dtype=dtype))


def test_ids_that_went_through_a_float_are_refused():
    layer = Embedding(None, DIM)
    with pytest.raises(TypeError, match="float32"):
        layer(tf.constant([1.0]))
    with pytest.raises(TypeError, match="float32"):
        tf.function(lambda x: layer(tf.cast(tf.cast(x, tf.float32)[1:], tf.int64)))(EDGE_IDS)


def test_a_sequential_without_an_input_is_exact_or_refused():
    layer = Embedding(None, DIM)
    try:
        rows = keras.Sequential([layer]).predict(EDGE_IDS[None], verbose=0)
    except TypeError as error:
        assert "first layer of a Sequential" in str(error)
    else:
        np.testing.assert_array_equal(rows[0], layer.table.pull(EDGE_IDS))


def test_a_default_input_serves_a_vocabulary_that_floats_hold_exactly():
    ids = np.array([[1, 5, 11]])
    ours, stock = (keras.Sequential([keras.Input((3,)), f()]) for f in (our_layer, stock_layer))
    np.testing.assert_array_equal(ours(ids), stock(ids))


def test_engine_errors_arrive_as_tensorflow_errors(tmp_path):
    with Store(tmp_path) as store:
        lookup = tf.function(our_layer(store=store))
        with pytest.raises(tf.errors.InvalidArgumentError, match=str(ROWS)):
            lookup(tf.constant([ROWS]))
    with pytest.raises(tf.errors.FailedPreconditionError, match="closed"):
        lookup(tf.constant([1]))


def test_strings_hash_as_in_the_core():
    words = ["", "a", "12345678", "123456789", "nul\0", "nul", "日本語のテキスト", "x" * 1000]
    np.testing.assert_array_equal(hash_strings(words, "salt"), hash_text(words, "salt"))
    assert hash_strings(tf.constant([], tf.string)).shape == (0,)
    assert hash_strings("") == hash_text([""])[0]
    ragged = hash_strings(tf.ragged.constant([["a", "b"], []]))
    assert ragged.to_list() == [hash_text(["a", "b"]).tolist(), []]

    text = keras.Input((2,), dtype="string")
    model = keras.Model(text, HashText(["city", "os"])(text))
    expected = [hash_text(["x"], "city")[0], hash_text(["x"], "os")[0]]
    assert model(tf.constant([["x", "x"]])).numpy().tolist() == [expected]
