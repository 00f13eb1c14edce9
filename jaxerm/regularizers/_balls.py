"""Norm balls. A radius may be anything from 0 to infinity."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import as_float, divide, norm, soft_threshold, times
from jaxerm._core.checks import within
from jaxerm._core.module import Requirement, static
from jaxerm._core.namespace import xp
from jaxerm._core.roots import bisect, falling_root
from jaxerm.regularizers._base import Regularizer
from jaxerm.regularizers._projections import project_lp, shrink_into
from jaxerm.regularizers._terms import Terms


class Ball(Regularizer):
    """The set of θ within the norm limits that `terms` gives."""

    separable: ClassVar[bool] = False

    def requirements(self) -> Iterable[Requirement]:
        radii = [field.name for field in dataclasses.fields(self) if not field.metadata]
        return [within(name, getattr(self, name), 0, ends="[]") for name in radii]

    def project(self, v: ArrayLike) -> Array:
        """Return the point of the ball nearest to the vector v.

        >>> print(je.L2Ball(1.0).project(jnp.array([3.0, 4.0])))
        [0.6 0.8]
        """
        ((p, radius),) = self.terms().limits
        return project_lp(as_float(v), p, radius)

    def support(self, v: Array) -> Array:
        """Return sup θ·v over the ball, along the last axis: the radius times the dual norm."""
        ((p, radius),) = self.terms().limits
        return times(radius, norm(v, math.inf if p == 1 else 1 / (1 - 1 / p)))

    def penalty(self, theta: Array) -> Array:
        return xp.zeros(theta.shape[:-1], theta.dtype)

    def prox(self, v: Array, step: ArrayLike) -> Array:
        return self.project(v)

    def _scaled(self, factor: Any) -> Self:
        return self

    def retract(self, theta: Array) -> Array:
        for p, radius in self.terms().limits:
            theta = shrink_into(theta, p, radius)
        return theta

    def fenchel_gap(self, theta: Array, v: Array) -> tuple[Array, Array]:
        free = self.unrestrained()
        gap = jnp.where(free, 0, self.support(v) - jnp.sum(v * theta))
        return gap, jnp.where(free & jnp.any(v != 0), 0, 1).astype(v.dtype)

    def _worst_gap(self, theta: Array, v: Array, error: Array) -> tuple[Array, Array]:
        cost = self.support(error) + jnp.sum(error * jnp.abs(theta))
        if (
            self.isotropic
        ):  # ‖v + e‖ <= ‖v‖ + e·v/‖v‖ + ‖e‖²/2‖v‖, which is tight if the ball binds.
            ((_, radius),), length = self.terms().limits, norm(v)
            first = jnp.sum(error * jnp.abs(radius * (v / length) - theta))
            cost = jnp.fmin(cost, first + radius * norm(error) * (norm(error) / (2 * length)))
        free = self.unrestrained()
        gap = self.fenchel_gap(theta, v)[0] + jnp.where(free, 0, cost)
        return gap, jnp.where(free & jnp.any(jnp.abs(v) + error != 0), 0, 1).astype(v.dtype)

    def _common_part(self, theta: Array) -> tuple[Array, Any]:
        if self.isotropic:
            return theta.mean(0), jnp.ones(theta.shape[1], bool)
        return super()._common_part(theta)

    def unrestrained(self) -> Any:
        return functools.reduce(operator.and_, [r == math.inf for _, r in self.terms().limits])


class L2Ball(Ball):
    """‖θ‖₂ <= radius."""

    radius: Any

    def terms(self) -> Terms:
        return Terms(limits=((2, self.radius),))


class L1Ball(Ball):
    """‖θ‖₁ <= radius."""

    radius: Any

    def terms(self) -> Terms:
        return Terms(limits=((1, self.radius),))


class LpBall(Ball):
    """‖θ‖_p <= radius, for 1 <= p <= inf. The exponent is static: a new p recompiles."""

    p: float = static()
    radius: Any

    def requirements(self) -> Iterable[Requirement]:
        if not isinstance(self.p, numbers.Real):
            raise ValueError(f"p must be a plain Python number, but it is {self.p!r}.")
        return [within("p", self.p, 1, ends="[]"), *super().requirements()]

    def terms(self) -> Terms:
        return Terms(limits=((float(self.p), self.radius),))


class L1L2Ball(Ball):
    """‖θ‖₁ <= l1_radius and ‖θ‖₂ <= l2_radius: the convex relaxation of sparse vectors."""

    l1_radius: Any
    l2_radius: Any

    def terms(self) -> Terms:
        return Terms(limits=((1, self.l1_radius), (2, self.l2_radius)))

    def project(self, v: ArrayLike) -> Array:
        vector = as_float(v)

        def candidate(level: ArrayLike) -> Array:
            return shrink_into(soft_threshold(vector, level), 2, self.l2_radius)

        def excess(level: ArrayLike) -> Array:
            return norm(candidate(level), 1) - self.l1_radius

        largest = norm(vector, math.inf)
        return candidate(jnp.where(excess(0) <= 0, 0, falling_root(excess, 0 * largest, largest)))

    def support(self, v: Array) -> Array:
        """Minimise l2_radius ‖(|v| - t)₊‖₂ + l1_radius t over t, where any t bounds it above."""

        def rising(level: Array) -> Array:
            excess = soft_threshold(v, level[..., None])
            return times(self.l2_radius, divide(norm(excess, 1), norm(excess))) <= self.l1_radius

        largest = norm(v, math.inf)
        level = bisect(rising, 0 * largest, largest)
        level = jnp.where(rising(0 * largest), 0, level)
        excess = norm(soft_threshold(v, level[..., None]))
        mixed = times(self.l2_radius, excess) + times(self.l1_radius, level)
        # When only the l1 limit binds, the best level is max |v| and moves with v.
        corner = (self.l1_radius <= self.l2_radius) | (excess == 0)
        return jnp.where(corner, times(jnp.where(corner, self.l1_radius, 0), largest), mixed)
