"""Dividing the rows into folds, each of which is a pair of weight vectors."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxerm._core.checks import as_count, as_key, is_traced, namespace
from jaxerm._core.module import Module, static
from jaxerm._core.names import numbered
from jaxerm._designs.reading import on_host
from jaxerm._runtime.compilation import Unoptimised


class Folds(Module):
    """Which fold holds each row out, or -1 if none does."""

    count: int = static()
    fold: Any
    splits: Any = None
    """How often each fold trains on and holds out each row, (2, count, n), if `fold` cannot say."""

    def weights(self, weights: Any, chosen: Any) -> tuple[Any, Any]:
        """Return the training and the held-out weights of these folds."""
        xp = namespace((self, weights, chosen))
        if self.splits is not None:
            train, test = xp.asarray(self.splits)[:, chosen].astype(weights.dtype)
            return train * xp.asarray(weights), test * xp.asarray(weights)
        held_out = xp.asarray(self.fold) == chosen[:, None]
        return xp.where(held_out, 0, weights), xp.where(held_out, weights, 0)


class Rows(NamedTuple):
    """What folds may depend on."""

    X: Any
    y: Any
    """The targets as a splitter should see them, if they are one array for the rows."""
    classes: Any
    """What to stratify by, or None."""
    weights: Any
    groups: Any


def read_folds(key: Any, folds: Any, rows: Rows) -> Folds:
    """Make folds from their number, each row's fold, a splitter, or pairs of index arrays."""
    n = len(rows.weights)
    if isinstance(folds, Folds):
        return _checked(folds, rows.weights)
    if hasattr(folds, "split") and not isinstance(folds, str):
        y = None if rows.y is None or is_traced(rows.y) else np.asarray(rows.y)
        X = np.empty((n, 0)) if is_traced(rows.X) else on_host(rows.X)
        return _checked(_from_pairs(folds.split(X, y, rows.groups), n), rows.weights)
    if not isinstance(folds, Iterable) or isinstance(folds, str) or getattr(folds, "ndim", 1) == 0:
        return _dealt(as_key(key), folds, rows)
    if rows.groups is not None:
        raise ValueError("groups cannot apply to folds that are given. Pass only one of the two.")
    folds = folds if hasattr(folds, "ndim") else list(folds)
    if isinstance(folds, list) and folds and isinstance(folds[0], tuple | list):
        return _checked(_from_pairs(folds, n), rows.weights)
    labels, fold = _numbered(folds, "folds", n)
    never = labels == -1
    fold = np.where(never[fold], -1, (np.cumsum(~never) - 1)[fold]).astype(np.int32)
    return _checked(Folds(int(np.sum(~never)), fold), rows.weights)


def _numbered(labels: Any, name: str, n: int) -> tuple[np.ndarray, np.ndarray]:
    if is_traced(labels):
        raise ValueError(f"{name} must be concrete. Close over them.")
    distinct, index = numbered(labels, name)
    if len(index) != n:
        raise ValueError(f"{name} must have shape ({n},) to match X, but has shape {index.shape}.")
    return distinct, index


def _from_pairs(pairs: Iterable[Any], n: int) -> Folds:
    def counts(indices: Any) -> np.ndarray:
        return np.bincount(np.arange(n)[np.asarray(indices)], minlength=n).astype(np.int32)

    pairs = list(pairs)
    try:
        splits = np.array([(counts(train), counts(test)) for train, test in pairs])
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"folds must be pairs (training, held-out), each with some indices below {n}: {error}."
        ) from None
    train, test = splits = splits.reshape(-1, 2, n).swapaxes(0, 1)
    if len(overlap := np.argwhere((train > 0) & (test > 0))):
        raise ValueError(
            "Fold {} trains on row {}, which it also holds out, so its loss would be optimistic. "
            "Keep each fold's two sets of rows apart.".format(*overlap[0])
        )
    if not len(test):
        return Folds(0, None)
    fold = np.where(test.any(0), (test > 0).argmax(0), -1).astype(np.int32)
    plain = np.all(train + test == 1) and np.all(test.sum(0) <= 1)
    return Folds(len(test), fold, None if plain else splits)


def _checked(folds: Folds, weights: Any) -> Folds:
    if not folds.count:
        raise ValueError("folds must hold some rows out.")
    for k in range(0 if is_traced(weights, folds) else folds.count):
        for part, own in zip(
            ("training", "held-out"), folds.weights(weights, np.array([k])), strict=True
        ):
            if not own.any():
                raise ValueError(f"Fold {k} has no {part} row of positive weight.")
    return folds


@functools.partial(Unoptimised, static=1)
def _shuffle(n: int, key: Array) -> Array:
    return jax.random.permutation(key, n)


def _dealt(key: Array, count: Any, rows: Rows) -> Folds:
    """Deal the rows or their groups out in random order, class by class, with no weight last."""
    n, classes, weights = len(rows.weights), rows.classes, rows.weights
    classes, index = np.zeros(n) if classes is None else classes, np.arange(n, dtype=np.int32)
    if rows.groups is not None:
        _, index = _numbered(rows.groups, "groups", n)
        weights = np.bincount(index, None if is_traced(weights) else weights)
        # A group that is all of one class has that class's mean, and mixed ones lie between.
        means = np.bincount(index, np.zeros(n) if is_traced(classes) else classes)
        classes = np.round(means / np.bincount(index))
    units = len(weights)
    counted = units if is_traced(weights) else int(np.count_nonzero(weights))
    name = "folds" if rows.groups is None else f"With {counted} groups, folds"
    count = as_count(name, count, 2, counted)
    parts = _shuffle(units, key), classes, weights
    xp = namespace(parts)
    shuffled, classes, weights = map(xp.asarray, parts)
    order = xp.lexsort((shuffled, classes, weights == 0))
    return Folds(count, (xp.argsort(order) % count).astype(np.int32)[index])
