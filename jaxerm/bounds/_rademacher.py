"""Bounds on Rademacher complexities, from above and from below."""

import math

import jax.numpy as jnp
from jax import Array

from jaxerm._core.arithmetic import divide, norm, safe_sqrt
from jaxerm._core.checks import within
from jaxerm._core.module import Requirement
from jaxerm._core.namespace import xp
from jaxerm.bounds._hypotheses import COUNT, MATRIX, POSITIVE, Range, hypotheses

_VECTOR = Range(axes=1)


@hypotheses()
def contraction(*, G: Array, rademacher: Array) -> Array:
    """Bound the complexity of the losses by G times that of the predictors.

    Bach (2020), Proposition 3 and Eq. (3); Krishnamurthy (2017), Lemma 8. Needs the loss to be
    G-Lipschitz on the predictions that the class can make. It need not be convex.

    >>> float(je.bounds.contraction(G=2, rademacher=0.25))
    0.5
    """
    return G * rademacher


@hypotheses()
def vector_contraction(*, G: Array, R: Array, D: Array, outputs: Array, n: Array) -> Array:
    """Bound the complexity of a loss of the vector Wx, over ‖W‖_F <= D, by GRD√(2 outputs/n).

    Maurer's vector contraction. Needs E‖x‖² <= R² and a loss that is G-Lipschitz in the l2 norm
    of the scores; G = √2 for softmax cross-entropy.

    >>> float(je.bounds.vector_contraction(G=1, R=1, D=1, outputs=8, n=64))
    0.5
    """
    return G * R * D * jnp.sqrt(2 * outputs / n)


@hypotheses(vectors=MATRIX, center=Range(-math.inf, ends="()", axes=1))
def massart(vectors: Array, *, center: Array | None = None) -> Array:
    """Bound the complexity of the M columns a of an (n, M) array by max ‖a - center‖ √(2 log M)/n.

    Massart's lemma: Krishnamurthy (2017), Lemma 6. It covers their convex hull too (Lemma 7). Any
    center of length n is valid; the default is the mean column.

    >>> print(je.bounds.massart(jnp.array([[1.0, -1.0], [1.0, -1.0]])))
    0.8325...
    """
    n, size = vectors.shape[-2:]
    center = vectors.mean(-1) if center is None else center
    return norm(vectors - center[..., None], axis=-2).max(-1) * (math.sqrt(2 * math.log(size)) / n)


@hypotheses()
def finite_class_rademacher(*, size: Array, width: Array, n: Array) -> Array:
    """Bound the complexity of `size` functions that span at most `width`: width √(log(size)/(2n)).

    Bach (2020), exercise of section 4.5, with the missing 1/√n; it follows from `massart`.

    >>> print(je.bounds.finite_class_rademacher(size=100, width=2, n=1000))
    0.0959...
    """
    return width * safe_sqrt(jnp.log(size) / (2 * n))


@hypotheses()
def l2_rademacher(*, R: Array, D: Array, n: Array) -> Array:
    """Bound the complexity of linear predictors with ‖θ‖₂ <= D by RD/√n.

    Bach (2020), Eq. (4). R² bounds E‖x‖² for the expected complexity, and the mean of ‖xᵢ‖² for
    the empirical one. For a kernel, ‖x‖² is k(x, x).

    >>> float(je.bounds.l2_rademacher(R=1, D=2, n=16))
    0.5
    """
    return R * D / jnp.sqrt(n)


@hypotheses()
def l1_rademacher(*, R_inf: Array, D: Array, d: Array, n: Array) -> Array:
    """Bound the complexity of linear predictors with ‖θ‖₁ <= D by R_inf D √(2 log(2d)/n).

    Bach (2020), exercise of section 4.6. R_inf² bounds E‖x‖_∞² for the expected complexity, and
    the mean square of every column for the empirical one.

    >>> print(je.bounds.l1_rademacher(R_inf=1, D=2, d=50, n=1000))
    0.1919...
    """
    return R_inf * D * jnp.sqrt(2 * jnp.log(2 * d) / n)


