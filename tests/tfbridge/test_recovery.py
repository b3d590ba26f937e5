"""A resumed run ends with the bits of an undisturbed one."""

import contextlib
import itertools
import warnings

import numpy as np
import pytest
import tensorflow as tf
from support.cluster import connected_store
from support.keras_models import (
    DIM,
    KERAS_3,
    around,
    batched,
    hashed_data,
    hashed_model,
    keras,
    state_of,
)

from embervault.storage import Store, UncommittedStepWarning
from embervault.tfbridge import (
    CrashRecovery,
    Embedding,
    Position,
    Recovery,
    saved_position,
    wrap_optimizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::embervault.storage.UncommittedStepWarning")


class Crash(keras.callbacks.Callback):
    """Fails after a step has trained but before it has ended, so the last checkpoint stands."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def on_train_batch_end(self, batch, logs=None):
        self.calls -= 1
        if self.calls == 0:
            raise KeyboardInterrupt


@contextlib.contextmanager
def crashing():
    with pytest.raises(KeyboardInterrupt):
        yield


def noisy_model(store, optimizer=None, **compiling):
    keras.utils.set_random_seed(3)
    layers = [keras.layers.BatchNormalization(), *([keras.layers.Dropout(0.3)] if KERAS_3 else [])]
    model = around(Embedding(None, DIM, store=store), *layers)
    model.compile(wrap_optimizer(optimizer or "adam"), "mse", metrics=["mae"], **compiling)
    return model


def shuffled():
    return tf.data.Dataset.from_tensor_slices(hashed_data()).shuffle(64, seed=1).batch(8)


def stateful_callbacks():
    return [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=9),
    ]


SETUPS = {
    "reshuffled": lambda: {"x": shuffled(), "callbacks": stateful_callbacks()},
    "arrays": lambda: dict(zip("xy", hashed_data(), strict=True), batch_size=8),
    "endless": lambda: {"x": shuffled().repeat(), "steps_per_epoch": 7},
    "unknown length": lambda: {
        "x": shuffled().filter(lambda *_: True),
        "validation_data": batched(hashed_data(8)),
    },
}


def run(path, setup, crash_after=-1, optimizer=lambda: None, **compiling):
    with Store(path, checkpoint_steps=3) as store:
        model = noisy_model(store, optimizer(), **compiling)
        recovery, arguments = CrashRecovery(), SETUPS[setup]()
        callbacks = [*arguments.pop("callbacks", []), Crash(crash_after), recovery]
        history = model.fit(**arguments, epochs=4, verbose=0, callbacks=callbacks).history
        last = {name: values[-2:] for name, values in history.items()}
        return (state_of(model), store.step, last), recovery.resumed_from_step


@pytest.mark.parametrize("setup", SETUPS)
def test_fit_resumes_in_mid_epoch(tmp_path, setup):
    with crashing():
        run(tmp_path / "resumed", setup, crash_after=20)
    resumed, step = run(tmp_path / "resumed", setup)
    assert step == 18
    assert resumed == run(tmp_path / "whole", setup)[0]


def test_fit_resumes_with_several_steps_a_call_and_half_an_accumulation(tmp_path):
    accumulation = {"gradient_accumulation_steps": 3} if KERAS_3 else {}
    options = {"optimizer": lambda: keras.optimizers.Adam(**accumulation), "steps_per_execution": 2}
    with crashing():
        run(tmp_path / "resumed", "arrays", crash_after=11, **options)
    resumed, step = run(tmp_path / "resumed", "arrays", **options)
    assert step == 20
    assert resumed == run(tmp_path / "whole", "arrays", **options)[0]


def fit(model, data=None, epochs=1, callbacks=(), **options):
    data = batched(hashed_data()) if data is None else data
    callbacks = [*callbacks, CrashRecovery(**options)]
    return model.fit(data, epochs=epochs, verbose=0, callbacks=callbacks).epoch


def test_a_script_of_several_fits_resumes_in_the_right_one(tmp_path):
    def script(path, crash_after=-1):
        with Store(path, checkpoint_steps=2) as store:
            model = hashed_model(store)
            model.set_weights(hashed_model(name="pretrained").get_weights())
            first = fit(model)
            model.compile(wrap_optimizer("adagrad"), "mse")
            fit(model, batched(hashed_data(seed=5)), callbacks=[Crash(crash_after)])
            return first, state_of(model)

    with crashing():
        script(tmp_path / "resumed", crash_after=6)
    assert script(tmp_path / "resumed") == ([], script(tmp_path / "whole")[1])


def test_a_finished_run_goes_on_only_for_more_epochs_or_a_new_name(tmp_path):
    def script(epochs, **options):
        with Store(tmp_path) as store:
            return fit(hashed_model(store), epochs=epochs, **options), store.step

    assert [script(1), script(1), script(2)] == [([0], 8), ([], 8), ([1], 16)]
    assert script(1, run="tuesday") == ([0], 24)


def test_an_interrupted_fit_can_be_retried_in_place_with_positioned_data(tmp_path):
    with Store(tmp_path / "whole") as store:
        whole = hashed_model(store)
        fit(whole)
        expected = state_of(whole)
    with Store(tmp_path / "retried", checkpoint_steps=2, window=0) as store:
        model = hashed_model(store)
        with crashing():
            fit(model, callbacks=[Crash(6)])
        assert saved_position(store) == Position(steps=4, epoch=0, batch=4)
        fit(model, batched(hashed_data()).skip(4), skip=False)
        assert state_of(model) == expected


def test_a_plain_fit_after_an_interrupted_one_still_commits(tmp_path):
    with Store(tmp_path) as store:
        model = hashed_model(store, name="items")
        with crashing():
            fit(model, callbacks=[Crash(2)])
        model.fit(batched(hashed_data()), verbose=0)
    with Store(tmp_path) as store:
        assert store.table("items").pushes == store.step == 10


def test_a_connected_cluster_gives_the_bits_of_an_embedded_store(tmp_path):
    with Store(tmp_path / "embedded") as store:
        model = hashed_model(store, combiner="mean")
        fit(model, epochs=2)
        expected = state_of(model)
    for epochs in 1, 2:
        with connected_store(tmp_path / "cluster", 2) as store:
            model = hashed_model(store, combiner="mean")
            assert fit(model, epochs=epochs) == [epochs - 1]
            if epochs == 2:
                model.save_weights(str(tmp_path / "cluster.weights.h5"))
                model.load_weights(str(tmp_path / "cluster.weights.h5"))
                assert state_of(model) == expected


def test_a_refused_gradient_commits_nothing_of_its_step(tmp_path):
    ids, labels = hashed_data()
    labels[20] = np.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with (
            pytest.raises(tf.errors.InvalidArgumentError),
            Store(tmp_path, checkpoint_steps=1) as s,
        ):
            fit(noisy_model(s), batched((ids, labels)))
    assert UncommittedStepWarning in [warning.category for warning in caught]
    with Store(tmp_path) as store:
        assert saved_position(store).steps == store.step == 2


def test_a_subclassed_model_resumes_before_its_first_call(tmp_path):
    class Subclassed(keras.Model):
        def __init__(self, store):
            super().__init__()
            self.items = Embedding(None, DIM, store=store, combiner="sum")
            self.head = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, ids):
            return self.head(self.items(ids))

    def script(path, epochs):
        with Store(path) as store:
            model = Subclassed(store)
            model.compile(wrap_optimizer("adam"), "mse")
            fit(model, epochs=epochs)
            return state_of(model)

    script(tmp_path / "resumed", 1)
    assert script(tmp_path / "resumed", 2) == script(tmp_path / "whole", 2)


def test_a_custom_loop_resumes(tmp_path):
    def loop(path, crash_at=None):
        with Store(path, checkpoint_steps=3) as store:
            model, total = noisy_model(store), tf.Variable(0.0)

            @tf.function
            def step(ids, labels):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(ids, training=True) - labels) ** 2)
                grads = tape.gradient(loss, model.trainable_variables)
                model.optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
                total.assign_add(loss)

            with Recovery(model, extra=[total]) as recovery:
                first = recovery.steps
                for batch in recovery.batches(itertools.chain(*[batched(hashed_data())] * 2)):
                    step(*batch)
                    if recovery.steps == crash_at:
                        raise KeyboardInterrupt
            return first, (state_of(model), float(total), store.step)

    with crashing():
        loop(tmp_path / "resumed", crash_at=10)
    assert loop(tmp_path / "resumed") == (9, loop(tmp_path / "whole")[1])


def test_a_resume_that_cannot_be_right_is_refused(tmp_path):
    with Store(tmp_path) as store:
        fit(hashed_model(store, name="items"), metadata={"data": "monday"})

    def refused(message, build, data="monday"):
        with Store(tmp_path, keep=9) as store, pytest.raises(ValueError, match=message):
            fit(build(store), epochs=2, metadata={"data": data})

    refused("data was 'monday'", lambda s: hashed_model(s, name="items"), data="tuesday")
    refused("name that it had", lambda s: hashed_model(s, name="things"))
    refused("optimizer variables", lambda s: hashed_model(s, "adagrad", name="items"))
    refused(
        "model variables", lambda s: hashed_model(s, "adam", keras.layers.Dense(2), name="items")
    )
    refused("temporary store", lambda _: hashed_model())
    changes = (
        lambda m: m.fit(*hashed_data(8), verbose=0),
        lambda m: m.set_weights(m.get_weights()),
    )
    for change in changes:
        with Store(tmp_path, keep=9) as store:
            store.revert(1)
            change(hashed_model(store, name="items"))
        refused("without crash recovery", lambda s: hashed_model(s, name="items"))
