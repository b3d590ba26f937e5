"""TensorFlow Recommenders Addons: its cuckoo hash table, with Adagrad."""

import os
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import tensorflow as tf

from bench import workloads
from bench.formulas import ACCUMULATOR, EPSILON, RATE
from bench.peers.tf_graphs import GraphContender
from bench.replay import require

_FILE_BUFFER_ROWS = 65536


@dataclass
class Tfra(GraphContender):
    """One table of weights and one of accumulators. Unless `presized`, they grow as they fill."""

    presized: bool = True

    def __post_init__(self) -> None:
        # Its import starts TensorFlow's runtime, after which the threads cannot be set.
        from tensorflow_recommenders_addons import dynamic_embedding

        self._lookup = dynamic_embedding.shadow_ops.embedding_lookup
        weights = dynamic_embedding.Variable(
            dim=self.dim, devices=["/CPU:0"], initializer=0.0, init_size=self.rows * self.presized
        )
        self._shadow = dynamic_embedding.shadow_ops.ShadowVariable(weights)
        adagrad = tf.keras.optimizers.legacy.Adagrad(RATE, ACCUMULATOR, EPSILON)
        self._adagrad = dynamic_embedding.DynamicEmbeddingOptimizer(adagrad)
        self.trace()
        accumulators = self._adagrad.get_slot(self._shadow, "accumulator").params
        self._tables = {"weights": weights.tables[0], "accumulators": accumulators.tables[0]}
        self._fill_seconds = self._fill() if self.filled else []

    def _fill(self) -> list[float]:
        first = tf.constant(workloads.initial_rows(self.dim))
        values = first, tf.fill(first.shape, ACCUMULATOR)
        seconds = []
        for numbers in workloads.chunks(self.rows):
            ids = tf.constant(workloads.ids_of(numbers))
            started = perf_counter()
            for table, rows in zip(self._tables.values(), values, strict=True):
                table.insert(ids, rows[: len(numbers)])
            seconds.append(perf_counter() - started)
        return seconds

    def lookup(self, table: int, unique_ids: Any, inverse: Any) -> tuple[Any, Any]:
        return tf.gather(self._lookup(self._shadow, unique_ids), inverse), ()

    def apply(self, table: int, found: Any, summed: Any) -> None:
        self._adagrad.apply_gradients([(summed, self._shadow)])

    def fill_seconds(self) -> list[float]:
        """How long each chunk of the fill took."""
        return self._fill_seconds

    def save_and_restore(self, folder: str) -> dict[str, float]:
        """The seconds to `save` weights and slots, to `sync` the files, and to `restore` them."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        started = perf_counter()
        for name, table in self._tables.items():
            # With a small buffer, the time of a save grows with the square of the rows.
            table.save_to_file_system(folder, file_name=name)
        saved = perf_counter()
        for path in Path(folder).iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        seconds = {"save": saved - started, "sync": perf_counter() - saved}
        for table in self._tables.values():
            table.clear()
        started = perf_counter()
        for name, table in self._tables.items():
            table.load_from_file_system(folder, file_name=name, buffer_size=_FILE_BUFFER_ROWS)
        seconds["restore"] = perf_counter() - started
        sizes = {int(table.size()) for table in self._tables.values()}
        require(sizes == {self.rows}, "TFRA restored every row")
        self.check()
        return seconds
