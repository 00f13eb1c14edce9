"""Solvers for the linear system of a Newton step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import divide, epsilon, matmul, norm
from jaxerm._core.control import loop
from jaxerm._designs import Design
from jaxerm._problem.nystrom import nystrom
from jaxerm._runtime.linalg import cholesky_solve, damped_cholesky
from jaxerm.regularizers._model import Coupling

Solve = Callable[[Array], Array]


class System(NamedTuple):
    """The matrix Aᵀ diag(rows) A + diag(diagonal) - coupling, where A is the design.

    Attributes:
        rows: The weighted curvature of each row, which is not negative.
        free: Marks the coordinates to solve for. The others get 0.
        gram: `design.gram(rows)`, if that is known already.
        coupling: The part of a group penalty's Hessian that is not diagonal.
    """

    design: Design
    rows: Array
    diagonal: Array
    free: Any = True
    gram: Array | None = None
    coupling: Coupling | None = None


@dataclasses.dataclass(frozen=True)
class LinearSolver:
    """A way to solve a `System`.

    The matrix is scaled to a unit diagonal, so the scale of a column is immaterial, and damped at
    the level of rounding, so it may be singular.
    """

    forms_gram: ClassVar[bool] = False
    """Whether a matrix with a row and a column for each unknown is affordable."""
    exact: ClassVar[bool] = True
    """False if it may stop short, which only iterative refinement shows."""

    def factor(self, system: System) -> Solve:
        """Return the function that multiplies a right side by the inverse of the matrix."""
        raise NotImplementedError

    def entries(self, n: int, size: int, rows_per_block: int) -> int:
        """Estimate how many numbers a factorisation holds at once."""
        raise NotImplementedError


class Cholesky(LinearSolver):
    """A Cholesky factor of the Hessian."""

    forms_gram: ClassVar[bool] = True

    def factor(self, system: System) -> Solve:
        design, rows, diagonal, free, gram, coupling = system
        gram, machine = design.gram(rows) if gram is None else gram, design.form.machine
        norms = design.column_max * jnp.sqrt(jnp.diagonal(gram))
        inverse, ridge = _equilibrate(norms, diagonal, free)
        if coupling is not None:
            gram -= coupling.scaled(1 / design.column_max).matrix()
        upper = damped_cholesky(gram, design.column_max * inverse, ridge, machine)
        return lambda rhs: inverse * cholesky_solve(upper, inverse * rhs, machine)

    def entries(self, n: int, size: int, rows_per_block: int) -> int:
        return rows_per_block * size + 4 * size**2


@dataclasses.dataclass(frozen=True)
class ConjugateGradients(LinearSolver):
    """Conjugate gradients by products with X alone, preconditioned by a sketch of low rank."""

    rank: int = 32

    exact: ClassVar[bool] = False
    most_steps: ClassVar[int] = 500

    def factor(self, system: System) -> Solve:
        scaled, machine = _Scaled.of(system), system.design.form.machine
        inverse = nystrom(scaled.matvec, scaled.rmatvec, system.diagonal, self.rank, machine)
        return scaled.solver(epsilon(system.diagonal) ** 0.4, self.most_steps, inverse)

    def entries(self, n: int, size: int, rows_per_block: int) -> int:
        return rows_per_block * size + 3 * self.rank * (n + size)


class Woodbury(LinearSolver):
    """Conjugate gradients, preconditioned by Woodbury's identity on an n × n factor."""

    most_steps: ClassVar[int] = 50

    def factor(self, system: System) -> Solve:
        design, scaled, machine = system.design, _Scaled.of(system), system.design.form.machine
        # The identity divides by the ridge, so that is floored, and the result only approximate.
        floored = jnp.maximum(scaled.ridge, epsilon(scaled.ridge) ** 0.6)
        kernel = design.kernel(scaled.root, scaled.inverse * lax.rsqrt(floored))
        scales = lax.rsqrt(jnp.diagonal(kernel) + 1)
        upper = damped_cholesky(kernel, scales, scales * scales, machine)

        def precondition(residual: Array) -> Array:
            rhs = scales * scaled.matvec(residual / floored).ravel()
            solved = (scales * cholesky_solve(upper, rhs, machine)).reshape(design.scores_shape)
            return (residual - scaled.rmatvec(solved)) / floored

        return scaled.solver(16 * epsilon(scaled.ridge), self.most_steps, precondition)

    def entries(self, n: int, size: int, rows_per_block: int) -> int:
        return n * size + 4 * n**2


