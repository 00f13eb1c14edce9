"""Regression losses, as functions of the residual u = score - y."""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxerm._core.checks import within
from jaxerm._core.module import Requirement
from jaxerm._core.namespace import xp
from jaxerm.losses._base import Lines, RegressionLoss


class Square(RegressionLoss):
    """u²/2."""

    quadratic: ClassVar[bool] = True
    _dispersed: ClassVar[bool] = True

    def phi(self, u: Array) -> Array:
        return u * u / 2

    def phi_prime(self, u: Array) -> Array:
        return u

    def phi_second(self, u: Array) -> Array:
        return xp.ones_like(u)

    def slope_range(self) -> tuple[Any, Any]:
        return -jnp.inf, jnp.inf

    def phi_conjugate(self, s: Array) -> Array:
        return s * s / 2


class Absolute(RegressionLoss):
    """|u|."""

    def lines(self) -> Lines:
        return (-1.0, 0.0), (1.0, 0.0)


class Huber(RegressionLoss):
    """u²/2 for |u| <= delta, and delta |u| - delta²/2 beyond."""

    delta: Any

    def requirements(self) -> Iterable[Requirement]:
        return [within("delta", self.delta, 0, ends="()")]

    def phi(self, u: Array) -> Array:
        slope = self.phi_prime(u)
        return slope * (u - slope / 2)

    def phi_prime(self, u: Array) -> Array:
        return xp.where(xp.abs(u) > self.delta, xp.sign(u) * self.delta, u)

    def phi_second(self, u: Array) -> Array:
        return xp.where(xp.abs(u) > self.delta, 0, xp.ones_like(u))

    def slope_range(self) -> tuple[Any, Any]:
        return -self.delta, self.delta

    def phi_conjugate(self, s: Array) -> Array:
        return s * s / 2


class Pinball(RegressionLoss):
    """max(-tau u, (1 - tau) u), whose minimiser is the tau-quantile."""

    tau: Any

    def requirements(self) -> Iterable[Requirement]:
        return [within("tau", self.tau, 0, 1, "()")]

    def lines(self) -> Lines:
        return (-self.tau, 0.0), (1 - self.tau, 0.0)


class EpsilonInsensitive(RegressionLoss):
    """max(|u| - epsilon, 0): support vector regression."""

    epsilon: Any

    def requirements(self) -> Iterable[Requirement]:
        return [within("epsilon", self.epsilon, 0)]

    def lines(self) -> Lines:
        return (-1.0, -self.epsilon), (0.0, 0.0), (1.0, -self.epsilon)
