"""The method of multipliers, whose steps need a Hessian of only the rows that are near a kink.

It serves tall data, where an interior-point step spends most of its time on rows that are far
from every kink. Each step is a Newton step on the augmented Lagrangian.
"""

from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._numerics import loop, only_if
from jaxerm._problem.limits import Limits
from jaxerm._problem.problem import Problem
from jaxerm._problem.systems import factor, method
from jaxerm.losses import Loss
from jaxerm.solvers._base import Progress, Stop
from jaxerm.solvers._line_search import line_search

_MOST_STEPS = 32
_ROWS_PER_COLUMN = 16
"""The Hessian is formed from at most this many rows for each column."""
_LEAST_WORK = 2**24
"""Below this nd², the full Hessian is too cheap to be worth a second method's compilation."""


class _Rounded(Loss):
    """A loss with each kink spread out, and shifted so that the slope on it is the multiplier."""

    loss: Loss
    spread: Array
    multipliers: Array

    def _climbs(self, u: Array) -> list[tuple[Array, Array]]:
        """For each kink, give how far the slope has risen across it, and how far it can."""
        return [
            (self.multipliers - a0 + (u - (b0 - b1) / (a1 - a0)) / self.spread, a1 - a0)
            for (a0, b0), (a1, b1) in pairwise(self.loss.lines())
        ]

    def phi_prime(self, u: Array) -> Array:
        return self.loss.lines()[0][0] + sum(jnp.clip(t, 0, top) for t, top in self._climbs(u))

    def phi_second(self, u: Array) -> Array:
        return sum(((t > 0) & (t < top)) / self.spread for t, top in self._climbs(u)) + 0 * u


class _State(NamedTuple):
    x: Array
    u: Array
    spread: Array
    multipliers: Array
    caution: Array
    """Curvature for the features that no row near a kink has, in units of one such row for each."""
    best: Progress
    best_slopes: Array


class _Found(NamedTuple):
    u: Array
    best: Progress
    slopes: Array


def suits(problem: Problem) -> bool:
    """Tell whether the loss has kinks, the regularizer has none, and the data are tall."""
    n, size = problem.design.shape
    l1, _, limits = problem.regularizer.terms()
    tall = n >= 4 * _ROWS_PER_COLUMN * size and n * size**2 >= _LEAST_WORK
    only_rows_have_kinks = not problem.loss.smooth and not limits and l1 is None
    return only_rows_have_kinks and tall and method(n, size) == "columns"


def close_in(problem: Problem, progress: Progress, stop: Stop) -> tuple[Progress, Array]:
    """Step until the gap is small or patience ends; return the best point and its slopes."""
    n, size = problem.design.shape
    ridge = problem.pad(Limits.of(problem.regularizer, problem.theta(progress.x)).l2)
    stop = stop._replace(max_steps=jnp.minimum(stop.max_steps, progress.steps + _MOST_STEPS))

    def step(state: _State) -> _State:
        rounded = _Rounded(problem.loss, state.spread, state.multipliers)
        slopes, curvature = rounded.phi_prime(state.u), rounded.phi_second(state.u)
        near = (curvature > 0) & (problem.weights > 0)
        chosen, counts = _thin_out(near, _ROWS_PER_COLUMN * size)
        rows = counts * jnp.broadcast_to(problem.weights, n)[chosen] / state.spread
        damping = state.caution * counts[0] * size / n / state.spread * jnp.square(problem.scale)
        gradient = problem.pull(slopes) + ridge * state.x
        direction = -factor(problem.design.rows(chosen), rows, ridge + damping)(gradient)

        move = problem.push(direction)
        descent, rest = -jnp.sum(gradient * direction), jnp.sum(ridge * direction * direction)
        length = line_search(
            problem.replace(loss=rounded), state.u, move, descent - rest, rest, 4.0
        )
        x, u = state.x + length * direction, state.u + length * move
        predicted = problem.loss.nearest_slope(slopes + curvature * move)
        objective = problem.objective(x, u)
        blur = problem.mean(
            problem.loss.phi(u) + problem.loss.phi_conjugate(predicted) - predicted * u
        )
        allowed, best = problem.allowance(objective, stop.tol), state.best.record(objective)

        def certified(old: _Found) -> _Found:
            u = problem.arguments(x)
            objective, gap = problem.certify(x, u, predicted)
            slopes = jnp.where(best.improves(gap), predicted, old.slopes)
            return _Found(u, best.offer(x, objective, gap, 0), slopes)

        # The blur is a part of the gap that needs no pass over X.
        hopeful = (blur <= 2 * allowed) | (best.steps >= stop.max_steps)
        u, best, best_slopes = only_if(hopeful, certified, _Found(u, best, state.best_slopes))

        # The multipliers move once the rounding of the kinks, not θ, is most of what is wrong.
        ripe = (length > 0.5) & (length * descent < blur) & (4 * blur > allowed)
        # Narrower kinks converge faster, but must keep enough rows near them to shape the steps.
        narrow = (jnp.sum(near) > _ROWS_PER_COLUMN * size // 2) | (length * descent < 0.3 * blur)
        return _State(
            x,
            u,
            jnp.where(ripe & narrow, state.spread / 2, state.spread),
            jnp.where(ripe, rounded.phi_prime(u), state.multipliers),
            state.caution * jnp.where(length < 0.5, 8, jnp.where(length > 0.9, 1 / 8, 1)),
            best,
            best_slopes,
        )

    x = progress.x
    u = problem.arguments(x)
    slopes = problem.loss.phi_prime(u)
    objective = problem.objective(x, u)
    spread = 2 / problem.stiffness(objective, slopes)
    best = progress.offer(x, objective, objective, 0)  # No objective is negative.
    start = _State(x, u, spread, jnp.zeros_like(u), jnp.full_like(spread, 0.1), best, slopes)
    end = loop(lambda state: stop.going(problem, state.best), step, start)
    return end.best, end.best_slopes


def _thin_out(marked: Array, most: int) -> tuple[Array, Array]:
    """Pick `most` evenly spaced marked rows, and tell how many marked rows each stands for."""
    seen = jnp.cumsum(marked, dtype=jnp.int32)
    stride = jnp.maximum(seen[-1].astype(jnp.float32) / most, 1)
    ranks = (jnp.arange(most, dtype=jnp.float32) * stride).astype(jnp.int32)
    chosen = jnp.minimum(jnp.searchsorted(seen, ranks, side="right"), len(marked) - 1)
    return chosen, jnp.where(ranks < jnp.maximum(seen[-1], 1), stride, 0)
