"""The smooth KKT system that holds on an active set, and its linearisation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, norm
from jaxerm._core.control import loop
from jaxerm._problem.active_set import ActiveSet, Point, of_line
from jaxerm._problem.linear_solvers import bordered
from jaxerm._problem.problem import Problem

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 100
_SETTLED_UNITS = 16
"""Refinement ends at a correction of this many ε."""


def lagrangian(problem: Problem, active: ActiveSet, point: Point) -> Array:
    """Evaluate a smooth function that is stationary at the solution, and equals the optimum there.

    Unknowns that the active set does not use get a square of their own, which keeps them in place.
    """
    model, loss = problem.model, problem.loss
    theta = model.restrict(problem.theta(point.x), active.features)
    scores = problem.design.reversible_matvec(problem.with_theta(point.x, theta))
    u = problem.normalized(problem.sign * scores - problem.shift)
    if lines := loss.lines():
        slope, offset = (of_line(active.line, part, u) for part in zip(*lines, strict=True))
        off_kink, on_kinks = u - of_line(active.line, loss.corners(), u), point.kink_multipliers
        total = problem.mean(slope * u + offset)
        total += jnp.sum(on_kinks * jnp.where(active.kinked, off_kink, on_kinks / 2))
    else:
        if problem.weights.ndim:
            overflows = (problem.weights == 0) & ~jnp.isfinite(jnp.square(loss.phi(u)))
            u = jnp.where(overflows, 0, u)
        total = problem.mean(loss.phi(u))
    total += model.lagrangian(theta, point.constraint_multipliers, active.features)
    return total + jnp.sum(jnp.square(problem.theta(point.x) - theta)) / 2


@jax.jit
def residual(problem: Problem, active: ActiveSet, point: Point) -> Point:
    """Evaluate the KKT equations."""
    return jax.grad(lagrangian, argnums=2)(problem, active, point)


def newton_step(problem: Problem, active: ActiveSet, point: Point) -> tuple[Point, Array]:
    """Return the Newton step on an active set, and the dual variables after it."""
    downhill = jax.tree.map(jnp.negative, residual(problem, active, point))
    step, _ = solve_kkt(problem, active, point, downhill)
    u = problem.loss_inputs(point.x)
    if lines := problem.loss.lines():
        surplus = divide(point.kink_multipliers + step.kink_multipliers, problem.weights)
        return step, of_line(active.line, [a for a, _ in lines], u) + surplus
    curvature = problem.curvature(u)
    move = problem.linearized(curvature).input_step(step.x)
    return step, problem.loss.phi_prime(u) + curvature * move


def redundant(problem: Problem, active: ActiveSet, diagonal: Array) -> Any:
    """Mark the coordinates that can be held, since `Problem.canonical` undoes their moves."""
    if not problem.loss._shift_invariant:
        return False
    (K,) = problem.design.outputs
    undone = jnp.tile(problem.regularizer._common_part(diagonal.reshape(K, -1))[1], K)
    return problem.redundant(problem.pad(undone & ~active.features.fixed & (diagonal == 0), True))


def kink_residual(problem: Problem, active: ActiveSet, x: Array, step: Array) -> Array:
    """Return how far from its kink a Newton step leaves each row: zeros, if rounding explains all.

    Anything else means that the active set puts more rows on kinks than can lie there at once.
    """
    off = problem.loss_inputs(x) - of_line(active.line, problem.loss.corners(), x)
    off = jnp.where(active.kinked, off + problem.input_step(step), 0)
    sizes = problem.design.abs_matvec(jnp.abs(x) + jnp.abs(step)) + jnp.abs(problem.shift)
    return off * (norm(off) > problem.eps * norm(jnp.where(active.kinked, sizes, 0)))


def approximate_inverse(
    problem: Problem, active: ActiveSet, point: Point
) -> Callable[[Point], Point]:
    """Invert the KKT matrix with quadratic penalties in place of the rows' equality constraints.

    That needs no independence among those rows, so duplicates on a kink do no harm.
    """
    theta, model, binding = problem.theta(point.x), problem.model, active.features.binding
    diagonal = model.curvature(theta, jnp.maximum(point.constraint_multipliers, 0))
    free = problem.pad(~active.features.fixed, True)
    moving = free & jnp.logical_not(redundant(problem, active, diagonal))
    natural = problem.relative_ridge(theta, diagonal)
    natural = jnp.where(natural > 0, natural, 1)
    if active.kinked is None:
        rows = problem.weights * problem.curvature(problem.loss_inputs(point.x))
    else:
        share = problem.weights * active.kinked
        share = divide(share, jnp.sum(share))
        # Where terms cancel in these rows' scores, a weak penalty would hold them too slowly.
        scores = jnp.sum(share * jnp.square(problem.shift)) + problem.loss._classifies
        natural *= jnp.sqrt(jnp.maximum(divide(problem.squared_size(theta), scores), 1))
        rows = share * natural / math.sqrt(problem.eps)
    border = problem.pad(model.normals(theta, active.features) * binding[:, None]) * free
    if binding.size:  # A ball may alone decide a coordinate, which `factor` would then drop.
        flat = (problem.design.column_norms(rows) == 0) & (border != 0).any(0)
        faint = math.sqrt(problem.eps) * natural * jnp.square(problem.scale)
        diagonal = jnp.where(diagonal == 0, problem.theta(flat * faint), diagonal)
    coupling = model.coupling(theta, ~active.features.fixed)
    solve = problem.factor(rows, problem.pad(diagonal), moving, coupling=coupling)
    solve_both = bordered(solve, border, -jnp.diag(~binding).astype(theta.dtype))

    def inverse(rhs: Point) -> Point:
        top, on_kinks = rhs.x, rhs.kink_multipliers
        if active.kinked is not None:
            top += problem.design.rmatvec(problem.sign * rows * on_kinks)
        x, multipliers = solve_both(top, rhs.constraint_multipliers)
        if active.kinked is not None:
            on_kinks = jnp.where(active.kinked, rows * (problem.input_step(x) - on_kinks), on_kinks)
        return Point(jnp.where(free, x, rhs.x), on_kinks, multipliers)

    return inverse


@jax.jit  # Inlined in a `custom_vmap`, it fails the type checks of `shard_map`.
def solve_once(problem: Problem, active: ActiveSet, point: Point, rhs: Point) -> Point:
    """Solve the linearised KKT system by `approximate_inverse` alone."""
    return approximate_inverse(problem, active, point)(rhs)


def units_of(problem: Problem, x: Array) -> Array:
    """Give each coordinate a size: its own, or else one that moves the scores as others do.

    The columns' scales alone would let one with huge entries hide the errors of all the rest.
    """
    terms = jnp.abs(problem.scale * x)
    usual = jnp.exp(divide(jnp.log(jnp.where(terms > 0, terms, 1)).sum(), jnp.sign(terms).sum()))
    return jnp.maximum(jnp.abs(x), usual / jnp.where(problem.scale > 0, problem.scale, 1))


class _Refinement(NamedTuple):
    solution: Point
    size: Array
    """The largest that the solution has been. At a vertex it tends to zero."""
    change: Array
    """The length of the last correction, and of its part in the rows' multipliers."""
    previous: Array
    rounds: Array


