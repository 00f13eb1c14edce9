"""The log-likelihoods of the models whose half deviance is a built-in loss."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.namespace import numpy_version, xp

_log_gamma = numpy_version(np.vectorize(math.lgamma, [float]))(jax.lax.lgamma)


def _x_log_x(x: Array) -> Array:
    return x * xp.log(xp.where(x > 0, x, 1))


def _log_ratio(total: Array, a: Array, b: Array) -> Array:
    """Return log(aᵃ bᵇ/totalᵗᵒᵗᵃˡ), the log-probability of a sequence of a and b outcomes."""
    return _x_log_x(a) + _x_log_x(b) - _x_log_x(total)


def saturated(loss: Any, y: Array, counts: Array, precisions: Array) -> Array | None:
    """Return each row's log-likelihood under the mean μ = y, or None if there is no formula.

    A row stands for `counts` rows, each with the dispersion 1/`precisions`. Its log-likelihood
    under any other mean is lower by counts · precisions · loss.
    """
    weights, kind = counts * precisions, type(loss)
    if kind in (losses.Logistic, losses.Softmax):
        return 0 * weights
    if kind is losses.Square:
        return counts * xp.log(precisions / (2 * math.pi)) / 2
    if kind is losses.Gamma:
        return counts * (_x_log_x(precisions) - precisions - _log_gamma(precisions) - xp.log(y))
    if kind is losses.Poisson:
        return weights * (_x_log_x(y) - y - _log_gamma(y + 1))
    if kind is losses.NegativeBinomial:
        size = loss.size + 0 * y
        ways = _log_gamma(y + size) - _log_gamma(size) - _log_gamma(y + 1)
        return weights * (ways + _log_ratio(y + size, y, size))
    if kind is losses.Binomial:  # Weights of either kind count the trials.
        a, b = weights * y, weights * (1 - y)
        ways = _log_gamma(weights + 1) - _log_gamma(a + 1) - _log_gamma(b + 1)
        return ways + _log_ratio(weights, a, b)
    return None
