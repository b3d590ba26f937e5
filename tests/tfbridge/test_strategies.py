"""Two logical devices stand in for two GPUs."""

import pytest
import tensorflow as tf
from support.keras_models import (
    KERAS_3,
    around,
    assert_same_weights,
    batched,
    covering_batches,
    hashed_data,
    hashed_model,
    keras,
    our_layer,
    state_of,
    table_of,
)

from embervault.storage import Store
from embervault.tfbridge import CrashRecovery, Recovery, prefetch_rows, wrap_optimizer

# This works only before TensorFlow starts, which is why it happens as the tests are collected.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


# Keras 3 clips each replica's gradient by itself, so even a stock model differs there.
@pytest.mark.parametrize("options", [{}, *([] if KERAS_3 else [{"global_clipnorm": 0.1}])])
def test_mirrored_fit_matches_one_device(strategy, options):
    models = []
    for scope in strategy.scope(), tf.distribute.get_strategy().scope():
        with scope:
            models.append(around(our_layer()))
            models[-1].compile(wrap_optimizer(keras.optimizers.Adagrad(0.05, **options)), "mse")
        data = batched(covering_batches(20)).apply(prefetch_rows(models[-1]))
        models[-1].fit(data, verbose=0)
    assert_same_weights(*models)
    assert table_of(models[0]).pushes == 20


def test_a_mirrored_loop_takes_an_empty_share_and_resumes(strategy, tmp_path):
    data = strategy.experimental_distribute_dataset(batched(hashed_data(17)))

    def train(path, stop):
        with Store(path) as store, strategy.scope():
            model = hashed_model(store)

            def step(ids, labels):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum((model(ids) - labels) ** 2)
                grads = tape.gradient(loss, model.trainable_variables)
                model.optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))

            run = tf.function(lambda batch: strategy.run(step, batch), reduce_retracing=True)
            with Recovery(model) as recovery:
                for batch in recovery.batches(data):
                    run(batch)
                    if recovery.steps + 1 == stop:
                        break
            return state_of(model), store.step

    train(tmp_path / "resumed", stop=1)
    resumed = train(tmp_path / "resumed", stop=None)
    assert resumed == train(tmp_path / "whole", stop=None)
    assert resumed[1] == 3


def test_a_mirrored_fit_resumes_and_saves(strategy, tmp_path):
    def train(path, epochs):
        with Store(path) as store:
            with strategy.scope():
                model = hashed_model(store)
            model.fit(batched(hashed_data()), epochs=epochs, verbose=0, callbacks=[CrashRecovery()])
            model.save(tmp_path / "model.keras")
            return state_of(model)

    train(tmp_path / "resumed", 1)
    assert train(tmp_path / "resumed", 2) == train(tmp_path / "whole", 2)
    assert state_of(keras.models.load_model(tmp_path / "model.keras")) == train(
        tmp_path / "whole", 2
    )


def test_only_the_ops_leave_the_models_device():
    with tf.device("CPU:1"):
        model = hashed_model()

    @tf.function
    def step(batch):
        with tf.device("CPU:1"):
            model.train_step(batch)

    operations = step.get_concrete_function(
        next(iter(batched(hashed_data())))
    ).graph.get_operations()
    devices = {op.type: op.device.rpartition("device:")[2] for op in operations}
    assert (devices["EmberVaultPull"], devices["EmberVaultPush"]) == ("CPU:0", "CPU:0")
    assert devices["MatMul"] == "CPU:1"
