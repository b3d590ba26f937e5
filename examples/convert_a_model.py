"""Move the embedding of an existing Keras model into a store, then train, save and export it."""

import numpy as np
import tensorflow as tf
from tensorflow import keras

from embervault.storage import Store
from embervault.tfbridge import CrashRecovery, convert_model, export, wrap_optimizer

baskets = np.random.default_rng(0).zipf(1.3, (20_000, 5)) % 50_000
bought_again = (baskets[:, 0] % 2).astype("float32")

model = keras.Sequential(
    [
        keras.Input((5,), dtype="int64"),
        keras.layers.Embedding(50_000, 8, name="products"),
        keras.layers.Flatten(),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)

with Store("baskets") as store:
    # These three lines differ from plain Keras. Kill the script and run it again: it resumes.
    model = convert_model(model, store)
    model.compile(
        wrap_optimizer(keras.optimizers.Adagrad(0.5)), "binary_crossentropy", metrics=["accuracy"]
    )
    model.fit(
        baskets, bought_again, batch_size=256, epochs=3, verbose=2, callbacks=[CrashRecovery()]
    )

    print(f"accuracy {model.evaluate(baskets, bought_again, batch_size=4096, verbose=0)[1]:.3f}")
    model.save("baskets.keras")
    export(model, "baskets-export")

served = tf.saved_model.load("baskets-export")  # needs only TensorFlow
print("served", served.serve(baskets[:2]).numpy().ravel())
