"""What each row does to a fit: by refitting without it, or by a derivative in its weight."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.checks import is_staged, is_traced, namespace
from jaxerm._fitting import (
    Batch,
    Call,
    Fit,
    FitOptions,
    linear_scores,
    read_call,
    refuse_oversized_results,
    solve,
    takes_fit_options,
)
from jaxerm._runtime.chunks import map_parts
from jaxerm._runtime.devices import on_device
from jaxerm._runtime.formula import eagerly
from jaxerm._runtime.machine import agree_on_memory
from jaxerm.losses import Loss
from jaxerm.regularizers import Regularizer

_MEMBER_VECTORS, _MOST_BYTES = 32, 2**30
"""A refit takes about this many vectors of n numbers, and a larger batch gains no time."""


def members_at_once(call: Call) -> int:
    """Return how many refits with weights of their own to solve as one batch."""
    data = call.task.data
    each = _MEMBER_VECTORS * data.X.shape[0] * (data.outputs or 1) * data.X.dtype.itemsize
    return max(min(call.task.memory, _MOST_BYTES) // each, 1)


def refits_without_each(call: Call) -> tuple[Fit, Array]:
    """Return the n fits that each leave one row out, and the score that each gives its own row."""
    agree_on_memory()
    task, data = call.task, call.task.data
    rows = np.arange(data.X.shape[0], dtype=np.int32)
    if len(rows) < 2 or not (is_traced(data.weights) or np.count_nonzero(data.row_weights()) > 1):
        raise ValueError("Leaving a row out needs at least two rows of positive weight.")
    refuse_oversized_results(task, len(rows))

    def refit(chosen: Any) -> tuple[Fit, Array]:
        weights = namespace((chosen, data.weights)).where(
            chosen[:, None] == rows, 0, data.row_weights()
        )
        batch = Batch(len(chosen), frozenset({"data.weights"}))
        fits = solve(task.with_data(weights=weights), batch, unrounded=call.unrounded)
        scores = linear_scores(bool(data.outputs), fits.theta, fits.intercept, data.X, data.offset)
        return fits, eagerly(lambda a, own: a[np.arange(len(own)), own], scores, chosen)

    fits, scores = on_device(map_parts(refit, rows, members_at_once(call), is_staged(task)))
    return call.described(fits), scores


@takes_fit_options
def influence(
    X: Any,
    y: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    of: Callable[[Fit], Any] | None = None,
    **options: Unpack[FitOptions],
) -> Array:
    """Return the first-order change in `of(fit)` when each row is left out, with the rows first.

    For row i it is -wᵢ ∂f/∂wᵢ, with wᵢ the row's weight: the influence function of Hampel (1974),
    as Koh and Liang (2017) use it. One fit and one linear solve give it for all rows. It
    understates the effect of a row of high leverage, and assumes that the same coefficients stay
    at zero and the same rows on a kink. It is NaN where the fit has no derivative.

    Args:
        of: A function of a `Fit` that JAX can differentiate, such as a validation loss. It may
            return an array. By default it returns θ.

    >>> X, y = jnp.ones((4, 1)), jnp.array([0.0, 0.0, 0.0, 4.0])
    >>> je.influence(X, y, "square", of=lambda fit: fit.theta[0]).round(6).tolist()
    [0.25, 0.25, 0.25, -0.75]
    """
    if not (of is None or callable(of)):
        raise ValueError(f"of must be a function of a Fit, but it is {of!r}.")
    call = read_call("fit", X, y, loss, regularizer, **options)
    weights = call.task.data.row_weights()

    def value(factors: Array) -> Array:
        fit = call._replace(task=call.task.with_data(weights=factors * weights)).fit()
        return jnp.asarray(fit.theta if of is None else of(fit))

    found, pull_back = jax.vjp(value, jnp.ones(weights.shape, weights.dtype))
    if not jnp.issubdtype(found.dtype, jnp.floating):
        raise ValueError(f"of must return floats to differentiate, but it gave {found.dtype}.")
    units = -np.eye(found.size, dtype=found.dtype).reshape(-1, *found.shape)
    (changes,) = jax.vmap(pull_back)(units)
    return eagerly(functools.partial(_rows_first, found.shape), changes)


def _rows_first(shape: tuple[int, ...], changes: Any) -> Any:
    return changes.T.reshape(-1, *shape)
