"""Exports that read their rows from replicas."""

import subprocess
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from support.pieces import EDGE_IDS, eventually, new_store

from embervault.ps.serving import ModelNotFoundError, Replica, ServedModel
from embervault.storage.pieces import publish
from embervault.tfbridge import Embedding, export, load_remote, wrap_optimizer
from embervault.tfbridge.compat import keras

SEEN = np.resize(np.concatenate([EDGE_IDS, np.arange(1, 19)]), (8, 3))
ASKED = np.concatenate([SEEN, [[10**15, 77, 1]]])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    with new_store(folder / "store") as store, ExitStack() as stack:
        ids = keras.Input((3,), dtype="int64", name="ids")
        items = Embedding(None, 4, store=store, name="items")(ids)
        tags = Embedding(None, 2, store=store, name="tags", combiner="mean", mask_zero=True)(ids)
        joined = keras.layers.Concatenate()([keras.layers.Flatten()(items), tags])
        model = keras.Model(ids, keras.layers.Dense(1)(joined))
        model.compile(wrap_optimizer(keras.optimizers.Adagrad(0.5)), "mse")
        model.fit(SEEN, np.arange(8.0), epochs=2, verbose=0)
        store.checkpoint().wait()
        publish(store, folder / "model")
        export(model, folder / "export", remote=True)
        replicas = [stack.enter_context(Replica(folder / "model", shard=(i, 2))) for i in (0, 1)]
        addresses = [replica.address for replica in replicas]
        yield SimpleNamespace(**locals())


FRESH_PROCESS = """
import sys, numpy as np
from embervault.tfbridge import load_remote
with load_remote(sys.argv[1] + "/export", sys.argv[2:]) as model:
    np.save(sys.argv[1] + "/predicted.npy", model.serve(np.load(sys.argv[1] + "/asked.npy")))
"""


def test_a_fresh_process_predicts_the_same(served):
    np.save(served.folder / "asked.npy", ASKED)
    command = [sys.executable, "-c", FRESH_PROCESS, served.folder, *served.addresses]
    subprocess.run(command, check=True)
    predicted = np.load(served.folder / "predicted.npy")
    np.testing.assert_allclose(predicted, served.model(ASKED), rtol=1e-6, atol=1e-6)


def test_a_prediction_keeps_to_one_version_and_the_next_follows_the_delta(served, monkeypatch):
    before, pull_many = served.model(ASKED).numpy(), ServedModel.pull_many
    for table in served.store.tables.values():
        table.assign(SEEN.ravel(), np.ones((SEEN.size, table.dim)))
    served.store.checkpoint().wait()
    switching = threading.Lock()

    def pull_then_switch(model, ids):
        with switching:
            rows = pull_many(model, ids)
            publish(served.store, served.folder / "model")
            eventually(lambda: all(r.copies[0]["version"] == 2 for r in served.replicas))
        return rows

    with load_remote(served.folder / "export", served.addresses) as remote:
        monkeypatch.setattr(ServedModel, "pull_many", pull_then_switch)
        np.testing.assert_allclose(remote.serve(ASKED), before, rtol=1e-6, atol=1e-6)
        (after,) = remote.signatures["serving_default"](ids=tf.constant(ASKED)).values()
    np.testing.assert_allclose(after, served.model(ASKED), rtol=1e-6, atol=1e-6)
    assert not np.allclose(after, before)


def test_an_unknown_id_is_an_error_never_zeros(served, tmp_path):
    export(served.model, tmp_path / "export", remote=True, model_id="ranker")
    with pytest.raises(ModelNotFoundError, match="model not found: ranker"):
        load_remote(tmp_path / "export", served.addresses)

    publish(served.store, tmp_path / "model", model_id="ranker")
    with Replica(tmp_path / "model") as replica:
        remote = load_remote(tmp_path / "export", replica.address)
        assert remote.serve(ASKED[:0]).shape == (0, 1)
    port = int(replica.address.rpartition(":")[2])
    with (
        remote,
        Replica(served.folder / "model", port=port),
        pytest.raises(tf.errors.OpError, match="model not found: ranker"),
    ):
        remote.serve(ASKED)


def test_lookups_inside_branches_share_the_version(served, tmp_path):
    class Branching(keras.Model):
        def __init__(self):
            super().__init__()
            self.items = served.model.get_layer("items")

        def call(self, ids):
            first = tf.cond(tf.size(ids) > 3, lambda: self.items(ids), lambda: self.items(ids + 1))
            return first + self.items(ids)

    model = Branching()
    expected = [model(ids) for ids in (ASKED, ASKED[1:2] % 9)]
    signature = [tf.TensorSpec([None, 3], tf.int64)]
    export(model, tmp_path / "export", remote=True, input_signature=signature)
    with load_remote(tmp_path / "export", served.addresses) as remote:
        np.testing.assert_array_equal(remote.serve(ASKED), expected[0])
        np.testing.assert_array_equal(remote.serve(ASKED[1:2] % 9), expected[1])


def test_a_plain_load_says_what_to_use(served):
    loaded = tf.saved_model.load(str(served.folder / "export"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="load_remote"):
        loaded.serve(ASKED)
