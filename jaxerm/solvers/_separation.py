"""The search for a free direction along which the objective falls for ever."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import norm
from jaxerm._core.control import loop
from jaxerm._problem.null_space import unseen_part
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Incumbent, Solver, Stop

_NOISE_UNITS = 256
"""A margin that falls by this many ε times the size of the scores has not fallen."""
_SMALL_MARGIN = 2
_LEAST_RISE, _RISE_OVER_NOISE = 0.5, 16


class _Search(NamedTuple):
    pinned: Array
    found: Array
    more: Array


class Separation(Solver):
    """A search for a free direction that separates the classes.

    A solver runs along such a direction, so it is what remains of x once the margins that stayed
    small are pinned. Rows that the candidate harms are pinned in turn.
    """

    def _wanted(self, problem: Problem, best: Incumbent, stop: Stop) -> Array:
        free = jnp.any(problem.regularizer.unrestrained() & (problem.theta(problem.scale) > 0))
        return free & problem.loss._strictly_decreasing(best.gap) & (stop.max_steps > 0)

    def solve(self, problem: Problem, progress: Incumbent, stop: Stop) -> Incumbent:
        x, free = progress.x, problem.pad(problem.regularizer.unrestrained(), True)
        noise = _NOISE_UNITS * problem.eps * norm(problem.scale * x)

        def attempt(search: _Search) -> _Search:
            move = problem.input_step(
                unseen_part(problem, x, problem.weights * search.pinned, free)
            )
            raised = move.max() > jnp.maximum(_RISE_OVER_NOISE * noise, _LEAST_RISE)
            more = raised & (jnp.where(search.pinned, 0, move).min() < -noise)
            return _Search(search.pinned | (move < -noise), raised & (move.min() >= -noise), more)

        start = _Search(problem.loss_inputs(x) < _SMALL_MARGIN, jnp.bool_(False), jnp.bool_(True))
        return progress._replace(unbounded=loop(lambda search: search.more, attempt, start).found)


def lacks_a_class(problem: Problem) -> Any:
    """Tell whether the intercept alone can lower the loss for ever."""
    endless = problem.design.intercept and problem.loss._strictly_decreasing(problem.baseline)
    if endless is False:
        return False
    sign = jnp.where(problem.weights > 0, problem.sign, 0)
    return endless & ((problem.mean(sign > 0) == 0) | (problem.mean(sign < 0) == 0))
