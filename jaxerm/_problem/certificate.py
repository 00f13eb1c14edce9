"""Bounds on objective - optimum, with every rounding error charged at its worst.

`bound_by_entries` bounds those errors by products with |A|. `bound_by_norms` needs no product, but
is too loose where a column has a few huge entries. docs/gap.md derives each term.
"""

import functools
import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.tolerances import GRADIENT_UNITS, ROUNDING_SHARE, SCORE_UNITS
from jaxerm._problem.gap import Measured, at_most_trivial
from jaxerm._problem.problem import Problem


class Primal(NamedTuple):
    """A feasible point, and bounds on the loss inputs that it truly has."""

    x: Array
    u: Array
    error: Array

    @classmethod
    def at(cls, problem: Problem, theta: Array, intercept: Array) -> Self:
        x = problem.point(theta, intercept)
        u, sizes = problem.loss_inputs(x), problem.input_sizes(x)
        sizes = sizes + jnp.abs(u) if problem.loss._shift_invariant else sizes
        return cls(x, u, SCORE_UNITS * problem.eps * sizes + problem.centre_rounding(x))

    @property
    def ends(self) -> tuple[Array, Array]:
        return self.u - self.error, self.u + self.error

    def highest_objective(self, problem: Problem) -> Array:
        losses = jnp.maximum(*map(problem.loss.phi, self.ends))
        return problem.mean(losses) + problem.regularizer.penalty(problem.theta(self.x))


class Dual(NamedTuple):
    """Bounds on feasible dual variables s, and on v = -Aᵀ(w·sign·s) for the features."""

    duals: tuple[Array, ...]
    """Each row's dual variable lies between the least and the greatest of these."""
    v: Array
    error: Array

    @classmethod
    def of(cls, problem: Problem, duals: Array) -> Self:
        duals = problem.dual_feasible(duals)
        gradient, error = gradient_with_error(problem, duals)
        return cls((duals,), -problem.theta(gradient), problem.theta(error))


def gradient_with_error(problem: Problem, duals: Array) -> tuple[Array, Array]:
    """Return `problem.loss_gradient(duals)`, and a bound on its rounding error."""
    gradient = problem.accurate().loss_gradient(duals)
    sizes = problem.design.abs_rmatvec(problem.weights * duals)
    underflow = jnp.where(problem.scale > 0, _underflow(problem), 0)
    of_centres = problem.centre_errors * problem.mean(jnp.abs(duals)) if problem.rounded else 0
    return gradient, GRADIENT_UNITS * problem.eps * sizes + underflow + of_centres


def bound_by_entries(problem: Problem, primal: Primal, dual: Dual) -> Array:
    """Bound how far the point's objective, as it is and as computed, lies above the optimum."""
    x, _, error = primal
    gap, factor = problem.regularizer._worst_gap(problem.theta(x), dual.v, dual.error)
    # A row's gap is convex in its input and in its dual, so it is largest at a corner.
    corners = [problem.loss._row_gaps(factor * duals, *primal.ends) for duals in dual.duals]
    gap += problem.mean(functools.reduce(jnp.maximum, corners))
    duals = dual.duals[0]
    gap += norm((problem.weights * duals * error).ravel())
    gap = at_most_trivial(problem, primal.highest_objective(problem), gap)
    if problem.loss.smooth:  # Squares and exponentials may have been flushed to zero.
        moving = (problem.mean(duals != 0) > 0) | problem.lacks_minimum
        gap += moving * _underflow(problem)
    return jnp.where(jnp.isnan(gap), jnp.inf, gap)


def bound_by_norms(problem: Problem, x: Array, u: Array, measured: Measured) -> Array:
    """Do as `bound_by_entries` for a smooth loss, from the sums that `measure` made at x.

    With c the largest curvature, an error of root mean square e in the scores adds at most e√(c/2)
    to the square root of the gap.
    """
    (objective, _, dual), theta = measured, problem.theta(x)
    error = dual.rounding(problem)
    if problem.rounded:
        error += problem.theta(problem.centre_errors) * jnp.sqrt(dual.mean_square)
    gap, factor = problem.regularizer._worst_gap(theta, dual.v, error)
    gap = at_most_trivial(problem, objective, gap + dual.row_gap(factor))

    terms, intercept = problem.score_sizes(x)
    if problem.shift_sizes is not None:
        terms += jnp.sqrt(problem.mean(jnp.square(problem.fixed_sizes)))
    error = SCORE_UNITS * problem.eps * terms + problem.centre_rounding(x)
    loss = objective - problem.regularizer.penalty(theta)
    curvature = jnp.maximum(problem.peak_curvature(u), divide(dual.mean_square, 2 * loss))
    gap = jnp.square(jnp.sqrt(gap) + jnp.sqrt(curvature / 2) * (error + problem.eps * intercept))
    gap += error * jnp.sqrt(dual.mean_square * problem.mean(problem.weights))
    return jnp.where(ROUNDING_SHARE * objective > _underflow(problem), gap, jnp.inf)


def _underflow(problem: Problem) -> Array:
    """Bound what a sum over the rows loses to terms that are flushed to zero."""
    terms, dtype = math.prod(problem.design.scores_shape), problem.scale.dtype
    return jnp.asarray(terms * jnp.finfo(dtype).tiny, dtype)
