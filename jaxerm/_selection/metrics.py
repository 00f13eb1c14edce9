"""What scores held-out rows: a loss, a named metric, or a user's function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.checks import is_traced, namespace, require, with_dtype
from jaxerm._core.labels import Classes
from jaxerm._core.module import Module, static
from jaxerm._core.names import Names
from jaxerm._core.namespace import numpy_version, stop_gradient, vmapped, xp
from jaxerm._fitting import Data, check_scale, fitted_values, mean_loss
from jaxerm._fitting.targets import transposed
from jaxerm.losses._softmax import log_probabilities

_PROBED_ROWS = 32
_NO_CHANGE = 1e-5
"""A probe that moves a metric by less than this share of what another does has left it alone."""

Measure = Callable[[Data, Array, Array], Array]
"""Maps one member's data, its scores and the held-out weights of one fold to a number.

It broadcasts over any leading axis of members."""


class Metric(Module):
    """At most one of a loss, a named measure and a function. With none it is the training loss.

    Attributes:
        valid: Whether the loss's traced numbers are in range.
        greater_is_better: The metric's direction.
        labels, label_names: The `Classes` in which a function gets y.
    """

    loss: losses.Loss | None = None
    measure: Measure | None = static(default=None)
    function: Callable[..., Any] | None = static(default=None)
    valid: Any = True
    greater_is_better: Any = False
    labels: Any = None
    label_names: Names | None = static(default=None)

    @property
    def is_training_loss(self) -> bool:
        return self.loss is None and self.measure is None and self.function is None

    def arguments(self, data: Data, scores: Any) -> tuple[Any, Any]:
        """Return what a function takes: y as it was given, and predicted values or class scores."""
        y = transposed(data.y) if data.has_columns else data.y
        if self.labels is None:
            return y, fitted_values(data.loss.link, scores)
        own = namespace((y, self.labels))
        y, labels = own.asarray(y), own.asarray(self.labels)
        if data.loss._multiclass:
            given = labels[y.astype(np.int32)]
        else:
            given = own.where(y > 0, labels[..., 1], labels[..., 0])
        return Classes(labels, self.label_names).as_given(given), scores

    @property
    def takes_weights(self) -> bool:
        """Whether the function has scikit-learn's parameter `sample_weight`."""
        inner = getattr(self.function, "func", self.function)
        return inspect.isfunction(inner) and "sample_weight" in inspect.signature(inner).parameters


def _accuracy(data: Data, scores: Array, weights: Array) -> Array:
    loss = losses.ZeroOne()
    errors = loss._for_classes(scores.shape[-1]) if data.loss._multiclass else loss
    wrong = mean_loss(errors, data.y, scores, weights, data.outputs is not None)
    return 1 - wrong / (scores.shape[-1] if data.has_columns else 1)


def _by_output(data: Data, scores: Array) -> tuple[Array, Array]:
    """Return y and the scores with an axis of outputs, and then the rows."""
    y = data.y if data.has_columns else data.y[..., None, :]
    return y, scores.swapaxes(-1, -2) if data.outputs else scores[..., None, :]


def _auc(data: Data, scores: Array, weights: Array) -> Array:
    """With several classes or outputs, average each one's area against the rest."""
    y, scores = _by_output(data, stop_gradient(scores))
    positive = y > 0
    if data.loss._multiclass:
        positive = y == xp.arange(data.outputs, dtype=y.dtype)[:, None]
        scores = log_probabilities(scores, -2)
    each = (xp.broadcast_to(a, scores.shape).reshape(-1, len(weights)) for a in (positive, scores))
    areas = vmapped(functools.partial(_area, weights), *each).reshape(scores.shape[:-1])
    mean = xp.nansum(areas, -1) / (~xp.isnan(areas)).sum(-1, dtype=areas.dtype)
    return xp.where(xp.isnan(scores).any((-2, -1)), np.nan, mean)


