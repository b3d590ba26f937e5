"""The optimizers under test, restated without the engine.

An update takes an array library (NumPy, or TensorFlow's copy of it), the count of pushes, the
summed gradient, the weights and the slots. It returns the new weights and slots.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE, EPSILON, ACCUMULATOR = 0.05, 1e-7, 0.1
MOMENTUM, RHO, BETA_1, BETA_2, DECAY, L1, L2 = 0.9, 0.9, 0.9, 0.999, 0.004, 0.001, 0.001

State = tuple[Any, ...]


def _blend(old: Any, new: Any, keep: float) -> Any:
    return keep * old + (1 - keep) * new


def _sgd(xp: Any, t: Any, g: Any, w: Any) -> State:
    return (w - RATE * g,)


def _momentum(xp: Any, t: Any, g: Any, w: Any, m: Any) -> State:
    m = MOMENTUM * m - RATE * g
    return w + m, m


def _adagrad(xp: Any, t: Any, g: Any, w: Any, total: Any) -> State:
    total = total + g * g
    return w - RATE * g / xp.sqrt(total + EPSILON), total


def _rowwise_adagrad(xp: Any, t: Any, g: Any, w: Any, total: Any) -> State:
    total = total + xp.mean(g * g, axis=1, keepdims=True)
    return w - g * (RATE / xp.sqrt(total + EPSILON)), total


def _adadelta(xp: Any, t: Any, g: Any, w: Any, grads: Any, moves: Any) -> State:
    grads = _blend(grads, g * g, RHO)
    move = g * xp.sqrt((moves + EPSILON) / (grads + EPSILON))
    return w - RATE * move, grads, _blend(moves, move * move, RHO)


def _rmsprop(xp: Any, t: Any, g: Any, w: Any, v: Any) -> State:
    v = _blend(v, g * g, RHO)
    return w - RATE * g / xp.sqrt(v + EPSILON), v


def _centered_rmsprop(xp: Any, t: Any, g: Any, w: Any, v: Any, m: Any, mean: Any) -> State:
    v, mean = _blend(v, g * g, RHO), _blend(mean, g, RHO)
    m = MOMENTUM * m + RATE * g / xp.sqrt(v - mean * mean + EPSILON)
    return w - m, v, m, mean


def _ftrl(xp: Any, t: Any, g: Any, w: Any, total: Any, linear: Any) -> State:
    grown = total + g * g
    linear = linear + g - (xp.sqrt(grown) - xp.sqrt(total)) / RATE * w
    return (xp.clip(linear, -L1, L1) - linear) / (xp.sqrt(grown) / RATE + 2 * L2), grown, linear


def _adam_move(xp: Any, t: Any, m: Any, v: Any) -> Any:
    return m * (RATE * xp.sqrt(1 - BETA_2**t) / (1 - BETA_1**t)) / (xp.sqrt(v) + EPSILON)


def _adam(xp: Any, t: Any, g: Any, w: Any, m: Any, v: Any) -> State:
    m, v = _blend(m, g, BETA_1), _blend(v, g * g, BETA_2)
    return w - _adam_move(xp, t, m, v), m, v


def _amsgrad(xp: Any, t: Any, g: Any, w: Any, m: Any, v: Any, peak: Any) -> State:
    m, v = _blend(m, g, BETA_1), _blend(v, g * g, BETA_2)
    peak = xp.maximum(peak, v)
    return w - _adam_move(xp, t, m, peak), m, v, peak


def _adamw(xp: Any, t: Any, g: Any, w: Any, m: Any, v: Any) -> State:
    return _adam(xp, t, g, w * (1 - DECAY * RATE), m, v)


def _adamax(xp: Any, t: Any, g: Any, w: Any, m: Any, norm: Any) -> State:
    m, norm = _blend(m, g, BETA_1), xp.maximum(BETA_2 * norm, xp.abs(g))
    return w - m * (RATE / (1 - BETA_1**t)) / (norm + EPSILON), m, norm


def _nadam_shares(pushes: int) -> NDArray[np.float64]:
    """For each `t` from 1, the share of the gradient and that of the momentum."""
    schedule = BETA_1 * (1 - 0.5 * 0.96 ** np.arange(1, pushes + 2))
    shares = np.array([1 - schedule, schedule]) / (1 - schedule.cumprod())
    return np.stack([shares[0, :-1], shares[1, 1:]], axis=1)


_NADAM_SHARES = _nadam_shares(1000)  # They are constant by then.


def _nadam(xp: Any, t: Any, g: Any, w: Any, m: Any, v: Any) -> State:
    m, v = _blend(m, g, BETA_1), _blend(v, g * g, BETA_2)
    row = xp.asarray(t - 1, np.int32)
    shares = RATE * xp.take(xp.asarray(_NADAM_SHARES, g.dtype), row, axis=0, mode="clip")
    return w - (shares[0] * g + shares[1] * m) / (xp.sqrt(v / (1 - BETA_2**t)) + EPSILON), m, v


@dataclass(frozen=True)
class Formula:
    """An update, each slot's initial value, and the EmberVault optimizer that should match it."""

    update: Callable[..., State]
    slots: tuple[float, ...]
    kind: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def slot_width(self, dim: int) -> int:
        """The columns of a slot."""
        return 1 if self.update is _rowwise_adagrad else dim


FORMULAS = {
    "sgd": Formula(_sgd, (), "SGD"),
    "momentum": Formula(_momentum, (0,), "SGD", {"momentum": MOMENTUM}),
    "adagrad": Formula(_adagrad, (ACCUMULATOR,), "Adagrad"),
    "adadelta": Formula(_adadelta, (0, 0), "Adadelta", {"rho": RHO}),
    "rmsprop": Formula(_rmsprop, (0,), "RMSprop"),
    "centered-rmsprop": Formula(
        _centered_rmsprop, (0, 0, 0), "RMSprop", {"momentum": MOMENTUM, "centered": True}
    ),
    "ftrl": Formula(
        _ftrl,
        (ACCUMULATOR, 0),
        "Ftrl",
        {"l1_regularization_strength": L1, "l2_regularization_strength": L2},
    ),
    "rowwise-adagrad": Formula(_rowwise_adagrad, (ACCUMULATOR,), "RowwiseAdagrad"),
    "adam": Formula(_adam, (0, 0), "Adam"),
    "amsgrad": Formula(_amsgrad, (0, 0, 0), "Adam", {"amsgrad": True}),
    "adamw": Formula(_adamw, (0, 0), "AdamW", {"weight_decay": DECAY}),
    "adamax": Formula(_adamax, (0, 0), "Adamax"),
    "nadam": Formula(_nadam, (0, 0), "Nadam"),
}
