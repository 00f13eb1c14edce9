"""Choosing the best member of a sweep from its scores in the folds."""

import functools
from typing import Any

from jax import Array

from jaxerm._core.arithmetic import matmul, safe_sqrt
from jaxerm._core.namespace import vmapped, xp
from jaxerm._fitting import Batch, Status
from jaxerm._runtime.chunks import split_marked
from jaxerm._runtime.formula import Formula
from jaxerm._selection.scoring import Scores
from jaxerm.regularizers import Regularizer

_TIED_UNITS = 16
"""Means within this many ε are equal: the same errors may fall in different folds."""


@functools.partial(Formula, static=3)
def choose(
    batch: Batch,
    d: int,
    one_standard_error: bool,
    greater_is_better: Any,
    regularizer: Regularizer,
    members: list[Array],
    scores: Scores,
) -> tuple[Any, ...]:
    """Return each member's mean metric and its standard error, the best index, and that member."""
    share = scores.mass / scores.mass.sum()
    mean = matmul(share, scores.loss)
    spread = matmul(share, xp.square(scores.loss - mean[..., None, :]))
    stderr = safe_sqrt(spread / (len(share) - 1)) if len(share) > 1 else spread + xp.inf
    sound = (scores.status == Status.CONVERGED.value).all(-2)
    eligible = (sound | ~sound.any(-1, keepdims=True)) & ~xp.isnan(mean)
    cost = xp.where(greater_is_better, -mean, mean)
    tied = _least(cost, eligible)
    if one_standard_error:
        tied = _least(cost, eligible, xp.where(tied, stderr, 0).max(-1, keepdims=True))
    elif scores.training_loss is not None:
        tied = _least(xp.nan_to_num(matmul(share, scores.training_loss), nan=xp.inf), tied)
    for strength in _strengths(batch, regularizer, xp.ones(d, mean.dtype)):
        tied &= strength == xp.where(tied, strength, -xp.inf).max(-1, keepdims=True)
    best = xp.argmax(tied, -1)
    return mean, stderr, best, [member[best] for member in members]


def _least(cost: Array, among: Array, margin: Any = 0) -> Array:
    """Mark those among the members whose cost is within `margin`, and rounding, of the least."""
    least = xp.where(among, cost, xp.inf).min(-1, keepdims=True)
    rounding = _TIED_UNITS * xp.finfo(cost.dtype).eps * xp.abs(least)
    return among & ((cost == least) | (cost <= least + rounding + margin))


def _strengths(batch: Batch, regularizer: Regularizer, ones: Array) -> list[Array]:
    """Rank the members by their penalty at θ = 1, then by larger strengths or smaller radii."""
    numbers, merge = split_marked(regularizer, batch.marks(regularizer, "data.regularizer"))
    if not numbers:
        return []
    penalty = vmapped(lambda own: merge(own)._at_ones(ones), numbers)
    totals = [number.reshape(batch.size, -1).sum(1) for number in numbers]
    return [penalty, *(xp.where(penalty > 0, total, -total) for total in totals)]
