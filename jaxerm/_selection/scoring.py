"""Fitting a batch in each fold, and scoring it on the rows that were held out."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.checks import is_staged, is_traced
from jaxerm._core.namespace import in_numpy, stop_gradient, vmapped, xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._designs.preparation import centre_of
from jaxerm._fitting import (
    Batch,
    Data,
    Fit,
    Task,
    Traits,
    linear_scores,
    mean_loss,
    solve,
    sweeps_at_once,
    without_nan,
)
from jaxerm._runtime.chunks import map_marked, map_parts, take
from jaxerm._runtime.formula import Formula, eagerly
from jaxerm._runtime.machine import Machine
from jaxerm._runtime.progress import in_parts
from jaxerm._selection.folds import Folds
from jaxerm._selection.metrics import Metric, checked_value

_SCORED_CHUNK = 32
"""Below this many members, scoring is bound by reading X."""


class Scores(NamedTuple):
    """The held-out metric and the status of every member in each fold, and the folds' weights."""

    loss: Any
    status: Any
    mass: Any
    training_loss: Any = None
    """The training loss on the held-out rows, if that is not the metric."""
    coefficients: Any = None
    """Each fit's θ and intercept, for the offset that `_levelled` gives."""


def score_folds(task: Task, batch: Batch, metric: Metric, folds: Folds, progress: bool) -> Scores:
    """Return scores of shape (folds, members)."""
    task, batch = _levelled(task, batch)
    score = functools.partial(_score_some, task, batch, metric, folds)
    width = sweeps_at_once(Traits.of(task, batch), batch, task.machine)
    staged, every = is_staged(task, metric, folds), np.arange(folds.count, dtype=np.int32)
    if metric.function is not None and not is_traced(folds):
        staged, width = False, 1  # Each fold then has rows of its own number.
    parts = functools.partial(map_parts, score, longest=width, staged=staged)
    return in_parts(parts, every, progress=progress, label="folds")


def held_out_scores(task: Task, targets: Batch | None, folds: Folds, coefficients: Any) -> Array:
    """Score each row by the first fold that held it out, given one member's `coefficients`.

    For a batch of `targets` there are none, and each target's member is fitted in each fold.
    """
    task, targets = _levelled(task, targets)
    data = task.data
    if coefficients is None:

        def refit(chosen: Any) -> Any:
            fits = solve(task.with_data(weights=folds.weights(weights, chosen)[0][0]), targets)
            return eagerly(lambda a, b: (a[None], b[None]), fits.theta, fits.intercept)

        weights, every = data.row_weights(), np.arange(folds.count, dtype=np.int32)
        coefficients = map_parts(refit, every, 1, is_staged(task, folds))
    return _by_own_fold(bool(data.outputs), folds.fold, coefficients, data.X, data.offset)


@functools.partial(Formula, static=1)
def _by_own_fold(vector: bool, fold: Array, coefficients: Any, X: Any, offset: Any) -> Array:
    def add(scores: Array, own: Any) -> tuple[Array, None]:
        rows, found = fold == own[0], linear_scores(vector, *own[1], X, offset)
        return xp.where(rows[:, None] if vector else rows, found, scores), None

    scores = np.nan * linear_scores(vector, *stop_gradient((*take(coefficients, 0), X, offset)))
    if not in_numpy():
        return jax.lax.scan(add, scores, (jnp.arange(len(coefficients[0])), coefficients))[0]
    for own in enumerate(zip(*coefficients, strict=True)):
        scores = add(scores, own)[0]
    return scores


def _levelled(task: Task, batch: Any) -> tuple[Task, Any]:
    data = task.data
    if not (data.intercept and data.loss.link == "identity" and task.init is None):
        return task, batch
    if batch is not None and batch.varies("data.y"):
        batch = batch._replace(varying=batch.varying | {"data.offset"})
    return task.with_data(offset=_with_level(data.y, data.offset, data.row_weights())), batch


@Formula
def _with_level(y: Array, offset: Array | None, weights: Array) -> Array:
    """Add the targets' typical value to the offset, and so take it off the folds' intercepts.

    Rounding a large intercept to float32 can cost more than the whole objective of a close fit.
    """
    offset = xp.zeros_like(y) if offset is None else offset
    rest = stop_gradient(y - offset)
    level = centre_of(rest.reshape(-1, rest.shape[-1]).T, stop_gradient(weights / weights.sum()))
    return offset + xp.nan_to_num(level).reshape(*rest.shape[:-1], 1)


