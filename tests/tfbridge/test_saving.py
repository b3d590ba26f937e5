"""Every way of saving a model carries the rows and their optimizer state."""

import copy
import shutil
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from support.keras_models import (
    DIM,
    KERAS_3,
    MATRIX,
    ROWS,
    around,
    batched,
    hashed_data,
    hashed_model,
    keras,
    records_of,
    state_of,
    stock_layer,
    table_of,
)

from embervault import storage
from embervault.tfbridge import Embedding, use_store, wrap_optimizer

UNSEEN = hashed_data(seed=9)[0]


def train(model, **options):
    return model.fit(batched(hashed_data()), verbose=0, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Files of a model whose store is gone; its predictions; its state then and an epoch later."""
    folder = tmp_path_factory.mktemp("saved")
    with storage.Store(folder / "store") as store:
        model = hashed_model(store, name="original")
        train(model, callbacks=[keras.callbacks.ModelCheckpoint(str(folder / "model.keras"))])
        model.save_weights(str(folder / "model.weights.h5"))
        tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
        predictions, state = model(UNSEEN).numpy(), state_of(model)
        train(model)
        later = state_of(model)
    shutil.rmtree(folder / "store")
    return folder, predictions, state, later


def load(way, folder):
    if way == "load_model":
        return keras.models.load_model(folder / "model.keras")
    model = hashed_model(name="renamed")
    train(model)  # so there are rows to replace, and a traced graph that must follow
    table_of(model).assign([77], np.ones((1, DIM)))
    if way == "checkpoint":
        tf.train.Checkpoint(model=model).read(str(folder / way)).assert_existing_objects_matched()
    else:
        model.load_weights(str(folder / way))
    return model


@pytest.mark.parametrize("way", ["load_model", "model.keras", "model.weights.h5", "checkpoint"])
def test_a_loaded_model_predicts_and_trains_on_as_the_original(saved, way):
    folder, predictions, state, later = saved
    model = load(way, folder)
    assert state_of(model) == state
    np.testing.assert_array_equal(model(UNSEEN), predictions)
    train(model)
    assert state_of(model) == later


def test_a_model_loads_into_a_chosen_store(saved, tmp_path):
    with storage.Store(tmp_path) as store, use_store(store):
        keras.models.load_model(saved[0] / "model.keras")
    with storage.Store(tmp_path) as store:
        assert records_of(store.table("original")) == saved[2][0]


def test_a_checkpoint_restores_a_layer_before_its_first_call(tmp_path):
    layer = Embedding(ROWS, DIM, weights=MATRIX)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(layer=layer), tmp_path, max_to_keep=1)
    manager.save()
    manager.save()
    assert not list(tmp_path.glob("ckpt-1*"))
    checkpoint = tf.train.Checkpoint()
    checkpoint.restore(manager.latest_checkpoint)
    checkpoint.layer = Embedding(ROWS, DIM)
    np.testing.assert_array_equal(checkpoint.layer(tf.range(ROWS)), MATRIX)


def test_backup_and_restore_resumes(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    whole, crashed, resumed = (hashed_model(name="items") for _ in range(3))
    train(whole, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        train(
            crashed, epochs=2, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path)), Crash()]
        )
    history = train(resumed, epochs=2, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path))])
    assert history.epoch == [1]
    assert state_of(resumed) == state_of(whole)


def test_counters_candidates_and_the_tables_own_optimizer_are_carried(tmp_path):
    options = {"lifecycle": storage.Lifecycle(min_count=4), "table_dtype": "bfloat16"}
    model = around(Embedding(None, DIM, **options))
    model.compile(wrap_optimizer("sgd", sparse=storage.RowwiseAdagrad(0.1)), "mse")
    train(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert state_of(loaded) == state_of(model)
    assert table_of(loaded).stats().candidates == table_of(model).stats().candidates > 0
    train(loaded)
    assert table_of(loaded).spec.optimizer == storage.RowwiseAdagrad(0.1)


if KERAS_3:

    def test_half_an_accumulation_is_carried(tmp_path):
        model = hashed_model(None, keras.optimizers.Adam(gradient_accumulation_steps=3))
        train(model)
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
        train(model)
        train(loaded)
        assert state_of(loaded) == state_of(model)


def test_weights_of_the_stock_layer_load(tmp_path):
    around(stock_layer()).save_weights(str(tmp_path / "stock.weights.h5"))
    model = around(Embedding(ROWS, DIM, name="items"))
    model.load_weights(str(tmp_path / "stock.weights.h5"))
    np.testing.assert_array_equal(model.get_layer("items").get_weights()[0], MATRIX)


def test_damaged_or_missing_rows_are_an_error_and_change_no_row(saved, tmp_path):
    folder, _, (records, *_), _ = saved
    model = hashed_model(name="items")
    table_of(model).assign([77], np.ones((1, DIM)))
    before = records_of(table_of(model))

    row = next(iter(records.values()))
    damaged = (folder / "model.weights.h5").read_bytes().replace(row, bytes(len(row)))
    (tmp_path / "damaged.weights.h5").write_bytes(damaged)
    with (
        zipfile.ZipFile(folder / "model.keras") as whole,
        zipfile.ZipFile(tmp_path / "partial.keras", "w") as partial,
    ):
        for name in whole.namelist():
            if "chunk" not in name:
                partial.writestr(name, whole.read(name))
    for name in "damaged.weights.h5", "partial.keras":
        with pytest.raises((ValueError, storage.CorruptionError), match=name):
            model.load_weights(str(tmp_path / name))
        assert records_of(table_of(model)) == before
    np.testing.assert_array_equal(model.get_layer("items")(tf.constant([77])), np.ones((1, DIM)))


def test_rows_of_another_width_are_refused(saved):
    with pytest.raises(ValueError, match="saved table has dim 4"):
        around(Embedding(None, DIM + 1)).load_weights(str(saved[0] / "model.weights.h5"))


def test_early_stopping_restores_the_best_rows():
    model, seen = hashed_model(name="items"), []

    class Watch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            seen.append(model(np.concatenate([UNSEEN, hashed_data()[0]])).numpy())
            table_of(model).assign(UNSEEN[epoch + 1 :, 0], np.ones((63 - epoch, DIM)))

    stop = keras.callbacks.EarlyStopping("loss", 99, patience=2, restore_best_weights=True)
    train(model, epochs=5, callbacks=[stop, Watch()])
    assert len(seen) == 3
    np.testing.assert_array_equal(model(np.concatenate([UNSEEN, hashed_data()[0]])), seen[0])


def test_weights_copy_between_models_but_not_through_plain_arrays():
    source, target = hashed_model(name="source"), hashed_model(name="target")
    train(source)
    target.set_weights(copy.deepcopy(source.get_weights()))
    for ids in UNSEEN, hashed_data()[0]:
        np.testing.assert_array_equal(target(ids), source(ids))
    with pytest.raises(ValueError, match="save_weights"):
        target.set_weights([np.array(weight) for weight in source.get_weights()])


def test_formats_that_would_lose_the_rows_are_refused(tmp_path):
    model = hashed_model()
    model(UNSEEN)
    with pytest.raises(ValueError, match=r"\.weights\.h5"):
        model.save(str(tmp_path / "old.h5"))
    with pytest.raises(ValueError, match=r"tfbridge\.export"):
        model.export(str(tmp_path / "plain"))
    with pytest.raises(ValueError, match=r"tfbridge\.export"):
        tf.saved_model.save(model, str(tmp_path / "plain"))
