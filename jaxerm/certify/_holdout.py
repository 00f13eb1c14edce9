"""The exact binomial bound from rows that training never saw."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.checks import as_count, is_traced, require, within
from jaxerm._core.module import Requirement
from jaxerm._core.predictors import has_classes, rows_for
from jaxerm._runtime.machine import refuse_oversized
from jaxerm.certify._certificate import (
    INDEPENDENT_ROWS,
    Certificate,
    Evidence,
    certify_each,
    gather,
)


def holdout(
    theta: Any, X: Any, y: Any, *, delta: float = 0.05, candidates: int | None = None
) -> Certificate:
    """Bound the 0-1 risk from the errors on held-out rows, by the Clopper-Pearson limit.

    Args:
        theta: A `Fit` or coefficients, or a batch of either, trained without these rows.
        X: The held-out rows.
        y: Their labels, among a fit's `classes`. For coefficients, -1/+1, 0/1 or booleans.
        delta: The probability of failure. It must be concrete.
        candidates: How many classifiers are compared on these rows. Each gets an equal share of
            delta, so the best of them may be kept. The default is the size of the batch.

    >>> X = jnp.ones((100, 1))
    >>> print(je.certify.holdout([1.0], X, jnp.ones(100), delta=0.05).value)
    0.0295...
    """
    if is_traced(delta):
        raise ValueError("holdout needs a concrete delta. Close over it instead of tracing it.")
    X = rows_for(theta, X, y=y)
    evidence = gather(theta, X, y, delta, vector := has_classes(theta))
    if candidates is None:
        candidates = math.prod(evidence.theta.shape[: -1 - vector])
    candidates = as_count("candidates", candidates)
    assumptions = (
        INDEPENDENT_ROWS,
        "The features and the classifier were chosen without these rows.",
        f"At most {candidates} classifier{'s are' if candidates > 1 else ' is'} tried on them.",
    )
    result = certify_each(
        _holdout_bound, assumptions, evidence, np.int32(candidates), vector=vector
    )
    errors = result.terms["errors"]
    limit = _beta_quantile(errors, len(evidence.y), float(delta) / candidates)
    return result.replace(value=jnp.where(jnp.isnan(errors), jnp.nan, limit.astype(errors.dtype)))


def _holdout_bound(evidence: Evidence, candidates: Array) -> tuple[Array, dict, dict]:
    """Count the errors. The limit itself comes from SciPy, outside compiled code."""
    errors, mine = evidence.errors().astype(evidence.X.dtype), evidence.delta / candidates
    terms = {"errors": errors, "rows": jnp.full_like(errors, len(evidence.y))}
    return errors, terms, {"this_classifier": mine, "other_candidates": evidence.delta - mine}


def binomial_upper(errors: Any, n: int, delta: float) -> Array:
    """Return the largest p at which Binomial(n, p) is at most `errors` with probability delta.

    This is the upper limit of Clopper and Pearson (1934). Only `errors` may be traced or batched.

    >>> print(je.certify.binomial_upper(38, 1000, 0.05))
    0.0495128...
    """
    n = as_count("n", n)
    if is_traced(delta) or np.ndim(delta):
        raise ValueError("delta must be one concrete number.")
    errors = errors if is_traced(errors) else np.asarray(errors)
    whole = Requirement("errors", errors, errors % 1 == 0, "a whole number")
    valid = require(
        [within("delta", delta, 0, 1, "()"), within("errors", errors, 0, n, "[]"), whole]
    )
    return jnp.where(valid, _beta_quantile(errors, n, delta), jnp.nan)


def _beta_quantile(errors: Any, n: int, delta: float) -> Any:
    """Use SciPy, in float64: JAX's incomplete beta function loses its digits at large n."""
    from scipy.special import betainccinv

    def limit(k: np.ndarray) -> np.ndarray:
        return np.where(k < n, betainccinv(k + 1, np.maximum(n - k, 1), delta), 1)

    if not is_traced(errors):
        return limit(np.asarray(errors, np.float64))
    what = f"The table of limits for {n:,} rows, which traced errors need,"
    refuse_oversized(what, 16 * n, "Call this outside jit and vmap.")
    table = limit(np.arange(n + 1.0)).astype(jnp.result_type(errors, float))
    return jnp.asarray(table)[errors.astype(jnp.int32)]
