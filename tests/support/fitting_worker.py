"""A worker that trains by tf-keras's `fit`, with `CrashRecovery` on a store of the cluster."""

import json
import os

import numpy as np
import tensorflow as tf

from embervault.ps import connect
from embervault.tfbridge import CrashRecovery, Embedding, wrap_optimizer
from embervault.tfbridge.cluster import find_task
from embervault.tfbridge.collectives import open_sharded
from embervault.tfbridge.compat import keras


def run(folder, fatal_step):
    """Print the weights that three epochs give. The last worker dies after `fatal_step`."""
    task = find_task()
    strategy = task.join()
    if task.servers:
        store = connect(
            task.servers, rank=task.rank, world_size=task.world_size, checkpoint_steps=2
        )
    else:
        store = open_sharded(f"{folder}/shard-{task.rank}", strategy, checkpoint_steps=2)
    ids = np.random.default_rng(0).integers(0, 50, (80, 3))
    data = tf.data.Dataset.from_tensor_slices((ids, (ids[:, :1] % 2).astype(np.float32))).batch(16)

    def die(*_):
        if store.step == fatal_step and task.rank == task.world_size - 1:
            os._exit(9)

    with store:
        with strategy.scope():
            layer = Embedding(None, 4, store=store, name="items", combiner="sum")
            dense = keras.layers.Dense(1, kernel_initializer="ones")
            model = keras.Sequential([keras.Input([3], dtype="int64"), layer, dense])
            model.compile(wrap_optimizer(keras.optimizers.Adam(0.01)), "mse")
        recovery = CrashRecovery()
        killer = keras.callbacks.LambdaCallback(on_train_batch_end=die)
        model.fit(data, epochs=3, callbacks=[recovery, killer], verbose=0)
        weights = [*layer.table.pull(np.arange(50)).ravel(), *dense.get_weights()[0].ravel()]
        print(
            json.dumps(
                {"resumed": recovery.resumed_from_step, "weights": list(map(float, weights))}
            )
        )
