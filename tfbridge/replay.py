"""Bringing the data of a running `fit` to where an earlier run stopped."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from embervault.tfbridge.compat import KERAS_3, keras_frames


class RunningFit:
    """The `fit` that is calling `on_train_begin`.

    Attributes:
        callbacks: All its callbacks.
        first_epoch: Its `initial_epoch`.
    """

    def __init__(self, model: Any) -> None:
        name = "epoch_iterator" if KERAS_3 else "data_handler"
        frames = (frame for frame in keras_frames() if frame.f_code.co_name == "fit")
        frame = next((frame for frame in frames if name in frame.f_locals), None)
        if frame is None:
            raise ValueError("CrashRecovery works inside model.fit: in a custom loop use Recovery")
        found, self._frame, self._thread = frame.f_locals, frame, threading.get_ident()
        self._model, self._data = model, found[name]
        # An earlier `fit` may have failed while it was skipping.
        model.train_function = getattr(model.train_function, "unskipped", model.train_function)
        self.callbacks: list[Any] = found["callbacks"].callbacks
        self.first_epoch: int = found["initial_epoch"]

    def has_ended(self) -> bool:
        """Keras tells callbacks nothing when `fit` raises."""
        top = sys._current_frames().get(self._thread)
        return top is None or all(
            frame is not self._frame for frame, _ in traceback.walk_stack(top)
        )

    @property
    def batches_per_call(self) -> int:
        """How many batches one call of the train function takes."""
        return int(tf.convert_to_tensor(self._model.steps_per_execution))

    def build_everything(self) -> None:
        """Create the variables of the model, optimizer and metrics, by tracing one step."""
        model = self._model
        dataset = self._data._distributed_dataset if KERAS_3 else self._data._dataset

        def step(batch: Any) -> None:
            model.distribute_strategy.run(model.train_step, args=(batch,))

        tf.function(step, autograph=False).get_concrete_function(dataset.element_spec)

    def start_at(self, epoch: int | None) -> None:
        """Have the loop begin at `epoch`; None takes that back once the loop has begun."""
        model, hook = self._model, "_maybe_load_initial_counters_from_ckpt"
        if KERAS_3:
            model._initial_epoch = epoch
        elif epoch is None:
            vars(model).pop(hook, None)
        else:
            vars(model)[hook] = lambda *_: (epoch, 0)

    def replay(self, epochs: int, length: int) -> int:
        """Go through finished epochs of `length` batches, so that shuffling goes on as it would.

        An iterator that lasts one epoch is only started. Returns how many batches must still be
        read from the iterator that the loop gets.
        """
        data = self._data
        if not KERAS_3 and not data._adapter.should_recreate_iterator():
            return epochs * length
        for _ in range(epochs):
            if KERAS_3:
                self._replay_keras_3_epoch(length)
            else:
                discard(iter(data._dataset), 1)
                data._adapter.on_epoch_end()
        return 0

    def _replay_keras_3_epoch(self, length: int) -> None:
        data, per_call = self._data, self.batches_per_call
        calls = data.enumerate_epoch() if not hasattr(data, "__next__") else data
        with data.catch_stop_iteration():
            for number, (*_, iterator) in enumerate(calls):
                if data.steps_per_epoch or number == 0:
                    discard(iterator, per_call)
                if number * per_call >= length:
                    next(iter(()))  # as when the data runs out, which teaches Keras its length

    def skip(self, batches: int, unread: int, then: Callable[[], None]) -> None:
        """Make the train function pass over its first `batches`, and call `then` after them."""
        model, train = self._model, self._model.train_function

        def skipping(iterator: Any) -> Any:
            nonlocal batches, unread
            count = min(self.batches_per_call, batches)
            discard(iterator, unread + count)
            batches, unread = batches - count, 0
            if not batches:
                model.train_function = train
                then()
            return model.get_metrics_result() if count else train(iterator)

        vars(skipping)["unskipped"] = train
        model.train_function = skipping


def discard(iterator: Any, batches: int) -> None:
    """Read batches, or all that are left."""
    with contextlib.suppress(StopIteration):
        for _ in range(batches):
            next(iterator)
