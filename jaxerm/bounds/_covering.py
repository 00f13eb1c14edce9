"""Covering numbers and chaining."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import norm, safe_sqrt
from jaxerm._core.checks import as_count
from jaxerm._core.module import Requirement
from jaxerm._runtime.machine import refuse_oversized
from jaxerm.bounds._hypotheses import MATRIX, POSITIVE, Range, hypotheses

_QUADRATURE_NODES = 96


@hypotheses(radius=POSITIVE)
def log_covering_ball(*, D: Array, radius: Array, d: Array) -> Array:
    """Bound the log of the number of balls of `radius` that cover one of radius D in dimension d.

    Comparing volumes gives d log(1 + 2D/radius), for any norm, with centres inside the ball.

    >>> print(jnp.exp(je.bounds.log_covering_ball(D=1, radius=1, d=2)).round())
    9.0
    """
    return d * jnp.log1p(2 * D / radius)


@hypotheses(radius=POSITIVE)
def log_covering_cube(*, half_side: Array, radius: Array, d: Array) -> Array:
    """Return d log ⌈half_side/radius⌉: so many cubes of half-side `radius` cover a larger cube.

    Bach (2020), section 4.4, with the rounding restored.

    >>> print(jnp.exp(je.bounds.log_covering_cube(half_side=1, radius=0.75, d=3)).round())
    8.0
    """
    return d * jnp.log(jnp.maximum(jnp.ceil(half_side / radius), 1))


@hypotheses(
    lambda alpha, c, **_: [Requirement("alpha", alpha, alpha < c / 2, "below c/2")],
    static=("log_covering", "proper"),
    alpha=POSITIVE,
    c=POSITIVE,
)
def dudley(
    log_covering: Callable[[Array], Array],
    *,
    c: Array,
    alpha: Array,
    n: Array,
    proper: bool = False,
) -> Array:
    """Bound Rad(A) by 4 alpha + (12/√n) ∫ √log_covering(r) dr, from alpha to c/2.

    Dudley's entropy integral. Distances are root mean squares over the n points, c bounds the
    size of every a in A, and 0 < alpha < c/2. If the covers are `proper`, with centres in A, 4√2
    replaces 12. The integral is by quadrature, so `log_covering`, a function of one radius, should
    be smooth; `chaining` has no such error.

    >>> print(je.bounds.dudley(lambda r: 5 * jnp.log1p(2 / r), c=1, alpha=0.01, n=10_000))
    0.2424...
    """
    nodes, weights = (a.astype(c.dtype) for a in np.polynomial.legendre.leggauss(_QUADRATURE_NODES))
    span = jnp.log(c / (2 * alpha))
    radii = alpha[..., None] * jnp.exp(span[..., None] * (nodes + 1) / 2)
    entropy = jnp.vectorize(log_covering)(radii).astype(c.dtype)
    integral = span / 2 * jnp.sum(weights * radii * safe_sqrt(entropy), -1)
    return 4 * alpha + (4 * 2**0.5 if proper else 12) * integral / jnp.sqrt(n)


def _chain_requirements(radii: Array, log_covering: Array, **_: Array) -> list[Requirement]:
    if radii.shape[-1] != log_covering.shape[-1]:
        raise ValueError(
            f"radii and log_covering must have one entry for each cover, but have shapes "
            f"{radii.shape} and {log_covering.shape}."
        )
    rise = (radii[..., 1:] - radii[..., :-1]).max(-1, initial=0)
    first = log_covering[..., 0]
    return [
        Requirement("the largest rise in radii", rise, rise <= 0, "0, since they must fall"),
        Requirement("log_covering[0]", first, first == 0, "0, for a cover by one ball"),
    ]


@hypotheses(_chain_requirements, radii=Range(axes=1), log_covering=Range(axes=1))
def chaining(*, radii: Array, log_covering: Array, n: Array) -> Array:
    """Bound Rad(A) by radii[-1] + Σ_j radii[j - 1] √(2 log_covering[j]/n).

    Dudley's argument as a finite sum: Massart's lemma at each scale. Cover j has at most
    exp(log_covering[j]) centres in A and radius radii[j], in root mean square over the n points.
    The radii fall, and the first cover is a single ball, with any centre.

    >>> float(je.bounds.chaining(radii=[1.0, 0.25], log_covering=[0.0, 2.0], n=64))
    0.5
    """
    links = radii[..., :-1] * safe_sqrt(2 * log_covering[..., 1:])
    return radii[..., -1] + links.sum(-1) / jnp.sqrt(n)


def _size_requirements(size: int | None, **_: Array) -> list[Requirement]:
    if size is not None:
        as_count("size", size)
    return []


@hypotheses(_size_requirements, static=("size",), vectors=MATRIX)
def covering_radii(vectors: Array, *, size: int | None = None) -> Array:
    """Cover the columns of an (n, M) array greedily: entry k is the radius with k + 1 centres.

    Each new centre is the column farthest from the others (Gonzalez's traversal), which is within
    a factor 2 of the best radius. Distances are root mean squares, as `chaining` needs. It stops
    at `size` centres, by default M.

    >>> je.bounds.covering_radii(jnp.array([[0.0, 1.0, 4.0]])).tolist()
    [4.0, 1.0, 0.0]
    """
    if size is not None:
        refuse_oversized(f"{size:,} radii", size * vectors.itemsize, "Use a smaller size.")

    def traverse(points: Array) -> Array:
        @jax.checkpoint
        def add_center(nearest: Array, _: None) -> tuple[Array, Array]:
            distance = norm(points - points[:, nearest.argmax(), None], axis=0)
            nearest = jnp.minimum(nearest, distance / len(points) ** 0.5)
            return nearest, nearest.max()

        far = jnp.full_like(points[0], jnp.inf)
        return lax.scan(add_center, far, length=size or len(far))[1]

    return jnp.vectorize(traverse, signature="(n,m)->(k)")(vectors)
