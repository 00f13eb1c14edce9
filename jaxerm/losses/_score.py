"""A loss of your own in the target and the score."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import as_float
from jaxerm._core.checks import finite
from jaxerm._core.module import Requirement
from jaxerm._core.roots import FAR, nearest_minimizer
from jaxerm.losses._base import Loss, Mean, RowwiseLoss, slope_rises

_PROBED_ROWS = 32
_LEVEL, _FAR_ENOUGH = 1e-4, 8
"""A loss falls for ever if its slope has sunk to this share, so far from zero, and never turns."""


class ScoreLoss(RowwiseLoss):
    """Any loss that is convex and differentiable in the score, and has a lower bound for each y.

    Define `value`, which must be finite at every score. It may be negative. Set `link` to "log" if
    `Fit.predict` should give exp(score). Annotated attributes become fields.

    >>> class Geometric(je.losses.ScoreLoss):
    ...     link = "log"
    ...     def value(self, y, score):
    ...         return (y + 1) * jnp.logaddexp(score, 0) - y * score
    >>> float(Geometric().derivative(1.0, 0.0).round(6))
    0.0
    """

    def value(self, y: Array, score: Array) -> Array:
        """Evaluate the loss, elementwise."""
        raise NotImplementedError(f"{type(self).__name__} must define `value`.")

    def __call__(self, y: ArrayLike, score: ArrayLike) -> Array:
        return self.value(as_float(y), as_float(score))

    def conjugate(self, y: ArrayLike, slope: ArrayLike) -> Array:
        profile = self._profile(as_float(y))
        return super().conjugate(y, slope) - profile._constant()

    def chart(self, y: Array) -> tuple[Any, Any]:
        return 1, 0

    def _profile(self, y: Array) -> "_ScoreProfile":
        row = _Row(*lax.stop_gradient((self, y)))
        lowest = row._where_slope_is(jnp.zeros_like(y))
        ends = jax.vmap(lambda own: _Row(row.loss, own).slope_range())(row.y.ravel())
        low, high = (end.reshape(y.shape) for end in ends)
        return _ScoreProfile(self, y, lowest, row.phi(lowest), low, high)

    def _target_requirement(self, y: Any) -> Requirement:
        with jax.ensure_compile_time_eval():
            holds = finite("y", y).holds & _is_bounded(self, y)
        name = type(self).__name__
        return Requirement("y", y, holds, f"such that {name} is finite and has a lower bound")

    def _convexity_requirements(self, y: Any) -> list[Requirement]:
        with jax.ensure_compile_time_eval():
            holds = _is_convex(self, y)
        wanted = "convex in the score, and its slope falls somewhere"
        return [Requirement(type(self).__name__, None, holds, wanted)]

    def _evaluated(self, u: Array) -> Array:
        return self.value(u, u)


class _Row(Loss):
    loss: ScoreLoss
    y: Array

    def phi(self, u: Array) -> Array:
        return self.loss.value(self.y, u)


def _over_members(test: Any, loss: ScoreLoss) -> Array:
    """Tell where a test holds for every member of a batch of losses."""
    batch = jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(loss)))
    if not batch:
        return test(loss)
    return lax.map(test, jax.tree.map(lambda a: jnp.broadcast_to(a, batch), loss)).all(0)


@jax.jit
def _is_bounded(loss: ScoreLoss, y: Array) -> Array:
    def test(loss: ScoreLoss) -> Array:
        row, zero = _Row(loss, y), jnp.zeros_like(y)
        lowest = row._where_slope_is(zero)
        still_falling = jnp.abs(row.phi_prime(lowest) * lowest) > _LEVEL * jnp.abs(row.phi(zero))
        probes = [row.phi(at) for at in (zero - 1, zero + 1, lowest)]
        beyond = jnp.abs(lowest) > math.sinh(FAR - 1)
        return jnp.isfinite(jnp.stack(probes)).all(0) & ~(beyond & still_falling)

    return _over_members(test, loss)


@jax.jit
def _is_convex(loss: ScoreLoss, y: Array) -> Array:
    """Probe some targets from the least to the greatest, around 0 and around their minimisers."""
    few = jnp.sort(y.ravel())[np.linspace(0, y.size - 1, _PROBED_ROWS).round().astype(np.int32)]

    def test(loss: ScoreLoss) -> Array:
        row = _Row(loss, few)
        centres = 0 * few, row._where_slope_is(0 * few)
        return jnp.array([slope_rises(row, centre) for centre in centres]).all()

    return _over_members(test, loss)


class _ScoreProfile(_Row):
    """The loss above its `least` value, at `lowest`, with slopes from `low` to `high`."""

    lowest: Array
    least: Array
    low: Array
    high: Array

    _by_row: ClassVar[bool] = True

    def phi(self, u: Array) -> Array:
        return super().phi(u) - self.least

    def slope_range(self) -> tuple[Any, Any]:
        return self.low, self.high

    def _take_rows(self, chosen: Array) -> Loss:
        own = jax.tree.map(lambda a: a[..., chosen], self.replace(loss=None))
        return own.replace(loss=self.loss)

    def _row_gaps(self, duals: Array, *inputs: Array) -> Array:
        """Bound the gap by derivatives alone, since the terms of a user's formula may cancel."""
        at = self._where_slope_is(duals)
        gaps = jnp.stack([jnp.abs((self.phi_prime(u) - duals) * (u - at)) for u in inputs])
        return gaps.max(0)

    def _best_constant(self, sign: Array, shift: Array, mean: Mean) -> Array:
        def slope(level: Array) -> Array:
            return mean(sign * self.phi_prime(sign * level - shift))

        return nearest_minimizer(slope, jnp.zeros_like(mean(self.y)))

    def _escape(self, like: Array) -> Any:
        side, first = jnp.sign(self.lowest), _LEVEL * jnp.abs(self.phi_prime(0 * self.lowest))
        turns = jnp.where(side > 0, self.high, -self.low) > first
        sunk = jnp.abs(self.phi_prime(0.9 * self.lowest)) <= first
        return side * (sunk & ~turns & (jnp.abs(self.lowest) > _FAR_ENOUGH))

    def _infimum(self, baseline: Array) -> Array:
        """Zero would do, were it not for the same cancellation."""
        return -baseline

    def _constant(self) -> Any:
        return self.least
