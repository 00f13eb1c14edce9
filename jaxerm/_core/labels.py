"""Class labels as users give them, and the codes that the losses take in their place.

A margin loss takes -1 and +1, and the softmax 0 to K - 1. In both, the classes are in sorted order.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxerm._core.arrays import is_sparse, to_exact_array
from jaxerm._core.checks import is_traced, namespace
from jaxerm._core.names import Names, listed, numbered
from jaxerm._core.tensors import from_tensors


class Classes(NamedTuple):
    """The classes of one or more vectors of labels.

    Attributes:
        labels: Shape (..., K). The labels themselves, or their places in `names`.
        names: The labels that a JAX array cannot hold exactly, such as text. Otherwise None.
    """

    labels: Any
    names: Names | None = None

    def as_given(self, labels: Any) -> Any:
        """Turn entries of `labels` into what the user passed. A negative place gives None."""
        if self.names is None:
            return labels
        if is_traced(labels):
            raise ValueError(
                f"A JAX array cannot hold the labels {listed(self.names)}. Inside jit and vmap use "
                "scores or predict_proba, or fit on the codes that numpy.unique returns."
            )
        places = np.asarray(labels).astype(int)
        return np.array([*self.names, None] if np.any(places < 0) else self.names)[places]


def as_labels(y: Any) -> Any:
    """Convert labels to an array of their own type: booleans, integers, floats or text."""
    if is_traced(y := from_tensors(y)) or is_sparse(y):
        return jax.lax.stop_gradient(to_exact_array(y, "y"))
    if np.ma.is_masked(y):
        raise ValueError("y has masked entries. Drop them or fill them in.")
    try:
        labels = np.asarray(y)
    except ValueError:
        raise ValueError("y must be a rectangular array of labels.") from None
    if labels.dtype.kind in "OUT":  # NumPy writes a NaN among text as "nan", so look at objects.
        distinct, places = numbered(np.asarray(y, object).ravel(), "y")
        labels = np.array(distinct.tolist())[places].reshape(labels.shape)
    if labels.dtype.kind in "cmM":
        raise ValueError(f"y must hold booleans, real numbers or text, not {labels.dtype}.")
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        place = np.argwhere(~np.isfinite(labels))[0]
        raise ValueError(
            f"y must hold a label in every row, but y{place.tolist()} is {labels[*place]}. Drop "
            "the rows with no label."
        )
    return labels


def _as_numbers(y: Any) -> Classes:
    """Keep labels that JAX can hold, and replace any others by their places among the names."""
    if is_traced(y):
        return Classes(y)
    if y.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            held = y.astype(jax.dtypes.canonicalize_dtype(y.dtype), copy=False)
        if held is y or np.array_equal(held, y):
            return Classes(held)
    names, places = np.unique(y, return_inverse=True)
    return Classes(places.reshape(y.shape).astype(np.int32), tuple(names.tolist()))


def two_classes(y: Any) -> tuple[Any, Classes]:
    """Code each vector along the last axis as -1 and +1, the greater label being +1.

    A traced vector that does not hold two classes is coded as NaN.
    """
    numbers, names = _as_numbers(y)
    xp = namespace(numbers)
    low, high = _two_labels(numbers, named=names is not None)
    is_low, is_high = numbers == low[..., None], numbers == high[..., None]
    valid = (is_low != is_high).all(-1) & xp.isfinite(low) & xp.isfinite(high)
    if not is_traced(valid) and not valid.all():
        raise ValueError(_not_two_classes(np.unique(y[~valid][0])))
    signs = 2 * is_high.astype(np.float32) - 1
    codes = xp.where(valid[..., None], signs, np.nan) if is_traced(valid) else signs
    return codes, Classes(xp.stack([low, high], -1), names)


def _two_labels(y: Any, named: bool) -> tuple[Any, Any]:
    """Return each vector's least and greatest label.

    A vector with one label takes the other from a vector that has both, or else from the usual
    codings: 1 is the positive class, and 0 and -1 are negative.
    """
    xp = namespace(y)
    low, high = xp.asarray(y.min(-1)), xp.asarray(y.max(-1))
    if y.ndim > 1:
        first = xp.argmax(low < high)
        pair = low.ravel()[first], high.ravel()[first]
        borrows = (low == high) & ((low == pair[0]) | (low == pair[1]))
        low, high = xp.where(borrows, pair[0], low), xp.where(borrows, pair[1], high)
    lone, value = (low == high) & (not named), low.astype(np.float32)
    low = xp.where(lone & (value == 1), xp.zeros_like(low), low)
    return low, xp.where(lone & ((value == 0) | (value == -1)), xp.ones_like(high), high)


def _not_two_classes(found: np.ndarray) -> str:
    if len(found) == 1:
        remedy = "Pass `y == positive_label` to say which class that is."
    elif found.dtype.kind == "f" and np.any(found % 1):
        remedy = "For a quantity use a regression loss, such as 'square'."
        if found.min() >= 0 and found.max() <= 1:
            remedy = "For proportions or soft labels use 'binomial', with any trials as weights."
    else:
        remedy = (
            f"For all {len(found)} classes use the 'softmax' loss or "
            "jaxerm.estimators.ERMClassifier. For one against the rest pass `y == label`."
        )
    whole = [int(a) if isinstance(a, float) and a.is_integer() else a for a in found[:9].tolist()]
    return f"y must hold two classes for this loss, but it holds {listed(whole)}. {remedy}"


def many_classes(y: Any, declared: int | None, counted: Any = True) -> tuple[Any, Classes]:
    """Code labels from 0 to K - 1.

    The classes are the labels that occur in `counted` rows, unless their number is `declared`.
    The other rows have no weight, so any code serves them.
    """
    if declared is not None:
        if not is_traced(y) and y.dtype.kind not in "biuf":
            raise ValueError(
                f"Softmax({declared}) declares the labels 0 to {declared - 1}, but y holds text. "
                "Pass 'softmax', whose classes are the labels that occur."
            )
        dtype = jax.dtypes.canonicalize_dtype(y.dtype)
        labels = np.arange(declared)
        fits = np.array_equal(labels.astype(dtype), labels)
        return y, Classes(labels.astype(dtype if fits else np.int32))
    if is_traced(y):
        raise ValueError(
            "Traced labels do not tell the classes. Number them from 0 to K - 1, and pass "
            "jaxerm.losses.Softmax(K)."
        )
    shape = np.broadcast_shapes(y.shape, np.shape(counted))
    found = np.unique(np.broadcast_to(y, shape)[np.broadcast_to(counted, shape)])
    if len(found) < 2:
        raise ValueError(
            f"y must hold two classes or more, but it holds only {listed(found.tolist())}. To "
            "declare classes that do not occur, pass jaxerm.losses.Softmax(K)."
        )
    if found.dtype.kind == "f" and np.any(found % 1) and 2 * len(found) > y.shape[-1]:
        raise ValueError(
            f"y holds {len(found):,} different fractional values in {y.shape[-1]:,} rows, so it is "
            "a quantity and not a class. Use a regression loss, such as 'square'."
        )
    return np.minimum(np.searchsorted(found, y), len(found) - 1), _as_numbers(found)


def coded(y: Any, classes: Classes, margin: bool) -> Any:
    """Code new labels as a fit's were. `classes.labels[..., k]` must broadcast against y.

    An unknown label raises or, if traced, gives NaN. For a `margin` loss, the codings -1/+1, 0/1
    and False/True stand for each other.
    """
    given = y = as_labels(y)
    labels, names = classes
    if names is not None:
        if is_traced(y):
            raise ValueError(f"y is traced, so it cannot hold the labels {listed(names)}.")
        distinct, index = np.unique(y, return_inverse=True)
        places = {name: k for k, name in enumerate(names)}
        y = np.array([places.get(label, -1) for label in distinct.tolist()])[index].reshape(y.shape)
    elif not is_traced(y) and y.dtype.kind not in "biuf":
        y = np.full(y.shape, np.nan)
    xp = namespace((y, labels))
    labels = xp.asarray(labels)
    matches = xp.asarray(y)[..., None] == labels
    codes = xp.where(matches.any(-1), matches.argmax(-1), np.nan)
    if margin:
        low, high = (labels[..., k].astype(np.float32) for k in range(2))
        usual = (high == 1) & ((low == 0) | (low == -1)) & (names is None)
        codes = xp.where(usual, y, 2 * codes - 1)
    if not is_traced(codes) and np.isnan(codes).any():
        unknown = np.unique(np.broadcast_to(given, codes.shape)[np.isnan(codes)])
        known = np.unique(classes.as_given(labels))
        raise ValueError(
            f"y holds {listed(unknown.tolist())}, but the fit's classes are "
            f"{listed(known.tolist())}."
        )
    return codes
