"""An estimate of the duality gap, by which solvers choose their steps and stop.

It gives the gradient the most favourable value within its rounding error, so it shows the part of
the gap that further steps could remove. It proves nothing: `certificate.py` charges that error.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxerm._core.tolerances import GRADIENT_UNITS
from jaxerm._problem.problem import Problem

_SUMMED_UNITS = 16 * GRADIENT_UNITS
"""Dual variables that a step predicts may miss by this many ε of the terms in the gradient."""


class DualPoint(NamedTuple):
    """Feasible dual variables s, and the sums over the rows from which a gap follows."""

    values: Array
    v: Array
    """-Aᵀ(w·sign·s), on the features."""
    mean_square: Array
    row_gap: Callable[[Array], Array]
    """The mean Fenchel-Young gap of the rows, once s has been multiplied by a factor."""

    @classmethod
    def of(cls, problem: Problem, u: Array, duals: Array | None) -> Self:
        """Make the dual variables feasible. None stands for phi'(u)."""
        is_derivative = duals is None and not (
            problem.design.intercept or problem.loss._shift_invariant
        )
        s = problem.loss.phi_prime(u) if duals is None else duals
        s = s if is_derivative else problem.dual_feasible(s)

        def row_gap(factor: Array) -> Array:
            if problem.model.scales_duals:
                return problem.row_gap(u, factor * s)
            gap = jnp.zeros_like(factor) if is_derivative else problem.row_gap(u, s)
            return jnp.where(factor == 1, gap, jnp.inf)

        return cls(s, -problem.theta(problem.loss_gradient(s)), problem.mean(s * s), row_gap)

    def rounding(self, problem: Problem) -> Array:
        """Bound the error of v by the Cauchy-Schwarz inequality, with no product with X."""
        scale = problem.theta(problem.scale)
        return GRADIENT_UNITS * problem.eps * scale * jnp.sqrt(self.mean_square)


class Measured(NamedTuple):
    objective: Array
    gap: Array
    dual: DualPoint


def measure(problem: Problem, x: Array, u: Array, duals: Array | None = None) -> Measured:
    """Evaluate the objective at a feasible x, and estimate the gap of these dual variables."""
    objective, dual = problem.objective(x, u), DualPoint.of(problem, u, duals)
    rounding = dual.rounding(problem)
    if problem.entrywise:  # A column's norm would excuse any gradient if it has one huge entry.
        sizes = problem.theta(problem.design.abs_rmatvec(problem.weights * dual.values))
        rounding = jnp.minimum(_SUMMED_UNITS * problem.eps * sizes, rounding)
    gap, factor = problem.model.gap(problem.theta(x), dual.v, rounding)
    return Measured(
        objective, at_most_trivial(problem, objective, gap + dual.row_gap(factor)), dual
    )


def at_most_trivial(problem: Problem, objective: Array, gap: Array) -> Array:
    """The dual point s = 0 is always feasible, so the optimum is at least the loss's infimum."""
    return jnp.maximum(jnp.fmin(gap, objective - problem.loss._infimum(problem.baseline)), 0)
