"""`wrap_optimizer`: a Keras optimizer that also trains tables."""

import dataclasses
import functools
import math
from typing import Any

import tensorflow as tf

from embervault.storage.optimizers import Optimizer
from embervault.tfbridge import gradients
from embervault.tfbridge.anchor import Anchor
from embervault.tfbridge.compat import HOST, KERAS_3, build_optimizer, is_legacy, keras, unconverted
from embervault.tfbridge.gradients import Pairs, Sparse
from embervault.tfbridge.kernels import Update
from embervault.tfbridge.steps import run_python
from embervault.tfbridge.tables import TableBinding
from embervault.tfbridge.translating import OPTIMIZERS, check_options, engine_optimizer

_Base: Any = object


class _Trainer:
    """The tables' side of one wrapped optimizer."""

    def __init__(self, own: Optimizer | None) -> None:
        self.own = own

    def push(self, plan: dict[TableBinding, Optimizer], updates: list[Update], rate: Any) -> Any:
        """Push each table's update, if any, and end the step.

        Returns a tensor for the dense update to wait for. It follows the first push, which refuses
        the gradients of a NaN loss; the other pushes run beside the dense update.
        """
        stores = {binding.steps: binding.store for binding in plan}

        def begin() -> None:
            for binding, optimizer in plan.items():
                self._take_over(binding, optimizer)
            for steps, store in stores.items():
                steps.before_pushes(store)

        def end() -> None:
            for steps, store in stores.items():
                steps.after_pushes(store)

        done = run_python(begin)
        for binding, update in zip(plan, updates, strict=False):
            with tf.control_dependencies(done[-1:]):
                done.append(binding.push(update, rate))
        with tf.device(HOST):
            with tf.control_dependencies(done[-1:]), tf.control_dependencies(run_python(end)):
                for steps in stores:  # later pulls in the same graph wait for this write
                    steps.order.assign(0, read_value=False)
            with tf.control_dependencies(done[:2]):
                return tf.identity(rate)

    def _take_over(self, binding: TableBinding, optimizer: Optimizer) -> None:
        """Checked at each step, since a load or another optimizer may have changed the table's."""
        if binding.trained_with is optimizer:
            return
        if binding.trainers[-1:] != [self]:
            present = binding.table.spec.optimizer
            if self in binding.trainers and type(present) is not type(optimizer):
                raise ValueError(
                    f"table {binding.name!r} keeps the state of one optimizer, and lost this "
                    f"one's to {type(present).__name__}: train it with one kind of optimizer, or "
                    "leave its layer out of the other's variables"
                )
            binding.trainers = [*(other for other in binding.trainers if other is not self), self]
        if binding.table.spec.optimizer != optimizer:
            binding.table.set_optimizer(optimizer)
        binding.trained_with = optimizer


