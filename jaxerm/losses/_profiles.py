"""The profiles of log-link losses, whose shape differs from row to row.

With u the logarithm of the mean over the target, half a deviance is a sum of terms eᵗ - 1 - t. They
are summed as a series near zero, so that nothing cancels however large the counts.
"""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, epsilon, norm
from jaxerm._core.control import loop
from jaxerm._core.namespace import numpy_version, xp
from jaxerm.losses._base import SATURATED_MARGIN, Loss, Mean

_MOST_NEWTON_STEPS = 50


def _series(t: Array) -> Array:
    """Return (eᵗ - 1 - t)/t² where |t| < 1, and anything finite elsewhere."""
    t, total = xp.where(xp.abs(t) < 1, t, 0), xp.zeros_like(t)
    for k in range(11 if t.dtype == xp.float32 else 19, 1, -1):
        total = total * t + 1 / math.factorial(k)
    return total


# Under `jit` the series is traced once for each shape.
_series = numpy_version(_series)(jax.jit(_series))


def remainder(t: Array) -> Array:
    """Return eᵗ - 1 - t."""
    return xp.where(xp.abs(t) < 1, t * t * _series(t), xp.exp(t) - 1 - t)


def _remainder_over(rate: Any, u: Array) -> Array:
    """Return (exp(rate u) - 1 - rate u)/rate, which is zero at a rate of zero."""
    t = rate * u
    return xp.where(xp.abs(t) < 1, t * u * _series(t), divide(xp.exp(t) - 1 - t, rate))


def _log_mean(mean: Mean, factors: Array, exponents: Array, used: Any) -> Array:
    """Return log mean(factors exp(exponents)) over the rows that are used, without overflow."""
    exponents = jnp.where((used != 0) & (factors > 0), exponents, -jnp.inf)
    top = jnp.nan_to_num(exponents.max(-1, keepdims=exponents.ndim > 1), neginf=0)
    return top + jnp.log(mean(factors * jnp.exp(exponents - top)))


class _LogLinkProfile(Loss):
    y: Array

    _by_row: ClassVar[bool] = True

    @property
    def _ignores_outliers(self) -> bool:
        return False

    def _take_rows(self, chosen: Array) -> Loss:
        return self.replace(y=self.y[..., chosen])

    def _terms(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """Give phi'(u) = A exp(au) - B exp(-bu), with a + b = 1, as ((A, a), (B, b))."""
        raise NotImplementedError

    def _best_constant(self, sign: Array, shift: Array, mean: Mean) -> Array:
        (A, a), (B, b) = self._terms()
        shift = shift + jnp.zeros_like(self.y)
        up, down = _log_mean(mean, A, -a * shift, sign), _log_mean(mean, B, b * shift, sign)
        return jnp.where(down > -jnp.inf, down - up, -SATURATED_MARGIN - up) * jnp.sign(sign.sum())

    def _escape(self, like: Array) -> Any:
        return -(self.y == 0).astype(like.dtype)

    def _infimum(self, baseline: Array) -> Array:
        return jnp.zeros_like(baseline)


class PoissonProfile(_LogLinkProfile):
    """y(eᵘ - 1 - u), or eᵘ where y = 0."""

    def phi(self, u: Array) -> Array:
        # The last term is zero, but its derivative in y is not.
        return xp.where(self.y > 0, self.y * remainder(u), xp.exp(u) - self.y * u)

    def phi_prime(self, u: Array) -> Array:
        rise = xp.where(xp.abs(u) < 1, u + u * u * _series(u), xp.exp(u) - 1)
        return xp.where(self.y > 0, self.y * rise, xp.exp(u) - self.y)

    def phi_second(self, u: Array) -> Array:
        return xp.where(self.y > 0, self.y, 1) * xp.exp(u)

    def slope_range(self) -> tuple[Any, Any]:
        return -self.y, jnp.inf

    def phi_conjugate(self, s: Array) -> Array:
        counted = jnp.sign(self.y)
        t = s / jnp.where(self.y > 0, self.y, 1)
        ratio = counted + t
        u = jnp.log(jnp.where(ratio > 0, ratio, 1)) + divide(t - (ratio - counted), ratio)
        near = (self.y > 0) & (jnp.abs(u) < 1) & (ratio > 0)
        return jnp.where(near, (self.y + s) * u * u * _series(-u), (self.y + s) * u - s)

    def _terms(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        return (jnp.where(self.y > 0, self.y, 1), 1), (self.y, 0)


class _Root(NamedTuple):
    at: Array
    step: Array
    steps: Array


class TweedieProfile(_LogLinkProfile):
    """yᵃ[(exp(au) - 1)/a + (exp(-bu) - 1)/b], or exp(au)/a where y = 0, for b = 1 - a."""

    a: Array

    def _terms(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        size = xp.where(self.y > 0, self.y, 1) ** self.a
        return (size, self.a), (xp.where(self.y > 0, size, self.y), 1 - self.a)

    def phi(self, u: Array) -> Array:
        (A, a), (B, b) = self._terms()
        falling = _remainder_over(b, xp.where(self.y > 0, -u, xp.minimum(-u, SATURATED_MARGIN)))
        positive = A * _remainder_over(a, u)
        return xp.where(self.y > 0, positive, divide(xp.exp(a * u), a) - B * u) + B * falling

    def phi_prime(self, u: Array) -> Array:
        (A, a), (B, b) = self._terms()
        rising = A * xp.where(self.y > 0, xp.expm1(a * u), xp.exp(a * u))
        inside = xp.where(self.y > 0, u, xp.maximum(u, -SATURATED_MARGIN))
        return rising - B * (xp.expm1(-b * inside) + (self.y == 0))

    def phi_second(self, u: Array) -> Array:
        (A, a), (B, b) = self._terms()
        inside = xp.where(self.y > 0, u, xp.maximum(u, -SATURATED_MARGIN))
        return A * a * xp.exp(a * u) + B * b * xp.exp(-b * inside)

    def slope_range(self) -> tuple[Any, Any]:
        (A, a), (B, b) = self._terms()
        return jnp.where((b == 0) | (B == 0), -B, -jnp.inf), jnp.where(a == 0, A, jnp.inf)

    def phi_conjugate(self, s: Array) -> Array:
        """Solve log(exp|u| - 1) - rate |u| = log|s/A|: Newton's steps rise to it, by concavity."""
        (A, a), (_, b) = self._terms()
        solving = (self.y > 0) & (s != 0)
        t, rate = jnp.where(solving, jnp.abs(s / A), 1 / 2), jnp.where(s > 0, b, a)

        def newton(root: _Root) -> _Root:
            share = -jnp.expm1(-root.at)
            step = (jnp.log(t / share) - (1 - rate) * root.at) / (1 / share - rate)
            return _Root(root.at + step, step / root.at, root.steps + 1)

        def going(root: _Root) -> Array:
            unsettled = norm(root.step.ravel(), jnp.inf) > epsilon(s) ** 0.5
            return unsettled & (root.steps < _MOST_NEWTON_STEPS)

        start = jnp.log1p(t + 0 * rate)
        root = loop(going, newton, _Root(start, jnp.ones_like(start), jnp.int32(0)))
        u = jnp.sign(s) * root.at
        found = jnp.where(jnp.abs(root.step) <= epsilon(s) ** 0.5, s * u - self.phi(u), jnp.inf)
        at_zero = divide(s * (jnp.log(jnp.where(s > 0, s, 1)) - 1), a)
        return jnp.where(self.y > 0, found, at_zero)