@hypotheses(lambda p, **_: [within("p", p, 1, ends="[]")], static=("p",), scales=_VECTOR)
def lp_rademacher(*, p: float, scales: Array, D: Array, n: Array) -> Array:
    """Bound the empirical complexity of linear predictors with ‖θ‖_p <= D, for 1 <= p <= inf.

    `scales` holds the root mean square of each column. With q the dual exponent, Khintchine's
    inequality gives D √max(1, q - 1) ‖scales‖_q/√n. For q >= 2 the l2 bound D‖scales‖₂/√n holds
    too, and for p = 1 so does `l1_rademacher`; the smallest is returned. p is a Python number.

    >>> float(je.bounds.lp_rademacher(p=jnp.inf, scales=[1.0, 3.0], D=1, n=64))
    0.5
    """
    if p == 1:
        factor, q = math.sqrt(2 * math.log(2 * scales.shape[-1])), math.inf
    else:
        q = 1 / (1 - 1 / p)
        factor = math.sqrt(max(1, q - 1))
    return D * xp.minimum(factor * norm(scales, q), norm(scales, min(q, 2))) / xp.sqrt(n)


@hypotheses()
def khintchine_lower(*, R: Array, D: Array, n: Array) -> Array:
    """Bound the empirical complexity of the l2 ball from below by RD/√(2n).

    The Khintchine-Kahane inequality. Needs the mean of ‖xᵢ‖² to be at least R². Two equal rows
    attain it.

    >>> float(je.bounds.khintchine_lower(R=1, D=1, n=2))
    0.5
    """
    return R * D / jnp.sqrt(2 * n)


def _gram_requirements(K: Array, **_: Array) -> list[Requirement]:
    if K.shape[-1] != K.shape[-2]:
        raise ValueError(f"K must be a square Gram matrix, but has shape {K.shape}.")
    least = K.diagonal(0, -2, -1).min(-1)
    return [within("the least diagonal entry of K", least, 0)]


@hypotheses(_gram_requirements, K=MATRIX)
def fourth_moment_lower(K: Array, *, D: Array) -> Array:
    """Bound the same from below, given the positive semidefinite Gram matrix K = XXᵀ.

    Hölder's inequality gives (D/n) (tr K)^(3/2) / ((tr K)² + 2 Σ_{i≠j} K_ij²)^(1/2). The larger of
    this and `khintchine_lower` is returned. Orthogonal rows attain it.

    >>> float(je.bounds.fourth_moment_lower(jnp.eye(4), D=1))
    0.5
    """
    n = K.shape[-1]
    trace = jnp.trace(K, axis1=-2, axis2=-1)
    crossed = jnp.where(jnp.eye(n, dtype=bool), 0, divide(K, trace[..., None, None]))
    excess = 2 * jnp.square(crossed).sum((-2, -1))
    return D * safe_sqrt(trace / (1 + jnp.minimum(excess, 1))) / n


@hypotheses()
def gaussian_lower(*, rademacher: Array) -> Array:
    """Bound the Gaussian complexity from below by √(2/π) rademacher, by Jensen's inequality.

    >>> print(je.bounds.gaussian_lower(rademacher=1))
    0.7978...
    """
    return math.sqrt(2 / math.pi) * rademacher


@hypotheses()
def gaussian_upper(*, rademacher: Array, n: Array) -> Array:
    """Bound the Gaussian complexity on n points by √(2 log(2n)) rademacher, by contraction.

    >>> print(je.bounds.gaussian_upper(rademacher=1, n=100))
    3.255...
    """
    return jnp.sqrt(2 * jnp.log(2 * n)) * rademacher


