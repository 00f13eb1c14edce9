"""The softmax loss, which is Poisson's on one-hot labels once the scores are normalised."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxerm._core.arithmetic import as_float, divide, epsilon, matmul
from jaxerm._core.checks import as_count, is_traced, namespace
from jaxerm._core.module import Requirement, static
from jaxerm._core.namespace import in_numpy, stop_gradient, xp
from jaxerm._runtime.fusion import folded, fusion_barrier
from jaxerm._runtime.linalg import inverse_cholesky
from jaxerm.losses._base import Loss, Mean, RowwiseLoss
from jaxerm.losses._profiles import PoissonProfile

_LONGEST_TILT = 1 / 4
"""Tilts up to this size keep every probability positive."""


def log_probabilities(scores: Array, axis: int) -> Array:
    """Normalise scores, so that a probability near 1 keeps the digits of its distance from 1."""
    below = scores - stop_gradient(scores.max(axis, keepdims=True))
    top = stop_gradient(below) == 0
    # At the top, this polynomial is exp(below) - 1 to third order.
    others = xp.where(top, below * (1 + below * (1 / 2 + below / 6)), xp.exp(below))
    ties = top.astype(scores.dtype).sum(axis, keepdims=True) - 1
    return below - xp.log1p(others.sum(axis, keepdims=True) + ties)


class Softmax(RowwiseLoss):
    """log Σₖ exp(scoreₖ) - score_y, for labels y from 0 to K - 1 and scores of shape (..., K).

    Attributes:
        classes: K, which declares the labels 0 to K - 1. Without it, a fit's classes are the labels
            that occur, whether numbers or text, and those cannot be traced.

    >>> round(float(je.losses.Softmax()(2, jnp.zeros(4))), 4)
    1.3863
    """

    classes: int | None = static(default=None)

    link: ClassVar[str] = "softmax"
    _dispersed: ClassVar[bool] = False
    _classifies: ClassVar[bool] = True
    _multiclass: ClassVar[bool] = True

    def requirements(self) -> Iterable[Requirement]:
        if self.classes is not None:
            as_count("classes", self.classes, 2)
        return ()

    def __call__(self, y: ArrayLike, score: ArrayLike) -> Array:
        """Evaluate the loss of each row. A label out of range gives NaN."""
        labels, logs = self._read(y, score)
        return xp.where(labels.any(-1), -xp.where(labels, logs, 0).sum(-1), xp.nan)

    def derivative(self, y: ArrayLike, score: ArrayLike) -> Array:
        """Return the gradient in the scores: the probabilities less the one-hot label."""
        labels, logs = self._read(y, score)
        return xp.where(labels, xp.expm1(logs), xp.exp(logs))

    def curvature(self, y: ArrayLike, score: ArrayLike) -> Array:
        """Return the Hessian in the scores, diag(p) - ppᵀ, of shape (..., K, K)."""
        p = xp.exp(self._read(y, score)[1])[..., None]
        return p * (xp.eye(p.shape[-2], dtype=p.dtype) - p.swapaxes(-1, -2))

    def conjugate(self, y: ArrayLike, slope: ArrayLike) -> Array:
        """Return Σ p log p for p = slope + the one-hot label, and +inf off the simplex."""
        p = as_float(slope) + self._read(y, slope)[0]
        inside = (p >= 0).all(-1) & (jnp.abs(p.sum(-1) - 1) <= 4 * epsilon(p) * p.shape[-1])
        return jnp.where(inside, jnp.sum(p * jnp.log(jnp.where(p > 0, p, 1)), -1), jnp.inf)

    def lipschitz(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        """Return G = √2, for the Euclidean norm of the scores."""
        return jnp.full_like(as_float(score_bound), 2**0.5)

    def smoothness(
        self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf
    ) -> Array:
        """Return 1/2, the largest eigenvalue that the Hessian can have."""
        return jnp.full_like(as_float(score_bound), 1 / 2)

    def width(self, score_bound: ArrayLike = jnp.inf, target_bound: ArrayLike = jnp.inf) -> Array:
        """Bound the range of the loss for scores of at most this Euclidean norm."""
        return 2 * self.lipschitz(score_bound) * score_bound

    def chart(self, y: Array) -> tuple[Any, Any]:
        return 1, 0

    def _read(self, y: ArrayLike, score: ArrayLike) -> tuple[Array, Array]:
        score = as_float(score)
        if score.ndim == 0 or self.classes not in (None, score.shape[-1]):
            raise ValueError(
                f"Softmax needs scores whose last axis has one for each of the "
                f"{self.classes or 'K'} classes, but they have shape {score.shape}."
            )
        labels = xp.asarray(y, score.dtype)[..., None] == np.arange(score.shape[-1], dtype="f4")
        return labels, log_probabilities(score, -1)

    @property
    def _scores(self) -> int:
        assert self.classes is not None
        return self.classes

    def _for_classes(self, count: int) -> "Softmax":
        if self.classes not in (None, count):
            raise ValueError(f"The loss has classes={self.classes}, but there are {count}.")
        return self.replace(classes=count)

    def _at_zero(self, target_bound: Array) -> Array:
        return jnp.full_like(target_bound, math.log(self._scores))

    def _target_requirement(self, y: Any) -> Requirement:
        values, end = y if is_traced(y) else np.asarray(y), self.classes or np.inf
        holds = (values >= 0) & (values < end) & (namespace(y).floor(values) == values)
        wanted = f"whole numbers from 0 to {end - 1 if self.classes else 'K - 1'} for Softmax"
        return Requirement("y", y, holds, wanted)

    def _profile(self, y: Array) -> Loss:
        return SoftmaxProfile((y == np.arange(self._scores, dtype="f4")[:, None]).astype(y.dtype))


class Misclassification(Softmax):
    """What `ZeroOne` is for several scores."""

    convex: ClassVar[bool] = False
    trainable: ClassVar[bool] = False

    def __call__(self, y: ArrayLike, score: ArrayLike) -> Array:
        wrong = (score := as_float(score)).argmax(-1) != xp.asarray(y).astype(np.int32)
        return xp.where(xp.isnan(score).any(-1), xp.nan, wrong.astype(score.dtype))


class SoftmaxProfile(PoissonProfile):
    """The loss of log-probabilities u of shape (K, n), as a sum over the classes.

    Normalising minimises that sum over a constant for each row, so on any other inputs it bounds
    the loss above. Feasible duals are p - y, with each column of p in the simplex.
    """

    _shift_invariant: ClassVar[bool] = True

    def _hessian_diagonal(self, curvature: Array) -> Array:
        return curvature * (1 - curvature)  # The Hessian is diag(p) - ppᵀ, for the curvature p.

    def _centred_step(self, curvature: Array, v: Array) -> Array:
        weighted = curvature * v
        return v - (weighted.sum(-2, keepdims=True) if in_numpy() else folded(jnp.add, weighted))

    def _normalized(self, u: Array) -> Array:
        return log_probabilities(u, 0)

    def _value_and_derivatives(self, u: Array) -> tuple[Array, Array, Array]:
        below = u - folded(jnp.maximum, u)
        total = folded(jnp.add, terms := jnp.exp(below))
        p = fusion_barrier(terms / total)
        return fusion_barrier(jnp.log(total) - folded(jnp.add, self.y * below)), p - self.y, p

    def _best_constant(self, sign: Array, shift: Array, mean: Mean) -> Array:
        return super()._best_constant(sign, -self._normalized(0 * self.y - shift), mean)

    def _dual_feasible(self, duals: Array, sign: Array, mean: Mean | None) -> Array:
        """With free intercepts, the mean probabilities must be the classes' frequencies."""
        if mean is None:
            return self._in_simplex(duals)
        duals = self._in_simplex(duals * (mean(self.y) > 0))
        return self._in_simplex(self._transported(self._tilted(duals, mean), mean))

    def _in_simplex(self, duals: Array) -> Array:
        others = jnp.maximum(duals, 0) * (1 - self.y)
        total = others.sum(0)
        return (others - self.y * total) / jnp.maximum(total, 1)

    def _tilted(self, duals: Array, mean: Mean) -> Array:
        """Move as a Newton step in the intercepts would, at a cost of second order in the gap."""
        p, identity = duals + self.y, jnp.eye(len(duals), dtype=duals.dtype)
        flows = mean(p, p) * (1 - identity)
        degrees = flows.sum(1)
        scale = divide(1, jnp.sqrt(degrees))[:, None]
        damped = identity * (1 + 16 * epsilon(p) * len(p) ** 0.5) - scale * flows * scale.T
        root = inverse_cholesky(damped) * scale.T
        tilt = -matmul(root.T, matmul(root, mean(duals)))
        tilt = jnp.nan_to_num(tilt - divide(matmul(degrees, tilt), degrees.sum()))
        tilt = jnp.clip(tilt, -_LONGEST_TILT, _LONGEST_TILT)
        return self._in_simplex(duals + p * (tilt - jnp.sum(p * tilt, 0)))

    def _transported(self, duals: Array, mean: Mean) -> Array:
        """Hand what classes have in excess to those that lack it (Altschuler et al., 2017)."""
        p, excess = duals + self.y, mean(duals)
        # The bound on the gradient's rounding covers an excess that is itself rounding.
        excess = jnp.where(jnp.any(jnp.abs(excess) > epsilon(p) * mean(jnp.abs(duals))), excess, 0)
        taken, lacking = p * divide(jnp.maximum(excess, 0), mean(p)), jnp.maximum(-excess, 0)
        return duals - taken + taken.sum(0) * divide(lacking, lacking.sum())