def _score_some(task: Task, batch: Batch, metric: Metric, folds: Folds, chosen: Any) -> Scores:
    train, held_out = folds.weights(task.data.row_weights(), chosen)
    shape = len(chosen), batch.size
    if len(chosen) == 1:
        fits = solve(task.with_data(weights=train[0]), batch)
    else:  # Every member in every fold makes one batch.
        members = batch.take(task, np.tile(np.arange(batch.size, dtype=np.int32), len(chosen)))
        wide = Batch(math.prod(shape), batch.varying | {"data.weights"})
        fits = solve(members.with_data(weights=train.repeat(batch.size, 0)), wide)
    by_weights = functools.partial(_by_weights, batch, task.machine, task.memory, task.data)
    if metric.function is None or is_traced(held_out):
        return by_weights(metric, fits, held_out)
    training = by_weights(Metric(), fits, held_out)
    values = _on_held_out_rows(batch, task.data, metric, fits, held_out[0])
    return training._replace(loss=values[None], training_loss=training.loss)


@functools.partial(Formula, static=3)
def _by_weights(
    batch: Batch,
    machine: Machine,
    memory: int,
    data: Data,
    metric: Metric,
    fits: Fit,
    held_out: Array,
) -> Scores:
    vector = data.outputs is not None
    fits = jax.tree.map(lambda a: a.reshape(len(held_out), batch.size, *a.shape[1:]), fits)

    def score(member: tuple[Data, Any, Metric, Array]) -> tuple[Array, Array | None]:
        data, coefficients, metric, weights = member
        scores = linear_scores(vector, *coefficients, data.X, data.offset)
        training = mean_loss(data.loss, data.y, scores, weights, vector)
        if metric.is_training_loss:
            return training, None
        if metric.loss is not None:
            return mean_loss(metric.loss, data.y, scores, weights, vector), training
        if metric.measure is not None:
            return metric.measure(data, scores, weights), training
        return _mean_of_rows(metric, data, scores, weights), training

    def in_fold(coefficients: Any, weights: Array) -> tuple[Array, Array | None]:
        own = data
        # NumPy can score a copy of the held-out rows alone, which is several times less work.
        if in_numpy() and 2 * np.mean(weights > 0) * np.asarray(data.X).nbytes <= memory:
            own, weights = _on_rows(data, weights > 0), weights[weights > 0]
        needed = min(4 * len(held_out) * weights.nbytes * (data.outputs or 1), memory)
        shared = jax.tree.map(lambda _: False, (metric, weights))
        return map_marked(
            score,
            (own, coefficients, metric, weights),
            (batch.marks(own, "data"), (True, True), *shared),
            machine.chunk_length(needed, memory, _SCORED_CHUNK),
            machine,
        )

    coefficients, sums = without_nan(vector, fits.theta, fits.intercept)
    found = vmapped(in_fold, coefficients, held_out)
    known, source = metric.valid & ~xp.isnan(sums), sums + total(metric)
    values, training = jax.tree.map(lambda a: nan_unless(known, a, source), found)
    return Scores(values, fits.status, held_out.sum(1), training, (fits.theta, fits.intercept))


def _on_rows(data: Data, rows: Any) -> Data:
    y, offset = jax.tree.map(lambda a: a.compress(rows, -1), (data.y, data.offset))
    return data.replace(X=take(data.X, rows), y=y, offset=offset)


def _mean_of_rows(metric: Metric, data: Data, scores: Array, held_out: Array) -> Array:
    """Call a function on all rows, and average its values with the fold's weights."""
    y, predicted = metric.arguments(data, scores)
    if not np.ndim(values := checked_value(metric, y, predicted)):
        raise ValueError(
            "The folds or weights are traced, so metric must return a value for each row. For "
            "one value in all, pass each row's fold as a concrete array."
        )
    values = jnp.where(held_out > 0, jnp.reshape(values, (len(held_out), -1)).sum(-1), 0)
    return jnp.sum(held_out * values, -1) / held_out.sum(-1)


def _on_held_out_rows(batch: Batch, data: Data, metric: Metric, fits: Fit, held_out: Any) -> Any:
    """Call a function on those rows alone: with NumPy arrays, unless something is traced."""
    rows, vector = np.flatnonzero(held_out), data.outputs is not None
    scores = linear_scores(vector, fits.theta, fits.intercept, data.X, data.offset)
    y, scores = eagerly(lambda y, scores: (y[..., rows], scores[:, rows]), data.y, scores)
    y, predicted = metric.arguments(data.replace(y=y), scores)
    weights = held_out[rows]
    weighted = {"sample_weight": weights} if metric.takes_weights and np.ptp(weights) else {}

    def score(y: Any, predicted: Any) -> Any:
        value = checked_value(metric, y, predicted, **weighted)
        return (value.T * weights).sum() / weights.sum() if np.ndim(value) else value

    own = batch.varies("data.y")
    if is_traced(predicted, y):
        values = jax.vmap(score, (0 if own else None, 0))(y, predicted)
    else:
        y, predicted = np.asarray(y), np.asarray(predicted)
        values = np.array([score(y[k] if own else y, each) for k, each in enumerate(predicted)])
    return values.astype(scores.dtype)
