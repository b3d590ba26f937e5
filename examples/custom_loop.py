"""Train on strings, with no vocabulary, in a loop that resumes after a crash."""

import numpy as np
import tensorflow as tf
from tensorflow import keras

from embervault.storage import Store
from embervault.tfbridge import Embedding, HashText, Recovery, prefetch_rows, wrap_optimizer

numbers = np.random.default_rng(0).zipf(1.5, (20_000, 3))
tags = np.char.add("tag-", numbers.astype(str))
clicked = (numbers == 2).any(axis=1, keepdims=True).astype("float32")

with Store("tags", checkpoint_steps=20) as store:
    text = keras.Input((3,), dtype="string")
    pooled = Embedding(None, 8, store=store, combiner="sum", name="tags")(HashText()(text))
    model = keras.Model(text, keras.layers.Dense(1, activation="sigmoid")(pooled))
    optimizer = wrap_optimizer(keras.optimizers.Adam(0.05))

    @tf.function
    def train_step(words, labels):
        with tf.GradientTape() as tape:
            loss = keras.losses.BinaryCrossentropy()(labels, model(words, training=True))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    dataset = tf.data.Dataset.from_tensor_slices((tags, clicked)).batch(200).repeat(3)
    with Recovery(model, optimizer) as recovery:
        print(f"starting at step {recovery.steps}")
        for batch in recovery.batches(dataset.apply(prefetch_rows(model))):
            train_step(*batch)

    right = (model(tf.constant(tags)).numpy() > 0.5) == clicked
    print(f"accuracy {right.mean():.3f} with {len(store.table('tags'))} rows")
