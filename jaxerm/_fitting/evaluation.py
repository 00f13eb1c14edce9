"""The risk of a predictor on a data set."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.arrays import to_exact_array
from jaxerm._core.checks import cast, finite, namespace, require, weight_requirements, with_dtype
from jaxerm._core.module import Requirement
from jaxerm._core.names import by_output
from jaxerm._core.namespace import in_numpy, xp
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm._core.predictors import has_classes, labels_for, read_predictor, rows_for
from jaxerm._designs import as_matrix
from jaxerm._fitting.result import linear_scores
from jaxerm._fitting.targets import as_given, read_offset, read_weights, rounded_targets, rows_last
from jaxerm._runtime.formula import Formula


def risk(
    fit: Any, X: Any, y: Any, loss: str | losses.Loss, *, weights: Any = None, offset: Any = None
) -> Array:
    """Return the weighted mean loss of a `Fit` or a bare θ. A batch of fits gives a batch.

    X, y, the weights, the offset and the numbers of the loss are each shared by the members, or
    have their axes first. Any loss will do, and the outputs' losses are added up. Labels are read
    by `fit.classes`, and those of a softmax fit take "softmax" or "zero_one". A fit that was made
    with an offset needs one here too.

    >>> float(je.risk([1.0], [[1.0], [-1.0]], [1, 1], "zero_one"))
    0.5
    """
    loss = losses.get(loss)
    vector = loss._multiclass or bool(getattr(fit, "outputs", None))
    labels = loss._multiclass or has_classes(fit)
    columns = vector and not labels
    by_member = ["weights", *["y"] * (not columns), *["offset"] * (not vector)]
    X = rows_for(fit, X, by_member, y=y, weights=weights, offset=offset)
    X, names = as_matrix(X, ndim=None, to_score=True), getattr(fit, "output_names", None)
    check_scale(loss, getattr(fit, "link", None))
    y, offset = by_output(y, names, "y", "the fit"), by_output(offset, names, "offset", "the fit")
    theta, intercept = read_predictor(fit, X.shape[-1], vector=vector, offset=offset)
    if intercept is None:
        theta, intercept = cast(theta, X.dtype), np.zeros(theta.shape[-1:] * vector, X.dtype)
    outputs, loss = theta.shape[-1] if vector else None, with_dtype(loss, X.dtype)
    loss = loss._for_classes(theta.shape[-1]) if labels else loss
    members = max(theta.shape[: -1 - vector], X.shape[:-2], key=len)
    rows = (*members, X.shape[-2])

    y = to_exact_array(targets_for(fit, y, loss), "y")
    y, found = rows_last(y, rows[-max(y.ndim - columns, 1) :], columns)
    if columns and found != outputs:
        raise ValueError(f"y must have a column for each of the fit's {outputs} outputs.")
    y = rounded_targets(y, X.dtype)
    weights = read_weights(np.ones(rows[-1]) if weights is None else weights, rows, X.dtype)
    offset = read_offset(offset, rows, X.dtype, outputs)
    valid = require(
        [
            finite("X", X),
            *loss.requirements(),
            as_given(loss._target_requirement(y), columns),
            *weight_requirements(weights),
            *([] if offset is None else [as_given(finite("offset", offset), vector)]),
        ]
    )
    _check_pairing(loss, members)
    count = math.prod(rows) * (outputs or 1)
    return _risk.sized(count, vector, (theta, intercept), (X, y, weights, offset), loss, valid)


def _check_pairing(loss: losses.Loss, members: tuple[int, ...]) -> None:
    for number in jax.tree.leaves(loss):
        sizes = zip(number.shape[::-1], members[::-1], strict=False)
        if any(own != size and 1 not in (own, size) for own, size in sizes):
            raise ValueError(
                f"The numbers of {type(loss).__name__} must be scalars, or have the shape of the "
                f"batch, {members}, but have shape {number.shape}."
            )


def targets_for(predictor: Any, y: Any, loss: losses.Loss) -> Any:
    """Code a classifier's labels for a loss. A loss of the residual gets them as -1 and +1."""
    if loss._classifies:
        return labels_for(predictor, y)
    if loss._by_row or getattr(predictor, "labels", None) is None:
        return y
    codes = labels_for(predictor, y)
    valid = (codes == 1) | (codes == 0) | (codes == -1)
    require([Requirement("y", codes, valid, "among the fit's classes")])
    return namespace(codes).where(valid, 2.0 * (codes > 0) - 1, np.nan)


def check_scale(loss: losses.Loss, link: str | None) -> None:
    """Refuse a loss that would take a fit's scores for something that they are not."""
    name = type(loss).__name__
    if link == "log" and not loss._by_row:
        raise ValueError(
            f"{name} would compare y with the logarithm of the predicted mean, which is the fit's "
            "score. Use a loss with a log link, or a function of the predicted values."
        )
    if "sigmoid" in (links := {link, loss.link}) and links & {"identity", "log"}:
        raise ValueError(
            f"{name} does not suit this fit: only the binomial loss reads a score as the log-odds "
            "of a proportion. Use the fit's own loss, or a function of the predicted values."
        )
    if link == "identity" and loss.link == "log":
        raise ValueError(
            f"{name} would take the fit's predicted values for their logarithms, since the fit has "
            "no log link. Use a loss without one, or a function of the predicted values."
        )


@functools.partial(Formula, static=1)
def _risk(vector: bool, coefficients: Any, data: Any, loss: losses.Loss, valid: Any) -> Array:
    X, y, weights, offset = data
    coefficients, sums = without_nan(vector, *coefficients)
    value = mean_loss(loss, y, linear_scores(vector, *coefficients, X, offset), weights, vector)
    return nan_unless(valid & ~xp.isnan(sums), value, sums + total((data, loss)))


def without_nan(vector: bool, theta: Array, intercept: Array) -> tuple[tuple[Array, Array], Array]:
    """Replace NaN coefficients by 0, and also return each member's sum, which keeps the NaN.

    In the chain rule a NaN would spoil a shared gradient even when its member is masked out.
    """
    sums = theta.sum(-1 - vector) + intercept
    theta, intercept = (xp.where(xp.isnan(a), 0, a) for a in (theta, intercept))
    return (theta, intercept), sums.sum(-1) if vector else sums


def mean_loss(loss: losses.Loss, y: Array, scores: Array, weights: Array, vector: bool) -> Array:
    """Average a loss over the rows, whose axis in y is the last.

    `vector` scores have the outputs last, and go with as many targets or with a label. Any axes of
    the loss's numbers are those of the members.
    """
    columns = vector and not loss._multiclass
    loss = jax.tree.map(lambda a: a.reshape(a.shape + (1,) * (1 + columns)) if a.ndim else a, loss)

    def of_rows(scores: Array) -> Array:
        return loss(y.swapaxes(-1, -2), scores).sum(-1) if columns else loss(y, scores)

    values = of_rows(scores)
    if not (in_numpy() and weights.all()):
        overflows = (weights == 0) & ~xp.isfinite(values)
        values = of_rows(xp.where(overflows[..., None] if vector else overflows, 0, scores))
    return (weights * values).sum(-1) / weights.sum(-1)
