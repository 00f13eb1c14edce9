"""Warm starts along a regularisation path.

A few anchors are solved first, and the other members start from a polynomial through them, which
is often accurate enough to be certified as it stands. Unlike a chain of warm starts, this keeps
the members independent of the order, the chunk size and the number of devices.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._fitting.task import Task
from jaxerm._numerics import divide, matmul, vary_together, when_any
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Progress, Stop
from jaxerm.solvers._metric import Metric

_SHORTEST = 48
_NODES = 6
_OPENING_STEPS = 5


def is_path(task: Task, marks: Task) -> bool:
    """Tell whether the members are many, and differ in one scalar of the regularizer alone."""
    varying = [
        leaf for leaf, mark in zip(*map(jax.tree.leaves, (task, marks)), strict=True) if mark
    ]
    only = len(varying) == 1 == sum(jax.tree.leaves(marks.data.regularizer))
    # One step solves a quadratic loss from anywhere, so a warm start would gain nothing.
    only = only and not task.data.loss.quadratic
    return only and varying[0].ndim == 1 and varying[0].size >= _SHORTEST and task.init is None


def along_path(
    run: Callable[..., Progress], problem: Problem, values: Array, stop: Stop
) -> Progress:
    """Solve for these values by calls of `run(metric, members, starts, stop)`, compiled once.

    Each call takes one group. The anchors come first, for a few steps and then, with the metric
    rebuilt from the curvature at the largest of their solutions, to the end. The rest follow.
    """
    size, isotropic = values.size, problem.regularizer.isotropic
    group = max(size // 8, 16)
    group = min(group, 64) if jax.default_backend() == "cpu" else group
    order = jnp.argsort(values)
    ranks = np.linspace(0, size - 1, group).round().astype(np.int32)
    rest = np.minimum(np.arange(math.ceil(size / group) * group), size - 1).astype(np.int32)
    schedule = values[order][np.concatenate([ranks, ranks, rest]).reshape(-1, group)]

    def rebuilt(anchors: Array) -> Metric:
        largest = anchors[jnp.argmax(jnp.sum(jnp.square(anchors * problem.scale), axis=1))]
        bend = jnp.maximum(problem.loss.phi_second(problem.arguments(largest)), 0)
        # Part of the plain Gram matrix stays, as other members curve where this one is flat.
        rows = problem.weights * (divide(bend, problem.mean(bend), 1) + 1 / 64)
        return Metric.build(problem.design, rows, isotropic)

    def advance(carry: tuple[Metric, Array], turn: tuple[Array, Array]) -> tuple[Any, Progress]:
        (metric, anchors), (index, members) = carry, turn
        metric = when_any(index < 2, lambda _: rebuilt(anchors), metric)
        weights = jax.vmap(_lagrange_weights, (None, 0))(jnp.log(schedule[0]), jnp.log(members))
        steps = jnp.where(index == 0, jnp.minimum(stop.max_steps, _OPENING_STEPS), stop.max_steps)
        tol = jnp.where(index < 2, stop.tol / 8, stop.tol)
        progress = run(metric, [members], matmul(weights, anchors), Stop(tol, steps))
        return (metric, jnp.where(index < 2, jnp.nan_to_num(progress.x), anchors)), progress

    anchors = jnp.broadcast_to(problem.origin, (group, problem.origin.size))
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(rebuilt, anchors))
    turns = jnp.arange(len(schedule)), schedule
    _, groups = lax.scan(advance, vary_together((blank, anchors), values), turns)
    return jax.tree.map(lambda a: a[2:].reshape(-1, *a.shape[2:])[jnp.argsort(order)], groups)


def _lagrange_weights(nodes: Array, place: Array) -> Array:
    """Weigh the nearest nodes to interpolate at `place`; the nearest alone if that is unstable."""
    index = jnp.arange(nodes.size, dtype=jnp.int32)
    first = jnp.clip(jnp.sum(nodes < place) - _NODES // 2, 0, nodes.size - _NODES)
    used = (index >= first) & (index < first + _NODES)
    others = used & (index[:, None] != index)
    factors = jnp.where(others, (place - nodes) / (nodes[:, None] - nodes), 1)
    weights = jnp.where(used, factors.prod(1), 0)
    nearest = index == jnp.argmin(jnp.nan_to_num(jnp.abs(nodes - place), nan=jnp.inf))
    return jnp.where(jnp.abs(weights).sum() < 8, weights, nearest)