@dataclasses.dataclass(frozen=True)
class BlockJacobi(LinearSolver):
    """Conjugate gradients, preconditioned output by output with multiples of one Gram matrix."""

    outputs: int

    exact: ClassVar[bool] = False
    most_steps: ClassVar[int] = 200

    def factor(self, system: System) -> Solve:
        design, scaled, machine = system.design, _Scaled.of(system), system.design.form.machine
        shared = design.for_one_output().gram(jnp.square(scaled.root).mean(0))
        # These scales give each block the diagonal that the system has.
        scales = design.split(scaled.inverse * design.column_norms(system.rows))
        scales = divide(scales, jnp.sqrt(jnp.diagonal(shared)))
        uppers = jax.vmap(lambda *own: damped_cholesky(shared, *own, machine))(
            scales, design.split(scaled.ridge)
        )

        def precondition(residual: Array) -> Array:
            solve = functools.partial(cholesky_solve, machine=machine)
            return design.join(jax.vmap(solve)(uppers, design.split(residual)))

        return scaled.solver(epsilon(scaled.ridge) ** 0.5, self.most_steps, precondition)

    def entries(self, n: int, size: int, rows_per_block: int) -> int:
        return (rows_per_block + 3 * size // self.outputs) * size


def _equilibrate(norms: Array, diagonal: Array, free: Any) -> tuple[Array, Array]:
    """Return the factors that give the system a unit diagonal, and the scaled `diagonal`."""
    inverse = jnp.where(free, divide(1, jnp.hypot(norms, jnp.sqrt(diagonal))), 0)
    return inverse, jnp.where(inverse == 0, 1, jnp.square(jnp.sqrt(diagonal) * inverse))


class _Scaled(NamedTuple):
    """The system BᵀB + diag(ridge) - coupling, for B = diag(root) A diag(inverse)."""

    design: Design
    root: Array
    inverse: Array
    ridge: Array
    coupling: Coupling | None

    @classmethod
    def of(cls, system: System) -> "_Scaled":
        design, rows, diagonal, free, _, coupling = system
        root = jnp.broadcast_to(jnp.sqrt(rows), design.scores_shape)
        inverse, ridge = _equilibrate(design.column_norms(rows), diagonal, free)
        return cls(design, root, inverse, ridge, coupling and coupling.scaled(inverse))

    def matvec(self, x: Array) -> Array:
        return self.root * self.design.matvec(self.inverse * x)

    def rmatvec(self, values: Array) -> Array:
        return self.inverse * self.design.rmatvec(self.root * values)

    def solver(self, accuracy: float, most: int, precondition: Solve) -> Solve:
        def product(x: Array) -> Array:
            image = self.rmatvec(self.matvec(x)) + (self.ridge + 4 * epsilon(x)) * x
            return image if self.coupling is None else image - self.coupling.times(x)

        def solve(rhs: Array) -> Array:
            scaled = conjugate_gradients(product, self.inverse * rhs, accuracy, most, precondition)
            return self.inverse * scaled

        return solve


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
    squared_residual: Array
    steps: Array


def conjugate_gradients(
    product: Solve, rhs: Array, accuracy: float, most: int, precondition: Solve = lambda r: r
) -> Array:
    """Solve a semidefinite system. Unlike JAX's `cg`, stop safely when rounding breaks it down."""
    size = norm(rhs)

    def going(search: _Search) -> Array:
        return (
            (norm(search.residual) > accuracy)
            & (search.squared_residual > 0)
            & (search.steps < most)
        )

    def step(search: _Search) -> _Search:
        preconditioned = precondition(search.residual)
        squared_residual = jnp.sum(search.residual * preconditioned)
        direction = preconditioned + squared_residual / search.squared_residual * search.direction
        image = product(direction)
        length = divide(jnp.sum(search.residual * direction), jnp.sum(direction * image))
        x, residual = search.x + length * direction, search.residual - length * image
        return _Search(x, residual, direction, squared_residual, search.steps + 1)

    zero = jnp.zeros_like(rhs)
    start = _Search(zero, divide(rhs, size), zero, jnp.ones_like(size), jnp.int32(0))
    return size * loop(going, step, start).x
