"""Kinks on tall data, where an interior-point step spends its time on rows far from every kink."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.control import loop, only_if
from jaxerm._problem.convergence import allowance
from jaxerm._problem.gap import measure
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._line_search import LONGEST_STEP, line_search
from jaxerm.solvers._smoothing import Smoothed

ROWS_PER_COLUMN = 16
"""The Hessian is formed from at most this many rows for each column."""
_FIRST_DAMPING, _DAMPING_FACTOR = 0.1, 8
_SHORT_STEP, _WHOLE_STEP = 0.5, 0.9
_WELL_SOLVED = 0.3
"""Kinks narrow anyway once a step gains less than this share of the smoothing's gap."""


class _State(NamedTuple):
    x: Array
    u: Array
    smoothing: Array
    multipliers: Array
    damping: Array
    """Curvature for the features that no row near a kink has, in units of one such row for each."""
    best: Incumbent


class _Found(NamedTuple):
    u: Array
    best: Incumbent


class SemismoothNewton(Solver):
    """Newton steps on the augmented Lagrangian, whose Hessian has only the rows near a kink.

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
        smoothed, push = (
            Smoothed(problem.loss, state.smoothing),
            state.smoothing * state.multipliers,
        )
        duals, curvature = smoothed.phi_prime(state.u + push), smoothed.phi_second(state.u + push)
        near = (curvature > 0) & (problem.weights > 0)
        chosen, counts = _thin_out(near, ROWS_PER_COLUMN * size)
        rows = counts * jnp.broadcast_to(problem.weights, n)[chosen] / state.smoothing
        added = state.damping * counts[0] * size / n / state.smoothing * jnp.square(problem.scale)
        gradient = problem.loss_gradient(duals) + ridge * state.x
        solve = problem.linear_solver.factor(problem.design.take_rows(chosen), rows, ridge + added)
        direction = -solve(gradient)

        move = problem.input_step(direction)
        descent, rest = -jnp.sum(gradient * direction), jnp.sum(ridge * direction * direction)
        length = line_search(
            problem.replace(loss=smoothed), state.u + push, move, descent - rest, rest, LONGEST_STEP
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

        # That is a part of the gap that needs no pass over X.
        hopeful = (smoothing_gap <= 2 * allowed) | (best.steps >= stop.max_steps)
        u, best = only_if(hopeful, measured, _Found(u, best))

        # The multipliers move once the smoothing of the kinks, not θ, is most of what is wrong.
        update = (
            (length > _SHORT_STEP)
            & (length * descent < smoothing_gap)
            & (4 * smoothing_gap > allowed)
        )
        # Narrower kinks converge faster, but must keep enough rows near them to shape the steps.
        narrow = (jnp.sum(near) > ROWS_PER_COLUMN * size // 2) | (
            length * descent < _WELL_SOLVED * smoothing_gap
        )
        eased = jnp.where(length > _WHOLE_STEP, 1 / _DAMPING_FACTOR, 1)
        return _State(
            x,
            u,
            jnp.where(update & narrow, state.smoothing / 2, state.smoothing),
            jnp.where(update, smoothed.phi_prime(u + push), state.multipliers),
            state.damping * jnp.where(length < _SHORT_STEP, _DAMPING_FACTOR, eased),
            best,
        )

    x = start.x
    u = problem.loss_inputs(x)
    duals = problem.loss.phi_prime(u)
    objective = problem.objective(x, u)
    smoothing = 2 / problem.typical_curvature(objective, duals)
    # No objective is negative, so it is its own gap.
    best = start._replace(objective=objective, gap=objective, duals=duals).record(objective, 0)
    first = _State(
        x, u, smoothing, jnp.zeros_like(u), jnp.full_like(smoothing, _FIRST_DAMPING), best
    )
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
