"""Dense state and the position in the data, committed atomically with the rows."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import tensorflow as tf

from embervault.storage.protocol import StoreLike
from embervault.tfbridge import dense_state
from embervault.tfbridge.compat import build_optimizer
from embervault.tfbridge.embedding import bindings_of
from embervault.tfbridge.steps import STATE, steps_of
from embervault.tfbridge.temporary import TemporaryStore

_FORMAT = 1


class Position(NamedTuple):
    """How far a run has come. `batch` batches of `epoch` are done."""

    steps: int = 0
    epoch: int = 0
    batch: int = 0


def saved_state(store: StoreLike) -> dict[str, Any]:
    """What the last `Recovery` wrote about its run; empty if none has."""
    state: dict[str, Any] = json.loads(store.attachments.get(STATE, b"{}"))
    if state.get("format", _FORMAT) > _FORMAT:
        raise ValueError("the store was trained by a newer EmberVault: upgrade to resume it")
    return state


def saved_position(store: StoreLike) -> Position:
    """Where the store's run will resume."""
    state = saved_state(store)
    position = state.get("position", {})
    return Position(state.get("steps", 0), position.get("epoch", 0), position.get("batch", 0))


def store_of(model: Any, store: StoreLike | None = None) -> StoreLike:
    """The one lasting store that holds all the model's tables."""
    stores = {id(binding.store): binding.store for binding in bindings_of(model)}
    stores |= {} if store is None else {id(store): store}
    if not stores:
        raise ValueError("the model has no EmberVault Embedding: add one, or pass store=")
    if any(map(TemporaryStore.holds, stores.values())):
        raise ValueError(
            "a temporary store does not outlive a crash: give every Embedding store=Store(path)"
        )
    if len(stores) > 1:
        raise ValueError("tables in different stores cannot commit together: use one store")
    return next(iter(stores.values()))


