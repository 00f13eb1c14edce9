"""The strengths that a cross-validated estimator tries by default, on the scale of its data."""

import functools
from typing import Any

import jax
import numpy as np
import scipy.sparse
from scipy.special import logit
from sklearn.utils.sparsefuncs import mean_variance_axis

from jaxerm._fitting import largest_group_penalty, largest_l1_penalty
from jaxerm._runtime.formula import Formula
from jaxerm.estimators._base import Sample
from jaxerm.losses import Loss

_STRONGEST_L2, _WEAKEST_L2 = 1e2, 1e-4
"""For columns of variance 1, θ is all but zero at the first, and the second over n is C = 10⁴."""
_LINKS: dict[str, Any] = {"log": np.log, "sigmoid": logit}
_WEAKEST_L1 = 1e-3
_CONSTANT = 1e-6
"""A column whose standard deviation is below this share of its mean varies only by rounding."""


def default_grid(
    kind: str, length: int, sample: Sample, intercept: bool, penalty_weights: Any
) -> np.ndarray:
    """Return falling strengths, from one that leaves no column to one that spares them all."""
    X, power = sample.X, 1 / 2 if kind == "l2" else 1
    if penalty_weights is not None:  # The same problem has equal weights on rescaled columns.
        weights = np.asarray(penalty_weights, np.float64)
        units = np.where(weights > 0, weights, np.inf) ** -power
        X = X @ scipy.sparse.diags_array(units.astype(X.dtype))
    least, greatest = _column_scales(X, sample.weights, intercept)
    if kind == "l2":
        flattest, steepest = _curvatures(sample)
        weakest = _WEAKEST_L2 * least * flattest / sample.weights.sum()
        return np.geomspace(_STRONGEST_L2 * greatest * steepest, weakest, length)
    largest: Any = largest_l1_penalty if kind == "l1" else largest_group_penalty
    each = functools.partial(
        largest,
        X,
        loss=sample.loss,
        weights=sample.weights,
        offset=sample.offset,
        intercept=intercept,
    )
    low, high = _span(np.array([each(y) for y in sample.targets]))
    return np.geomspace(high, _WEAKEST_L1 * low * np.sqrt(least / greatest), length)


def _column_scales(X: Any, weights: np.ndarray, intercept: bool) -> tuple[float, float]:
    """Return the least and the greatest variance of a column, about zero if there is no intercept.

    The least is taken over a column's nonzero entries, so that a rare word is no small unit.
    """
    if scipy.sparse.issparse(X):
        mean, variance = mean_variance_axis(X.astype(np.float64), 0, weights=np.array(weights))
    else:
        mean = np.average(X, 0, weights)
        variance = np.average(np.square(X - mean), 0, weights)
    variance = (
        variance * (variance > np.square(_CONSTANT * mean)) if intercept else variance + mean**2
    )
    density = (X != 0).T @ weights / weights.sum()
    return _span(variance / np.where(density > 0, density, 1))[0], _span(variance)[1]


def _curvatures(sample: Sample) -> tuple[float, float]:
    """Return the range, over the targets, of the loss's curvature at their means.

    It is taken as mean(slope²) / (2 mean(loss)), which has a meaning at a kink too.
    """
    if sample.loss._classifies:
        return 1, 1
    loss, y = sample.loss, sample.y.reshape(len(sample.y), -1)
    with np.errstate(all="ignore"):
        mean = np.average(y, 0, sample.weights)
        score = np.broadcast_to(_LINKS.get(loss.link, np.asarray)(mean), y.shape)
        values, slopes = jax.device_get(_with_slopes(loss, y, score))
        return _span(sample.weights @ np.square(slopes) / (2 * sample.weights @ values))


@Formula
def _with_slopes(loss: Loss, y: Any, score: Any) -> tuple[Any, Any]:
    return loss(y, score), loss.derivative(y, score)


def _span(values: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest positive number, or 1 and 1 if there is none."""
    positive = values[(values > 0) & np.isfinite(values)]
    return (float(positive.min()), float(positive.max())) if positive.size else (1, 1)
