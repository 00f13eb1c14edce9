"""A classification problem with bounded, continuous features."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import norm
from jaxerm._core.checks import finite, within
from jaxerm._core.module import Requirement
from jaxerm.calibration import optimal_risk
from jaxerm.distributions._base import Distribution, signs
from jaxerm.distributions._checks import length_of, require_shape
from jaxerm.distributions._nodes import Nodes, elliptical, mixture
from jaxerm.distributions._quadrature import SphereCoordinate, loss_knots, mixture_risk
from jaxerm.losses import Loss


class ShiftedSphere(Distribution):
    """x = y(mean + radius·u), u uniform on the unit sphere; then y flips with probability `flip`.

    The label is fair, ‖x‖ <= ‖mean‖ + radius, and there are at least two features.

    >>> sphere = je.distributions.ShiftedSphere([0.5, 0.0, 0.0])
    >>> round(float(sphere.risk([1.0, 0.0, 0.0], "zero_one")), 12), float(sphere.feature_bound())
    (0.25, 1.5)
    """

    mean: Any
    radius: Any = 1.0
    flip: Any = 0.0

    _continuous: ClassVar[bool] = True

    @property
    def dimension(self) -> int:
        return length_of("mean", self.mean, least=2)

    def requirements(self) -> Iterable[Requirement]:
        length_of("mean", self.mean, least=2)
        require_shape("radius", self.radius, ())
        require_shape("flip", self.flip, ())
        return [
            finite("mean", self.mean),
            within("radius", self.radius, 0),
            within("flip", self.flip, 0, 0.5, "[]"),
        ]

    def _sample(self, key: Array, n: int) -> tuple[Array, Array]:
        for_side, for_direction, for_flip = jax.random.split(key, 3)
        side = signs(for_side, 0.5, n, self._dtype)
        direction = jax.random.normal(for_direction, (n, self.dimension), self._dtype)
        X = side[:, None] * (self.mean[None] + self.radius * direction / norm(direction)[:, None])
        return X, -side * signs(for_flip, self.flip, n, self._dtype)

    def _components(self) -> tuple[Array, Array, Array]:
        """Return the side, the label and the probability of each of the four spheres."""
        side, y = jnp.array([[1, -1, 1, -1], [1, -1, -1, 1]], self._dtype)
        return side, y, jnp.where(side == y, 1 - self.flip, self.flip) / 2

    def _nodes(self, theta: Array, loss: Loss, shift: Any, blur: Array | None = None) -> Nodes:
        (side, y, weights), law = self._components(), SphereCoordinate(self.dimension)
        root = self.radius * jnp.eye(self.dimension, dtype=self._dtype)
        sphere = functools.partial(
            elliptical, law, theta, loss, loss_knots(loss, self._dtype, blur), shift
        )
        return mixture(jax.vmap(sphere, (0, None, 0))(jnp.outer(side, self.mean), root, y), weights)

    def _risk(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        side, y, weights = self._components()
        means = side * jnp.sum(theta * self.mean) + intercept
        spreads = jnp.full(4, jnp.sum(jnp.square(self.radius * theta)))
        return mixture_risk(loss, weights, y, means, spreads, SphereCoordinate(self.dimension))

    def _bayes_risk(self, loss: Any, *arguments: Any) -> Array:
        # Two distinct spheres meet in a null set, so x reveals the label before its flip.
        return optimal_risk(loss, jnp.where(jnp.any(self.mean != 0), self.flip, 0.5))

    def _feature_scale(self) -> Array:
        return norm(jnp.append(self.mean, self.radius))

    def _feature_bound(self) -> Array:
        return norm(self.mean) + self.radius