class _Wrapped(_Base):
    """What is mixed into a stock optimizer's class."""

    stock_class: type

    def __init__(self, *args: Any, sparse: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trainer = _Trainer(Optimizer.from_json(sparse) if sparse else None)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        return config | {"sparse": self._trainer.own and self._trainer.own.to_json()}

    def _plan(self, variables: list[Any], sparse: Sparse) -> dict[TableBinding, Optimizer]:
        """The engine's optimizer for each table that has a gradient."""
        check_options(self)
        own = self._trainer.own
        optimizer = own or engine_optimizer(self, self.stock_class)
        plan = dict.fromkeys(sparse, optimizer)
        if not own and optimizer.weight_decay:
            for anchor in variables:
                trained = isinstance(anchor, Anchor) and anchor.binding in plan
                if trained and not self._use_weight_decay(anchor):
                    plan[anchor.binding] = dataclasses.replace(optimizer, weight_decay=None)
        return plan

    def _rate(self) -> Any:
        if self._trainer.own:
            return tf.constant(math.nan, tf.float64)
        if is_legacy(self):
            rate = self._decayed_lr(tf.float32)
        elif not KERAS_3 and callable(self._learning_rate):
            rate = self._learning_rate(self.iterations)
        else:
            rate = self.learning_rate
        return tf.cast(tf.convert_to_tensor(rate, dtype_hint=tf.float32), tf.float64)

    def _push(self, variables: list[Any], sparse: Sparse) -> Any:
        push = functools.partial(self._trainer.push, self._plan(variables, sparse))
        return gradients.once_per_worker(push, sparse, self._rate())


class _WrappedKeras3(_Wrapped):
    @unconverted
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        known = self._trainable_variables if trainable_variables is None else trainable_variables
        variables = list(known)
        if not any(isinstance(variable, Anchor) for variable in variables):
            super().apply(grads, trainable_variables)
            return
        dense, sparse = gradients.split(list(zip(grads, variables, strict=True)))
        build_optimizer(self, variables)
        pushed: list[Any] = []
        if sparse:
            if scale := self.loss_scale_factor:
                sparse = {table: gradients.scaled(g, 1 / scale) for table, g in sparse.items()}
            if getattr(self, "gradient_accumulation_steps", None):
                dense, pushed = self._push_when_due(variables, dense, sparse)
            else:
                sparse, factor = gradients.clipped(self, sparse, self._dense_to_clip(dense))
                if factor is not None:
                    dense = [(gradients.scaled(g, factor), variable) for g, variable in dense]
                pushed = [self._push(variables, sparse)]
        with tf.control_dependencies(pushed):
            if not sparse or any(gradient is not None for gradient, _ in dense):
                super().apply([g for g, _ in dense], [variable for _, variable in dense])
            else:
                self._counter().assign_add(1)

    def _counter(self) -> Any:
        """The variable that counts calls of `apply`. Later releases renamed it."""
        return self._iterations if hasattr(self, "_iterations") else self.iterations

    def _dense_to_clip(self, dense: Pairs) -> list[Any]:
        """The dense gradients as Keras will have them when it takes their global norm."""
        if not self.global_clipnorm:
            return []
        steps, scale = getattr(self, "gradient_accumulation_steps", None), self.loss_scale_factor
        totals = []
        for gradient, variable in dense:
            if gradient is not None:
                total = tf.convert_to_tensor(gradient) / (scale or 1)
                totals.append((total + self._accumulated(variable)) / steps if steps else total)
        return totals

    def _accumulated(self, variable: Any) -> Any:
        return self._accumulated_gradients[self._get_variable_index(variable)].value

    def _push_when_due(self, variables: list[Any], dense: Pairs, sparse: Sparse) -> tuple[Any, Any]:
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError("gradient_accumulation_steps needs one replica: use a larger batch")
        steps = self.gradient_accumulation_steps
        due = tf.equal((self._counter() + 1) % steps, 0)
        totals = {table: gradients.accumulate(table, g, due) for table, g in sparse.items()}
        means = {table: gradients.scaled(total, 1 / steps) for table, total in totals.items()}
        means, factor = gradients.clipped(self, means, self._dense_to_clip(dense))
        if factor is not None:
            # Keras adds its accumulator to the gradient: make that sum come out scaled.
            factor, scale = tf.where(due, factor, 1), self.loss_scale_factor or 1
            dense = [
                (tf.convert_to_tensor(g) * factor + self._accumulated(v) * scale * (factor - 1), v)
                for g, v in dense
                if g is not None
            ]
        idle = functools.partial(self._trainer.push, self._plan(variables, means), [], self._rate())
        return dense, [tf.cond(due, lambda: self._push(variables, means), idle)]


class _WrappedTfKeras(_Wrapped):
    @unconverted
    def apply_gradients(self, grads_and_vars: Any, name: Any = None, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        dense, sparse = gradients.split(pairs)
        build_optimizer(self, variables)
        if not sparse:
            return super().apply_gradients(dense, name=name, **kwargs)
        skip = kwargs.pop("skip_gradients_aggregation", False)
        aggregate = kwargs.pop("experimental_aggregate_gradients", True) and not skip
        replicated = tf.distribute.get_strategy().num_replicas_in_sync > 1
        if replicated and aggregate and gradients.clips(self):  # tf-keras clips the replicas' sum
            join = self._aggregate_gradients if is_legacy(self) else self.aggregate_gradients
            (dense, sparse), aggregate = gradients.split(join(pairs)), False
        sparse, factor = gradients.clipped(self, sparse, [gradient for gradient, _ in dense])
        if factor is not None:
            dense = [(gradients.scaled(gradient, factor), variable) for gradient, variable in dense]
        if replicated and not aggregate:
            sparse = {table: gradients.first_replica_only(g) for table, g in sparse.items()}
        with tf.control_dependencies([self._push(variables, sparse)]):
            if all(gradient is None for gradient, _ in dense):
                return gradients.count_iteration(self)
            kwargs["experimental_aggregate_gradients"] = aggregate
            return super().apply_gradients(dense, name=name, **kwargs)


@functools.cache
def _wrapped_class(stock_class: type) -> type:
    bases = (_WrappedKeras3 if KERAS_3 else _WrappedTfKeras, stock_class)
    kind = type(stock_class.__name__, bases, {"stock_class": stock_class, "__module__": __name__})
    name = ("Legacy" if is_legacy(stock_class) else "") + stock_class.__name__
    keras.utils.register_keras_serializable("embervault", name)(kind)
    return kind


def wrap_optimizer(optimizer: Any, *, sparse: Optimizer | None = None) -> Any:
    """Make a Keras optimizer (or its name) train tables too. It is changed in place, and returned.

    Each step pushes once to each table, and then calls `end_step()` on its store.

    Args:
        sparse: An `embervault.storage` optimizer for the tables, with its own learning rate. By
            default they follow the Keras optimizer.
    """
    if not isinstance(sparse, Optimizer | None):
        raise TypeError(
            "sparse must be an optimizer from embervault.storage, such as Adagrad(0.05)"
        )
    optimizer = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not hasattr(inner, "global_clipnorm"):
        raise TypeError(f"wrap_optimizer takes a Keras optimizer, not {type(optimizer).__name__}")
    if isinstance(inner, _Wrapped) and sparse is None:
        return optimizer
    stock_class: type = getattr(inner, "stock_class", type(inner))
    check_options(inner)
    if sparse is None:
        engine_optimizer(inner, stock_class)
    object.__setattr__(inner, "__class__", _wrapped_class(stock_class))
    inner._trainer = _Trainer(sparse)
    return optimizer


def _let_loss_scaling_check_slices() -> None:
    """`compile` adds this optimizer by itself under mixed_float16, and its check densifies."""
    check = keras.optimizers.LossScaleOptimizer.check_finite

    def check_finite(self: Any, grads: Any) -> Any:
        return check(self, [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads])

    keras.optimizers.LossScaleOptimizer.check_finite = check_finite


if KERAS_3:
    _let_loss_scaling_check_slices()
# Registered now, so that `load_model` finds them.
for _module in [keras.optimizers] if KERAS_3 else [keras.optimizers, keras.optimizers.legacy]:
    for _name in filter(functools.partial(hasattr, _module), OPTIMIZERS):
        _wrapped_class(getattr(_module, _name))
