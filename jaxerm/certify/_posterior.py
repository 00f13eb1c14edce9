"""The normal posterior whose centre and covariance minimise the PAC-Bayes bound."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import divide, matmul, safe_sqrt
from jaxerm._core.arrays import check_dense_size
from jaxerm._core.checks import as_count
from jaxerm._core.control import select
from jaxerm._designs.matrices import take_rows
from jaxerm._runtime.linalg import eigh
from jaxerm.certify._certificate import Certificate, Evidence, certify_each
from jaxerm.certify._pac_bayes import Centre, isotropic_terms, kl_terms, read_start, variance_cost

_MOST_FEATURES = 4096
_LEARNING_RATE = 0.1


class Posterior(Certificate):
    """A `Certificate` with the classifier that it is about.

    Attributes:
        centre: The classifier, which is the mean of the normal posterior.
        covariance: The covariance of the coefficients, and then of the intercept if there is one.
    """

    centre: Centre
    covariance: Array


def pac_bayes_posterior(
    theta: Any, X: Any, y: Any, *, delta: Any = 0.05, steps: int = 2000
) -> Posterior:
    """Train a normal posterior on the bound of `pac_bayes`, and certify its centre.

    The posterior has a free centre, and a free variance along each eigenvector of the rows' second
    moment. The prior is Normal(0, I). The bound holds for all posteriors at once, so it is valid
    wherever the descent stops. It is about the result's `centre`, and not about theta.

    Args:
        theta: A `Fit` or coefficients to start from. The centre has an intercept if this has one.
        X: The rows, with at most 4,096 features. A sparse matrix is made dense.
        y: Their labels.
        delta: The probability of failure.
        steps: How many steps of Adam to take.

    >>> X, y = je.distributions.ShiftedSphere([0.8, 0.0], 0.2).sample(jax.random.key(0), 2000)
    >>> trained = je.certify.pac_bayes_posterior([1.0, 3.0], X, y)
    >>> bool(trained.value < 0.015), bool((trained.centre.predict(X) == y).all())
    (True, True)
    """
    (assumptions, evidence, *_), as_centre = read_start(theta, X, y, delta)
    n, d = evidence.X.shape
    if d > _MOST_FEATURES:
        raise ValueError(
            f"pac_bayes_posterior takes at most {_MOST_FEATURES:,} features, but X has {d:,}. "
            "Use pac_bayes_centre, whose posterior has one variance."
        )
    check_dense_size("X", (n, d + 1), evidence.X.dtype.itemsize)
    centre, spectrum = _train(lax.stop_gradient(evidence), as_count("steps", steps))
    trained = evidence._replace(theta=centre)
    certificate = certify_each(_pac_bayes_posterior_bound, assumptions, trained, spectrum)
    classifier = as_centre(centre)
    kept = slice(d + (not classifier.through_origin))
    covariance = matmul(spectrum.axes * spectrum.variances[None], spectrum.axes.T)[kept, kept]
    return Posterior(**vars(certificate), centre=classifier, covariance=covariance)


class _Spectrum(NamedTuple):
    """A covariance, by its eigenvectors as columns and its eigenvalues."""

    axes: Array
    variances: Array


def _signed_rows(evidence: Evidence) -> Array:
    """Return y times each row, with its constant feature."""
    n = len(evidence.y)
    rows = take_rows(evidence.X, jnp.arange(n, dtype=jnp.int32))
    rows = jnp.column_stack([rows, jnp.full(n, evidence.constant)])
    return jnp.where(evidence.y[:, None] == 1, rows, -rows)


def _terms(rows: Array, centre: Array, variances: Array, delta: Array) -> dict[str, Array]:
    """Return the bound's terms, in coordinates in which the covariance is diagonal."""
    margins = divide(matmul(rows, centre), safe_sqrt(matmul(rows * rows, variances)))
    return kl_terms(margins, jnp.sum(centre * centre + variance_cost(variances)) / 2, delta)


def _pac_bayes_posterior_bound(evidence: Evidence, spectrum: _Spectrum) -> tuple[Array, dict, dict]:
    rows, centre = (matmul(a, spectrum.axes) for a in (_signed_rows(evidence), evidence.theta))
    terms = _terms(rows, centre, spectrum.variances, evidence.delta)
    return 2 * terms["gibbs_bound"], terms, {"this_prior": evidence.delta}


class _Descent(NamedTuple):
    point: tuple[Array, Array]
    """The centre in units of each axis's spread, and the logarithms of those spreads."""
    optimizer: Any
    least: Array
    best: tuple[Array, Array]


@jax.jit
def _train(evidence: Evidence, steps: int) -> tuple[Array, _Spectrum]:
    import optax  # Slow to import, and no other certificate needs it.

    rows = _signed_rows(evidence)
    axes = eigh(matmul(rows.T, rows))[1]
    rows = matmul(rows, axes)
    adam = optax.adam(lambda step: _LEARNING_RATE * (1 - step / steps).astype(rows.dtype))

    def bound(point: tuple[Array, Array]) -> Array:
        spreads = jnp.exp(point[1])
        return _terms(rows, spreads * point[0], spreads * spreads, evidence.delta)["gibbs_bound"]

    def advance(_: Array, last: _Descent) -> _Descent:
        value, gradient = jax.value_and_grad(bound)(last.point)
        change, optimizer = adam.update(gradient, last.optimizer)
        least, best = select(value < last.least, (value, last.point), (last.least, last.best))
        return _Descent(optax.apply_updates(last.point, change), optimizer, least, best)

    def descend(start: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        first = _Descent(start, adam.init(start), bound(start), start)
        return lax.fori_loop(0, steps, advance, first)[2:]

    # From the posterior of `pac_bayes` it cannot do worse. From a vague one it often does better.
    unit, around = matmul(evidence.normalized().theta, axes), isotropic_terms(evidence)
    lengths, spreads = (jnp.append(around[name], 1)[:, None] for name in ("mu", "sigma"))
    is_used = 1 - jnp.square(axes[-1]) * (evidence.constant == 0)  # The intercept may not be.
    starts = lengths * unit[None], jnp.log(spreads) * is_used[None]
    values, points = jax.vmap(descend)(starts)
    sharpness, logs = (part[jnp.nanargmin(values)] for part in points)
    centre = matmul(axes, jnp.exp(logs) * sharpness).at[-1].multiply(evidence.constant)
    return jnp.where(evidence.valid, centre, jnp.nan), _Spectrum(axes, jnp.exp(2 * logs))
