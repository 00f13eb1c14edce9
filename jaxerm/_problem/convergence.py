"""How small a gap must be: for a solver to stop, and for a fit to count as converged."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxerm._core.tolerances import (
    KINK_UNITS,
    NOISE_UNITS,
    ROUNDING_SHARE,
    ROUNDING_SHARE_UNITS,
    SMOOTH_UNITS,
    ZERO_UNITS,
)
from jaxerm._problem.problem import Problem

_UNCHASED_SHARE = ROUNDING_SHARE / 64
"""A solver stops at a gap that is rounding only if it is at most this share of the objective."""


def allowance(problem: Problem, objective: Array, tol: Any) -> Array:
    """Return the estimated gap at which a solver may stop: `tol`, plus what rounding explains."""
    size, units = (
        problem.objective_size(objective),
        SMOOTH_UNITS if problem.loss.smooth else KINK_UNITS,
    )
    unchased = jnp.minimum(units * problem.eps * problem.baseline, _UNCHASED_SHARE * size)
    return tol * size + unchased + problem.negligible


def proved_allowance(problem: Problem, objective: Array, tol: Array, eps: float) -> Array:
    """Return the largest proved gap that counts as converged, for results of precision `eps`."""
    size = problem.objective_size(objective)
    rounding = jnp.minimum(ROUNDING_SHARE * size, ROUNDING_SHARE_UNITS * eps * problem.baseline)
    # Outliers' losses are rounded too, and that may hide a gap which is large for the other rows.
    return tol * size + rounding - 2 * problem.eps * (objective - size)


def fine_allowance(problem: Problem, objective: Array, tol: Array, eps: float) -> Array:
    """Return `tol` plus a few units of rounding, with no share of the objective."""
    return tol * objective + KINK_UNITS * eps * problem.baseline


def fits_exactly(problem: Problem, x: Array, intercept: Array, gap: Array, eps: float) -> Array:
    """Tell whether there is no penalty to speak of, and rounding explains the loss of every row."""
    theta, loss = problem.theta(x), problem.loss
    u, sizes = problem.loss_inputs(x), problem.input_sizes(x)
    losses, intercept = loss.phi(u), jnp.abs(intercept)[..., None]
    # A row is also moved by the others' rounding. Their geometric mean ignores outliers.
    floored = jnp.where(sizes > 0, sizes, problem.average(sizes) * eps)
    usual = jnp.exp(problem.output_means(jnp.log(floored)))
    noise = NOISE_UNITS * eps * (sizes + jnp.nan_to_num(usual) + theta.any() * intercept)
    lines, curvature = (
        loss.lines(),
        problem.curvature(u) if loss._by_row else problem.peak_curvature(u),
    )
    noise = (lines[-1][0] - lines[0][0]) * noise if lines else curvature * noise**2
    explained = problem.mean(losses > noise) == 0
    explained &= ~theta.any() | (problem.mean(losses) <= ZERO_UNITS * eps * problem.baseline)
    level = problem.negligible_at(eps)
    explained = jnp.where(problem.lacks_minimum, problem.mean(losses) <= level, explained)
    # Losses that were flushed to zero explain nothing.
    explained &= jnp.isfinite(gap) & ((gap == 0) | (eps**2 * problem.baseline > 0))
    if problem.design.intercept:  # Constant targets leave only the rounding of the intercept.
        is_constant = (problem.baseline == 0) & (problem.mean(problem.shift != 0) == 0)
        explained |= is_constant & ~theta.any() & jnp.isfinite(gap)
    return explained & (problem.regularizer.penalty(theta) <= level)
