"""Initializers, with Keras's names, arguments and defaults.

An unseen row is a pure function of (seed, id). Every distribution is handed to the engine as
the knots of a piecewise-linear quantile function, so one formula serves them all. In wrapping
unsigned 64-bit arithmetic, with `mix` as SplitMix64's finaliser and G = 0x9E3779B97F4A7C15:

    key   = mix(id ^ mix(seed + G))
    u     = mix(key + (column + 1) * G) >> 40            # 24 bits
    x     = float64(u) * (len(knots) - 1) / 2**24
    k     = floor(x)
    value = knots[k] + (x - k) * (knots[k + 1] - knots[k])   # float64, then cast to the row type
"""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from embervault.storage._settings import Settings

Knots = NDArray[np.float64]

_INTERVALS = 4096
# The standard deviation of a unit normal that is cut at two deviations.
_TRUNCATED_STDDEV = 0.87962566103423978


@functools.cache
def _normal_knots(*, truncated: bool) -> Knots:
    normal = NormalDist()
    tail = normal.cdf(-2) if truncated else 0.0
    inner = [normal.inv_cdf(tail + (1 - 2 * tail) * k / _INTERVALS) for k in range(1, _INTERVALS)]
    # An uncut tail ends where the last interval gets the true tail's mean.
    end = 2.0 if truncated else 2 * normal.pdf(inner[-1]) * _INTERVALS - inner[-1]
    # Rounding removes the last bits, in which math libraries differ.
    return np.array([round(knot * 2**16) / 2**16 for knot in (-end, *inner, end)])


@dataclass(frozen=True)
class Initializer(Settings):
    """Base class."""

    def knots(self, vocabulary_size: int | None, dim: int) -> Knots:
        """Evenly spaced quantiles of the distribution, from its least value to its greatest."""
        return np.zeros(2)


@dataclass(frozen=True)
class Zeros(Initializer):
    """Every value is 0."""


@dataclass(frozen=True)
class Ones(Initializer):
    """Every value is 1."""

    def knots(self, vocabulary_size: int | None, dim: int) -> Knots:
        return np.ones(2)


@dataclass(frozen=True)
class Constant(Initializer):
    """Every value is `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        self._number("value")

    def knots(self, vocabulary_size: int | None, dim: int) -> Knots:
        return np.full(2, self.value)


@dataclass(frozen=True)
class RandomUniform(Initializer):
    """Uniform between `minval` and `maxval`. With no `seed`, the table's name gives one."""

    minval: float = -0.05
    maxval: float = 0.05
    seed: int | None = None

    def __post_init__(self) -> None:
        self._number("minval")
        self._number("maxval", low=self.minval)
        self._optional_integer("seed", -(2**63), 2**64 - 1)

    def knots(self, vocabulary_size: int | None, dim: int) -> Knots:
        return np.array([self.minval, self.maxval])


@dataclass(frozen=True)
class RandomNormal(Initializer):
    """Normal, with tails that end at four deviations."""

    mean: float = 0.0
    stddev: float = 0.05
    seed: int | None = None
    truncated: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._number("mean")
        self._number("stddev", low=0)
        self._optional_integer("seed", -(2**63), 2**64 - 1)

    def knots(self, vocabulary_size: int | None, dim: int) -> Knots:
        return self.mean + self.stddev * _normal_knots(truncated=self.truncated)


@dataclass(frozen=True)
class TruncatedNormal(RandomNormal):
    """Normal, cut at two deviations."""

    truncated = True


@dataclass(frozen=True)
class _VarianceScaling(Initializer):
    """As in Keras, for a matrix of shape (vocabulary_size, dim)."""

    seed: int | None = None
    scale: ClassVar[float] = 1.0
    average_fans: ClassVar[bool] = False
    uniform: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._optional_integer("seed", -(2**63), 2**64 - 1)

    def knots(self, vocabulary_size: int | None, dim: int) -> Knots:
        if vocabulary_size is None:
            raise ValueError(f"{type(self).__name__} needs the table's vocabulary_size")
        fan = (vocabulary_size + dim) / 2 if self.average_fans else vocabulary_size
        if self.uniform:
            limit = math.sqrt(3 * self.scale / fan)
            return np.array([-limit, limit])
        stddev: float = math.sqrt(self.scale / fan) / _TRUNCATED_STDDEV
        return stddev * _normal_knots(truncated=True)


class GlorotNormal(_VarianceScaling):
    """Truncated normal of variance 2 / (vocabulary_size + dim)."""

    average_fans = True


class GlorotUniform(_VarianceScaling):
    """Uniform of variance 2 / (vocabulary_size + dim)."""

    average_fans = uniform = True


class HeNormal(_VarianceScaling):
    """Truncated normal of variance 2 / vocabulary_size."""

    scale = 2.0


class HeUniform(_VarianceScaling):
    """Uniform of variance 2 / vocabulary_size."""

    scale = 2.0
    uniform = True


class LecunNormal(_VarianceScaling):
    """Truncated normal of variance 1 / vocabulary_size."""


class LecunUniform(_VarianceScaling):
    """Uniform of variance 1 / vocabulary_size."""

    uniform = True
