"""The bootstrap."""

import functools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.checks import as_count, as_key, is_staged
from jaxerm._fitting import (
    Batch,
    Fit,
    FitOptions,
    read_call,
    refuse_oversized_results,
    solve,
    takes_fit_options,
)
from jaxerm._runtime.chunks import map_members, map_parts
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.devices import on_device
from jaxerm._runtime.machine import agree_on_memory
from jaxerm._runtime.progress import in_parts
from jaxerm.regularizers import Regularizer

_REPLICATE_VECTORS = 32
"""A replicate's share of the budget, in vectors of n numbers: its weights, their copies, and room
for the solver."""


@takes_fit_options
def bootstrap(
    key: Array,
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer | None = None,
    *,
    replicates: int = 200,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> Fit:
    """Refit on resamples of the rows, returning a batch of `replicates` fits.

    A resample draws n rows with replacement, and is a vector of counts that multiplies the
    weights. Only as many are drawn at a time as fit in `memory`, and the draws do not depend on it.
    The other options are those of `fit`.

    >>> X = jax.random.normal(jax.random.key(0), (40, 2))
    >>> je.bootstrap(jax.random.key(1), X, X[:, 0], "square", replicates=3).theta.shape
    (3, 2)
    """
    key, replicates = as_key(key), as_count("replicates", replicates)
    agree_on_memory()
    call = read_call("fit", X, y, loss, regularizer, **options)
    refuse_oversized_results(task := call.task, replicates)
    weights, indices = task.data.row_weights(), np.arange(replicates, dtype=np.int32)
    held = max(task.memory // (_REPLICATE_VECTORS * weights.size * weights.dtype.itemsize), 1)

    def refit(chosen: Any) -> Fit:
        drawn = _resample(replicates, task.memory, key, weights, chosen)
        batch = Batch(len(chosen), frozenset({"data.weights"}))
        return solve(task.with_data(weights=drawn), batch)

    in_budget = functools.partial(map_parts, refit, longest=held, staged=is_staged(task, key))
    fits = call.described(on_device(in_parts(in_budget, indices, progress=progress, label="fits")))
    call.warn_of_failures(fits)
    return fits


@functools.partial(Program, static=2)
def _resample(replicates: int, memory: int, key: Array, weights: Array, chosen: Array) -> Array:
    """For each chosen replicate, draw as many rows as have weight, from those rows."""
    present, count = jnp.argsort(weights == 0), jnp.count_nonzero(weights)

    def one(key: Array) -> Array:
        drawn = present[jax.random.randint(key, weights.shape, 0, count, jnp.int32)]
        return weights * jnp.zeros_like(weights).at[drawn].add(jnp.arange(len(weights)) < count)

    keys, needed = jax.random.split(key, replicates)[chosen], min(8 * weights.nbytes, memory)
    return map_members(one, keys, member_bytes=needed, memory=memory)
