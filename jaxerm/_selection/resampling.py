"""Cross-validation and the bootstrap."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._batching import map_marked, split_marked
from jaxerm._checks import as_count, as_key, is_traced, require, with_dtype
from jaxerm._fitting.api import broadcast_members, fit_many, fit_marked, fit_one, reported
from jaxerm._fitting.arguments import mark_batched, read_task
from jaxerm._fitting.evaluation import risk
from jaxerm._fitting.result import Fit, Status, warn_of_failures
from jaxerm._fitting.task import Data, Task, target_requirement
from jaxerm._numerics import matmul, safe_sqrt
from jaxerm._parts import in_parts
from jaxerm._result import Result
from jaxerm.regularizers import Regularizer


class CrossValidation(Result):
    """The held-out loss of each member of a sweep, and the best member refitted on all rows.

    Attributes:
        loss: The weighted mean loss over the held-out rows, of shape (B,).
        stderr: Its standard error, from the spread between the folds.
        best: The index of the least loss among the members whose folds all converged, or among
            all members if there is none.
        fit: The best member, fitted on all rows.
        regularizer: The best member's regularizer.
        fold: The fold that held each row out, of shape (n,).
        fold_loss: The loss in each fold, of shape (folds, B).
        status: The `Status` of each of those fits.
    """

    loss: Array
    stderr: Array
    best: Array
    fit: Fit
    regularizer: Regularizer
    fold: Array
    fold_loss: Array
    status: Array

    @property
    def failed(self) -> Array:
        """The number of folds in which each member did not converge."""
        return jnp.sum(self.status != Status.CONVERGED.value, axis=-2)

    def columns(self) -> dict[str, Any]:
        member = np.arange(self.loss.shape[-1])
        return {"member": member, "loss": self.loss, "stderr": self.stderr, "failed": self.failed}

    def heading(self) -> str:
        return f"{self.status.shape[-2]}-fold cross-validation: the best member is {self.best}"


def cross_validate(
    key: Array,
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer,
    *,
    folds: int = 5,
    metric: str | losses.Loss | None = None,
    progress: bool = False,
    **options: Any,
) -> CrossValidation:
    """Run `sweep` in each fold, and refit the best member. The losses are differentiable.

    A fold is a vector of weights, so X is never copied. Folds are stratified for a margin loss.
    `metric` scores the held-out rows, and is the training loss by default. The other options are
    those of `sweep`.

    >>> X = jax.random.normal(jax.random.key(0), (40, 2))
    >>> penalties = je.L2Penalty([10.0, 1e-3])
    >>> int(je.cross_validate(jax.random.key(1), X, X[:, 0], "square", penalties).best)
    1
    """
    task = read_task(X, y, loss, regularizer, **options)
    marks, size = mark_batched(task, "sweep")
    data = task.data
    counted = len(data.y)
    if data.weights is not None and not is_traced(data.weights):
        counted = int(np.count_nonzero(data.weights))
    key, folds = as_key(key), as_count("folds", folds, 2, counted)
    if metric is not None:
        metric = with_dtype(losses.get(metric), data.X.dtype)
        require([*metric.requirements(), target_requirement(metric, data.y)])
    if progress and is_traced(key, task):
        raise ValueError("progress=True needs a call made outside jit, vmap and grad.")

    task, flags = broadcast_members(task, marks, size), tuple(jax.tree.leaves(marks))
    fold = _assign_folds(key, data, folds)
    scores = in_parts(
        lambda chosen: _score_folds(task, metric, fold, chosen, flags),
        np.arange(folds),
        progress=progress,
        label="folds",
    )
    result = _choose(task, fold, *scores, flags)
    reported(task, result.fit)
    if is_traced(result.status) or result.fit.converged:  # One warning is enough.
        warn_of_failures(result.status, stacklevel=2)
    return result


def _row_weights(data: Data) -> Array:
    return jnp.ones_like(data.y) if data.weights is None else data.weights


@functools.partial(jax.jit, static_argnums=2)
def _assign_folds(key: Array, data: Data, folds: int) -> Array:
    """Deal the rows out in random order, class by class, with those of no weight last."""
    shuffled = jax.random.permutation(key, len(data.y))
    group = (data.y > 0) & isinstance(data.loss, losses.MarginLoss)
    order = jnp.lexsort((shuffled, group, _row_weights(data) == 0))
    return (jnp.argsort(order) % folds).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=4)
def _score_folds(
    task: Task, metric: losses.Loss | None, fold: Array, chosen: Array, flags: tuple[bool, ...]
) -> tuple[Array, Array, Array]:
    """Return the held-out loss and status of every member, and the held-out weight, by fold."""
    data, marks = task.data, jax.tree.unflatten(jax.tree.structure(task), flags)
    weights = _row_weights(data)
    training = task.replace(data=data.replace(weights=weights))
    flags = tuple(jax.tree.leaves(marks.replace(data=marks.data.replace(weights=False))))

    loss_marks = marks.data.loss if metric is None else jax.tree.map(lambda _: False, metric)

    def score(index: Array) -> tuple[Array, Array, Array]:
        held_out = jnp.where(fold == index, weights, 0)
        fits = fit_many(training.replace(data=data.replace(weights=weights - held_out)), flags)
        values = map_marked(
            lambda part: risk(*part[:4], weights=part[4]),
            (fits, data.X, data.y, metric or data.loss, held_out),
            (jax.tree.map(lambda _: True, fits), False, False, loss_marks, False),
            member_bytes=data.product_bytes(),
            memory=data.memory,
            spread=True,
            least=32,
        )
        return values, fits.status, held_out.sum()

    return jax.lax.map(jax.checkpoint(score), chosen)


@functools.partial(jax.jit, static_argnums=5)
def _choose(
    task: Task, fold: Array, values: Array, status: Array, mass: Array, flags: tuple[bool, ...]
) -> CrossValidation:
    share = mass / mass.sum()
    mean = matmul(share, values)
    stderr = safe_sqrt(matmul(share, jnp.square(values - mean)) / (len(share) - 1))
    sound = (status == Status.CONVERGED.value).all(0)
    eligible = (sound | ~sound.any()) & ~jnp.isnan(mean)
    best = jnp.argmin(jnp.where(eligible, mean, jnp.inf))
    members, merge = split_marked(task, flags)
    winner = merge([member[best] for member in members])
    refit = fit_one(winner)
    return CrossValidation(mean, stderr, best, refit, winner.data.regularizer, fold, values, status)


def bootstrap(
    key: Array,
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer | None = None,
    *,
    replicates: int = 200,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Refit on resamples of the rows, returning a batch of `replicates` fits.

    A resample draws n rows with replacement, and is a vector of counts that multiplies the
    weights. The other options are those of `fit`.

    >>> X = jax.random.normal(jax.random.key(0), (40, 2))
    >>> je.bootstrap(jax.random.key(1), X, X[:, 0], "square", replicates=3).theta.shape
    (3, 2)
    """
    key, replicates = as_key(key), as_count("replicates", replicates)
    task = read_task(X, y, loss, regularizer, **options)
    marks, _ = mark_batched(task, "fit")
    weights = _resample(jax.random.split(key, replicates), _row_weights(task.data))
    task = task.replace(data=task.data.replace(weights=weights))
    marks = marks.replace(data=marks.data.replace(weights=True))
    return reported(task, fit_marked(task, marks, replicates, progress))


@jax.jit
def _resample(keys: Array, weights: Array) -> Array:
    """Draw as many rows as have weight, from those rows."""
    present, count = jnp.argsort(weights == 0), jnp.count_nonzero(weights)

    def one(key: Array) -> Array:
        drawn = present[jax.random.randint(key, weights.shape, 0, count, jnp.int32)]
        return weights * jnp.zeros_like(weights).at[drawn].add(jnp.arange(len(weights)) < count)

    return jax.lax.map(one, keys)