def _area(weights: Array, positive: Array, scores: Array) -> Array:
    """Return the chance that a positive row scores above a negative one; a tie counts half."""
    order = xp.argsort(scores)
    scores, ups, downs = scores[order], (weights * positive)[order], (weights * ~positive)[order]
    below = xp.concatenate([xp.zeros(1, downs.dtype), _running_sum(downs)])
    beaten = sum(below[xp.searchsorted(scores, scores, side)] for side in ("left", "right")) / 2
    return (ups / ups.sum() * beaten).sum() / downs.sum()


# NumPy adds in sequence, which drifts in float32.
_running_sum = numpy_version(lambda a: a.cumsum(dtype=np.float64).astype(a.dtype))(jnp.cumsum)


def _r2(data: Data, scores: Array, weights: Array) -> Array:
    """With several outputs, average their R²."""
    (y, scores), shares = _by_output(data, scores), weights / weights.sum()
    predicted = xp.where(shares > 0, fitted_values(data.loss.link, scores), y)
    spread = y - (shares * y).sum(-1, keepdims=True)
    left, whole = ((shares * a * a).sum(-1) for a in (y - predicted, spread))
    low = y.min(-1, where=shares > 0, initial=np.inf)
    high = y.max(-1, where=shares > 0, initial=-np.inf)
    return xp.where((low < high).all(-1), (1 - left / whole).mean(-1), np.nan)


def _deviance(data: Data, scores: Array, weights: Array) -> Array:
    return 2 * mean_loss(data.loss, data.y, scores, weights, data.outputs is not None)


_MEASURES: dict[str, tuple[Measure, bool, str, Callable[[losses.Loss], bool]]] = {
    "accuracy": (_accuracy, True, "a loss for classes", lambda loss: loss._classifies),
    "auc": (_auc, True, "a loss for classes", lambda loss: loss._classifies),
    "r2": (_r2, True, "a regression loss", lambda loss: not loss._classifies),
    "deviance": (_deviance, False, "a likelihood", lambda loss: loss._dispersed is not None),
}
"""Each name's measure, whether greater is better, and the training losses that it serves."""


def read_metric(metric: Any, data: Data, classes: Classes | None) -> Metric:
    """Check a metric against the data. `classes` are those of one target."""
    if metric is None or (isinstance(metric, str) and metric == "deviance"):
        _refuse_unlike_losses(data.loss)
    if metric is None:
        return Metric()
    if hasattr(metric, "get_metadata_routing"):
        raise ValueError("metric must be a name, a loss or a function of two arrays, not a scorer.")
    if callable(metric) and not isinstance(metric, losses.Loss | type):
        labels, names = classes or (None, None)
        found = Metric(function=metric, labels=labels, label_names=names)
        return found.replace(greater_is_better=_direction(found, data))
    if isinstance(metric, str) and metric not in losses.BY_NAME:
        if metric not in _MEASURES:
            raise ValueError(
                f"metric must be one of {', '.join(map(repr, _MEASURES))}, a loss or its name, or "
                f"a function, but it is {metric!r}."
            )
        measure, greater_is_better, wanted, serves = _MEASURES[metric]
        if not serves(data.loss):
            name = type(data.loss).__name__
            raise ValueError(f"metric {metric!r} needs {wanted}, and {name} is not one.")
        return Metric(measure=measure, greater_is_better=greater_is_better)
    return _of_loss(with_dtype(losses._read(metric, "metric"), data.X.dtype), data)


def _refuse_unlike_losses(loss: losses.Loss) -> None:
    """Refuse to score each member by its own loss, where the one on the least scale would win."""
    for number in jax.tree.leaves(loss):
        if number.size > 1 and (is_traced(number) or np.ptp(np.asarray(number)) > 0):
            raise ValueError(
                f"The members differ in their {type(loss).__name__} loss, so they cannot be "
                "compared by it. Pass one metric for all, such as metric='absolute' or metric='r2'."
            )


