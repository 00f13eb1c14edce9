"""A line search along a Newton step that needs no product with X."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxerm._core.control import loop
from jaxerm._problem.problem import Problem

LONGEST_STEP = 4.0
"""How many Newton steps' length to go when nothing else limits it."""
_MOST_TRIALS = 30
_FLAT_ENOUGH = 0.1
"""The search ends once the slope is this share of the first."""
_TOO_STEEP = 10
"""Bisect where the slope is this many times the first: Newton's guess is slow on an exponential."""
_RETREAT = 16


class _Bracket(NamedTuple):
    low: Array
    high: Array
    length: Array
    done: Array
    trials: Array


def line_search(
    problem: Problem, u: Array, move: Array, of_loss: Array, of_rest: Array, longest: Any
) -> Array:
    """Minimise the true loss plus the quadratic model of all else, over lengths up to `longest`.

    The step changes u by `move`. It minimises a model whose second derivative along it is the sum
    `of_loss + of_rest`. Only slopes are compared, since differences of values drown in rounding
    long before the gap closes.
    """
    loss = problem.loss
    initial = loss.phi_prime(u)
    flat = _FLAT_ENOUGH * (of_loss + of_rest) + 4 * problem.eps * problem.mean(
        jnp.abs(initial * move)
    )

    def trial(bracket: _Bracket) -> _Bracket:
        t = bracket.length
        there = problem.normalized(u + t * move)
        slope = problem.mean((loss.phi_prime(there) - initial) * move) - of_loss + (t - 1) * of_rest
        newton = t - slope / (problem.mean(loss.phi_second(there) * move * move) + of_rest)
        falling = slope < 0
        done = (jnp.abs(slope) <= flat) | (falling & (t >= longest))
        low, high = jnp.where(falling, t, bracket.low), jnp.where(falling, bracket.high, t)
        middle = jnp.where(low > 0, jnp.sqrt(low * high), high / _RETREAT)
        trusted = (newton > low) & (newton < high) & (slope < _TOO_STEEP * (of_loss + of_rest))
        following = jnp.minimum(jnp.where(trusted, newton, middle), longest)
        return _Bracket(low, high, jnp.where(done, t, following), done, bracket.trials + 1)

    zero = jnp.zeros_like(of_loss)
    first = zero + jnp.minimum(longest, 1)
    start = _Bracket(zero, zero + jnp.inf, first, (of_loss < 0) | (first == 0), jnp.int32(0))
    end = loop(lambda b: ~b.done & (b.trials < _MOST_TRIALS), trial, start)
    return jnp.where(end.done, end.length, end.low)
