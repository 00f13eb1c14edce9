"""Solving each column of a matrix of targets as a member of its own, where nothing ties them.

One gap for all of them would let a target in large units hide the error of a small one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.checks import is_staged
from jaxerm._fitting.result import Fit
from jaxerm._fitting.task import Batch, Data, Task
from jaxerm._runtime.chunks import map_parts
from jaxerm._runtime.compilation import Program

_COPIES = 8
"""A member's share of the budget, in copies of its rows' numbers."""


def are_independent(data: Data) -> bool:
    return data.has_columns and data.regularizer.separable


def target_by_target(solve: Callable[..., Fit], batch: Batch | None, *tasks: Task) -> Fit:
    """Call `solve(batch, *tasks)` on tasks of one target, and join the fits as those of many."""
    task, batch, size = tasks[0], batch or Batch(1, frozenset()), batch and batch.size
    data, (n, d) = task.data, task.data.X.shape[-2:]
    member = _COPIES * n * (1 + d * batch.varies("data.X")) * data.X.dtype.itemsize

    def some(chosen: Any) -> Fit:
        flat = [_with_targets_as_members(task, batch, chosen) for task in tasks]
        fits = solve(flat[0][1], *(task for task, _ in flat))
        return jax.tree.map(lambda a: a.reshape(len(chosen), batch.size, *a.shape[1:]), fits)

    longest, every = max(task.memory // (batch.size * member), 1), np.arange(data.outputs or 1)
    return _joined(size is None, map_parts(some, every.astype(np.int32), longest, is_staged(tasks)))


def _with_targets_as_members(task: Task, batch: Batch, chosen: Any) -> tuple[Task, Batch]:
    """Make a member of each chosen target and old member, with the old members varying fastest."""
    data, count = task.data, len(chosen)
    xp = jnp if is_staged(chosen) else np

    def by_member(path: str, array: Any, axis: int) -> Any:
        """Take the chosen entries of this axis of outputs, which may have length one."""
        array = array if batch.varies(path) else array[None]
        array = xp.asarray(array) if xp is jnp else array
        taken = array.swapaxes(1, axis)[:, chosen % array.shape[axis]].swapaxes(0, 1)
        taken = taken if batch.varies(path) else taken.repeat(batch.size, 1)
        return taken.reshape(count * batch.size, *taken.shape[2:])

    flat = batch.take(task, np.tile(np.arange(batch.size, dtype=np.int32), count))
    flat, varying = flat.with_data(y=by_member("data.y", data.y, 1), outputs=None), {"data.y"}
    if data.offset is not None:
        flat = flat.with_data(offset=by_member("data.offset", data.offset, 1))
        varying |= {"data.offset"}
    if task.init is not None:
        theta, intercept = task.init
        intercept = None if intercept is None else by_member("init.1", intercept, 1)
        flat = flat.replace(init=(by_member("init.0", theta, 2), intercept))
        varying |= {"init.0", "init.1"}
    return flat, Batch(count * batch.size, batch.varying | varying, batch.spread)


@functools.partial(Program, static=1)
def _joined(is_alone: bool, fits: Fit) -> Fit:
    """Join fits whose axes are the targets and the members. The status is the worst of them."""
    objective, gap, steps = fits.objective.sum(0), fits.gap.sum(0), fits.steps.max(0)
    gap += len(fits.gap) * jnp.finfo(gap.dtype).eps * (objective + gap)  # The sums are rounded.

    def total(history: Array) -> Array:
        times = jnp.arange(history.shape[-1])
        each = jnp.where(times > fits.steps[..., None], fits.objective[..., None], history)
        return jnp.where(times > steps[:, None], jnp.nan, each.sum(0))

    joined = fits.replace(
        theta=jnp.moveaxis(fits.theta, 0, -1),
        intercept=fits.intercept.T,
        objective=objective,
        gap=gap,
        steps=steps,
        status=fits.status.max(0),
        history=jax.tree.map(total, fits.history),
    )
    return jax.tree.map(lambda a: a[0], joined) if is_alone else joined
