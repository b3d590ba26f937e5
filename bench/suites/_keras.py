"""The DeepFM of the Keras suite on EmberVault."""

import os
from dataclasses import dataclass
from typing import Any

from bench.peers.keras_deepfm import RATE, Hashed, keras
from embervault.storage import Adagrad, Store
from embervault.tfbridge import CrashRecovery, Embedding, prefetch_rows, wrap_optimizer


@dataclass
class Ours(Hashed):
    """`cached` is the share of the rows that the cache holds."""

    path: str = ""
    cached: float | None = None
    checkpoint_seconds: float | None = 60

    def __post_init__(self) -> None:
        cache_bytes = self.cached and int(self.cached * self.rows * self.dim * 8)
        options: dict[str, Any] = {"checkpoint_seconds": self.checkpoint_seconds}
        self.store = Store(self.path, cache_bytes=cache_bytes or None, keep=1, **options)
        super().__post_init__()
        self.store.checkpoint().wait()
        os.sync()  # nothing of the fill may still be on its way while steps are timed

    def layer(self, number: int) -> Any:
        self.store.table(f"table{number}", self.dim, optimizer=Adagrad(RATE))
        return Embedding(None, self.dim, store=self.store, name=f"table{number}")

    def optimizer(self) -> Any:
        return wrap_optimizer(keras.optimizers.Adagrad(RATE))

    def data(self, pattern: str, steps: int, seed: int) -> Any:
        batches = super().data(pattern, steps, seed)
        return batches.apply(prefetch_rows(self.model)) if self.cached else batches

    def hit_rate(self) -> float:
        """The share of pulled rows that the cache held."""
        return self.store.stats().hit_rate

    def window(
        self, pattern: str, steps: int, seconds: float, checkpoint: bool
    ) -> dict[str, float]:
        """Train for `seconds`, checkpointing at the start what the window before has changed."""
        store, started, result = self.store, [], {}
        before = store.stats().written_bytes

        def begin(batch: int, logs: Any) -> None:
            if batch == 1:
                started.append(store.checkpoint())

        def end(logs: Any) -> None:  # ahead of the untimed checkpoint with which `fit` ends
            result["written"] = store.stats().written_bytes - before if started[0].done() else 0

        hook, recovery = keras.callbacks.LambdaCallback, CrashRecovery(run=str(store.step))
        callbacks = [hook(on_train_end=end), recovery, hook(on_batch_end=begin)] * checkpoint
        times = self.fit(self.data(pattern, steps, store.step).repeat(1000), seconds, callbacks)
        return {"step": sum(times) / len(times), **result}
