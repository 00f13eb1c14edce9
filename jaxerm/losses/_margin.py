"""Classification losses, as functions of the margin u = y * score."""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlog1py, xlogy
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import as_float, divide
from jaxerm._core.checks import within
from jaxerm._core.module import Requirement
from jaxerm._core.namespace import xp
from jaxerm.losses._base import SATURATED_MARGIN, Lines, MarginLoss, Mean
from jaxerm.losses._softmax import Misclassification


class Quadratic(MarginLoss):
    """(1 - u)²: least squares on the labels."""

    quadratic: ClassVar[bool] = True

    def phi(self, u: Array) -> Array:
        return xp.square(1 - u)

    def phi_prime(self, u: Array) -> Array:
        return 2 * (u - 1)

    def phi_second(self, u: Array) -> Array:
        return xp.full_like(u, 2)

    def slope_range(self) -> tuple[Any, Any]:
        return -jnp.inf, jnp.inf

    def phi_conjugate(self, s: Array) -> Array:
        return s + s * s / 4


def _decay(u: Array) -> Array:
    """Return exp(-|u|), written so that each branch has the right derivatives at 0."""
    return xp.exp(xp.where(u > 0, -u, u))


class Logistic(MarginLoss):
    """log(1 + exp(-u))."""

    link: ClassVar[str] = "logit"
    _dispersed: ClassVar[bool] = False

    def phi(self, u: Array) -> Array:
        return xp.where(u > 0, 0, -u) + xp.log1p(_decay(u))

    def phi_prime(self, u: Array) -> Array:
        return -xp.where(u > 0, _decay(u), 1) / (1 + _decay(u))

    def phi_second(self, u: Array) -> Array:
        return _decay(u) / xp.square(1 + _decay(u))

    def slope_range(self) -> tuple[Any, Any]:
        return -1.0, 0.0

    def phi_conjugate(self, s: Array) -> Array:
        return xlogy(-s, -s) + xlog1py(1 + s, s)

    def _majorizing_curvature(self, score: Array) -> Array:
        """That of Jaakkola and Jordan (2000)."""
        return divide(jnp.tanh(score / 2), 2 * score, 1 / 4)

    def _best_constant(self, sign: Array, shift: Array, mean: Mean) -> Array:
        if shift.ndim:
            return super()._best_constant(sign, shift, mean)
        odds = jnp.log(mean(sign > 0)) - jnp.log(mean(sign < 0))
        return jnp.clip(odds, -SATURATED_MARGIN, SATURATED_MARGIN)


class Hinge(MarginLoss):
    """max(1 - u, 0): the support vector machine."""

    def lines(self) -> Lines:
        return (-1.0, 1.0), (0.0, 0.0)


class SquaredHinge(MarginLoss):
    """max(1 - u, 0)²."""

    def phi(self, u: Array) -> Array:
        return xp.square(xp.where(u >= 1, 0, 1 - u))

    def phi_prime(self, u: Array) -> Array:
        return 2 * xp.where(u >= 1, 0, u - 1)

    def phi_second(self, u: Array) -> Array:
        return xp.where(u >= 1, 0, xp.full_like(u, 2))

    def slope_range(self) -> tuple[Any, Any]:
        return -jnp.inf, 0.0

    def phi_conjugate(self, s: Array) -> Array:
        return s + s * s / 4


class Exponential(MarginLoss):
    """exp(-u): the loss of AdaBoost."""

    def phi(self, u: Array) -> Array:
        return xp.exp(-u)

    def phi_prime(self, u: Array) -> Array:
        return -xp.exp(-u)

    def phi_second(self, u: Array) -> Array:
        return xp.exp(-u)

    def slope_range(self) -> tuple[Any, Any]:
        return -jnp.inf, 0.0

    def phi_conjugate(self, s: Array) -> Array:
        return s + xlogy(-s, -s)


def _huber_above_zero(shortfall: Array, width: Any) -> Array:
    """Return 0 below zero, shortfall²/2 up to `width`, and the tangent line beyond."""
    shortfall = xp.where(shortfall <= 0, 0, shortfall)
    slope = _huber_slope(shortfall, width)
    return slope * (shortfall - slope / 2)


