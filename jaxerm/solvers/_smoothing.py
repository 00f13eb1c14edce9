"""The Moreau envelope of a loss with kinks."""

from itertools import pairwise
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxerm.losses import Loss


class Smoothed(Loss):
    """The least value of loss(t) + (u - t)²/(2·smoothing) over t."""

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
