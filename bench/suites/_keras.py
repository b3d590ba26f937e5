"""The DeepFM of the Keras suite on EmberVault."""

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
        store, started = self.store, []

        def begin(batch: int, logs: Any) -> None:
            if batch == 1 and checkpoint:
                started.append(store.checkpoint())

        trigger = keras.callbacks.LambdaCallback(on_batch_end=begin)
        data = self.data(pattern, steps, seed=store.step).repeat().take(10**6)
        before = store.stats().written_bytes
        recovery = _Unfinished(run=str(store.step))
        times = self.fit(data, seconds, [recovery, trigger] if checkpoint else [])
        durable = all(started_one.done() for started_one in started)
        written = store.stats().written_bytes - before
        return {"step": sum(times) / len(times), "written": written, "durable": durable}

    def commit(self) -> None:
        """Make the changes so far durable, untimed."""
        self.store.checkpoint().wait()


class _Unfinished(CrashRecovery):
    """Leaves out the checkpoint at the end of `fit`: its rows are the next window's to write."""

    def on_train_end(self, logs: Any = None) -> None:
        self._recovery.detach()
