"""Factorisations that are safe under `vmap` on a CPU.

Up to 0.11.0, jaxlib hands a large batch of matrices to its thread pool, and waits for it on one of
the pool's own threads. When as many calls wait as there are threads, as happens with several CPU
devices, none ever returns. So there, batches are cut into pieces too small to be handed over.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import epsilon, matmul
from jaxerm._core.control import any_member, loop
from jaxerm._core.namespace import numpy_version
from jaxerm._runtime.chunks import map_marked, with_chunked_vmap
from jaxerm._runtime.machine import CPU, Machine, machine_of

_KEPT_WORK = 199_999
"""The most operations, by its own count, that jaxlib does on the calling thread."""
_DAMPING_GROWTH = 16


def _guarded(
    function: Callable[..., Any], machine: Machine | None, work: float = math.inf
) -> Callable[..., Any]:
    """Guard a function of a matrix and any right sides. By default, take one matrix at a time."""
    if not CPU.lapack_deadlock:
        return function
    chunk = max(int(_KEPT_WORK / max(work, 1)), 1)

    def one(arguments: tuple[Array, ...]) -> Any:
        return function(*arguments)

    def many(arguments: tuple[Array, ...], marks: tuple[bool, ...]) -> Any:
        if not marks[0]:  # Many right sides of one matrix make a single call.
            return jax.vmap(function, [0 if mark else None for mark in marks])(*arguments)
        return map_marked(one, arguments, marks, chunk)

    def in_pieces(*arguments: Array) -> Any:
        return with_chunked_vmap(one, chunk, many)(arguments)

    if (machine or machine_of()).platform == "cpu":
        return in_pieces
    # Under `jit`, arrays on the CPU of a host with a GPU look like the GPU's.
    return functools.partial(lax.platform_dependent, cpu=in_pieces, default=function)


def _or_nan(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make one of NumPy's factorisations fail as JAX's do: with NaN, and no exception."""

    def attempt(matrix: np.ndarray) -> Any:
        try:
            return function(matrix)
        except np.linalg.LinAlgError:
            return jax.tree.map(
                lambda a: a * np.nan, function(np.eye(len(matrix), dtype=matrix.dtype))
            )

    return attempt


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _eigh(matrix: Array, machine: Machine | None = None) -> tuple[Array, Array]:
    decompose = functools.partial(lax.linalg.eigh, symmetrize_input=False)
    vectors, values = _guarded(decompose, machine)(matrix)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(machine: Machine | None, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    values, vectors = _eigh(*primals, machine)
    rotated = matmul(vectors.T, matmul(tangents[0], vectors))
    identity = jnp.eye(len(values), dtype=values.dtype)
    mixing = (1 / (identity + values - values[:, None]) - identity) * rotated
    return (values, vectors), (jnp.diagonal(rotated), matmul(vectors, mixing))


@numpy_version(_or_nan(np.linalg.eigh))
def eigh(matrix: Array, machine: Machine | None = None) -> tuple[Array, Array]:
    """Return the rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    return _eigh(matrix, machine)


@numpy_version(_or_nan(lambda matrix: np.linalg.inv(np.linalg.cholesky(matrix))))
def inverse_cholesky(matrix: Array) -> Array:
    """Return the inverse of a positive definite matrix's lower Cholesky factor."""
    return _inverse_cholesky(matrix)


@jax.custom_jvp
def _inverse_cholesky(matrix: Array) -> Array:
    def invert(matrix: Array) -> Array:
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        lower = lax.linalg.cholesky(matrix)
        return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)

    return _guarded(invert, None)(matrix)


@_inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse_cholesky(*primals)
    change = matmul(inverse, matmul(tangents[0], inverse.T))
    return inverse, -matmul(jnp.tril(change) - jnp.diag(jnp.diagonal(change)) / 2, inverse)


@numpy_version(np.linalg.qr)
def qr(matrix: Array, machine: Machine | None = None) -> tuple[Array, Array]:
    """Return the thin QR factors. They cannot be differentiated."""
    return _guarded(jnp.linalg.qr, machine)(matrix)


class _Attempt(NamedTuple):
    damping: Array
    upper: Array
    failed: Array


# Inlined in a very large function, jaxlib 0.10's LAPACK call loses its attributes.
@functools.partial(jax.jit, static_argnums=3)
def damped_cholesky(matrix: Array, scales: Array, ridge: Array, machine: Machine) -> Array:
    """Factorise diag(scales) matrix diag(scales) + diag(ridge), damping it until that succeeds.

    That matrix must be semidefinite, with unit diagonal. The factor is the upper one: LAPACK's
    lower one as it lies in memory, which spares two copies. It cannot be differentiated.
    """
    size = len(matrix)
    cholesky = _guarded(
        lambda a: lax.linalg.cholesky(a.T, symmetrize_input=False).T, machine, size**3 / 3
    )

    def attempt(last: _Attempt) -> _Attempt:
        damping = jnp.where(last.failed, _DAMPING_GROWTH * last.damping, last.damping)
        upper = cholesky(matrix * scales * scales[:, None] + jnp.diag(ridge + damping))
        return _Attempt(damping, upper, jnp.isnan(upper[-1, -1]) & (_DAMPING_GROWTH * damping < 1))

    least = jnp.asarray(math.sqrt(size) * epsilon(matrix) / _DAMPING_GROWTH, matrix.dtype)
    first = _Attempt(least, matrix, jnp.bool_(True))
    return loop(lambda last: any_member(last.failed), attempt, first).upper


def cholesky_solve(upper: Array, rhs: Array, machine: Machine) -> Array:
    """Solve for one right side, given the factor from `damped_cholesky`."""

    def solve(upper: Array, rhs: Array) -> Array:
        divide = functools.partial(lax.linalg.triangular_solve, upper.T, left_side=True, lower=True)
        return divide(divide(rhs), transpose_a=True)

    return _guarded(solve, machine, upper.size)(upper, rhs)
