"""The active set: which piece of each non-smooth term is in force at a solution."""

from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._problem.problem import Problem
from jaxerm.regularizers._model import ActiveFeatures

_ROUNDING_UNITS = 4
"""A point this many ε from an active set counts as on it."""


class Point(NamedTuple):
    """The unknowns of the KKT system."""

    x: Array
    kink_multipliers: Any
    """The multiplier that holds each row on its kink, of shape (n,). None for a smooth loss."""
    constraint_multipliers: Array


class ActiveSet(NamedTuple):
    line: Any
    """The line of the loss that each row lies on, of shape (n,). None for a smooth loss."""
    kinked: Any
    """Whether the row also lies on the next line."""
    features: ActiveFeatures

    def choices(self) -> list[Array]:
        """List the arrays that tell one active set from another."""
        return jax.tree.leaves((self.line, self.kinked, self.features.fixed, self.features.binding))

    def same_as(self, other: "ActiveSet") -> Array:
        return jnp.array(list(map(jnp.array_equal, self.choices(), other.choices()))).all()


def of_line(line: Any, values: Any, like: Array) -> Array:
    """Give each row the value that goes with its line."""
    chosen = jnp.broadcast_to(jnp.asarray(values[0], like.dtype), line.shape)
    for k, value in enumerate(values[1:], 1):
        chosen = jnp.where(line >= k, value, chosen)
    return chosen


def identify(
    problem: Problem,
    x: Array,
    duals: Array,
    multipliers: Array | None = None,
    tolerance: Any = 0.0,
) -> tuple[ActiveSet, Point]:
    """Read the active set off a primal and a dual point, and move them onto it.

    A constraint is active when its multiplier outweighs its slack, once `typical_curvature` has put
    both in one unit. A positive `tolerance` calls that many more near cases active.
    """
    u, theta, model = problem.loss_inputs(x), problem.theta(x), problem.model
    objective = problem.objective(x, u)
    typical_curvature, objective_size = (
        problem.typical_curvature(objective, duals),
        problem.objective_size(objective),
    )
    line = kinked = on_kinks = None
    if lines := problem.loss.lines():
        probe, margin = (
            u + duals / typical_curvature,
            tolerance * jnp.sqrt(objective_size / typical_curvature),
        )
        steps = pairwise(a / typical_curvature for a, _ in lines)
        spans = [
            (c + low, c + high)
            for c, (low, high) in zip(problem.loss.corners(), steps, strict=True)
        ]
        line = sum((probe >= high + margin).astype(jnp.int8) for _, high in spans)
        entered = sum((probe > low - margin).astype(jnp.int8) for low, _ in spans)
        kinked = (entered > line) & (problem.weights > 0)
        surplus = duals - of_line(line, [a for a, _ in lines], u)
        on_kinks = jnp.where(kinked, problem.weights * surplus, 0)

    v = -problem.theta(problem.loss_gradient(duals))
    multipliers = model.multipliers(v) if multipliers is None else multipliers
    rate = typical_curvature * jnp.square(problem.theta(problem.scale))
    objective_size += problem.eps * problem.objective_size(problem.baseline)
    objective_size = jnp.minimum(objective_size, typical_curvature * problem.squared_size(theta))
    features, multipliers = model.identify(theta, v, multipliers, rate, objective_size, tolerance)
    x = problem.with_theta(x, model.restrict(theta, features))
    return ActiveSet(line, kinked, features), Point(x, on_kinks, multipliers)


def contains(
    problem: Problem, active: ActiveSet, x: Array, duals: Array, multipliers: Array
) -> Array:
    """Tell whether a primal and a dual point lie on an active set, up to rounding."""
    tolerances = _ROUNDING_UNITS * problem.eps * jnp.array([-1, 1], x.dtype)
    either = jax.vmap(lambda t: identify(problem, x, duals, multipliers, t)[0])(tolerances)
    pairs = zip(active.choices(), either.choices(), strict=True)
    return jnp.array([(own == other).any(0).all() for own, other in pairs]).all()