@hypotheses(eigenvalues=_VECTOR)
def local_rademacher(*, eigenvalues: Array, D: Array, r: Array, n: Array) -> Array:
    """Bound the complexity of {‖θ‖ <= D, mean (θ·x)² <= r} by √(2 Σ min(r, D² eigenvalues)/n).

    The eigenvalues are those of XᵀX/n, or of E xxᵀ for the expected complexity. The set lies
    between an ellipsoid and its √2 dilation, so half of this bounds the empirical one from below.

    >>> float(je.bounds.local_rademacher(eigenvalues=[4.0, 1.0], D=1, r=3, n=32))
    0.5
    """
    reach = jnp.minimum(r[..., None], jnp.square(D)[..., None] * eigenvalues)
    return safe_sqrt(2 * reach.sum(-1) / n)


@hypotheses(eigenvalues=_VECTOR, factor=POSITIVE)
def local_fixed_point(
    *, eigenvalues: Array, D: Array, n: Array, factor: Array | float = 1.0
) -> Array:
    """Solve r = factor * `local_rademacher`(r), which bounds the complexity's own fixed point.

    It is a diagnostic of the rate, between 1/n and 1/√n, and not a bound on a risk.

    >>> float(je.bounds.local_fixed_point(eigenvalues=[4.0, 1.0], D=1, n=32))
    0.125
    """
    # If the h largest eigenvalues are capped at r, then r² = c(hr + the rest): a quadratic. A
    # wrong h overstates the sum of minima, so the least root is the fixed point.
    c = (2 * jnp.square(factor) / n)[..., None]
    rising = jnp.cumulative_sum(jnp.sort(eigenvalues), axis=-1, include_initial=True)
    half = c * jnp.arange(eigenvalues.shape[-1], -1, -1, dtype=c.dtype) / 2
    return (half + safe_sqrt(half * half + c * jnp.square(D)[..., None] * rising)).min(-1)


_OPTIONAL = Range(ends="[]")


@hypotheses(static=("independent",), draws=COUNT, norm=_OPTIONAL, envelope=_OPTIONAL)
def monte_carlo_radius(
    *,
    draws: Array,
    delta: Array,
    norm: Array | float = math.inf,
    envelope: Array | float = math.inf,
    independent: bool = False,
) -> Array:
    """Bound Rad(A) minus its mean over `draws` sign vectors, with probability 1 - delta.

    Needs exact suprema, and one or both of `norm` >= sup ‖a‖₂/n and `envelope` >= ‖b‖₂/n, where
    bᵢ = sup |aᵢ|. For pairwise independent draws, the inequalities of Cantelli and Efron-Stein give
    min(envelope, √2 norm) √((1 - delta)/(delta draws)). For `independent` ones, those of McDiarmid
    and Talagrand give min(envelope, 2 norm) √(2 log(1/delta)/draws).

    >>> float(je.bounds.monte_carlo_radius(draws=64, delta=0.5, envelope=1))
    0.125
    """
    if independent:
        return jnp.minimum(envelope, 2 * norm) * jnp.sqrt(-2 * jnp.log(delta) / draws)
    return jnp.minimum(envelope, math.sqrt(2) * norm) * jnp.sqrt((1 - delta) / (delta * draws))


@hypotheses(static=("independent",), draws=COUNT)
def monte_carlo_factor(*, draws: Array, delta: Array, independent: bool = False) -> Array:
    """Bound Rad(A) divided by its mean over `draws` sign vectors, with probability 1 - delta.

    Needs exact suprema and A = -A, so that by the Khintchine-Kahane inequality their variance is
    at most Rad(A)². The bound is 1/(1 - κ), or infinite if κ >= 1. For pairwise independent draws
    κ = √((1 - delta)/(delta draws)), and for `independent` ones κ = 2√(log(1/delta)/draws).

    >>> float(je.bounds.monte_carlo_factor(draws=4, delta=0.5))
    2.0
    """
    kappa = jnp.sqrt((-4 * jnp.log(delta) if independent else (1 - delta) / delta) / draws)
    return divide(1, jnp.maximum(1 - kappa, 0), jnp.inf)
