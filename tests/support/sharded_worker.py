"""What each worker of the serverless tests runs, and one device for comparison."""

import numpy as np
import tensorflow as tf

from embervault.storage import Adagrad, Store
from embervault.tfbridge import Embedding, Recovery, wrap_optimizer
from embervault.tfbridge.cluster import find_task
from embervault.tfbridge.collectives import open_sharded
from embervault.tfbridge.compat import keras

VOCABULARY, DIM, STEPS = 3000, 5, 6
_random = np.random.default_rng(0)
MATRIX = _random.normal(size=(VOCABULARY, DIM)).astype(np.float32)
# The last batch is shorter than the workers are many.
BATCHES = [_random.zipf(1.2, (size, 3)) % VOCABULARY for size in (8, 700, 31, 64, 9, 1)]


def _train(store, strategy, rank, workers, steps):
    store.table("items", initializer=MATRIX, optimizer=Adagrad(0.1))
    with strategy.scope():
        layer = Embedding(VOCABULARY, DIM, store=store, name="items")
        ones = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([3], dtype="int64"), layer, ones])
        optimizer = wrap_optimizer(keras.optimizers.Adagrad(0.1))

    def replica_step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(ids) - 1)) / 100
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    step = tf.function(lambda ids: strategy.run(replica_step, (ids,)), reduce_retracing=True)
    with Recovery(model, optimizer) as recovery:
        resumed = recovery.steps
        forward = layer(np.arange(VOCABULARY)).numpy()
        for batch in recovery.batches(BATCHES[:steps]):
            step(np.array_split(batch, workers)[rank])
    dense = ones.get_weights()[0]
    return {"resumed": resumed, "forward": forward, "dense": dense}


def run(folder):
    """Train for a while, reopen, train on, and save what was seen; for each partition."""
    task = find_task()
    strategy = task.join()
    for partition in ("hash", "range") if task.world_size > 1 else ("alone",):
        for steps in STEPS // 2, STEPS:
            path = f"{folder}/{partition}/shard-{task.rank}"
            store = (
                Store(path)
                if partition == "alone"
                else open_sharded(path, strategy, partition=partition)
            )
            with store:
                seen = _train(store, strategy, task.rank, task.world_size, steps)
                if task.rank == 0:  # Reads need no company.
                    seen["rows"] = store.table("items").pull(np.arange(VOCABULARY))
                np.savez(f"{folder}/{partition}-{steps}-{task.rank}.npz", **seen)
