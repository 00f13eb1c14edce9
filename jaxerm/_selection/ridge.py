"""Held-out losses of ridge regression for many targets, from one decomposition for each fold.

With the training rows centred, let G = V diag(e) Vᵀ be their Gram matrix, Z = XV and c = Zᵀ W y.
The fit is θ = Va with a = c/(e + λ), so each λ costs no pass over the rows. All is in float64.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.arithmetic import epsilon, matmul, norm
from jaxerm._core.checks import is_staged
from jaxerm._core.namespace import sequentially, xp
from jaxerm._core.tolerances import GRADIENT_UNITS
from jaxerm._fitting import Batch, Status, Task, Traits
from jaxerm._runtime.chunks import map_parts
from jaxerm._runtime.formula import Formula
from jaxerm._runtime.fusion import fusion_barrier
from jaxerm._runtime.linalg import eigh, qr
from jaxerm._selection.folds import Folds
from jaxerm._selection.metrics import Metric
from jaxerm._selection.scoring import Scores
from jaxerm.regularizers import L2Penalty

_LARGEST_SIDE = 8192
_LONGEST_PART = 512
"""More targets at a time only leave the cache."""


def applies(task: Task, batch: Batch, metric: Metric, folds: Folds, targets: Any) -> bool:
    """Tell whether the call is a plain one for ridge regression, whose copies fit the budget."""
    data, traits = task.data, Traits.of(task, batch)
    side = min(traits.n, traits.d)
    return (
        (type(data.loss), type(data.regularizer)) == (losses.Square, L2Penalty)
        and traits.isotropic
        and not traits.sparse
        and not (data.outputs or traits.warm or traits.solver or metric.function or metric.measure)
        and batch.varying == {"data.regularizer.lam"}
        and type(metric.loss or data.loss) is losses.Square
        and traits.exhaustive
        and traits.float64 is not False
        and side <= _LARGEST_SIDE
        and 8 * (3 * traits.n * traits.d + 6 * side**2) <= task.memory / 2
        and not is_staged(task, folds, targets)
    )


class _Side(NamedTuple):
    """A fold's training or held-out rows, and their weights, which sum to one."""

    rows: Any
    shares: Any


def _side(weights: np.ndarray, length: int) -> _Side:
    """Rows of weight zero fill it up, so that all folds share a program."""
    rows = np.argsort(weights == 0, kind="stable")[:length]
    return _Side(rows, weights[rows] / weights.sum())


class _Basis(NamedTuple):
    weighted: tuple[Array, ...]
    """The rows of Z on each side, times their shares."""
    values: Array
    held_out_gram: Array
    defect: Array
    """How far V is from diagonalising G, and from being orthonormal, with rounding."""
    size: Array
    """The root of the trace of G."""
    distance: Array
    """The length of the mean row."""


def score_folds(task: Task, targets: Any, folds: Folds) -> Scores:
    """Return scores of shape (targets, folds, λ). A fit that is not proved has `STALLED`."""
    data = task.data
    n, d = data.X.shape
    lam = np.asarray(jax.tree.leaves(data.regularizer)[0], np.float64)
    most = min(max(task.memory // (64 * (n + len(lam) * min(n, d))), 1), _LONGEST_PART)
    each = []
    with jax.enable_x64(True):
        weights, tol = np.asarray(data.row_weights(), np.float64), np.float64(task.stop.tol)
        X = _reduced(data.intercept, data.X, weights)
        turns = np.arange(folds.count)[:, None]
        lengths = np.max([np.count_nonzero(folds.weights(weights, k), (1, 2)) for k in turns], 0)
        for k in turns:
            (train,), (test,) = folds.weights(weights, k)
            sides = tuple(map(_side, (train, test), lengths))
            basis = _decompose(data.intercept, X, sides)
            known = data.intercept, basis, sides, data.offset, lam, tol
            part = functools.partial(_held_out_losses, *known)
            each.append((*map_parts(part, targets, most, staged=False), test.sum()))
    loss, proved, mass = zip(*each, strict=True)
    status = np.where(np.stack(proved, 1), np.int32(Status.CONVERGED), np.int32(Status.STALLED))
    return Scores(np.stack(loss, 1), status, np.array(mass, data.X.dtype))


@functools.partial(Formula, static=1)
def _reduced(intercept: bool, X: Array, weights: Array) -> Array:
    """Take the columns' offsets off, and write wide rows in a basis of their own."""
    X = X.astype(weights.dtype)
    X = X - matmul(weights / weights.sum(), X) if intercept else X
    return qr(X.T)[1].T if X.shape[1] > len(X) else X


@functools.partial(Formula, static=1)
def _decompose(intercept: bool, X: Array, sides: tuple[_Side, _Side]) -> _Basis:
    (train, test), shares = (X[side.rows] for side in sides), [s.shares[:, None] for s in sides]
    centre = matmul(sides[0].shares, train) * intercept
    train, test = train - centre, test - centre
    gram = matmul((train * shares[0]).T, train)
    values, V = eigh(gram)
    values, Z = xp.maximum(values, 0), matmul(test, V)
    weighted = matmul(train, V) * shares[0], Z * shares[1]
    misses = matmul(gram, V) - V * values, matmul(V.T, V) - xp.eye(len(V))
    rounding = GRADIENT_UNITS * epsilon(X) * len(V) * xp.stack([values[-1], 1])
    defect = xp.stack([norm(miss.ravel()) for miss in misses]) + rounding
    sizes = xp.sqrt(values.sum()), norm(centre)
    return _Basis(weighted, values, matmul(weighted[1].T, Z), defect, *sizes)


@functools.partial(Formula, static=1)
def _held_out_losses(
    intercept: bool, basis: _Basis, sides: Any, offset: Any, lam: Array, tol: Array, targets: Array
) -> tuple[Array, Array]:
    """Also tell where the gap ‖gradient‖²/2λ meets `tol`, and rounding leaves the loss as true."""
    y = targets.astype(lam.dtype) - (0 if offset is None else offset)
    parts = [y.take(side.rows, 1) for side in sides]
    level = matmul(parts[0], sides[0].shares)[:, None] if intercept else 0
    parts = [fusion_barrier(part - level) for part in parts]
    moments, held_out_moments = map(matmul, parts, basis.weighted)
    mean_square, held_out_mean_square = (
        matmul(part * part, side.shares)[:, None] for part, side in zip(parts, sides, strict=True)
    )

    def held_out_square(factors: Array) -> Array:
        a = fusion_barrier(moments * factors)
        return xp.sum(a * matmul(a, basis.held_out_gram), 1)

    factors = 1 / (basis.values[:, None] + lam)
    squares = sequentially(held_out_square, factors.T).T
    loss = (held_out_mean_square + squares) / 2 - matmul(moments * held_out_moments, factors)
    objective = (mean_square - matmul(moments * moments, factors)) / 2

    length, unit = (
        xp.sqrt(matmul(moments * moments, factors * factors)),
        GRADIENT_UNITS * epsilon(y),
    )
    drift = basis.defect[0] + (basis.values[-1] + lam) * basis.defect[1]
    gradient = drift * length + unit * basis.size * xp.sqrt(mean_square)
    gap = gradient**2 / (2 * lam) + xp.square(unit * (basis.distance * length + xp.abs(level)))
    blur = unit * (held_out_mean_square + xp.trace(basis.held_out_gram) * length**2)
    proved = (gap + unit * mean_square <= tol * objective) & (blur <= tol * loss)
    return loss.astype(targets.dtype), proved
