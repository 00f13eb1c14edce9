"""Reading a linear predictor from a `Fit` or a bare theta, for risks and certificates."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jaxerm._core.arrays import to_array
from jaxerm._core.checks import is_traced, namespace
from jaxerm._core.labels import Classes, as_labels, coded
from jaxerm._core.module import Module
from jaxerm._core.names import by_name, check_rows, labelled_parts, names_of


def rows_for(predictor: Any, X: Any, by_member: Collection[str] = (), **vectors: Any) -> Any:
    """Put the columns of X in the predictor's order, and check its index against the vectors'."""
    check_rows(X, by_member, **vectors)
    return by_name(X, names_of(predictor), "X", "the predictor")


def labels_for(predictor: Any, y: Any) -> Any:
    """Code labels by a classifier's own classes. For any other predictor, return y as it is.

    y has the rows, then any outputs, and perhaps the axes of the members first.
    """
    if (labels := getattr(predictor, "labels", None)) is None:
        return y
    y, members, margin = as_labels(y), np.ndim(predictor.status), not has_classes(predictor)
    own = labels.shape[members:]  # Any outputs, then the classes.
    if y.ndim < len(own) or y.shape[y.ndim + 1 - len(own) :] != own[:-1]:
        raise ValueError(f"y has shape {y.shape}, but needs a label for each row and output.")
    if members and y.ndim == members + len(own):
        if y.shape[:members] != labels.shape[:members]:
            raise ValueError(
                f"y has shape {y.shape}, but the fit's batch is {labels.shape[:members]}."
            )
        each = labels.reshape(*labels.shape[:members], 1, *own)
        return coded(y, Classes(each, predictor.label_names), margin)
    # The members share y, so they must read it alike.
    if is_traced(labels):
        each = labels.reshape(-1, *own)
    else:
        each = np.unique(np.asarray(labels).reshape(-1, *own), axis=0)
    each = each.reshape(-1, *[1] * (y.ndim + 1 - len(own)), *own)
    codes = coded(y, Classes(each, predictor.label_names), margin)
    return namespace(codes).where((codes == codes[0]).all(0), codes[0], np.nan)


def require_offset(predictor: Any, offset: Any) -> None:
    """Refuse to score rows without the offset that a fit's model includes."""
    if offset is None and getattr(predictor, "has_offset", False):
        raise ValueError(
            "This fit was made with an offset, so its scores need one too. Pass offset= for these "
            "rows, or offset=0 for the part without it. For a call that takes no offset, "
            "fit.replace(has_offset=False) means that part."
        )


def has_classes(predictor: Any) -> bool:
    """Tell whether a predictor is a softmax fit."""
    return getattr(predictor, "link", None) == "softmax"


def refuse_frame(theta: Any, name: str) -> None:
    """A frame has the features last, and the θ of several outputs has them first."""
    if labelled_parts(theta):
        raise ValueError(
            f"With several outputs, {name} must be a Fit or an array of shape (features, outputs), "
            "not a pandas object."
        )


def read_predictor(
    predictor: Any,
    dimension: int,
    name: str = "theta",
    vector: bool | None = False,
    offset: Any = None,
) -> tuple[Any, Any]:
    """Return (theta, intercept), with shapes (..., dimension) and (...); None if there is none.

    A `vector` predictor has a last axis of outputs in both. With None, a `Fit` may be either.
    `offset` is what the caller will add to the scores.
    """
    require_offset(predictor, offset)
    intercept = None
    if isinstance(predictor, Module) or hasattr(predictor, "predict"):
        if not hasattr(predictor, "intercept"):
            raise ValueError(
                f"{name} must be an array or a Fit, but it is a {type(predictor).__name__}."
            )
        if vector not in (None, several := bool(getattr(predictor, "outputs", None))):
            wanted, found = ("several scores", "one") if vector else ("one score", "several")
            raise ValueError(f"{name} must give {wanted} for each row here, but it gives {found}.")
        predictor, intercept, vector = predictor.theta, predictor.intercept, several
    if vector:
        refuse_frame(predictor, name)
    theta = to_array(by_name(predictor, names_of(predictor), name, f"{name}[0]"), name)
    axis = -2 if vector else -1
    if theta.shape[axis:][:1] != (dimension,) or theta.ndim < -axis or theta.size == 0:
        raise ValueError(
            f"{name} must have shape (..., {dimension}{', K' * bool(vector)}), one entry per "
            f"feature, but has shape {theta.shape}."
        )
    return theta, intercept
