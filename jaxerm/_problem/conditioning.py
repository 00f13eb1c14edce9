"""How much the KKT system amplifies rounding, from its response to random right sides."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.control import select
from jaxerm._core.tolerances import DERIVATIVE_ERROR, SCORE_UNITS
from jaxerm._problem.active_set import ActiveSet, Point
from jaxerm._problem.kkt import redundant, residual, solve_kkt, units_of
from jaxerm._problem.problem import Problem

_CURVATURE_JUMP = 1 / 4
_DOUBT_UNITS = 2 * SCORE_UNITS
"""Two evaluations of a loss input may differ by so many ε of its terms."""


def normal_probes(count: int, like: Array) -> Array:
    """Return fixed vectors of normal entries, for which no data are special."""
    return jnp.asarray(np.random.default_rng(0).normal(size=(count, like.size)), like.dtype)


def unknown_sizes(problem: Problem, active: ActiveSet, point: Point) -> Array:
    """Return the root of the Hessian's diagonal, and zero for the features that are fixed."""
    theta, u = problem.theta(point.x), problem.loss_inputs(point.x)
    ridge = problem.model.curvature(theta, point.constraint_multipliers)
    rows = problem.weights * problem.curvature(u)
    norms = problem.linearized(rows).design.column_norms(rows)
    sizes = jnp.hypot(norms, jnp.sqrt(problem.pad(ridge)))
    moving = problem.pad(~active.features.fixed, True)
    moving &= jnp.logical_not(redundant(problem, active, ridge))
    return jnp.where(sizes > 0, sizes, problem.scale) * moving


def condition(problem: Problem, active: ActiveSet, point: Point) -> tuple[Array, Array]:
    """Estimate the inverse's norm by two inverse iterations; also give the solves' error.

    Their right sides never move a row off its kink, so one with a known solution comes first.
    """
    sizes, zero = unknown_sizes(problem, active, point), jax.tree.map(jnp.zeros_like, point)
    probe, units = normal_probes(1, sizes)[0] * (sizes > 0), units_of(problem, point.x)
    known = zero._replace(x=probe * units)
    _, image = jax.jvp(lambda at: residual(problem, active, at), (point,), (known,))

    def iterate(vector: Array, checking: Array) -> tuple[Array, Array]:
        rhs = select(checking, image, zero._replace(x=sizes * divide(vector, norm(vector))))
        solution, change = solve_kkt(problem, active, point, rhs)
        miss = jnp.abs(solution.x / units - probe).max()
        return select(checking, (vector, miss), (sizes * solution.x, change))

    turns = jnp.array([True] * (active.kinked is not None) + [False, False])
    vector, errors = lax.scan(iterate, probe, turns)
    return jnp.maximum(norm(vector), 1), errors.max()


def curvature_jumps(problem: Problem, u: Array, reach: Array) -> Array:
    """Mark the rows whose curvature jumps within this distance of their input."""
    left, right = problem.loss.phi_second(u - reach), problem.loss.phi_second(u + reach)
    return (jnp.abs(left - right) > _CURVATURE_JUMP * (left + right)) & (problem.weights > 0)


def hinges_on_rounding(problem: Problem, x: Array) -> Array:
    """Tell whether a row that may hold x in place has a curvature which rounding decides.

    A huge entry needs only a slope below rounding to balance all the other rows.
    """
    loss, u = problem.loss, problem.loss_inputs(x)
    reach = _DOUBT_UNITS * problem.eps * problem.input_sizes(x)
    doubtful = curvature_jumps(problem, u, reach)
    doubts = doubtful * (loss.phi_prime(u + reach) - loss.phi_prime(u - reach))
    duals = problem.weights * jnp.stack([doubts, ~doubtful * loss.phi_prime(u)])
    hidden, seen = jax.vmap(problem.design.abs_rmatvec)(duals)
    return jnp.any(hidden > DERIVATIVE_ERROR * seen)


def ridge_gradient(problem: Problem, point: Point) -> tuple[Array, Array]:
    """Return the diagonal Λ of the regularizer's curvature, and Λx."""
    ridge = problem.pad(
        problem.model.curvature(problem.theta(point.x), point.constraint_multipliers)
    )
    return ridge, ridge * point.x


def strength_error(
    problem: Problem, point: Point, sizes: Array, condition: Array, response: Array | None = None
) -> Array:
    """Estimate the relative error of the derivative in an ℓ2 strength, which is -H⁻¹Λx.

    Along a direction that only a weak ridge sees, H⁻¹ amplifies the gradient's rounding once in x,
    and again in that derivative. `response` is H⁻¹Λx. Without it, H counts as its own diagonal.
    """
    ridge, gradient = ridge_gradient(problem, point)
    slope = jnp.sqrt(problem.mean(problem.loss.phi_prime(problem.loss_inputs(point.x)) ** 2))
    in_x = problem.eps / 4 * slope * divide(problem.scale, sizes).max() * condition
    kept = jnp.minimum(divide(ridge, sizes * sizes).max() * condition, 1)
    size = norm(divide(gradient, sizes) if response is None else sizes * response)
    # Where the derivative is zero, only the matrix says whether its error matters.
    return jnp.fmin(in_x * kept / size, problem.eps * condition**2) * (kept > 0)


def derivative_error(problem: Problem, x: Array, condition: Array) -> Array:
    """Estimate the relative error of a derivative at x, given the condition number there."""
    # Factorisations are damped by √size ε, so a singular system shows as an error near 1.
    error = math.sqrt(x.size) * problem.eps * condition
    if problem.loss.smooth and not problem.loss.quadratic:
        error = jnp.where(hinges_on_rounding(problem, x), jnp.inf, error)
    if problem.scale.dtype == jnp.float64:
        return error
    # Most derivatives have the factor phi'(u), of which a close fit leaves few correct digits.
    noise = SCORE_UNITS * problem.eps * problem.score_sizes(x)[0]
    loss = problem.mean(problem.loss.phi(u := problem.loss_inputs(x)))
    return error + divide(jnp.sqrt(problem.peak_curvature(u)) * noise, jnp.sqrt(loss))
