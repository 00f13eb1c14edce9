"""Sample compression: train on the rows that the classifier needs, and count them."""

from typing import Any

import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.arrays import is_sparse, to_scipy
from jaxerm._core.checks import as_count, as_design, check_shape, is_staged, require, within
from jaxerm._core.labels import as_labels, many_classes, two_classes
from jaxerm._core.names import by_name, check_rows, names_of
from jaxerm._designs import as_matrix
from jaxerm._fitting import Fit, read_call, solve
from jaxerm.certify._certificate import (
    FIXED_FEATURES,
    INDEPENDENT_ROWS,
    Certificate,
    Evidence,
    certify_each,
    gather,
)
from jaxerm.certify._overlap import copied, row_keys
from jaxerm.regularizers import Regularizer

_FIRST_SLOTS = 32
"""Picked rows fill slots that double in number, so that few shapes are compiled."""


class Compression(Certificate):
    """A `Certificate` with the classifier that it is about.

    Attributes:
        fit: The classifier, trained on the initial rows and the picked ones alone.
        picked: The indices of the picked rows, in the order of picking.
    """

    fit: Fit
    picked: np.ndarray


def compression(
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer | None = None,
    *,
    delta: float = 0.05,
    initial: tuple[Any, Any] | None = None,
    intercept: bool = False,
    batch: int = 1,
) -> Compression:
    """Train a classifier by Pick-to-Learn, and bound its 0-1 risk by the number of rows picked.

    It trains on the initial rows and those picked, picks the row of least margin, and stops when
    all others have a positive margin (Paccagnan, Campi and Garatti, 2023). With k picked of n, the
    bound is the root ε of delta P(Bin(n, ε) > k) = nε P(Bin(n, ε) = k). It is about this
    classifier, and not the fit to all rows. Each round is a fit, so it cannot run under `jit`.

    Args:
        X: The rows that carry the bound.
        y: Their labels, of any kind that `fit` takes.
        loss: A classification loss or its name.
        regularizer: One penalty or ball, chosen without these rows. To try several, divide delta.
        delta: The probability of failure.
        initial: Other rows and their labels, as `(X0, y0)`, which every fit sees.
        intercept: Whether to fit one.
        batch: The most rows to pick in a round. More take fewer fits, for a somewhat looser bound.

    >>> X, y = je.distributions.ShiftedSphere([0.8, 0.0], 0.2).sample(jax.random.key(0), 500)
    >>> certificate = je.certify.compression(X, y, "logistic", je.L2Penalty(0.1))
    >>> len(certificate.picked), round(float(certificate.value), 4)
    (1, 0.0136)
    """
    if is_staged(X, y, regularizer, delta, initial):
        raise ValueError("compression picks rows one round at a time, so it cannot be traced.")
    if not (loss := losses.get(loss))._classifies:
        raise ValueError(f"loss must be one for classes, but {type(loss).__name__} is not.")
    require([within("delta", delta, 0, 1, "()")])
    batch = as_count("batch", batch)
    rows, labels, first = _pool(X, y, initial)
    if isinstance(loss, losses.Softmax):
        labels, classes = many_classes(labels, loss.classes)
        loss = loss._for_classes(len(classes.labels))
    else:
        labels, classes = two_classes(labels)
    labels, n = labels.astype(rows.dtype), len(labels) - first
    require([loss._target_requirement(labels)])
    late, late_labels = as_matrix(rows[first:]), labels[first:]
    keys = [label.tobytes() + key for label, key in zip(labels, row_keys(rows), strict=True)]
    if first and (found := copied(keys[first:], keys[:first])):
        raise ValueError(
            f"{found:,} initial rows are in X too, which is more than chance explains. The bound "
            "needs initial rows that are independent of X, so give each row to one of the two."
        )
    # Ties are broken by the rows' values, since the proof allows no use of their places.
    ranks = np.unique(np.array(keys[first:], object), return_inverse=True)[1]
    classifier, margins, picked = None, np.zeros(n), np.zeros(0, np.int32)
    while True:
        if used := first + len(picked):
            slots = first + max(_FIRST_SLOTS, 1 << len(picked).bit_length())
            # Spare slots repeat rows in use, so that no other row has any effect on the fit.
            chosen = np.resize(np.append(np.arange(first), first + picked), slots)
            options: dict[str, Any] = {"weights": np.arange(slots) < used, "intercept": intercept}
            call = read_call("fit", rows[chosen], labels[chosen], loss, regularizer, **options)
            classifier = solve(call.task)
            margins = _margins(np.asarray(classifier.scores(late)), late_labels)
        wrong = np.setdiff1d(np.flatnonzero(~(margins > 0)), picked).astype(np.int32)
        if not len(wrong):
            break
        picked = np.append(picked, wrong[np.lexsort([ranks[wrong], margins[wrong]])[:batch]])
    assert classifier is not None
    evidence = gather(classifier, late, late_labels, delta, loss._multiclass)
    call = call._replace(classes=classes, feature_names=names_of(X))
    call.warn_of_failures(classifier := call.described(classifier))
    assumptions = (
        INDEPENDENT_ROWS,
        FIXED_FEATURES,
        "The loss, the regularizer and the initial rows were chosen without these rows.",
    )
    counted = np.array([_limit(len(picked), n, float(delta)), len(picked)], late.dtype)
    found = certify_each(
        _compression_bound, assumptions, evidence, counted, vector=loss._multiclass
    )
    return Compression(**vars(found), fit=classifier, picked=picked)


