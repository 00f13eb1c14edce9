"""Factorisations that are safe under `vmap` on a CPU. None of them can be differentiated.

jaxlib 0.10 hands a large batch of matrices to its thread pool, and waits for it on one of the
pool's own threads. When as many calls wait as there are threads, as happens with several CPU
devices, none ever returns. So batches are cut into pieces too small to be handed over.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxerm._batching import chunked, map_marked
from jaxerm._numerics import any_member, epsilon, loop

_KEPT_WORK = 199_999
"""The most operations, by its own count, that jaxlib does on the calling thread."""


def serial(function: Callable[..., Any], work: float = math.inf) -> Callable[..., Any]:
    """Guard a function of a matrix and any right sides. By default, take one matrix at a time."""
    if jax.default_backend() != "cpu":
        return function
    work = min(work, _KEPT_WORK)

    def one(arguments: tuple[Array, ...]) -> Any:
        return function(*arguments)

    def many(arguments: tuple[Array, ...], marks: tuple[bool, ...]) -> Any:
        if not marks[0]:  # Many right sides of one matrix make a single call.
            return jax.vmap(function, [0 if mark else None for mark in marks])(*arguments)
        return map_marked(one, arguments, marks, member_bytes=work, memory=_KEPT_WORK)

    return lambda *arguments: chunked(one, work, _KEPT_WORK, many)(arguments)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Return the rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    return serial(jnp.linalg.eigh)(matrix)


def qr(matrix: Array) -> tuple[Array, Array]:
    """Return the thin QR factors."""
    return serial(jnp.linalg.qr)(matrix)


class _Attempt(NamedTuple):
    damping: Array
    upper: Array


# Inlined in a very large function, the LAPACK call loses its attributes on the way into XLA.
@jax.jit
def damped_cholesky(matrix: Array, scales: Array, ridge: Array) -> Array:
    """Factorise diag(scales) matrix diag(scales) + diag(ridge), damping it until that succeeds.

    That matrix must be semidefinite, with unit diagonal. The factor is the upper one: LAPACK's
    lower one as it lies in memory, which spares two copies.
    """
    size = len(matrix)
    cholesky = serial(lambda a: lax.linalg.cholesky(a.T, symmetrize_input=False).T, size**3 / 3)

    def attempt(damping: Array) -> _Attempt:
        damped = matrix * scales * scales[:, None] + jnp.diag(ridge + damping)
        return _Attempt(damping, cholesky(damped))

    def failed(last: _Attempt) -> Array:
        return jnp.isnan(last.upper[-1, -1]) & (16 * last.damping < 1)

    def retry(last: _Attempt) -> _Attempt:
        return attempt(jnp.where(failed(last), 16 * last.damping, last.damping))

    least = jnp.asarray(math.sqrt(size) * epsilon(matrix), matrix.dtype)
    return loop(lambda last: any_member(failed(last)), retry, attempt(least)).upper


def cholesky_solve(upper: Array, rhs: Array) -> Array:
    """Solve for one right side, given the factor from `damped_cholesky`."""
    return serial(lambda a, b: cho_solve((a, False), b), upper.size)(upper, rhs)
