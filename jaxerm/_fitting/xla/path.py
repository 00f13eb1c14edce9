"""Warm starts along a regularisation path.

A few anchors are solved first, and the other members start from a polynomial through them, which
is often accurate enough to be certified as it stands. Unlike a chain of warm starts, this lets
all of them run side by side.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import divide, matmul
from jaxerm._core.control import vary_together, when_any
from jaxerm._fitting.xla.stages import Outcome
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Stop

_NODES = 6
_LARGEST_WEIGHTS = 8
"""Interpolation whose weights add up to more than this, in size, is unstable."""
_OPENING_STEPS, _ANCHOR_TOL = 5, 1 / 8
_PLAIN_GRAM = 1 / 64
"""This much of the plain Gram matrix stays in the metric, as members curve in different rows."""


def along_path(
    run: Callable[..., Outcome],
    share: Callable[[Array], Any],
    problem: Problem,
    values: Array,
    width: int,
    stop: Stop,
) -> Outcome:
    """Solve the members with these values by calls of `run(solver, members, guesses, stop)`.

    Each call takes `width` members, so the solver is compiled once. The anchors take a few steps,
    and then go on to the end in a metric that `share` rebuilds from the curvature at the largest of
    their solutions. That metric serves the other members too.
    """
    size = len(values)
    anchor_turns = 2 if width < size else 1  # If all are anchors, their second turn is the last.
    anchors = jnp.sort(values)[np.linspace(0, size - 1, width).round().astype(np.int32)]
    groups = jnp.pad(values, (0, math.ceil(size / width) * width - size), "edge").reshape(-1, width)

    def rebuilt(points: Array) -> Any:
        largest = points[jnp.argmax(jax.vmap(problem.squared_size)(points))]
        rows = problem.curvature(problem.loss_inputs(largest))
        rows = rows.sum(0) if problem.design.outputs else rows
        return share(problem.weights * (divide(rows, problem.mean(rows), 1) + _PLAIN_GRAM))

    def advance(carry: Any, turn: tuple[Array, Array]) -> tuple[Any, Outcome]:
        (solver, points), (number, group) = carry, turn
        is_anchoring = number < anchor_turns
        solver = when_any(number < 2, lambda _: rebuilt(points), solver)
        steps = jnp.where(number == 0, jnp.minimum(stop.max_steps, _OPENING_STEPS), stop.max_steps)
        tol = jnp.where(is_anchoring, _ANCHOR_TOL * stop.tol, stop.tol)
        nodes, weights = _interpolation(jnp.log(anchors), jnp.log(group))
        outcomes = run(solver, [group], jax.vmap(matmul)(weights, points[nodes]), Stop(tol, steps))
        found = jax.vmap(problem.point)(outcomes.fit.theta, outcomes.fit.intercept)
        return (solver, jnp.where(is_anchoring, jnp.nan_to_num(found), points)), outcomes

    points = jnp.broadcast_to(problem.origin, (width, problem.origin.size))
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(rebuilt, points))
    groups = jnp.concatenate([jnp.stack([anchors] * anchor_turns), groups])
    turns = jnp.arange(len(groups), dtype=jnp.int32), groups
    outcomes = lax.scan(advance, vary_together((blank, points), values), turns)[1]
    return jax.tree.map(lambda a: a[anchor_turns:].reshape(-1, *a.shape[2:])[:size], outcomes)


def _interpolation(anchors: Array, places: Array) -> tuple[Array, Array]:
    """Give each place its nearest anchors and Lagrange's weights; the nearest alone if unstable."""
    below = jnp.sum(anchors < places[:, None], 1, dtype=np.int32)
    first = jnp.clip(below - _NODES // 2, 0, len(anchors) - _NODES)
    nodes = first[:, None] + np.arange(_NODES, dtype=np.int32)
    near, places = anchors[nodes], places[:, None]
    factors = (places - near)[:, None] / (near[..., None] - near[:, None])
    weights = jnp.where(np.eye(_NODES, dtype=bool), 1, factors).prod(-1)
    distances = jnp.where(near == places, 0, jnp.nan_to_num(jnp.abs(near - places), nan=np.inf))
    nearest = np.arange(_NODES, dtype=np.int32) == jnp.argmin(distances, 1)[:, None]
    stable = jnp.abs(weights).sum(1, keepdims=True) < _LARGEST_WEIGHTS
    return nodes, jnp.where(stable, weights, nearest)