class Recovery:
    """Crash recovery for a custom loop. Every checkpoint of the store holds one whole step.

        with Recovery(model, optimizer) as recovery:
            for batch in recovery.batches(dataset):
                train_step(batch)

    Args:
        model: A built model.
        optimizer: One optimizer or a list; by default, those that the model holds.
        store: By default, the store of the model's tables.
        extra: More variables to commit, such as those of metrics.
        metadata: Plain data that describes the run. A resume with other values is refused.

    Attributes:
        steps: Steps done, over all runs.
        position: Plain data of the caller's, committed with each step and restored.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        *,
        store: StoreLike | None = None,
        extra: Sequence[Any] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.store = store_of(model, store)
        self.steps = 0
        self.position: dict[str, Any] = {}
        if optimizer is None:
            optimizer = [value for value in vars(model).values() if _is_optimizer(value)]
        if not optimizer:
            raise ValueError("pass the optimizer, or compile the model")
        self._model, self._extra = model, list(extra)
        self._optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        self._metadata = json.loads(json.dumps(dict(metadata or {})))
        self._steps = steps_of(self.store)

    def restore(self) -> bool:
        """Load the store's last checkpoint, if any, and commit with the store from now on."""
        if not self._model.built:
            raise ValueError("build the model first, by calling it on a batch")
        if len(self._optimizers) == 1:  # of several, only the caller knows which trains what
            with self.strategy.scope():
                build_optimizer(self._optimizers[0], self._model.trainable_variables)
        resumed = bool(saved_state(self.store))
        if resumed:
            self.load()
        self.start()
        return resumed

    @property
    def strategy(self) -> Any:
        """The strategy that the model was made under."""
        return getattr(self._model, "distribute_strategy", None) or tf.distribute.get_strategy()

    def load(self, groups: Sequence[str] = ("model", "optimizer", "extra")) -> None:
        """Set the tables, and these groups of variables, to the store's last checkpoint."""
        state = saved_state(self.store)
        self._check_same_run(state)
        variables = self._variables()
        for group in groups:
            dense_state.check_layout(group, variables[group], state["layouts"][group])
        if self._steps.in_step or self._steps.rewritten or state["pushes"] != self._pushes():
            state = self._drop_uncommitted()
        for group in groups:
            data = self.store.attachments[f"keras/{group}"]
            dense_state.unpack(variables[group], state["layouts"][group], data)
        self.steps, self.position = state["steps"], state["position"]

    def start(self, abandoned: Callable[[], bool] | None = None) -> None:
        """Commit with the store, taking the model as it is, until `abandoned()` says to stop."""
        self._steps.abandoned = abandoned
        self.store.set_attachment_provider(self._attachments)
        self._steps.deferred = self._steps.provided = True
        self._steps.in_step = self._steps.rewritten = False
        self._steps.applied = 0

    def begin_step(self) -> None:
        """Say that variables are about to change. Optional: a push says so too."""
        self._steps.in_step = True

    def end_step(self) -> None:
        """Call after each step, outside `tf.function`. The store checkpoints when one is due."""
        if not tf.executing_eagerly():
            raise ValueError("call recovery.end_step() outside tf.function, after the whole step")
        self.steps += max(self._steps.applied, 1) if len(self._optimizers) == 1 else 1
        self._steps.end(self.store)

    def finish_step(self) -> None:
        """End a step that was begun, if it trained anything."""
        if self._steps.applied:
            self.end_step()
        self._steps.in_step = False

    def batches(self, data: Iterable[Any]) -> Iterator[Any]:
        """The batches of the whole run that are not done yet. Each one is a step."""
        for batch in itertools.islice(data, self.steps, None):
            self.begin_step()
            yield batch
            self._steps.applied = min(self._steps.applied, 1)
            self.end_step()

    def close(self) -> None:
        """Commit, and wait until that is durable."""
        self.finish_step()
        self.store.checkpoint().wait()
        self.detach()

    def detach(self) -> None:
        """Let the optimizer end steps again. Until it does, commits still hold the dense state."""
        self._steps.deferred, self._steps.abandoned = False, None

    def __enter__(self) -> Self:
        self.restore()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # Batch statistics may have moved, whether or not anything was pushed.
            self.begin_step()
            self.detach()

    def _variables(self) -> dict[str, list[Any]]:
        of_optimizers = [v for o in self._optimizers for v in dense_state.optimizer_variables(o)]
        inners = (getattr(o, "inner_optimizer", o) for o in self._optimizers)
        if any(getattr(inner, "gradient_accumulation_steps", None) for inner in inners):
            of_optimizers += [v for table in bindings_of(self._model) for v in table.accumulator()]
        return {
            "model": dense_state.model_variables(self._model),
            "optimizer": of_optimizers,
            "extra": dense_state.local_variables(self._extra),
            "metrics": dense_state.metric_variables(self._model),
        }

    def _pushes(self) -> dict[str, int]:
        return {binding.name: binding.table.pushes for binding in bindings_of(self._model)}

    def _attachments(self) -> dict[str, bytes] | None:
        if self._steps.in_step:
            return None
        packed = {group: dense_state.pack(found) for group, found in self._variables().items()}
        state = {"format": _FORMAT, "steps": self.steps, "position": self.position}
        state |= {"metadata": self._metadata, "pushes": self._pushes()}
        state["layouts"] = {group: layout for group, (layout, _) in packed.items()}
        values = {f"keras/{group}": data for group, (_, data) in packed.items()}
        return {STATE: json.dumps(state).encode(), **values}

    def _check_same_run(self, state: dict[str, Any]) -> None:
        saved, own = state["metadata"], self._metadata
        if differing := [key for key in sorted({*saved, *own}) if saved.get(key) != own.get(key)]:
            changes = (f"{key} was {saved.get(key)!r}, now {own.get(key)!r}" for key in differing)
            raise ValueError(f"the store holds a different run: {'; '.join(changes)}")
        if list(state["pushes"]) != list(self._pushes()):
            raise ValueError(
                f"the checkpoint is of a model with the tables {list(state['pushes'])}, but this "
                f"one has {list(self._pushes())}: give each Embedding the name that it had"
            )

    def _drop_uncommitted(self) -> dict[str, Any]:
        """Undo half a step, or a load of initial weights that the script repeats at each start."""
        if not (self._steps.in_step or self._steps.rewritten):
            raise _trained_apart()
        self.store.set_attachment_provider(None)
        # `versions()` lacks a checkpoint that is still in flight.
        self.store.revert(getattr(self.store, "version", 0) or self.store.versions()[-1].version)
        self._steps.in_step = self._steps.rewritten = self._steps.provided = False
        for binding in bindings_of(self._model):
            binding.reopen()
        state = saved_state(self.store)
        if state.get("pushes") != self._pushes():
            raise _trained_apart()
        return state


def _is_optimizer(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "apply_gradients")


def _trained_apart() -> ValueError:
    return ValueError(
        "the tables were trained or loaded without crash recovery, so the saved dense weights are "
        "from another step. Revert the store to a version from before that, or forget the dense "
        f"state with store.checkpoint(attachments={{{STATE!r}: None}})"
    )
