"""Training, against stock Keras."""

import numpy as np
import pytest
import tensorflow as tf
from support.keras_models import (
    DIM,
    KERAS_3,
    MATRIX,
    ROWS,
    around,
    assert_same_weights,
    batched,
    covering_batches,
    hashed_data,
    hashed_model,
    keras,
    our_layer,
    state_of,
    stock_layer,
    table_of,
)

from embervault import storage
from embervault.tfbridge import Embedding, prefetch_rows, wrap_optimizer

OPTIMIZERS = keras.optimizers
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"initial_accumulator_value": 0.2}),
    ("Adadelta", {"learning_rate": 1.0}),
    ("Adam", {"amsgrad": True, "beta_1": 0.8}),
    ("AdamW", {"weight_decay": 0.1}),
    ("Adamax", {}),
    ("Nadam", {}),
    ("RMSprop", {"learning_rate": 0.002, "centered": True, "momentum": 0.5}),
    ("Ftrl", {"l1_regularization_strength": 0.001}),
    ("SGD", {"weight_decay": 0.1, "clipvalue": 0.02}),
    ("SGD", {"clipnorm": 0.1}),
    ("SGD", {"global_clipnorm": 0.3}),
    ("SGD", {"learning_rate": OPTIMIZERS.schedules.ExponentialDecay(0.05, 10, 0.7)}),
]
if KERAS_3:
    CASES += [
        ("Adam", {"gradient_accumulation_steps": 3}),
        ("SGD", {"gradient_accumulation_steps": 3, "global_clipnorm": 0.2, "loss_scale_factor": 8}),
    ]
else:
    CASES += [("legacy.Adagrad", {"decay": 0.1}), ("legacy.Adam", {"global_clipnorm": 0.3})]


class DenseGradient(keras.layers.Layer):
    """The oracle: a stock variable that gets the summed, dense gradient."""

    def build(self, _):
        initializer = keras.initializers.Constant(MATRIX)
        self.matrix = self.add_weight(name="embeddings", shape=(ROWS, DIM), initializer=initializer)

    def call(self, ids):
        return tf.einsum(
            "bfr,rd->bfd", tf.one_hot(ids, ROWS, dtype=self.compute_dtype), self.matrix
        )


