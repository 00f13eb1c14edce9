"""A smooth loss under an l2 penalty or none, near a fit. All of it runs in JAX or in NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from jaxerm._core.arithmetic import divide, matmul, safe_sqrt
from jaxerm._core.namespace import in_numpy, stop_gradient, xp
from jaxerm._core.tolerances import DERIVATIVE_ERROR
from jaxerm._designs import Matrix
from jaxerm._designs.matrices import zero_columns
from jaxerm._designs.preparation import centred_with_ones
from jaxerm._fitting.result import Fit
from jaxerm._fitting.task import Data
from jaxerm._runtime.chunks import map_chunks
from jaxerm._runtime.linalg import inverse_cholesky
from jaxerm.losses import Loss

_COLUMNS_AT_ONCE, _NEWTON_STEPS = 32, 4


def row_shares(data: Data) -> Array:
    """Return a weight for each row, which sum to one. Only traced ones can be invalid."""
    if in_numpy():
        return data.row_weights() / data.row_weights().sum()
    return xp.broadcast_to(data.normalized_weights(), data.X.shape[0])


class SmoothProblem(NamedTuple):
    """Σ wᵢ φ(uᵢ) + Σ ridgeⱼ xⱼ²/2, where u = sign·Ax - shift and the weights sum to one.

    With an intercept A = [X - centre, 1], and otherwise X. Each of the K outputs has a row of the
    point x and of u, even if K = 1. Matrices are over `x.ravel()`.
    """

    A: Matrix
    centre: Array | None
    weights: Array
    sign: Array
    shift: Array
    profile: Loss
    ridge: Array

    @classmethod
    def of(cls, data: Data) -> Self:
        data = data if in_numpy() else data.with_invalid_replaced()
        weights = row_shares(data)
        X = zero_columns(data.X, data.regularizer._held()) if data.holds else data.X
        A, centre = centred_with_ones(X, weights) if data.intercept else (X, None)
        sign, shift = (xp.asarray(part, X.dtype) for part in data.loss.chart(data.y))
        shift = shift if data.offset is None else shift - sign * data.offset
        l2 = data.regularizer._finite().terms().l2
        ridge = xp.zeros((data.outputs or 1, X.shape[1]), X.dtype) + (0 if l2 is None else l2)
        ridge = xp.pad(ridge, ((0, 0), (0, int(data.intercept))))
        return cls(A, centre, weights, sign, shift, data.loss._profile(data.y), ridge)

    def point(self, fit: Fit) -> Array:
        """Change variables from a fit's coefficients to x. One that is not finite gives zero."""
        finite = xp.isfinite(fit.objective)
        theta, b = (xp.where(finite, a, 0) for a in (fit.theta, fit.intercept))
        theta = xp.atleast_2d(theta.T)
        if self.centre is None:
            return theta
        return xp.column_stack([theta, b + matmul(theta, self.centre)])

    def coefficients(self, x: Array) -> Array:
        """Change variables back, to `theta.ravel()` and any intercepts, after any batch axes."""
        x = x - x.mean(-2, keepdims=True) if self.profile._shift_invariant else x
        if self.centre is not None:
            intercept = x[..., -1] - matmul(x[..., :-1], self.centre)
            x = xp.concatenate([x[..., :-1], intercept[..., None]], -1)
        return x.swapaxes(-1, -2).reshape(*x.shape[:-2], -1)

    def basis(self) -> Array:
        """Return each unit vector, in the shape of x."""
        return xp.eye(self.ridge.size, dtype=self.ridge.dtype).reshape(-1, *self.ridge.shape)

    def scores(self, x: Array) -> Array:
        """Return Ax, after any batch axes."""
        rows = x.reshape(-1, x.shape[-1])
        return matmul(self.A, rows.T).T.reshape(*x.shape[:-1], -1)

    def row_mean(self, values: Array) -> Array:
        """Return Aᵀ(w·values), after any batch axes."""
        rows = (self.weights * values).reshape(-1, values.shape[-1])
        return matmul(rows, self.A).reshape(*values.shape[:-1], -1)

    def loss_inputs(self, x: Array) -> Array:
        """Return u. It is zero in rows of weight zero, whose losses might overflow."""
        u = xp.where(self.weights > 0, self.sign * self.scores(x) - self.shift, 0)
        return self.profile._normalized(u)

    def slopes(self, u: Array) -> Array:
        """Differentiate each row's loss in its scores."""
        return self.sign * self.profile.phi_prime(u)

    def curvature(self, u: Array) -> Array:
        """Return φ''(u), which autodiff may have rounded to just below zero."""
        return xp.maximum(self.profile.phi_second(u), 0)

    def gram(self, weigh: Callable[[Array], Array]) -> Array:
        """Return Aᵀ diag(w) WA, where `weigh` multiplies scores of shape (..., K, n) by W."""

        def column(unit: Array) -> Array:
            return self.row_mean(weigh(self.scores(unit)))

        return map_chunks(column, self.basis(), _COLUMNS_AT_ONCE).reshape(self.ridge.size, -1)

    def hessian(self, curvature: Array) -> Array:
        """Return that of the mean loss."""
        return self.gram(lambda t: curvature * self.profile._centred_step(curvature, t))

    @property
    def least_eigenvalue(self) -> float:
        """Below this, rounding spoils the inverse of a Hessian that has a unit diagonal."""
        return self.ridge.size**0.5 * float(np.finfo(self.ridge.dtype).eps) / DERIVATIVE_ERROR

    def inverse(self, hessian: Array) -> tuple[Array, Array]:
        """Invert the sum of a Hessian and the penalty's, and tell whether that can be done."""
        moving: Any = xp.ones(self.ridge.shape, bool)
        if (
            self.profile._shift_invariant
        ):  # The first output stays put where a common shift costs nothing.
            moving = (self.ridge != 0) | (np.arange(len(moving)) > 0)[:, None]
        moving, hessian = moving.ravel(), hessian + xp.diag(self.ridge.ravel())
        scale = moving * divide(1, safe_sqrt(xp.diagonal(hessian)))
        hessian = hessian * scale * scale[:, None] + xp.diag(scale == 0)
        trace = (inverse_cholesky(stop_gradient(hessian)) ** 2).sum()
        regular = (trace * self.least_eigenvalue <= 1) & ((scale > 0) == moving).all()
        # A factor of NaN would spoil a shared gradient even when this member is masked out.
        root = inverse_cholesky(xp.where(regular, hessian, xp.eye(len(scale), dtype=scale.dtype)))
        return matmul(root.T, root) * scale * scale[:, None], regular

    def solution_near(self, fit: Fit) -> Array:
        """Remove the error that `tol` leaves in a fit, by Newton steps with one Hessian."""
        x = self.point(fit)
        inverse, regular = stop_gradient(
            self.inverse(self.hessian(self.curvature(self.loss_inputs(x))))
        )
        inverse = xp.where(regular, inverse, 0)

        def newton(x: Array) -> tuple[Array, Array]:
            gradient = (self.row_mean(self.slopes(self.loss_inputs(x))) + self.ridge * x).ravel()
            step = matmul(inverse, gradient)
            return step.reshape(x.shape), matmul(gradient, step)

        step, decrement = newton(x)
        for _ in range(_NEWTON_STEPS):
            following, left = newton(x - step)
            better = left < decrement
            x, step = xp.where(better, x - step, x), xp.where(better, following, 0)
            decrement = left
        return x
