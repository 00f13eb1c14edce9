"""The built-in regularizers, spelt out as strengths, a box, and smooth inequalities."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, matmul, soft_threshold
from jaxerm.regularizers._model import ActiveFeatures, RegularizerModel


class Terms(NamedTuple):
    """A regularizer spelt out as l1·|θ| + l2·θ²/2 subject to norm limits. None means absent."""

    l1: Any = None
    l2: Any = None
    limits: tuple[tuple[float, Any], ...] = ()
    """Pairs (p, radius), each asking that ‖θ‖_p <= radius."""

    @property
    def kinked(self) -> bool:
        """Whether solutions tend to lie at vertices, or where the curvature is infinite."""
        return self.l1 is not None or any(p < 2 or p == math.inf for p, _ in self.limits)


class TermsModel(RegularizerModel):
    """l1·|θ| + l2·θ²/2 subject to |θ| <= box and, for each p, (Σ|θ/radius|^p - 1)/p <= 0.

    Written so, a constraint's multiplier has the units of the objective, and an infinite radius is
    a constraint that never binds. A radius of zero reads as 1, and `pinned` holds θ at zero.
    """

    def __init__(self, regularizer: Any, like: Array) -> None:
        super().__init__(regularizer, like)
        l1, l2, limits = self.terms = regularizer.terms()
        self.l1, self.l2 = (self.zero if t is None else self.zero + t for t in (l1, l2))
        self.scales_duals = l1 is not None
        self.box = next((radius for p, radius in limits if p == math.inf), None)
        self.exponents = tuple(p for p, _ in limits if p < math.inf)
        self.pinned: Any = (
            jnp.array([radius == 0 for _, radius in limits]).any() if limits else False
        )
        self.inverse_radii = radii = jnp.array([r for p, r in limits if p < math.inf], like.dtype)
        if self.exponents:
            is_infinite = jnp.isinf(radii)
            self.inverse_radii = jnp.where(
                is_infinite, 0, divide(1, jnp.where(is_infinite, 1, radii), 1)
            )

    def multipliers(self, v: Array) -> Array:
        """Return radius × d support/d radius for each constraint."""
        if not self.exponents:
            return self.inverse_radii
        rates = jax.grad(lambda ball: ball.support(v))(self.regularizer).terms().limits
        return divide(jnp.array([rate for _, rate in rates]), self.inverse_radii)

    def gap(self, theta: Array, v: Array, rounding: Array) -> tuple[Array, Array]:
        gap, factor = self._least_gap(theta, v, rounding)
        if not self.exponents:
            return gap, factor
        # The multipliers are only a guess, so v itself may prove more.
        plain, whole = self.regularizer.fenchel_gap(theta, v)
        return jnp.where(whole == 1, jnp.fmin(plain, gap), gap), factor

    def identify(
        self,
        theta: Array,
        v: Array,
        multipliers: Array,
        rate: Array,
        objective_size: Array,
        tolerance: Any,
    ) -> tuple[ActiveFeatures, Array]:
        binding = jnp.zeros(0, bool)
        if self.exponents:
            binding = multipliers > -(self.excess(theta) + tolerance) * objective_size
            binding &= (self.inverse_radii > 0) & (objective_size > 0)
            multipliers = jnp.where(binding, jnp.maximum(multipliers, 0), 0)
        fixed = jnp.broadcast_to(self.pinned, theta.shape)
        if not self.terms.kinked:
            return ActiveFeatures(fixed, binding, None), multipliers

        threshold = self.l1 + self._strength(1, multipliers)
        ridge = self.l2 + self._strength(2, multipliers)
        probe = (rate + ridge) * theta + v - ridge * theta
        fixed |= (threshold > 0) & (jnp.abs(probe) <= threshold * (1 + tolerance))
        if self.box is not None:
            fixed |= jnp.abs(probe) > (rate + ridge) * self.box * (1 - tolerance)
        if any(1 < p < 2 for p in self.exponents):  # Their curvature at zero is infinite.
            fixed |= binding.any() & (theta == 0)
        return ActiveFeatures(fixed, binding, jnp.sign(probe)), multipliers

    def restrict(self, theta: Array, active: ActiveFeatures) -> Array:
        held = 0 if self.box is None else active.side * jnp.where(jnp.isinf(self.box), 0, self.box)
        return jnp.where(active.fixed, held, theta)

    def lagrangian(self, theta: Array, multipliers: Array, active: ActiveFeatures) -> Array:
        """Multipliers of slack constraints get a square of their own, which keeps them at zero."""
        linear = 0 if self.terms.l1 is None else self.l1 * active.side * theta
        total = jnp.sum(linear + self.l2 * theta * theta / 2)
        if not self.exponents:
            return total
        excess = self.excess(theta, active.side)
        return total + jnp.sum(multipliers * jnp.where(active.binding, excess, multipliers / 2))

    def curvature(self, theta: Array, multipliers: Array) -> Array:
        return self.l2 + self.constraint_curvature(theta, multipliers)

    def normals(self, theta: Array, active: ActiveFeatures | None = None) -> Array:
        def term(p: float, ratio: Array) -> Array:
            if p == 1:
                return jnp.sign(ratio) if active is None else active.side
            return ratio if p == 2 else jnp.sign(ratio) * _power(ratio, p - 1)

        return self._each(theta, term) * self.inverse_radii[:, None]

    def loose(self, least: Array) -> Any:
        return super().loose(least) if self.terms.limits else (self.l1 == 0) & (self.l2 <= least)

    def excess(self, theta: Array, signs: Array | None = None) -> Array:
        """Evaluate each constraint. Given `signs`, |θ| is continued linearly as signs·θ."""

        def term(p: float, ratio: Array) -> Array:
            return signs * ratio if p == 1 and signs is not None else _power(ratio, p)

        return (self._each(theta, term).sum(-1) - 1) / jnp.array(self.exponents, theta.dtype)

    def constraint_curvature(self, theta: Array, multipliers: Array) -> Any:
        """Return the diagonal Hessian of the constraints, weighted by their multipliers."""
        if not self.exponents:
            return 0
        terms = self._each(theta, lambda p, ratio: (p - 1) * _power(ratio, p - 2 if p > 1 else 0))
        return matmul(multipliers * self.inverse_radii, terms * self.inverse_radii[:, None])

    def costly(self, error: Array, objective: Array, budget: Array) -> Array:
        if self.terms.limits:
            return super().costly(error, objective, budget)
        ridge = error.size * error * (error / (2 * self.l2))
        lasso = error / self.l1 * objective  # The duals must shrink by this share.
        return jnp.where(self.l2 > 0, ridge, lasso) > budget

    def subgradient(self, theta: Array, v: Array, rounding: Array) -> Array:
        if self.box is not None:
            outward = (jnp.abs(theta) >= self.box) & (theta * v >= 0)
            return jnp.where(outward, v, 0)
        threshold, smooth = self.l1, self.l2 * theta
        if self.exponents:
            multipliers = self.multipliers(soft_threshold(v, rounding))
            threshold += self._strength(1, multipliers)
            smooth += matmul(multipliers, self.normals(theta))
        if not self.terms.kinked:
            return smooth
        smooth += self.l1 * jnp.sign(theta)
        return jnp.where(theta == 0, jnp.clip(v, -threshold, threshold), smooth)

    def _strength(self, p: int, multipliers: Array) -> Any:
        """Return the l1 or l2 strength that these multipliers amount to."""
        if p not in self.exponents:
            return 0
        k = self.exponents.index(p)
        return multipliers[k] * self.inverse_radii[k] * (1 if p == 1 else self.inverse_radii[k])

    def _each(self, theta: Array, formula: Callable[[float, Array], Array]) -> Array:
        """Stack formula(p, θ/radius) over the constraints; θ may differ from one to the next."""
        ratios = theta * self.inverse_radii[:, None]
        rows = [formula(p, ratios[k]) for k, p in enumerate(self.exponents)]
        return jnp.stack(rows) if rows else ratios


def _power(x: Array, p: float) -> Array:
    """Return |x|^p, with finite derivatives at zero."""
    if p in (0, 1, 2):
        return (jnp.ones_like, jnp.abs, jnp.square)[int(p)](x)
    return jnp.where(x == 0, 0, jnp.abs(jnp.where(x == 0, 1, x)) ** p)