class Losses(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.values = []

    def on_train_batch_end(self, batch, logs=None):
        self.values.append(logs["loss"])


def make(name, options):
    module = OPTIMIZERS.legacy if name.startswith("legacy.") else OPTIMIZERS
    return getattr(module, name.removeprefix("legacy."))(**{"learning_rate": 0.01} | options)


def fit(model, optimizer, steps=100, epochs=1, callbacks=(), **compiling):
    model.compile(optimizer, "mse", **compiling)
    losses, data = Losses(), batched(covering_batches(steps))
    model.fit(data, epochs=epochs, verbose=0, shuffle=False, callbacks=[losses, *callbacks])
    return losses.values


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_hundred_steps_match_the_dense_update(name, options):
    ours, stock = around(our_layer()), around(DenseGradient(name="items"))
    # In a graph, tf-keras's Nadam advances its momentum product once for each variable.
    eager = name == "Nadam" and not KERAS_3
    losses = fit(ours, wrap_optimizer(make(name, options)), run_eagerly=eager)
    expected = fit(stock, make(name, options), run_eagerly=eager)
    np.testing.assert_allclose(losses, expected, atol=1e-5)
    assert_same_weights(ours, stock)


def test_a_hundred_steps_match_the_stock_layer_with_its_regularizer():
    penalty = {"embeddings_regularizer": keras.regularizers.L2(0.01)}
    ours, stock = around(our_layer(**penalty)), around(stock_layer(**penalty))
    losses = fit(ours, wrap_optimizer("sgd"), steps_per_execution=4)
    np.testing.assert_allclose(losses, fit(stock, "sgd", steps_per_execution=4), atol=1e-5)
    assert_same_weights(ours, stock)


def test_reduce_lr_on_plateau_and_exclusion_from_decay_reach_the_table():
    models = around(our_layer()), around(stock_layer())
    for model, wrap in zip(models, (wrap_optimizer, lambda same: same), strict=True):
        optimizer = OPTIMIZERS.SGD(0.05, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["embeddings"])
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9)
        fit(model, wrap(optimizer), steps=4, epochs=4, callbacks=[plateau])
        assert float(np.array(optimizer.learning_rate)) < 0.01
    assert_same_weights(*models)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_matches_and_skips_overflowing_steps(policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        ours, stock = around(our_layer()), around(DenseGradient(name="items"))
        fit(ours, wrap_optimizer(OPTIMIZERS.SGD(0.05)), steps=20)
        fit(stock, OPTIMIZERS.SGD(0.05), steps=20)
        assert_same_weights(ours, stock, 5e-3)
        if policy == "mixed_float16":
            before = state_of(ours)
            ours.fit(batched((covering_batches(1)[0], np.full((8, 1), 6e4, "f"))), verbose=0)
            assert state_of(ours) == before
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize("compile_step", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_layer_called_twice_gets_one_update_from_the_sum(compile_step, tmp_path):
    with storage.Store(tmp_path) as store:
        layer = Embedding(None, 1, "zeros", store=store)
        optimizer = wrap_optimizer(OPTIMIZERS.Adagrad(1.0, initial_accumulator_value=7.0))

        @compile_step
        def step():
            with tf.GradientTape(persistent=True) as tape:
                loss = tf.reduce_sum(layer(tf.constant([-1, 5])) + 2 * layer(tf.constant([-1, 6])))
            tape.gradient(loss, layer.trainable_weights)  # never applied, so it changes nothing
            grads = tape.gradient(loss, layer.trainable_weights)
            optimizer.apply_gradients(zip(grads, layer.trainable_weights, strict=True))
            return layer(tf.constant([-1, 5, 6]))

        np.testing.assert_allclose(step()[:, 0], [-3 / 4, -1 / 8**0.5, -2 / 11**0.5], atol=1e-6)
        assert (store.step, layer.table.pushes, int(np.array(optimizer.iterations))) == (1, 1, 1)


def test_tables_can_have_their_own_optimizer():
    model = around(our_layer())
    sparse = storage.RowwiseAdagrad(0.5)
    fit(model, wrap_optimizer(OPTIMIZERS.Lion(0.0), sparse=sparse), steps=1)
    assert table_of(model).spec.optimizer == sparse
    assert np.abs(model.get_layer("items").get_weights()[0] - MATRIX).max() > 0.1


def test_float64_tables_train():
    ours = around(our_layer(dtype="float64"))
    stock = around(stock_layer(dtype="float64"))
    fit(ours, wrap_optimizer("sgd"), steps=5)
    fit(stock, "sgd", steps=5)
    assert table_of(ours).spec.dtype == "float64"
    assert_same_weights(ours, stock)


def test_prefetching_through_a_small_cache_changes_no_result(tmp_path, monkeypatch):
    data, announced = batched(hashed_data()), []
    plain = hashed_model(name="items")
    plain.fit(data, epochs=2, verbose=0)
    with storage.Store(tmp_path, cache_bytes=1024) as store:
        model = hashed_model(store, name="items")
        prefetch = storage.Table.prefetch

        def spy(table, ids):
            announced.append(np.array(ids))
            prefetch(table, ids)

        monkeypatch.setattr(storage.Table, "prefetch", spy)
        model.fit(data.apply(prefetch_rows(model)), epochs=2, verbose=0)
        assert state_of(model) == state_of(plain)
    np.testing.assert_array_equal(np.concatenate(announced[:8]), hashed_data()[0].ravel())


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adam", *([] if KERAS_3 else ["legacy.Adagrad"])])
def test_a_plain_optimizer_is_refused(name, eager):
    with pytest.raises((ValueError, RuntimeError), match="wrap_optimizer"):
        fit(around(our_layer()), make(name, {}), steps=1, run_eagerly=eager)


def test_unsupported_optimizers_and_options_are_refused():
    class Adam(OPTIMIZERS.Adam):
        pass

    for optimizer in OPTIMIZERS.Lion(), Adam():
        with pytest.raises(ValueError, match="sparse="):
            wrap_optimizer(optimizer)
    with pytest.raises(ValueError, match="use_ema"):
        wrap_optimizer(OPTIMIZERS.Adam(use_ema=True))
    with pytest.raises(TypeError, match="Keras optimizer"):
        wrap_optimizer(storage.Adam())


def looped(layer, ids):
    def body(count, total):
        return count + 1, total + tf.reduce_sum(layer(ids))

    return tf.while_loop(lambda count, _: count < tf.size(ids), body, (0, 0.0))[1]


def penalized(layer, ids):
    return tf.reduce_sum(layer(ids)) + tf.nn.l2_loss(layer.trainable_weights[0])


def recomputed(layer, ids):
    return tf.recompute_grad(lambda scale: scale * tf.reduce_sum(layer(ids)))(tf.constant(2.0))


def branched(layer, ids):
    return tf.cond(tf.size(ids) > 0, lambda: 2 * tf.reduce_sum(layer(ids)), lambda: 0.0)


def nested(layer, ids):
    return 2 * tf.reduce_sum(tf.function(layer)(ids))


@pytest.mark.parametrize("compile_step", [lambda step: step, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("loss_of", [looped, penalized, recomputed, branched, nested])
def test_a_gradient_arrives_whole_or_is_refused(loss_of, compile_step):
    layer, optimizer = Embedding(None, 1, "zeros"), wrap_optimizer(OPTIMIZERS.SGD(1.0))
    layer.build()

    @compile_step
    def step(ids):
        with tf.GradientTape() as tape:
            loss = loss_of(layer, ids)
        grads = tape.gradient(loss, layer.trainable_weights)
        optimizer.apply_gradients(zip(grads, layer.trainable_weights, strict=True))

    try:
        step(tf.constant([-3, 4], tf.int64))
    except ValueError as error:
        assert "made dense" in str(error)
        assert loss_of not in (branched, nested)
        assert len(layer.table) == 0
    else:
        expected = -1 if loss_of is penalized else -2
        assert layer.table.pull([-3, 4]).ravel().tolist() == [expected, expected]


def test_a_nan_gradient_changes_nothing():
    model, (ids, labels) = hashed_model(), hashed_data(8)
    model.fit(ids, labels, verbose=0)
    before = state_of(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
        model.fit(ids, labels * np.nan, verbose=0)
    assert state_of(model) == before


def test_two_optimizers_cannot_take_turns_on_one_table():
    layer = our_layer()
    first, second = around(layer), around(layer)
    fit(first, wrap_optimizer("adam"), steps=1)
    fit(second, wrap_optimizer("adagrad"), steps=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="one kind of optimizer"):
        first.fit(batched(covering_batches(1)), verbose=0)


@pytest.mark.filterwarnings("ignore:Model doesn't support `jit_compile=True`")
def test_keras_knows_that_xla_cannot_compile_the_layer():
    ours, stock = around(our_layer()), around(stock_layer())
    fit(ours, wrap_optimizer("sgd"), steps=2, jit_compile=True if KERAS_3 else None)
    fit(stock, "sgd", steps=2)
    assert_same_weights(ours, stock)
