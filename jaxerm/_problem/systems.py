"""Linear systems in Xᵀ diag(rows) X + diag(diagonal), by the method that suits the shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._linalg import cholesky_solve, damped_cholesky
from jaxerm._numerics import divide, epsilon, loop, matmul, norm
from jaxerm._problem.design import Design

Solve = Callable[[Array], Array]


FACTOR_LIMIT = 4096
"""The largest matrix that is factorised. Larger systems are solved by products alone."""


def method(n: int, size: int) -> str:
    """Choose among factorising size×size, factorising n×n, and factorising nothing."""
    if size <= min(FACTOR_LIMIT, max(2 * n, 512)):
        return "columns"
    return "rows" if n <= FACTOR_LIMIT else "products"


def factor(
    design: Design, rows: Array, diagonal: Array, free: Any = True, gram: Any = None
) -> Solve:
    """Return a solver for the system restricted to the `free` coordinates; the rest get 0.

    The matrix is scaled to a unit diagonal, so the scale of a column is immaterial, and damped at
    the level of rounding, so it may be singular. `gram` is `design.gram(rows)`, if that is known.
    """
    n, size = design.shape
    rows = jnp.maximum(rows, 0)  # A curvature from autodiff may round to just below zero.
    how = method(n, size)
    if how == "columns":
        gram = design.gram(rows) if gram is None else gram
        norms = design.unit * jnp.sqrt(jnp.diagonal(gram))
    else:
        norms = design.column_norms(rows)
    inverse = jnp.where(free, divide(1, jnp.hypot(norms, jnp.sqrt(diagonal))), 0)
    ridge = jnp.where(inverse == 0, 1, jnp.square(jnp.sqrt(diagonal) * inverse))
    if how == "columns":
        upper = damped_cholesky(gram, design.unit * inverse, ridge)
        return lambda rhs: inverse * cholesky_solve(upper, inverse * rhs)

    root = jnp.broadcast_to(jnp.sqrt(rows), n)

    def forward(x: Array) -> Array:
        return root * design.scores(inverse * x)

    def backward(values: Array) -> Array:
        return inverse * design.adjoint(root * values)

    def product(x: Array) -> Array:
        return backward(forward(x)) + (ridge + 4 * epsilon(x)) * x

    if how == "products":
        accuracy = epsilon(ridge) ** 0.4
        return lambda rhs: inverse * conjugate_gradients(product, inverse * rhs, accuracy, 500)

    # Woodbury's identity divides by the ridge, so it is floored and serves as a preconditioner.
    floored = jnp.maximum(ridge, epsilon(ridge) ** 0.6)
    kernel = design.kernel(root, inverse * lax.rsqrt(floored))
    balance = lax.rsqrt(jnp.diagonal(kernel) + 1)
    upper = damped_cholesky(kernel, balance, balance * balance)

    def woodbury(r: Array) -> Array:
        weights = balance * cholesky_solve(upper, balance * forward(r / floored))
        return (r - backward(weights)) / floored

    accuracy = 16 * epsilon(ridge)
    return lambda rhs: inverse * conjugate_gradients(product, inverse * rhs, accuracy, 50, woodbury)


def bordered(solve: Solve, border: Array, corner: Array) -> Callable[..., tuple[Array, Array]]:
    """Extend a solver for M to [[M, borderᵀ], [border, -corner]], with at most two new rows."""
    if border.shape[0] == 0:
        return lambda top, bottom: (solve(top), bottom)
    solved = jax.vmap(solve)(border)
    schur = matmul(solved, border.T) + corner
    schur += jnp.diag(4 * epsilon(schur) * jnp.diagonal(schur) + (jnp.diagonal(schur) == 0))

    def solve_both(top: Array, bottom: Array) -> tuple[Array, Array]:
        x = solve(top)
        rhs = matmul(border, x) - bottom
        extra = rhs / schur[0] if rhs.size == 1 else jnp.linalg.solve(schur, rhs)
        return x - matmul(extra, solved), extra

    return solve_both


class _Search(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    energy: Array
    steps: Array


def conjugate_gradients(
    product: Solve, rhs: Array, accuracy: float, most: int, precondition: Solve = lambda r: r
) -> Array:
    """Solve a semidefinite system. Unlike JAX's `cg`, stop safely when rounding breaks it down."""
    size = norm(rhs)

    def going(search: _Search) -> Array:
        return (norm(search.residual) > accuracy) & (search.energy > 0) & (search.steps < most)

    def step(search: _Search) -> _Search:
        preconditioned = precondition(search.residual)
        energy = jnp.sum(search.residual * preconditioned)
        direction = preconditioned + energy / search.energy * search.direction
        image = product(direction)
        length = divide(jnp.sum(search.residual * direction), jnp.sum(direction * image))
        x, residual = search.x + length * direction, search.residual - length * image
        return _Search(x, residual, direction, energy, search.steps + 1)

    zero = jnp.zeros_like(rhs)
    start = _Search(zero, divide(rhs, size), zero, jnp.ones_like(size), jnp.int32(0))
    return size * loop(going, step, start).x