@jax.jit
def solve_kkt(problem: Problem, active: ActiveSet, point: Point, rhs: Point) -> tuple[Point, Array]:
    """Solve the linearised KKT system by iterative refinement; also estimate the relative error."""
    inverse = approximate_inverse(problem, active, point)
    _, product = jax.linearize(lambda p: residual(problem, active, p), point)
    units = units_of(problem, point.x)

    def going(state: _Refinement) -> Array:
        # A singular system without a solution gets the same correction for ever. On the way to a
        # solution the corrections of x may dip and rise again, but not those of the multipliers.
        improving = jnp.any(state.change < 0.99 * state.previous)
        improving &= state.change[0] > _SETTLED_UNITS * problem.eps * state.size
        return (state.rounds < _LEAST_ROUNDS) | (improving & (state.rounds < _MOST_ROUNDS))

    def refine(state: _Refinement) -> _Refinement:
        step = inverse(jax.tree.map(jnp.subtract, rhs, product(state.solution)))
        solution = jax.tree.map(jnp.add, state.solution, step)
        size, change = jnp.maximum(state.size, norm(solution.x / units)), [norm(step.x / units)]
        if active.kinked is not None:
            change.append(norm(divide(step.kink_multipliers, jnp.sqrt(problem.weights))))
        return _Refinement(solution, size, jnp.stack(change), state.change, state.rounds + 1)

    unknown = jnp.full_like(problem.baseline, jnp.inf) + 0 * rhs.x[0]
    unknown = jnp.stack([unknown] * (1 + (active.kinked is not None)))
    zero = jax.tree.map(jnp.zeros_like, rhs)
    start = _Refinement(zero, jnp.zeros_like(unknown[0]), unknown, unknown, jnp.int32(0))
    end = loop(going, refine, start)
    return end.solution, divide(end.change[0], end.size)
