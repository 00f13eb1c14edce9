"""Kinks on tall data, where an interior-point step spends its time on rows far from every kink."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.control import loop, only_if
from jaxerm._problem.convergence import allowance
from jaxerm._problem.gap import measure
from jaxerm._problem.linear_solvers import System
from jaxerm._problem.problem import Problem
from jaxerm.solvers._augmented_lagrangian import AugmentedLagrangian, Smoothed
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._line_search import LONGEST_STEP, line_search

ROWS_PER_COLUMN = 16
"""The Hessian is formed from at most this many rows for each column."""
_FIRST_DAMPING, _DAMPING_FACTOR = 0.1, 8
_SHORT_STEP, _WHOLE_STEP = 0.5, 0.9
_WELL_SOLVED = 0.3
"""With few rows near a kink, the smoothing halves only once a step gains this share of its gap."""


class _State(NamedTuple):
    x: Array
    u: Array
    lagrangian: AugmentedLagrangian
    damping: Array
    """Curvature for the features that no row near a kink has, in units of one such row for each."""
    best: Incumbent


class _Found(NamedTuple):
    u: Array
    best: Incumbent


class SemismoothNewton(Solver):
    """Newton steps on the `AugmentedLagrangian`, whose Hessian has only the rows near a kink.

    Unlike `Multipliers` around `Newton`, it moves the multipliers between single steps, and
    measures the gap only near the end. That takes a quarter of the products with X.
    """

    default_steps: ClassVar[int] = 32
    """Beyond this, the interior-point method is the surer way to finish."""

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        return _descend(problem.replace(entrywise=False).accurate(), progress, stop)


def _descend(problem: Problem, start: Incumbent, stop: Stop) -> Incumbent:
    n, size = problem.design.shape
    theta = problem.theta(start.x)
    ridge = problem.pad(problem.model.curvature(theta, theta[:0]))

    def step(state: _State) -> _State:
        (smoothing, multipliers), shift = state.lagrangian, state.lagrangian.shift
        smoothed = Smoothed(problem.loss, smoothing)
        duals, curvature = smoothed.phi_prime(state.u + shift), smoothed.phi_second(state.u + shift)
        near = (curvature > 0) & (problem.weights > 0)
        chosen, counts = _thin_out(near, ROWS_PER_COLUMN * size)
        rows = counts * jnp.broadcast_to(problem.weights, n)[chosen] / smoothing
        added = state.damping * counts[0] * size / n / smoothing * jnp.square(problem.scale)
        gradient = problem.loss_gradient(duals) + ridge * state.x
        hessian = System(problem.design.take_rows(chosen), rows, ridge + added)
        direction = -problem.linear_solver.factor(hessian)(gradient)

        move = problem.input_step(direction)
        descent, rest = -jnp.sum(gradient * direction), jnp.sum(ridge * direction * direction)
        length = line_search(
            problem.replace(loss=smoothed),
            state.u + shift,
            move,
            descent - rest,
            rest,
            LONGEST_STEP,
        )
        x, u = state.x + length * direction, state.u + length * move
        predicted = problem.loss.nearest_slope(duals + curvature * move)
        objective = problem.objective(x, u)
        smoothing_gap = problem.mean(
            problem.loss.phi(u) + problem.loss.phi_conjugate(predicted) - predicted * u
        )
        allowed, best = allowance(problem, objective, stop.tol), state.best.record(objective)

        def measured(_last: _Found) -> _Found:
            u = problem.loss_inputs(x)
            objective, gap, _ = measure(problem.replace(entrywise=True), x, u, predicted)
            return _Found(u, best.offer(x, objective, gap, predicted, steps=0))

        # The rows' part of the gap needs no pass over X, so the rest waits until that is small.
        is_near = (smoothing_gap <= 2 * allowed) | (best.steps >= stop.max_steps)
        u, best = only_if(is_near, measured, _Found(u, best))

        # Update the multipliers once a step gains less than the gap that the smoothing leaves.
        update = (
            (length > _SHORT_STEP)
            & (length * descent < smoothing_gap)
            & (4 * smoothing_gap > allowed)
        )
        # Less smoothing converges faster, but enough rows must stay near a kink to give a Hessian.
        narrow = (jnp.sum(near) > ROWS_PER_COLUMN * size // 2) | (
            length * descent < _WELL_SOLVED * smoothing_gap
        )
        eased = jnp.where(length > _WHOLE_STEP, 1 / _DAMPING_FACTOR, 1)
        lagrangian = AugmentedLagrangian(
            jnp.where(update & narrow, smoothing / 2, smoothing),
            jnp.where(update, smoothed.phi_prime(u + shift), multipliers),
        )
        damping = state.damping * jnp.where(length < _SHORT_STEP, _DAMPING_FACTOR, eased)
        return _State(x, u, lagrangian, damping, best)

    u = problem.loss_inputs(start.x)
    lagrangian, best = AugmentedLagrangian.start(problem, start, u)
    first = _State(start.x, u, lagrangian, jnp.full_like(best.objective, _FIRST_DAMPING), best)
    return loop(lambda state: stop.going(problem, state.best), step, first).best


def _thin_out(marked: Array, most: int) -> tuple[Array, Array]:
    """Pick `most` evenly spaced marked rows, and tell how many marked rows each stands for."""
    seen = jnp.cumsum(marked, dtype=jnp.int32)
    stride = jnp.maximum(seen[-1].astype(jnp.float32) / most, 1)
    ranks = (jnp.arange(most, dtype=jnp.float32) * stride).astype(jnp.int32)
    # The row of each rank. A binary search would be a loop of launches on an accelerator.
    places = jnp.where(marked, seen - 1, len(marked))
    by_rank = jnp.zeros_like(seen).at[places].set(lax.iota(jnp.int32, len(marked)), mode="drop")
    return by_rank[ranks], jnp.where(ranks < jnp.maximum(seen[-1], 1), stride, 0)
