"""Distributions with Gaussian features, under which a linear score is Gaussian too.

A covariance is a variance shared by all features, a vector of variances, or a matrix.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxerm._core.arithmetic import divide, epsilon, matmul, norm
from jaxerm._core.checks import as_design, cast, finite, is_traced, namespace, within
from jaxerm._core.module import Requirement, static
from jaxerm._core.nan_derivative import nan_unless, total
from jaxerm.calibration import optimal_risk
from jaxerm.distributions._base import Distribution, signs
from jaxerm.distributions._checks import length_of, require_shape
from jaxerm.distributions._nodes import Nodes, direction, elliptical, mixture
from jaxerm.distributions._optimum import best_constant
from jaxerm.distributions._quadrature import (
    TAILS,
    Normal,
    expect,
    loss_knots,
    mixture_risk,
    second_order,
    slope_of,
)
from jaxerm.losses import Loss, MarginLoss

_BULK = Normal(12.0)


def _covariance_requirement(name: str, covariance: Any, d: int) -> Requirement:
    require_shape(name, covariance, (), (d,), (d, d))
    if np.ndim(covariance) < 2:
        return within(name, covariance, 0, ends="()")
    xp = namespace(covariance)
    matrix = lax.stop_gradient(covariance) if is_traced(covariance) else np.asarray(covariance)
    matrix = xp.where(xp.isfinite(matrix).all(), matrix, 0)
    symmetric = xp.abs(matrix - matrix.T).max() <= 1e-4 * xp.abs(matrix).max()
    least = xp.where(symmetric, xp.linalg.eigvalsh(matrix)[0], xp.nan)
    wanted = "positive, and the matrix finite and symmetric"
    return Requirement(f"The least eigenvalue of {name}", least, least > 0, wanted)


def _root(covariance: Array, d: int) -> Array:
    """Return L with LLᵀ = covariance, as a vector if it is diagonal."""
    if covariance.ndim == 2:
        return jnp.linalg.cholesky(covariance)
    return jnp.full(d, jnp.sqrt(covariance))


def _as_matrix(root: Array) -> Array:
    return root if root.ndim == 2 else jnp.diag(root)


def _times(rows: Array, root: Array) -> Array:
    """Return rows·L. With θ as the row, its norm is the standard deviation of θᵀx."""
    return matmul(rows, root) if root.ndim == 2 else rows * jnp.broadcast_to(root, rows.shape)


def _whiten(row: Array, root: Array) -> Array:
    return solve_triangular(root, row, lower=True) if root.ndim == 2 else row / root


def _draw(key: Array, n: int, root: Array) -> Array:
    return _times(jax.random.normal(key, (n, len(root)), root.dtype), root.T)


def _bayes_from_scores(
    loss: MarginLoss, link: Callable[[Array], Array], mean: Array, spread: Array
) -> Array:
    """Average the least conditional risk, when P(y = 1 | x) = link(t) and t is normal."""
    knots = np.append(TAILS, 0).astype(mean.dtype)

    def least(t: Array) -> Array:
        return optimal_risk(loss, link(t))

    return expect(least, jnp.asarray(knots), mean, spread, Normal(9.0))


class GaussianClasses(Distribution):
    """x is Normal(mean, covariance) if y = +1, which has probability `prior`.

    If y = -1 it is Normal(negative_mean, negative_covariance); these default to -mean and
    covariance. A covariance is a scalar, a vector of variances, or a matrix.

    >>> round(float(je.distributions.GaussianClasses([1.0, 0.0]).bayes_risk()), 6)
    0.158655
    """

    mean: Any
    covariance: Any = 1.0
    prior: Any = 0.5
    negative_mean: Any = None
    negative_covariance: Any = None

    _continuous: ClassVar[bool] = True

    @property
    def dimension(self) -> int:
        return length_of("mean", self.mean)

    def requirements(self) -> Iterable[Requirement]:
        d = self.dimension
        require_shape("prior", self.prior, ())
        yield finite("mean", self.mean)
        yield _covariance_requirement("covariance", self.covariance, d)
        yield within("prior", self.prior, 0, 1, "()")
        if self.negative_mean is not None:
            require_shape("negative_mean", self.negative_mean, (d,))
            yield finite("negative_mean", self.negative_mean)
        if self.negative_covariance is not None:
            yield _covariance_requirement("negative_covariance", self.negative_covariance, d)

    def log_odds(self, X: Any) -> Array:
        """Return log P(y = 1 | x)/P(y = -1 | x) for each row: the best score for the logistic loss.

        With one covariance it is affine in x, which is linear discriminant analysis.

        >>> je.distributions.GaussianClasses([1.0, 0.0]).log_odds([[0.5, 3.0]]).tolist()
        [1.0]
        """
        X = as_design(X)
        require_shape("X", X, (len(X), self.dimension))
        ready, valid = self._checked(X)

        def log_density(row: Array, prior: Array, mean: Array, root: Array) -> Array:
            volume = jnp.log(jnp.diagonal(root) if root.ndim == 2 else root).sum()
            return jnp.log(prior) - volume - jnp.sum(_whiten(row - mean, root) ** 2) / 2

        positive, negative = ready._classes()
        odds = jax.vmap(lambda row: log_density(row, *positive) - log_density(row, *negative))
        return nan_unless(valid, odds(cast(X, ready._dtype)), total((ready, X)))

    def _classes(self) -> list[tuple[Array, Array, Array]]:
        """Return (prior, mean, root of the covariance) for y = +1 and for y = -1."""
        mean = -self.mean if self.negative_mean is None else self.negative_mean
        covariance = (
            self.covariance if self.negative_covariance is None else self.negative_covariance
        )
        return [
            (self.prior, self.mean, _root(self.covariance, self.dimension)),
            (1 - self.prior, mean, _root(covariance, self.dimension)),
        ]

    def _whitened(self, gradient: Array) -> Array:
        return _whiten(gradient, _root(self.covariance, self.dimension))

    def _sample(self, key: Array, n: int) -> tuple[Array, Array]:
        for_label, for_noise = jax.random.split(key)
        y = signs(for_label, self.prior, n, self._dtype)
        up, down = (mean[None] + _draw(for_noise, n, root) for _, mean, root in self._classes())
        return jnp.where(y[:, None] > 0, up, down), y

    def _risk(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        priors, means, spreads = jnp.array(
            [
                (prior, jnp.sum(theta * mean) + intercept, jnp.sum(_times(theta, root) ** 2))
                for prior, mean, root in self._classes()
            ]
        ).T
        return mixture_risk(loss, priors, jnp.array([1, -1], self._dtype), means, spreads, Normal())

    def _nodes(self, theta: Array, loss: Loss, shift: Any, blur: Array | None = None) -> Nodes:
        classes = [(prior, mean, _as_matrix(root)) for prior, mean, root in self._classes()]
        priors, means, roots = map(jnp.stack, zip(*classes, strict=True))
        knots, labels = loss_knots(loss, self._dtype, blur), jnp.array([1, -1], self._dtype)
        component = functools.partial(elliptical, _BULK, theta, loss, knots, shift)
        return mixture(jax.vmap(component)(means, roots, labels), priors)

    def _bayes_arguments(self, loss: Loss) -> tuple[Any, ...]:
        if self.negative_covariance is not None:
            raise ValueError("The Bayes risk is known only when the classes share one covariance.")
        return super()._bayes_arguments(loss)

    def _bayes_risk(self, loss: Any, *arguments: Any) -> Array:
        (up, mean, root), (down, other, _) = self._classes()
        spread = jnp.sum(_whiten(mean - other, root) ** 2)
        # Given the class, the log-odds are normal.
        centres = jnp.log(up / down) + jnp.array([spread, -spread]) / 2
        risks = jax.vmap(lambda c: _bayes_from_scores(loss, jax.nn.sigmoid, c, spread))(centres)
        return up * risks[0] + down * risks[1]

    def _feature_scale(self) -> Array:
        parts = [p * (jnp.sum(mean**2) + jnp.sum(root**2)) for p, mean, root in self._classes()]
        return jnp.sqrt(parts[0] + parts[1])


class _Design(Distribution):
    """Centred Gaussian features, and a target that depends on θ*ᵀx."""

    theta: Any
    covariance: Any = 1.0

    _continuous: ClassVar[bool] = True

    @property
    def dimension(self) -> int:
        return length_of("theta", self.theta)

    def requirements(self) -> Iterable[Requirement]:
        yield finite("theta", self.theta)
        yield _covariance_requirement("covariance", self.covariance, self.dimension)

    def _features(self, key: Array, n: int) -> Array:
        return _draw(key, n, _root(self.covariance, self.dimension))

    def _whitened(self, gradient: Array) -> Array:
        return _whiten(gradient, _root(self.covariance, self.dimension))

    def _standard(self, theta: Array) -> Array:
        """Return the coefficients that give the same score from standard normal features."""
        return _times(theta, _root(self.covariance, self.dimension))

    def _feature_scale(self) -> Array:
        return norm(_root(self.covariance, self.dimension).ravel())


class GaussianDesign(_Design):
    """x is Normal(0, covariance), and P(y = 1 | x) = link(θ*ᵀx), with θ* given as `theta`.

    The link is elementwise and smooth, passes ½ at 0, and bends on a scale of about 1, as the
    sigmoid and the normal cdf do. Scale `theta` for a steeper one.

    >>> design = je.distributions.GaussianDesign([3.0, 0.0])
    >>> bool(jnp.isclose(design.risk([3.0, 0.0], "logistic"), design.bayes_risk("logistic")))
    True
    """

    link: Callable[[Array], Array] = static(default=jax.nn.sigmoid)

    def requirements(self) -> Iterable[Requirement]:
        with jax.ensure_compile_time_eval():
            chances = self.link(jnp.sinh(jnp.linspace(-5, 5, 41)))
        return [*super().requirements(), within("link's values", chances, 0, 1, "[]")]

    def _sample(self, key: Array, n: int) -> tuple[Array, Array]:
        for_features, for_label = jax.random.split(key)
        X = self._features(for_features, n)
        return X, signs(for_label, self.link(matmul(X, self.theta)), n, self._dtype)

    def _risk(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        theta, truth = self._standard(theta), self._standard(self.theta)
        tails, knots = jnp.asarray(TAILS, self._dtype), loss_knots(loss, self._dtype)

        def conditional(eta: Array, score: Array) -> Array:
            return eta * loss(1, score) + (1 - eta) * loss(-1, score)

        # Condition on z, the standardised score. The kinks are then at known z, and given z the
        # true score is normal, with mean along·z and variance `across`.
        is_zero = jnp.sum(theta**2) <= float(jnp.finfo(self._dtype).tiny) ** 0.5
        safe = jnp.where(is_zero, 1, theta)
        size = norm(safe)
        along = jnp.sum(truth * safe) / size
        across = jnp.sum(jnp.square(truth - along * safe / size))
        bends = lax.stop_gradient(size * tails * divide(jnp.sqrt(1 + across), along, 1))
        offsets = jnp.concatenate([knots - intercept, -knots - intercept, bends])
        z, weights = Normal().rule(offsets, size)
        flat = epsilon(size) ** 0.5
        eta = jax.vmap(lambda m: expect(self.link, tails, m, across, Normal(9.0), flat))(along * z)
        general = jnp.sum(weights * conditional(eta, intercept + size * z))

        # At θ = 0 the score has no direction, so condition on the true score instead.
        t, weights = Normal(9.0).rule(tails, norm(truth))
        slope = divide(jnp.sum(theta * truth), norm(truth))
        rest = jnp.sum(theta**2) - slope**2
        eta = self.link(norm(truth) * t)
        near_zero = second_order(lambda s: conditional(eta, s), intercept + slope * t, rest)
        return jnp.where(is_zero, jnp.sum(weights * near_zero), general)

    def _nodes(self, theta: Array, loss: Loss, shift: Any, blur: Array | None = None) -> Nodes:
        root, truth = _as_matrix(_root(self.covariance, self.dimension)), self._standard(self.theta)
        axis, length = direction(self._standard(theta))
        along = jnp.sum(truth * axis)
        rest = truth - along * axis
        across = jnp.sqrt(jnp.sum(rest * rest) + epsilon(rest))
        tails, knots = jnp.asarray(TAILS, self._dtype), loss_knots(loss, self._dtype, blur)
        bends = lax.stop_gradient(length * tails * divide(jnp.hypot(1, across), along, 1))
        t, weights = _BULK.rule(jnp.concatenate([knots - shift, -knots - shift, bends]), length)

        # Given the score, the label tells of x along `rest` alone. By Stein's lemma, the mean and
        # the variance there follow from the first two derivatives of the label's probability.
        def chance(true_score: Array) -> Array:
            z, chances = Normal(9.0).rule(*lax.stop_gradient((tails - true_score, across)))
            derivatives = [self.link, slope_of(self.link), slope_of(slope_of(self.link))]
            return jnp.stack([jnp.sum(chances * f(true_score + across * z)) for f in derivatives])

        positive = jax.vmap(chance, out_axes=1)(along * t)
        p, first, second = jnp.hstack([positive, (-positive).at[0].add(1)])
        first, second = (jnp.where(p > epsilon(p), divide(a, p), 0) for a in (first, second))
        score_axis, rest_axis = matmul(root, axis), matmul(root, rest)
        X = jnp.outer(jnp.tile(t, 2), score_axis) + jnp.outer(first, rest_axis)
        others = matmul(root, root.T) - jnp.outer(score_axis, score_axis)
        return Nodes(
            X,
            jnp.repeat(jnp.array([1, -1], self._dtype), len(t)),
            jnp.tile(weights, 2) * jnp.maximum(p, 0),
            jnp.column_stack([jnp.ones_like(p), second - first * first]),
            jnp.stack([others, jnp.outer(rest_axis, rest_axis)]),
        )

    def _risk_size(self) -> int:
        return 600_000 + 2 * self.dimension

    def _bayes_risk(self, loss: Any, *arguments: Any) -> Array:
        spread = jnp.sum(self._standard(self.theta) ** 2)
        return _bayes_from_scores(loss, self.link, jnp.zeros_like(spread), spread)


class GaussianRegression(_Design):
    """x is Normal(0, covariance), and y = θ*ᵀx + Normal(0, noise²), with θ* given as `theta`.

    >>> linear = je.distributions.GaussianRegression([3.0, 4.0], noise=1.0)
    >>> round(float(linear.risk([0.0, 0.0], "square")), 9)
    13.0
    """

    noise: Any = 1.0

    def requirements(self) -> Iterable[Requirement]:
        require_shape("noise", self.noise, ())
        return [*super().requirements(), within("noise", self.noise, 0)]

    def _loss_requirements(self, loss: Loss) -> Iterable[Requirement]:
        if loss._classifies:
            raise ValueError(
                f"GaussianRegression has real targets, but {type(loss).__name__} is a margin "
                'loss. Pass a regression loss, such as "square".'
            )
        return ()

    def _sample(self, key: Array, n: int) -> tuple[Array, Array]:
        for_features, for_noise = jax.random.split(key)
        X = self._features(for_features, n)
        return X, matmul(X, self.theta) + self.noise * jax.random.normal(for_noise, (n,), X.dtype)

    def _risk(self, theta: Array, intercept: Array, loss: Loss) -> Array:
        spread = jnp.sum(self._standard(theta - self.theta) ** 2) + self.noise**2
        return expect(loss.phi, loss_knots(loss, self._dtype), intercept, spread, Normal())

    def _nodes(self, theta: Array, loss: Loss, shift: Any, blur: Array | None = None) -> Nodes:
        """Condition on the residual, in which the noise is one more coordinate."""
        root = _as_matrix(_root(self.covariance, self.dimension))
        axis, length = direction(jnp.append(self._standard(theta - self.theta), -self.noise))
        t, weights = _BULK.rule(loss_knots(loss, self._dtype, blur) - shift, length)
        along = matmul(root, axis[:-1])
        X, others = jnp.outer(t, along), matmul(root, root.T) - jnp.outer(along, along)
        y = matmul(X, self.theta) + self.noise * axis[-1] * t
        return Nodes(X, y, weights, jnp.ones_like(t)[:, None], others[None])

    def _bayes_arguments(self, loss: Loss) -> tuple[Any, ...]:
        return ()

    def _bayes_risk(self, loss: Any, *arguments: Any) -> Array:
        def shifted(offset: Array) -> Array:  # Not zero for an asymmetric loss.
            return self._risk(self.theta, offset, loss)

        return shifted(best_constant(shifted, self.noise, self.noise))

    def _target_bound(self) -> Array:
        return jnp.asarray(jnp.inf, self._dtype)