def _pool(X: Any, y: Any, initial: Any) -> tuple[Any, np.ndarray, int]:
    """Stack the initial rows on the others, as NumPy or SciPy arrays. Also count the former."""
    parts = [(X, y)]
    if initial is not None:
        if not isinstance(initial, tuple | list) or len(initial) != 2:
            raise ValueError("initial must be a pair (X0, y0) of rows and their labels.")
        parts.insert(0, (by_name(initial[0], names_of(X), "initial", "X"), initial[1]))
    blocks, labels = [], []
    for rows, targets in parts:
        check_rows(rows, y=targets)
        dtype = as_matrix(rows).dtype
        block = to_scipy(rows, "X").astype(dtype) if is_sparse(X) else np.asarray(as_design(rows))
        blocks.append(block)
        labels.append(as_labels(targets))
        check_shape(labels[-1], "y", block.shape[:1])
    if blocks[0].shape[1] != blocks[-1].shape[1]:
        raise ValueError(f"initial has {blocks[0].shape[1]} columns, but X has {block.shape[1]}.")
    if is_sparse(X):
        from scipy.sparse import vstack

        stacked = vstack(blocks, format="csr")
    else:
        stacked = np.concatenate(blocks)
    return stacked, np.concatenate(labels), sum(map(len, labels[:-1]))


def _margins(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    if scores.ndim == 1:
        return np.where(y == 1, scores, -scores)
    own = y[:, None] == np.arange(scores.shape[1])
    return scores[own] - np.where(own, -np.inf, scores).max(1)


def _limit(k: int, n: int, delta: float) -> float:
    """Solve the equation of Campi and Garatti (2023), in float64."""
    from scipy.optimize import brentq
    from scipy.stats import binom

    def excess(p: float) -> float:
        return np.log(delta / (n * p)) + binom.logsf(k, n, p) - binom.logpmf(k, n, p)

    ends = max(k, delta) / n, 1 - 1e-15
    return 1.0 if k == n or excess(ends[1]) <= 0 else brentq(excess, *ends, xtol=1e-15)


def _compression_bound(evidence: Evidence, counted: Array) -> tuple[Array, dict, dict]:
    value, picked = counted
    terms = {"picked": picked, "rows": 0 * picked + len(evidence.y)}
    return value, terms, {"this_classifier": evidence.delta}
