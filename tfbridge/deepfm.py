"""The DeepFM click model that `embervault train` fits, and its training step."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from embervault.storage import RandomUniform, StorageError, StoreLike
from embervault.tfbridge.compat import keras
from embervault.tfbridge.embedding import Embedding
from embervault.tfbridge.optimizer import wrap_optimizer
from embervault.tfbridge.recovery import Recovery

TABLE = "embeddings"
_HIDDEN = (128, 64)
# Gradients of a mean loss are small: under Keras's 0.1, rare rows would hardly move.
_FIRST_ACCUMULATOR = 0.01


@dataclass(frozen=True)
class Shape:
    """What decides the model's weights, apart from the data."""

    categories: int
    counts: int
    dim: int
    learning_rate: float
    seed: int


class DeepFM(keras.Model):
    """The sum of a linear model, a factorization machine and a deep network, as a logit.

    A row holds `dim` factors and then its linear weight, so one lookup serves all three.
    """

    def __init__(self, store: StoreLike, shape: Shape) -> None:
        super().__init__(name="deepfm")
        initializer = RandomUniform(-0.01, 0.01, seed=shape.seed)
        self.embedding = Embedding(None, shape.dim + 1, initializer, store=store, name=TABLE)
        self.deep = [
            keras.layers.Dense(
                units,
                "relu" if units > 1 else None,
                kernel_initializer=keras.initializers.GlorotUniform(shape.seed + i),
            )
            for i, units in enumerate((*_HIDDEN, 1), 1)
        ]
        self.count_weights = self.add_weight(
            name="counts", shape=[shape.counts], initializer="zeros"
        )

    def call(self, inputs: Any) -> Any:
        ids, counts = inputs
        counts = tf.sign(counts) * tf.math.log1p(tf.abs(counts))
        rows = self.embedding(ids)
        sums, squares = tf.reduce_sum(rows, 1), tf.reduce_sum(tf.square(rows), 1)
        pairs = 0.5 * tf.reduce_sum((tf.square(sums) - squares)[:, :-1], 1)
        hidden = tf.concat([tf.reshape(rows, [-1, rows.shape[1] * rows.shape[2]]), counts], 1)
        for layer in self.deep:
            hidden = layer(hidden)
        first_order = sums[:, -1] + tf.linalg.matvec(counts, self.count_weights)
        return first_order + pairs + hidden[:, 0]


def _own_share(*batch: Any) -> list[Any]:
    """This replica's run of examples from the whole batch. It may be empty."""
    context = tf.distribute.get_replica_context()
    replicas, replica = context.num_replicas_in_sync, context.replica_id_in_sync_group
    if replicas == 1:
        return list(batch)
    size = tf.shape(batch[0])[0]
    return [part[size * replica // replicas : size * (replica + 1) // replicas] for part in batch]


class Trainer:
    """A DeepFM on `store`, restored to its last checkpoint. Every worker passes the whole batch.

    Attributes:
        recovery: Counts the steps, and commits the dense weights with the rows.
    """

    def __init__(
        self, store: StoreLike, shape: Shape, strategy: Any, metadata: Mapping[str, Any]
    ) -> None:
        self._strategy = strategy
        ids = tf.TensorSpec([None, shape.categories], tf.int64)
        counts = tf.TensorSpec([None, shape.counts], tf.float32)
        with strategy.scope():
            self._model = DeepFM(store, shape)
            self._model((tf.zeros([1, shape.categories], tf.int64), tf.zeros([1, shape.counts])))
            adagrad = keras.optimizers.Adagrad(shape.learning_rate, _FIRST_ACCUMULATOR)
            self._optimizer = wrap_optimizer(adagrad)
            self.recovery = Recovery(self._model, self._optimizer, metadata=metadata)
            self.recovery.restore()
        self._train = self._compile(self._train_replica, ids, counts, tf.TensorSpec([None]))
        self._predict = self._compile(self._predict_replica, ids, counts)

    def train(self, *batch: NDArray[Any]) -> float:
        """Take a step on ids, counts and labels. Returns the log loss of this worker's share."""
        self.recovery.begin_step()
        loss = float(self._train(*batch))
        self.recovery.end_step()
        return loss

    def predict(self, ids: NDArray[np.int64], counts: NDArray[np.float32]) -> NDArray[np.float32]:
        """The logit of each example."""
        return np.asarray(self._predict(ids, counts))

    def _compile(self, replica_step: Callable[..., Any], *signature: Any) -> Callable[..., Any]:
        @tf.function(input_signature=signature, autograph=False)
        def step(*batch: Any) -> Any:
            results = self._strategy.run(lambda: replica_step(*batch))
            return self._strategy.experimental_local_results(results)[0]

        def run(*batch: NDArray[Any]) -> Any:
            try:
                return step(*batch).numpy()
            except tf.errors.OpError as error:
                raise _plain_error(error) from error

        return run

    def _train_replica(self, *batch: Any) -> Any:
        ids, counts, labels = _own_share(*batch)
        with tf.GradientTape() as tape:
            logits = self._model((ids, counts), training=True)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
            # The replicas' gradients are summed, which gives the mean over the whole batch.
            loss = tf.reduce_sum(losses) / tf.cast(tf.shape(batch[0])[0], tf.float32)
        variables = self._model.trainable_variables
        self._optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return tf.reduce_mean(losses)

    def _predict_replica(self, *batch: Any) -> Any:
        logits = self._model(tuple(_own_share(*batch)))
        context = tf.distribute.get_replica_context()
        return logits if context.num_replicas_in_sync == 1 else context.all_gather(logits, 0)


def _plain_error(error: Any) -> Exception:
    """The cause of a failed step, without the graph's stack trace."""
    cause = re.split(r"\n\s*\[\[", error.message)[0].rpartition("\n\n")[2].strip()
    if isinstance(error, tf.errors.InvalidArgumentError):  # A push refuses NaN and infinity.
        return ValueError(f"{cause}; the model has diverged, so try a lower --learning-rate")
    return StorageError(f"the step failed: {cause}")