def _of_loss(loss: losses.Loss, data: Data) -> Metric:
    check_scale(loss, data.loss.link)
    try:
        if any(number.ndim for number in jax.tree.leaves(loss)):
            raise ValueError("its numbers must be scalars.")
        if data.loss._multiclass:
            return Metric(loss._for_classes(data.outputs or 1))
        if loss._multiclass:
            raise ValueError("it needs a softmax fit.")
        return Metric(loss, valid=require([*loss.requirements(), loss._target_requirement(data.y)]))
    except ValueError as error:
        raise ValueError(f"metric cannot be this {type(loss).__name__}: {error}") from None


def _direction(metric: Metric, data: Data) -> Any:
    """Tell whether greater is better, by calling a function on perfect and on wrong predictions."""
    y, *predictions = (_class_probes if data.loss._classifies else _value_probes)(data)
    y = metric.arguments(data.replace(y=y), 0.0)[0]
    form = "f(y, scores)" if data.loss._classifies else "f(y, predicted values)"
    try:
        with jax.ensure_compile_time_eval():
            values = [checked_value(metric, y, each) for each in predictions]
    except Exception as error:
        error.add_note(f"metric is called as {form}, first on a few trial rows.")
        raise
    own = namespace(values)
    perfect, *wrong = (own.mean(own.asarray(value, float)) for value in values)
    gains = own.nan_to_num(perfect - own.stack(wrong))
    least = _NO_CHANGE * own.abs(gains).max()
    rises, falls = (gains > least).any(), (gains < -least).any()
    if not is_traced(rises) and rises == falls:
        raise ValueError(
            f"metric, called as {form}, must rate perfect predictions above or below wrong ones. "
            f"It gave {perfect:.4g} for perfect ones, and {', '.join(f'{a:.4g}' for a in wrong)} "
            "for wrong ones."
        )
    return rises


def checked_value(metric: Metric, y: Any, predicted: Any, **weights: Any) -> Any:
    """Call the function, which must return one number or one for each row."""
    assert metric.function is not None
    if (value := metric.function(y, predicted, **weights)) is None:
        raise ValueError("metric must return its value, but returned None.")
    if np.ndim(value) and len(value) != len(y):
        raise ValueError(
            f"metric must return one number, or one for each of the {len(y)} rows, but returned "
            f"shape {np.shape(value)}."
        )
    return value


def _class_probes(data: Data) -> list[np.ndarray]:
    """Return coded labels with the rows last, scores that get all right, and their negatives."""
    rows = np.arange(max(_PROBED_ROWS, 2 * (data.outputs or 1)))
    if data.loss._multiclass:
        y = rows % data.loss._scores
        perfect = 1.5 - (np.arange(data.loss._scores) - y[:, None]) % data.loss._scores
    else:
        y = 2 * ((rows + np.arange(data.outputs or 1)[:, None]) % 2) - 1
        y = y if data.has_columns else y[0]
        perfect = 2.5 * y.T
    return [y, perfect, -perfect]


def _value_probes(data: Data) -> list[np.ndarray]:
    """Return targets with the rows last, perfect predictions, and three kinds of wrong ones.

    They lie in the range of y, where the metric must be defined.
    """
    y = np.arange(1.0, 1 + _PROBED_ROWS)
    if not is_traced(data.y) and np.ptp(given := np.asarray(data.y, np.float64)) > 0:
        y = np.quantile(given, np.linspace(0, 1, _PROBED_ROWS), method="nearest")
    perfect = np.maximum(y, 1e-9 * y[-1]) if data.loss.link == "log" else y
    perfect = np.clip(y, 1e-6, 1 - 1e-6) if data.loss.link == "sigmoid" else perfect
    backwards = perfect[::-1]
    found = [y, perfect, backwards, (backwards + perfect[0]) / 2, (backwards + perfect[-1]) / 2]
    if not data.has_columns:
        return found
    y, *predictions = (np.tile(a, (data.outputs or 1, 1)) for a in found)
    return [y, *(a.T for a in predictions)]
