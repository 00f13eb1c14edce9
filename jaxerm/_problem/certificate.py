"""The duality gap. Solvers propose points and slopes; only these functions say what they prove."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import norm
from jaxerm._core.control import only_if
from jaxerm._core.tolerances import (
    CURVATURE_PEAKS,
    GRAM_REACH,
    ROUNDING_UNITS,
    SUMMED_TERMS_FACTOR,
)
from jaxerm._problem.problem import Problem


class Certificate(NamedTuple):
    objective: Array
    gap: Array


def certify(problem: Problem, x: Array, u: Array, slopes: Array) -> Certificate:
    """Return the objective at a feasible x, and the duality gap that any slopes prove."""
    mean = problem.mean if problem.design.intercept else None
    slopes = problem.loss._dual_feasible(slopes, problem.sign, mean)
    gap, factor = _regularizer_gap(problem, x, slopes, problem.loss_gradient(slopes))
    return _certificate(problem, x, u, gap + _loss_gap(problem, u, factor * slopes))


def certify_by_gradient(problem: Problem, x: Array, u: Array) -> tuple[Certificate, Array]:
    """Certify with the slopes phi'(u), and also return the gradient of the mean loss."""
    loss, slopes = problem.loss, problem.loss.phi_prime(u)
    gradient = problem.loss_gradient(slopes)
    if problem.design.intercept:
        return certify(problem, x, u, slopes), gradient
    # These slopes leave the loss no gap of its own unless the regularizer scales them.
    gap, factor = _regularizer_gap(problem, x, slopes, gradient)
    if loss.quadratic:
        bend = loss.phi_second(jnp.zeros_like(gap))
        gap += jnp.square(1 - factor) * problem.mean(slopes * slopes) / (2 * bend)
    elif problem.model.scales_slopes:
        gap += _loss_gap(problem, u, factor * slopes)
    else:
        gap = jnp.where(factor == 1, gap, jnp.inf)
    return _certificate(problem, x, u, gap), gradient


def certify_by_moments(
    problem: Problem, x: Array, step: Array, objective: Array, gradient: Array, means: Array
) -> Array:
    """Return a quadratic loss's gap at x without a pass over X; infinite if that proves nothing.

    The objective and gradient come from the Gram matrix and a pass at x - step. `means` are those
    of the features' columns.
    """
    zero, theta = jnp.zeros_like(objective), problem.theta(x)
    bend, ceiling = problem.loss.phi_second(zero), objective + problem.loss.phi_conjugate(zero)
    energy = 2 * bend * jnp.maximum(ceiling - problem.regularizer.penalty(theta), 0)
    # Shifting every slope alike makes them orthogonal to the intercept.
    shift = gradient[-1] if problem.design.intercept else zero
    rounding = ROUNDING_UNITS * problem.eps * problem.theta(problem.scale) * jnp.sqrt(energy)
    gap, factor = problem.model.gap(theta, shift * means - problem.theta(gradient), rounding)
    gap += (jnp.square(1 - factor) * energy + shift * shift) / (2 * bend)
    near = jnp.square(bend * norm(problem.scale * step, 1) / GRAM_REACH) < energy
    valid = near & ~problem.design.has_outliers
    return jnp.where(valid, jnp.maximum(jnp.fmin(gap, ceiling), 0), jnp.inf)


def score_noise(problem: Problem, x: Array) -> Array:
    """Estimate the mean square of the rounding in x's scores."""
    return problem.squared_size(problem.eps * x)


def cost_of_noise(problem: Problem, noise: Array) -> Array:
    """Estimate what noise in scores that cancel hides from a smooth loss's gap."""
    if not problem.loss.smooth:
        return jnp.zeros_like(noise)
    return problem.loss.phi_second(jnp.array(CURVATURE_PEAKS, noise.dtype)).max() * noise / 2


def _certificate(problem: Problem, x: Array, u: Array, gap: Array) -> Certificate:
    objective = problem.objective(x, u)
    # Slopes of zero are always feasible: the optimum is at least the loss's own infimum.
    trivial = objective + problem.loss.phi_conjugate(jnp.zeros_like(objective))
    return Certificate(objective, jnp.maximum(jnp.fmin(gap, trivial), 0))


def _loss_gap(problem: Problem, u: Array, slopes: Array) -> Array:
    """Average the rows' Fenchel-Young gaps, none of which is negative."""
    return problem.mean(problem.loss.phi(u) + problem.loss.phi_conjugate(slopes) - slopes * u)


def _regularizer_gap(
    problem: Problem, x: Array, slopes: Array, gradient: Array
) -> tuple[Array, Array]:
    """Return the regularizer's Fenchel-Young gap, and the factor that the slopes need for it.

    The gradient is known only up to its rounding, so any value that near will do. Without this,
    no equality constraint of the dual could ever be met.
    """

    def summed(bound: Array) -> Array:
        sizes = problem.design.abs_rmatvec(problem.weights * slopes)
        return jnp.minimum(bound, SUMMED_TERMS_FACTOR * sizes)

    # Cauchy-Schwarz needs no pass over X, but is far too large if huge entries meet no slope.
    bound = problem.scale * jnp.sqrt(problem.mean(slopes * slopes))
    rounding = ROUNDING_UNITS * problem.eps * only_if(problem.design.has_outliers, summed, bound)
    return problem.model.gap(*map(problem.theta, (x, -gradient, rounding)))
