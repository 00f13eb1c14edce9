"""The barriers of a regularizer's terms, groups and bounds, as one part of Newton's system."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide
from jaxerm._problem.problem import Problem
from jaxerm.regularizers import GroupL1Penalty, Regularizer
from jaxerm.regularizers._bounded import Bounded
from jaxerm.regularizers._penalties import NoPenalty
from jaxerm.solvers._barrier import Pairs, TermsBarrier
from jaxerm.solvers._shape_barriers import BoundsBarrier, GroupBarrier

Families = dict[str, Pairs]


def _parts(whole: Regularizer) -> tuple[Regularizer, GroupL1Penalty | None, Bounded | None]:
    inner, bounded = (whole.inner, whole) if isinstance(whole, Bounded) else (whole, None)
    if isinstance(inner, GroupL1Penalty):
        return NoPenalty(), inner, bounded
    return inner, None, bounded


class RegularizerBarrier:
    """The sum of those barriers. `directions` are the groups' w, or None without groups."""

    def __init__(self, whole: Regularizer, theta: Array, pairs: Families, directions: Any) -> None:
        terms, groups, bounded = _parts(whole)
        self.pairs, self.terms = pairs, TermsBarrier(terms, theta, pairs)
        self.groups = groups and GroupBarrier(groups, theta, pairs["groups"], directions)
        self.bounds = bounded and BoundsBarrier(bounded, theta, pairs["bounds"])
        self.others: dict[str, Any] = {"groups": self.groups, "bounds": self.bounds}
        self.others = {name: part for name, part in self.others.items() if part}
        self.diagonal = sum((part.diagonal for part in self.others.values()), self.terms.diagonal)
        self.coupling = self.groups.coupling if self.groups else None
        self.pinned = bounded.lower >= bounded.upper if bounded else self.terms.model.pinned
        self.kinked = bool(self.others) or self.terms.model.terms.kinked

    @staticmethod
    def start(problem: Problem, theta: Array, product: Array, most: Array) -> tuple[Families, Any]:
        """Return pairs with products near `product`, and the directions."""
        terms, groups, bounded = _parts(problem.regularizer)
        pairs, directions = TermsBarrier.start(terms, theta, product, most), None
        if groups:
            pairs["groups"], directions = GroupBarrier.start(groups, theta, product)
        if bounded:
            curvature = theta.size * problem.usual_curvature
            reach = jnp.sqrt(divide(product, curvature, product))
            reach = divide(reach, problem.theta(problem.scale), 1)
            pairs["bounds"] = BoundsBarrier.start(bounded, theta, product, reach)
        return pairs, directions

    def residuals(self, targets: dict[str, Any]) -> tuple[Array, Array]:
        """Return the gradient in θ, and the right side for the limits."""
        gradient, rhs = self.terms.residuals(targets)
        return sum((p.gradient(targets[name]) for name, p in self.others.items()), gradient), rhs

    def respond(self, step: Array, rise: Array, targets: dict[str, Any]) -> tuple[Families, Any]:
        """Return the changes in the pairs and in the directions."""
        changes, turn = self.terms.respond(step, rise, targets), None
        if self.groups:
            changes["groups"], turn = self.groups.respond(step, targets["groups"])
        if self.bounds:
            changes["bounds"] = self.bounds.respond(step, targets["bounds"])
        return changes, turn

    def second_derivative(self, step: Array) -> Array:
        """Return the second derivative along a step in θ."""
        whole = jnp.sum(self.diagonal * jnp.square(step))
        if self.coupling is None:
            return whole
        return jnp.maximum(whole - jnp.sum(step * self.coupling.times(step)), 0)
