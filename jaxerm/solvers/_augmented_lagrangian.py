"""The augmented Lagrangian of a loss with kinks, which is smooth."""

from itertools import pairwise
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxerm._problem.problem import Problem
from jaxerm.losses import Loss
from jaxerm.solvers._base import Incumbent


class Smoothed(Loss):
    """The Moreau envelope: the least value of loss(t) + (u - t)²/(2·smoothing) over t."""

    loss: Loss
    smoothing: Array

    def _climbs(self, u: Array) -> list[tuple[Array, Array]]:
        """For each kink, give how far the slope has risen across it, and how far it can."""
        kinks = zip(self.loss.corners(), pairwise(a for a, _ in self.loss.lines()), strict=True)
        return [((u - corner) / self.smoothing - low, high - low) for corner, (low, high) in kinks]

    def phi(self, u: Array) -> Array:
        slope = self.phi_prime(u)
        return slope * u - self.phi_conjugate(slope)

    def phi_prime(self, u: Array) -> Array:
        return self.loss.lines()[0][0] + sum(jnp.clip(t, 0, top) for t, top in self._climbs(u))

    def phi_second(self, u: Array) -> Array:
        return sum(((t > 0) & (t < top)) / self.smoothing for t, top in self._climbs(u)) + 0 * u

    def slope_range(self) -> tuple[Any, Any]:
        return self.loss.slope_range()

    def phi_conjugate(self, s: Array) -> Array:
        return self.loss.phi_conjugate(s) + self.smoothing * jnp.square(s) / 2


class AugmentedLagrangian(NamedTuple):
    """The loss `Smoothed(loss, smoothing)` at the inputs u + smoothing·multipliers.

    Its derivatives in u are the next multipliers, and are dual variables of the true loss. Where
    the multipliers no longer change, its minimiser is that of the true loss, for any smoothing.
    """

    smoothing: Array
    multipliers: Array

    @classmethod
    def start(cls, problem: Problem, progress: Incumbent, u: Array) -> tuple[Self, Incumbent]:
        """Begin at `progress.x`, whose loss inputs are u. Also return that point, evaluated."""
        duals, objective = problem.loss.phi_prime(u), problem.objective(progress.x, u)
        # No objective is negative, so the objective bounds the gap.
        best = progress._replace(objective=objective, gap=objective, duals=duals)
        smoothing = 2 / problem.typical_curvature(objective, duals)
        return cls(smoothing, jnp.zeros_like(u)), best.record(objective, 0)

    @property
    def shift(self) -> Array:
        return self.smoothing * self.multipliers
