"""What each row does to a fit: by refitting without it, or by a derivative in its weight."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arrays import is_sparse, to_exact_array
from jaxerm._core.checks import as_flag, is_staged, is_traced, namespace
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


def dense(X: Any) -> Any:
    """Make a sparse X dense, or refuse it if that is too large."""
    return to_exact_array(X, "X") if is_sparse(X) else X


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
    exact: bool = False,
    **options: Unpack[FitOptions],
) -> Array:
    """Return the first-order change in `of(fit)` when each row is left out, with the rows first.

    For row i it is -wᵢ ∂f/∂wᵢ, with wᵢ the row's weight: the influence function of Hampel (1974),
    as Koh and Liang (2017) use it. One fit and one linear solve give it for all rows. It
    understates the effect of a row of high leverage, and assumes that the same coefficients stay
    at zero. It is NaN where the fit has no derivative.

    Args:
        of: A function of a `Fit`, written in JAX, such as a validation loss. It may return an
            array. By default it returns θ.
        exact: Whether to give the exact changes, from n refits. A step function, such as an error
            rate, needs that. A loss with kinks is always refitted, since its fit moves by jumps.

    >>> X, y = jnp.ones((4, 1)), jnp.array([0.0, 0.0, 0.0, 4.0])
    >>> je.influence(X, y, "square", of=lambda fit: fit.theta[0]).round(6).tolist()
    [0.25, 0.25, 0.25, -0.75]
    """
    if not (of is None or callable(of)):
        raise ValueError(f"of must be a function of a Fit, but it is {of!r}.")
    call = read_call("fit", X, y, loss, regularizer, **options)
    weights = call.task.data.row_weights()

    def value(fit: Fit) -> Array:
        if isinstance(found := fit.theta if of is None else of(fit), tuple | dict):
            raise ValueError(f"of must return one array, but it gave a {type(found).__name__}.")
        found = jnp.asarray(found)
        if not jnp.issubdtype(found.dtype, jnp.floating):
            raise ValueError(f"of must return floats, but it gave {found.dtype}.")
        return found

    if as_flag("exact", exact) or not call.task.data.loss.smooth:
        fit, (refits, _) = call.fit(), refits_without_each(call)
        call.warn_of_failures(refits)
        changes = jax.vmap(value)(refits) - value(fit)[None]
        return jnp.where(refits.converged & fit.converged, changes.T, jnp.nan).T

    def reweighted(factors: Array) -> tuple[Array, Fit]:
        fit = call._replace(task=call.task.with_data(weights=factors * weights)).fit()
        return value(fit), fit

    found, pull_back, fit = jax.vjp(reweighted, jnp.ones_like(weights), has_aux=True)
    units = -np.eye(found.size, dtype=found.dtype).reshape(-1, *found.shape)
    (changes,) = jax.vmap(pull_back)(units)
    if not is_traced(changes) and not np.any(changes) and _is_flat(value, fit):
        raise ValueError(
            "of has the derivative 0 in the coefficients, as an error rate or a predicted label "
            "has, so a first-order change says nothing. Pass exact=True."
        )
    return eagerly(functools.partial(_rows_first, found.shape), changes)


def _is_flat(value: Callable[[Fit], Array], fit: Fit) -> bool:
    slopes = jax.jacrev(lambda a, b: value(fit.replace(theta=a, intercept=b)), (0, 1))
    return not any(map(np.any, slopes(fit.theta, fit.intercept)))


def _rows_first(shape: tuple[int, ...], changes: Any) -> Any:
    return changes.T.reshape(-1, *shape)
