"""A penalty with a lower and an upper bound on each coefficient."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import soft_threshold, times
from jaxerm.regularizers._base import Regularizer, is_semismooth
from jaxerm.regularizers._model import Coupling, RegularizerModel


class Bounded(Regularizer):
    """What `lower=` and `upper=` make of a penalty. The bounds may be infinite."""

    inner: Regularizer
    lower: Array
    upper: Array

    separable: ClassVar[bool] = True
    """As far as steps go: `_pooled` makes them suit the penalty."""

    @property
    def _semismooth(self) -> bool:  # type: ignore[override]
        return is_semismooth(self.inner)

    def penalty(self, theta: Array) -> Array:
        return self.inner.penalty(theta)

    def prox(self, v: Array, step: ArrayLike) -> Array:
        step = self._pooled(jnp.zeros_like(v) + step)
        return self.inner._prox_within(v, step, self.lower, self.upper)

    def retract(self, theta: Array) -> Array:
        return jnp.clip(self.inner.retract(theta), self.lower, self.upper)

    def fenchel_gap(self, theta: Array, v: Array) -> tuple[Array, Array]:
        left = self._unabsorbed(theta, v)
        gap, factor = self.inner.fenchel_gap(theta, left)
        return gap + factor * jnp.sum(self._cost(theta, v - left)), factor

    def unrestrained(self) -> Any:
        return self.inner.unrestrained() & ((self.lower == -jnp.inf) | (self.upper == jnp.inf))

    def _worst_gap(self, theta: Array, v: Array, error: Array) -> tuple[Array, Array]:
        low, high = (self._unabsorbed(theta, end) for end in (v - error, v + error))
        cost = jnp.maximum(self._cost(theta, v - error - low), self._cost(theta, v + error - high))
        whole = (low == v - error) & (high == v + error)
        v, error = jnp.where(whole, v, (low + high) / 2), jnp.where(whole, error, (high - low) / 2)
        gap, factor = self.inner._worst_gap(theta, v, error)
        return gap + factor * jnp.sum(cost), factor

    def _unabsorbed(self, theta: Array, v: Array) -> Array:
        """Return the part of v that is left to the penalty: no more than its slope at a bound."""
        low, high = (
            jnp.where(jnp.isinf(end), end, self.inner._slope_at(theta, jnp.nan_to_num(end + 0 * v)))
            for end in (self.lower, self.upper)
        )
        return jnp.clip(v, low, high)

    def _cost(self, theta: Array, push: Array) -> Array:
        """Return what each bound adds to the gap for the push that it takes."""
        return times(jnp.where(push > 0, self.upper, self.lower) - theta, push)

    def _model(self, like: Array) -> RegularizerModel:
        return _BoundedModel(self, like)

    def _pooled(self, values: Array) -> Array:
        return self.inner._pooled(values)

    def _restricted(self, chosen: Array) -> Regularizer:
        lower, upper = (end[chosen] if end.ndim else end for end in (self.lower, self.upper))
        return Bounded(self.inner._restricted(chosen), lower, upper)

    def _kkt_violation(self, theta: Array, v: Array) -> Array:
        blocked = jnp.where(v > 0, self.upper <= theta, self.lower >= theta)
        return self.inner._kkt_violation(theta, jnp.where(blocked, 0, v))

    @property
    def _selects(self) -> bool:
        return self.inner._selects

    def _blocks(self, direction: Array) -> Any:
        return jnp.where(direction > 0, self.upper < jnp.inf, self.lower > -jnp.inf)

    def _common_part(self, theta: Array) -> tuple[Array, Any]:
        free = (self.lower == -jnp.inf) & (self.upper == jnp.inf)
        free = jnp.broadcast_to(free, theta.size).reshape(theta.shape)[0]
        common, known = self.inner._common_part(theta)
        return jnp.where(free, common, 0), known & free


class _BoundedModel(RegularizerModel):
    regularizer: Bounded

    def __init__(self, regularizer: Bounded, like: Array) -> None:
        super().__init__(regularizer, like)
        self.inner = regularizer.inner._model(like)

    def gap(self, theta: Array, v: Array, rounding: Array) -> tuple[Array, Array]:
        left = self.regularizer._unabsorbed(theta, v)
        gap, factor = self.inner.gap(theta, left, rounding)
        cost = self.regularizer._cost(theta, soft_threshold(v - left, rounding))
        return gap + factor * jnp.sum(cost), factor

    def subgradient(self, theta: Array, v: Array, rounding: Array) -> Array:
        left = self.regularizer._unabsorbed(theta, v)
        own = self.inner.subgradient(theta, left, rounding)
        return jnp.where(self.absorbs(theta, v, rounding), v, own)

    def absorbs(self, theta: Array, v: Array, error: Array) -> Any:
        bounded = self.regularizer
        push = v - bounded._unabsorbed(theta, v)
        return (jnp.abs(push) > error) & (bounded._cost(theta, push) == 0)

    def costly(self, error: Array, objective: Array, budget: Array) -> Array:
        return self.inner.costly(error, objective, budget) & (error > 0)

    def curvature(self, theta: Array, multipliers: Array) -> Array:
        return self.inner.curvature(theta, multipliers)

    def coupling(self, theta: Array, free: Array) -> Coupling | None:
        return self.inner.coupling(theta, free)