def _huber_slope(shortfall: Array, width: Any) -> Array:
    return xp.where(shortfall <= 0, 0, xp.where(shortfall > width, width, shortfall))


def _huber_curvature(shortfall: Array, width: Any) -> Array:
    return xp.where((shortfall <= 0) | (shortfall > width), 0, xp.ones_like(shortfall))


class ModifiedHuber(MarginLoss):
    """max(1 - u, 0)² for u >= -1, and -4u below (Zhang, 2004)."""

    def phi(self, u: Array) -> Array:
        return 2 * _huber_above_zero(1 - u, 2)

    def phi_prime(self, u: Array) -> Array:
        return -2 * _huber_slope(1 - u, 2)

    def phi_second(self, u: Array) -> Array:
        return 2 * _huber_curvature(1 - u, 2)

    def slope_range(self) -> tuple[Any, Any]:
        return -4.0, 0.0

    def phi_conjugate(self, s: Array) -> Array:
        return s + s * s / 4


class SmoothedHinge(MarginLoss):
    """max(1 - u, 0)²/(2 gamma) for u >= 1 - gamma, and 1 - u - gamma/2 below."""

    gamma: Any

    def requirements(self) -> Iterable[Requirement]:
        return [within("gamma", self.gamma, 0, 1, "(]")]

    def phi(self, u: Array) -> Array:
        return _huber_above_zero(1 - u, self.gamma) / self.gamma

    def phi_prime(self, u: Array) -> Array:
        return -_huber_slope(1 - u, self.gamma) / self.gamma

    def phi_second(self, u: Array) -> Array:
        return _huber_curvature(1 - u, self.gamma) / self.gamma

    def slope_range(self) -> tuple[Any, Any]:
        return -1.0, 0.0

    def phi_conjugate(self, s: Array) -> Array:
        return s + self.gamma * s * s / 2

    def smoothness(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        return jnp.where(as_float(score_bound) >= 1 - self.gamma, 1 / as_float(self.gamma), 0)


class Perceptron(MarginLoss):
    """max(-u, 0): convex but not calibrated, so for evaluation and theory only."""

    trainable: ClassVar[bool] = False

    def lines(self) -> Lines:
        return (-1.0, 0.0), (0.0, 0.0)


class _Step(MarginLoss):
    """A loss that falls from 1 to 0, and so is not convex."""

    convex: ClassVar[bool] = False
    trainable: ClassVar[bool] = False

    def slope_range(self) -> tuple[Any, Any]:
        return 0.0, 0.0

    def phi_conjugate(self, s: Array) -> Array:
        return jnp.zeros_like(s)

    def width(self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf) -> Array:
        return 1 - self.phi(as_float(score_bound))


class ZeroOne(_Step):
    """1 where sign(score) is not the label, with sign(0) = +1. For evaluation only.

    In the risk of a softmax fit, it is 1 where the first class of highest score is not the label.
    """

    def phi(self, u: Array) -> Array:
        return xp.heaviside(-u, 0).astype(u.dtype)

    def phi_prime(self, u: Array) -> Array:
        return 0 * u

    def __call__(self, y: ArrayLike, score: ArrayLike) -> Array:
        _, sign, u = self._argument(y, score)
        return xp.where(u == 0, (1 - sign) / 2, self.phi(u))

    def _for_classes(self, count: int) -> Misclassification:
        return Misclassification(count)

    def lipschitz(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        return jnp.full_like(as_float(score_bound), jnp.inf)


class Ramp(_Step):
    """clip(1 - u/gamma, 0, 1): the loss of margin bounds. For evaluation and theory only."""

    gamma: Any

    def requirements(self) -> Iterable[Requirement]:
        return [within("gamma", self.gamma, 0, ends="()")]

    def phi(self, u: Array) -> Array:
        return xp.clip(1 - u / self.gamma, 0, 1)

    def lipschitz(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        return jnp.ones_like(as_float(score_bound)) / self.gamma
