"""`Recovery` as a callback of `model.fit`."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from embervault.storage.protocol import StoreLike
from embervault.tfbridge.compat import keras, layers_of
from embervault.tfbridge.recovery import Recovery, saved_state
from embervault.tfbridge.replay import RunningFit

# What Keras's callbacks remember from one epoch to the next.
_REMEMBERED = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")
_finished_fits: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class CrashRecovery(keras.callbacks.Callback):
    """Commits the whole training state with each checkpoint of the store, and resumes from it.

    Run the same script again and it goes on from the batch where the checkpoint was taken. Of
    several `fit` calls on one model, the finished ones are passed over. List this callback last.

    Args:
        store: By default, the store of the model's tables.
        metadata: Plain data that describes the run. A resume with other values is refused.
        run: A name for this pass over the data. With a new name, training goes on from the saved
            weights but starts at epoch 0: for a job that adds each day's data.
        skip: Whether to read and discard the batches that are done. With False the data must
            itself begin at `saved_position(store)`.

    Attributes:
        resumed_from_step: The steps that were already done when the last `fit` began.
    """

    def __init__(
        self,
        store: StoreLike | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        run: str | None = None,
        skip: bool = True,
    ) -> None:
        super().__init__()
        self._store, self._metadata, self._run, self._skip = store, metadata, run, skip
        self.resumed_from_step = 0

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        self._fit = fit = RunningFit(model)
        if not all(layer.built for layer in layers_of(model)):
            fit.build_everything()
        self._recovery = recovery = Recovery(model, store=self._store, metadata=self._metadata)
        self._skipping = self._passed_over = False
        self._offset, self._length = 0, 0
        self._remembered: list[Any] = []
        number = _finished_fits.get(model, 0)
        fresh = {"run": self._run, "fit": number, "epoch": fit.first_epoch, "batch": 0, "length": 0}
        state = saved_state(recovery.store)
        saved = state.get("position", {})
        same_run = bool(saved) and saved.get("run") == self._run
        if same_run and saved.get("fit", -1) > number:
            self._pass_over()
            return
        if same_run and saved.get("fit") == number:
            self._resume()
        else:
            if state and number == 0:
                fit.build_everything()
                recovery.load()
            recovery.steps, recovery.position = state.get("steps", 0), fresh
        self.resumed_from_step = recovery.steps
        recovery.start(_weakly(fit))

    def _pass_over(self) -> None:
        """A later `fit` of the script was running, and will restore its own optimizer."""
        self._recovery.load(["model"])
        self._passed_over, self.resumed_from_step = True, self._recovery.steps
        self._fit.start_at(self.params["epochs"])

    def _resume(self) -> None:
        fit, recovery = self._fit, self._recovery
        fit.build_everything()
        recovery.load()
        position = recovery.position
        self._remembered = position.get("callbacks", [])
        stopped_early = any(memory.get("stopped_epoch") for memory in self._remembered)
        if stopped_early or position["epoch"] >= self.params["epochs"]:
            fit.start_at(self.params["epochs"])
            return
        if any(getattr(callback, "restore_best_weights", False) for callback in fit.callbacks):
            message = "EarlyStopping lost its best weights, and will choose among later epochs"
            warnings.warn(f"{message}: use ModelCheckpoint(save_best_only=True)", stacklevel=1)
        if position["epoch"] < fit.first_epoch:
            position |= {"epoch": fit.first_epoch, "batch": 0}
        fit.start_at(position["epoch"])
        done = position["batch"] if self._skip else 0
        epochs = position["epoch"] - fit.first_epoch if self._skip else 0
        self._offset, self._skipping = position["batch"] - done, True
        fit.skip(done, fit.replay(epochs, position["length"]), self._after_skipping)

    def _after_skipping(self) -> None:
        """The epoch's start has reset the metrics, and may have changed the learning rate again."""
        if self._recovery.position["batch"]:
            self._recovery.finish_step()
            self._recovery.load(["optimizer", "metrics"])
            self._recovery.begin_step()
        self._skipping = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._fit.start_at(None)
        remembered, self._remembered = self._remembered, []
        if len(remembered) == len(self._remembering()):
            for callback, memory in zip(self._remembering(), remembered, strict=True):
                vars(callback).update(memory)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._waiting = True
        self._recovery.begin_step()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._waiting = False
        position, done = self._recovery.position, self._offset + batch + 1
        if done <= position["batch"]:  # skipped
            self._recovery.finish_step()
            return
        position["batch"] = done
        self._recovery.end_step()

    def on_test_begin(self, logs: Any = None) -> None:
        self._recovery.finish_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        position, length = self._recovery.position, self.params["steps"]
        ran_out = self._waiting or (length and position["batch"] - self._offset >= length)
        if ran_out or not self.model.stop_training:
            position |= {"epoch": epoch + 1, "batch": 0, "length": position["batch"]}
        position["callbacks"] = [_memory_of(callback) for callback in self._remembering()]
        self._offset = 0
        self._recovery.finish_step()

    def on_train_end(self, logs: Any = None) -> None:
        self._fit.start_at(None)
        _finished_fits[self.model] = _finished_fits.get(self.model, 0) + 1
        if not self._passed_over:
            self._recovery.close()
        del self._fit  # it holds the data

    def _remembering(self) -> list[Any]:
        kinds = keras.callbacks
        known = kinds.EarlyStopping, kinds.ReduceLROnPlateau, kinds.ModelCheckpoint
        return [callback for callback in self._fit.callbacks if isinstance(callback, known)]


def _weakly(fit: RunningFit) -> Callable[[], bool]:
    """The store must not keep the data of a failed `fit` alive."""
    reference = weakref.ref(fit)
    return lambda: (alive := reference()) is None or alive.has_ended()


def _memory_of(callback: Any) -> dict[str, Any]:
    values = {name: vars(callback)[name] for name in _REMEMBERED if name in vars(callback)}
    return {k: v if isinstance(v, int | None) else float(v) for k, v in values.items()}
