"""Optimizers, with Keras's names, arguments and defaults.

Each applies Keras's dense update to the summed gradient of the rows that a push touches, and
leaves every other row alone. The formulas are in `ffi/engine/optimizers.inc`.
"""

import dataclasses
import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

from embervault.storage._settings import Settings


class Slot(NamedTuple):
    """One piece of optimizer state that is stored with every row."""

    name: str
    initial: float = 0.0
    signed: bool = False
    per_row: bool = False  # one value a row, not one a column


_BELOW_ONE = {"beta_1", "beta_2", "rho"}


@dataclass(frozen=True)
class Optimizer(Settings):
    """Base class. `weight_decay` shrinks a touched row by `weight_decay * learning_rate` first."""

    learning_rate: float = 0.001
    _: KW_ONLY
    weight_decay: float | None = None

    formula: ClassVar[str]
    """The name of the engine's kernel."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name = field.name
            if field.type is bool:
                object.__setattr__(self, name, bool(getattr(self, name)))
            elif name == "learning_rate_power":
                self._number(name, high=math.ulp(0))
            elif name == "momentum":
                self._number(name, 0, math.nextafter(1, 2))
            elif name != "weight_decay" or self.weight_decay is not None:
                self._number(name, 0, 1 if name in _BELOW_ONE else math.inf)

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The state that follows a row's weights, in stored order."""
        return ()


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, optionally with (Nesterov) momentum."""

    learning_rate: float = 0.01
    momentum: float = 0.0
    nesterov: bool = False
    formula = "sgd"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momentum", signed=True),) if self.momentum else ()


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Divides by the root of each column's summed squared gradients."""

    initial_accumulator_value: float = 0.1
    epsilon: float = 1e-7
    formula = "adagrad"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulator", self.initial_accumulator_value),)


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator a row, fed the mean of the squared gradient."""

    formula = "rowwise_adagrad"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulator", self.initial_accumulator_value, per_row=True),)


@dataclass(frozen=True)
class Adadelta(Optimizer):
    """Scales by the ratio of recent updates to recent gradients."""

    rho: float = 0.95
    epsilon: float = 1e-7
    formula = "adadelta"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulated_grad"), Slot("accumulated_delta_var"))


@dataclass(frozen=True)
class _Moments(Optimizer):
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momentum", signed=True), Slot("velocity"))


@dataclass(frozen=True)
class Adam(_Moments):
    """Lazy Adam: only touched rows move, and `t` counts the table's pushes."""

    amsgrad: bool = False
    formula = "adam"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return super().slots + ((Slot("velocity_hat"),) if self.amsgrad else ())


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with weight decay on by default, and as its second argument."""

    weight_decay: float | None = dataclasses.field(default=0.004, kw_only=False)
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False
    formula = "adam"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Adam(amsgrad=self.amsgrad).slots


@dataclass(frozen=True)
class Adamax(_Moments):
    """Adam on the infinity norm."""

    formula = "adamax"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momentum", signed=True), Slot("norm"))


@dataclass(frozen=True)
class Nadam(_Moments):
    """Adam with Nesterov momentum."""

    formula = "nadam"


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """Divides by the root of a moving average of squared gradients."""

    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7
    centered: bool = False
    formula = "rmsprop"

    @property
    def slots(self) -> tuple[Slot, ...]:
        momentum = (Slot("momentum", signed=True),) if self.momentum else ()
        average = (Slot("average_gradient", signed=True),) if self.centered else ()
        return (Slot("velocity"), *momentum, *average)


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """Follow the regularized leader, with L1, L2 and shrinkage terms."""

    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0
    formula = "ftrl"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulator", self.initial_accumulator_value), Slot("linear", signed=True))
