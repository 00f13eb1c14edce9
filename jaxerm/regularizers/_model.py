"""A regularizer near a point: its active set, and its term of the Lagrangian there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class ActiveFeatures(NamedTuple):
    """Which piece of a regularizer is in force."""

    fixed: Array
    """The features held at a kink or a bound, of shape (d,)."""
    binding: Array
    """The constraints that hold with equality, of shape (k,)."""
    side: Any
    """Where each feature lies, in the model's own terms. A change in it shows in `fixed` too."""


class Coupling(NamedTuple):
    """The matrix Σ_g v_g v_gᵀ, where v_g is `vector` on the coordinates whose `group` is g."""

    group: Any
    vector: Array

    def padded(self, size: int) -> "Coupling":
        return Coupling(*(jnp.pad(part, (0, size - len(part))) for part in self))

    def scaled(self, factors: Array) -> "Coupling":
        return self._replace(vector=self.vector * factors)

    def times(self, x: Array) -> Array:
        return self.vector * jnp.zeros_like(x).at[self.group].add(self.vector * x)[self.group]

    def matrix(self) -> Array:
        return jnp.where(self.group == self.group[:, None], self.vector * self.vector[:, None], 0)


class RegularizerModel:
    """What the gap and the KKT system need of a regularizer with k constraints.

    θ, the negative gradient v of the mean loss, and curvatures have shape (d,); multipliers have
    shape (k,). This default serves any separable regularizer, by differentiating its `prox`.
    """

    scales_duals = True
    """Whether dual points near the optimum must as a rule be scaled to be feasible."""

    def __init__(self, regularizer: Any, like: Array) -> None:
        self.regularizer = regularizer
        self.zero = jnp.zeros(like.shape, like.dtype)

    def multipliers(self, v: Array) -> Array:
        """Return the best multipliers for v."""
        return self.zero[:0]

    def gap(self, theta: Array, v: Array, rounding: Array) -> tuple[Array, Array]:
        """Return the gap that solvers steer by. The default `_worst_gap` adds up two such."""
        gap, factor = self._least_gap(theta, v, rounding)
        return 2 * gap, factor

    def _least_gap(self, theta: Array, v: Array, rounding: Array) -> tuple[Array, Array]:
        """Return `fenchel_gap` for the most favourable vector within `rounding` of v."""
        nearest = jnp.clip(self.subgradient(theta, v, rounding), v - rounding, v + rounding)
        return self.regularizer.fenchel_gap(theta, nearest)

    def subgradient(self, theta: Array, v: Array, rounding: Array) -> Array:
        """Return a subgradient at θ that is near v."""
        return theta + v - self.regularizer.prox(theta + v, 1)

    def costly(self, error: Array, objective: Array, budget: Array) -> Array:
        """Mark the features on which this error in v may add more than `budget` to the gap."""
        return error > 0

    def absorbs(self, theta: Array, v: Array, error: Array) -> Any:
        """Mark the features on which this error in v costs nothing at all."""
        return False

    def identify(
        self,
        theta: Array,
        v: Array,
        multipliers: Array,
        rate: Array,
        objective_size: Array,
        tolerance: Any,
    ) -> tuple[ActiveFeatures, Array]:
        """Read the active set off θ and v, and also return the multipliers that go with it.

        `rate` is a curvature for each feature. It and `objective_size` make multipliers comparable
        with slacks. A positive `tolerance` calls more near cases active.
        """
        if not (self.regularizer.separable or self.regularizer._semismooth):
            raise NotImplementedError(
                f"{type(self.regularizer).__name__} has no `terms`, so it must be separable."
            )
        rate = self.regularizer._pooled(rate)
        step = 1 / jnp.where(rate > 0, rate, 1)
        probe = theta + (1 + tolerance) * step * v
        slope = jax.jvp(lambda t: self.regularizer.prox(t, step), (probe,), (self.zero + 1,))[1]
        return ActiveFeatures(slope == 0, jnp.zeros(0, bool), (probe, step)), multipliers

    def restrict(self, theta: Array, active: ActiveFeatures) -> Array:
        """Move the fixed features to where they are held, differentiably in the regularizer."""
        return jnp.where(active.fixed, self.regularizer.prox(*active.side), theta)

    def lagrangian(self, theta: Array, multipliers: Array, active: ActiveFeatures) -> Array:
        """Evaluate the smooth piece in force, with its constraints, at a restricted θ."""
        return self.regularizer.penalty(theta)

    def curvature(self, theta: Array, multipliers: Array) -> Array:
        """Return the diagonal matrix which, less the `coupling`, is that function's Hessian."""
        return jax.jvp(jax.grad(self.regularizer.penalty), (theta,), (self.zero + 1,))[1]

    def coupling(self, theta: Array, free: Array) -> Coupling | None:
        """Return the rest of the Hessian on the free features."""
        return None

    def normals(self, theta: Array, active: ActiveFeatures) -> Array:
        """Return the gradients of the constraints, of shape (k, d)."""
        return self.zero[None][:0]

    def loose(self, least: Array) -> Any:
        """Mark the features that nothing restrains, or only a curvature below `least`."""
        return self.regularizer.unrestrained()
