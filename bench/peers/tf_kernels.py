"""TensorFlow's fused sparse optimizers. Plain SGD needs none: it is one scatter."""

from typing import NamedTuple

from bench.formulas import EPSILON, L1, L2, MOMENTUM, RHO


class Kernel(NamedTuple):
    """An op, its names for the formula's slots and for any more that it needs, and its settings."""

    op: str
    slots: tuple[str, ...]
    settings: dict[str, float]


_DECAY = {"rho": RHO, "epsilon": EPSILON}

KERNELS = {
    "momentum": Kernel("ResourceSparseApplyKerasMomentum", ("accum",), {"momentum": MOMENTUM}),
    "adagrad": Kernel("ResourceSparseApplyAdagradV2", ("accum",), {"epsilon": EPSILON}),
    "adadelta": Kernel("ResourceSparseApplyAdadelta", ("accum", "accum_update"), _DECAY),
    "rmsprop": Kernel("ResourceSparseApplyRMSProp", ("ms", "mom"), _DECAY | {"momentum": 0.0}),
    "centered-rmsprop": Kernel(
        "ResourceSparseApplyCenteredRMSProp", ("ms", "mom", "mg"), _DECAY | {"momentum": MOMENTUM}
    ),
    "ftrl": Kernel(
        "ResourceSparseApplyFtrl", ("accum", "linear"), {"l1": L1, "l2": L2, "lr_power": -0.5}
    ),
}
