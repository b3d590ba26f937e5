"""One DeepFM under `fit`, around each contender's embedding layers."""

import importlib
import itertools
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import tensorflow as tf

from bench import workloads
from bench.workloads import FEATURES, Int64s

keras: Any = importlib.import_module("keras" if hasattr(tf.keras, "ops") else "tf_keras")

RATE = 0.05
_CHECKED_ROWS = 2000


class _Clock(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, seconds_max: float) -> None:
        super().__init__()
        self.times: list[float] = []
        self._seconds_max = seconds_max

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.times.append(perf_counter())
        self.model.stop_training = batch > 1 and self.times[-1] - self.times[0] >= self._seconds_max


class Network(keras.Model):  # type: ignore[misc]
    def __init__(self, tables: list[Any], dim: int) -> None:
        super().__init__()
        self.tables = tables
        random = np.random.default_rng(3)

        def dense(inputs: int, outputs: int, activation: str | None = None) -> Any:
            kernel = random.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
            first = keras.initializers.Constant(kernel)
            return keras.layers.Dense(outputs, activation, kernel_initializer=first)

        self.deep = [dense(FEATURES * dim, 256, "relu"), dense(256, 128, "relu"), dense(128, 1)]
        self.linear = dense(dim, 1)

    def call(self, ids: Any) -> Any:
        if len(self.tables) == 1:
            rows = self.tables[0](ids)
        else:
            columns = zip(self.tables, tf.unstack(ids, FEATURES, axis=1), strict=True)
            rows = tf.stack([table(column) for table, column in columns], axis=1)
        total = tf.reduce_sum(rows, axis=1)
        hidden = tf.reshape(rows, [-1, FEATURES * rows.shape[-1]])
        pairs = tf.reduce_sum(total * total, 1) - tf.reduce_sum(tf.square(hidden), 1)
        for layer in self.deep:
            hidden = layer(hidden)
        return self.linear(total) + pairs[:, None] / 2 + hidden


@dataclass
class DeepFm:
    """`rows` rows in all, in one table or in one for each feature."""

    rows: int
    dim: int
    tables: int
    examples: int = workloads.EXAMPLES

    def __post_init__(self) -> None:
        self.table_rows = self.rows // self.tables
        self.layers = [self.layer(number) for number in range(self.tables)]
        self.model = Network(self.layers, self.dim)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        self.model.compile(self.optimizer(), loss, jit_compile=self.uses_xla())
        self.fill()
        self._checked = np.zeros(0, np.int64)

    def layer(self, number: int) -> Any:
        """One table."""
        return keras.layers.Embedding(self.table_rows, self.dim, "zeros")

    def optimizer(self) -> Any:
        """In tf-keras the legacy optimizer, which has a fused sparse kernel."""
        return getattr(keras.optimizers, "legacy", keras.optimizers).Adagrad(RATE)

    def uses_xla(self) -> bool:
        """Whether to compile the step."""
        return False

    def ids(self, numbers: Int64s) -> Int64s:
        """What the layers take for these row numbers."""
        return numbers

    def fill(self) -> None:
        """Give every row its first value."""
        matrix = np.resize(workloads.initial_rows(self.dim), (self.table_rows, self.dim))
        for layer in self.layers:
            layer.build((None,))
            layer.set_weights([matrix])

    def data(self, pattern: str, steps: int, seed: int) -> Any:
        """Batches that are already in memory, so that no contender waits for input."""
        count = self.examples * FEATURES
        numbers = workloads.row_numbers(pattern, self.table_rows, steps, count, seed)
        numbers = numbers.reshape(steps, self.examples, FEATURES)
        self._checked = numbers[0, :_CHECKED_ROWS, 0]
        labels = (numbers[:, :, :1] % 3 == 0).astype(np.float32)
        return tf.data.Dataset.from_tensor_slices((self.ids(numbers), labels))

    def fit(self, data: Any, seconds_max: float = np.inf, callbacks: Any = ()) -> list[float]:
        """The seconds of each step but the first."""
        clock = _Clock(seconds_max)
        self.model.fit(data, verbose=0, shuffle=False, callbacks=[clock, *callbacks])
        return [end - start for start, end in itertools.pairwise(clock.times)]

    def time(self, pattern: str, steps: int, seed: int) -> list[float]:
        """Train on `steps` new batches."""
        return self.fit(self.data(pattern, steps, seed))

    def movement(self) -> Any:
        """How far training has moved some rows of the last data's first batch."""
        first = workloads.initial_rows(self.dim)[self._checked % workloads.STEP_IDS]
        return np.asarray(self.layers[0](tf.constant(self.ids(self._checked)))) - first


class Keras3(DeepFm):
    """Keras 3's own layer and optimizer, which are fastest under XLA."""

    def optimizer(self) -> Any:
        return keras.optimizers.Adagrad(RATE)

    def uses_xla(self) -> bool:
        return True


class FreeRows(keras.layers.Layer):  # type: ignore[misc]
    """Fixed rows. Their gradient is computed, as any table would need it, and thrown away."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._rows = tf.Variable(np.resize(workloads.initial_rows(shape[-1]), shape), False)
        self._sink = self.add_weight(shape=(), initializer="zeros")

    def call(self, ids: Any) -> Any:
        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def attach(rows: Any, _: Any) -> Any:
            return rows, lambda gradient: (None, tf.reshape(gradient, [-1])[0])

        return attach(self._rows.value(), tf.convert_to_tensor(self._sink))


class Limit(DeepFm):
    """The same model with no embedding cost."""

    def layer(self, number: int) -> Any:
        return FreeRows((self.examples, *([FEATURES] if self.tables == 1 else []), self.dim))

    def optimizer(self) -> Any:
        return keras.optimizers.Adagrad(RATE)

    def fill(self) -> None:
        """There is no table."""


class Hashed(DeepFm):
    """A contender that takes 64-bit ids."""

    def ids(self, numbers: Int64s) -> Int64s:
        return workloads.ids_of(numbers)

    def assigners(self) -> list[Any]:
        """For each table, a function that stores ids and rows."""
        return [layer.table.assign for layer in self.layers]

    def fill(self) -> None:
        first = workloads.initial_rows(self.dim)
        for assign in self.assigners():
            for numbers in workloads.chunks(self.table_rows):
                assign(self.ids(numbers), first[: len(numbers)])


class Tfra(Hashed):
    """TFRA's Keras layer and optimizer wrapper, with tables sized in advance."""

    def layer(self, number: int) -> Any:
        from tensorflow_recommenders_addons import dynamic_embedding

        return dynamic_embedding.keras.layers.Embedding(
            self.dim,
            initializer=keras.initializers.Zeros(),
            devices=["/CPU:0"],
            init_capacity=self.table_rows,
            name=f"table_{self.tables}_{self.dim}_{number}",
        )

    def optimizer(self) -> Any:
        from tensorflow_recommenders_addons import dynamic_embedding

        return dynamic_embedding.DynamicEmbeddingOptimizer(super().optimizer())

    def assigners(self) -> list[Any]:
        return [layer.params.tables[0].insert for layer in self.layers]
