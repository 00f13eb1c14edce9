"""The search for a free direction along which the objective falls for ever."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import norm
from jaxerm._core.control import loop
from jaxerm._problem.null_space import unseen_part
from jaxerm._problem.problem import Problem

_NOISE_UNITS = 256
"""A margin that falls by this many ε times the size of the scores has not fallen."""
_SMALL_MARGIN = 2
_LEAST_RISE, _RISE_OVER_NOISE = 0.5, 16


class _Search(NamedTuple):
    pinned: Array
    free: Array
    found: Array
    more: Array


def is_possible(problem: Problem) -> Array:
    """Tell whether some feature is free, and the loss has no minimum."""
    free = jnp.any(problem.regularizer.unrestrained() & (problem.theta(problem.scale) > 0))
    return free & problem.lacks_minimum


def is_separable(problem: Problem, x: Array) -> Array:
    """Search for a free direction that separates the classes, or the counts of zero.

    A solver runs along such a direction, so it is what remains of x once the margins that stayed
    small are pinned. Rows that the candidate harms are pinned in turn, as are bounds that it meets.
    """
    free = problem.pad(problem.regularizer.unrestrained(), True)
    noise = _NOISE_UNITS * problem.eps * norm(problem.scale * x)
    escape = problem.loss._escape(problem.baseline)

    def attempt(search: _Search) -> _Search:
        rows = problem.weights * search.pinned
        step = unseen_part(problem, x, rows, search.free)
        move = problem.linearized(rows).input_step(step)
        move = jnp.where(escape == 0, -jnp.abs(move), escape * move)
        blocked = problem.pad(problem.regularizer._blocks(problem.theta(step)), False)
        blocked &= search.free & (jnp.abs(problem.scale * step) > noise)
        raised = move.max() > jnp.maximum(_RISE_OVER_NOISE * noise, _LEAST_RISE)
        more = raised & ((jnp.where(search.pinned, 0, move).min() < -noise) | blocked.any())
        found = raised & (move.min() >= -noise) & ~blocked.any()
        return _Search(search.pinned | (move < -noise), search.free & ~blocked, found, more)

    pinned = escape * problem.loss_inputs(x) < _SMALL_MARGIN
    start = _Search(pinned, free, jnp.bool_(False), jnp.bool_(True))
    return loop(lambda search: search.more, attempt, start).found


def lacks_a_class(problem: Problem) -> Any:
    """Tell whether an intercept alone can lower the loss for ever."""
    if not problem.design.intercept or problem.lacks_minimum is False:
        return False
    side = problem.sign * problem.loss._escape(problem.baseline)
    return ((problem.output_means(side >= 0) == 0) | (problem.output_means(side <= 0) == 0)).any()
