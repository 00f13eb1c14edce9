"""A quadratic model that a whole batch shares, and its minimiser under each regularizer."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.arithmetic import divide, epsilon, matmul, norm
from jaxerm._core.control import loop, when_any
from jaxerm._designs import Design
from jaxerm._problem.null_space import RANK_UNITS
from jaxerm._problem.problem import Problem
from jaxerm._runtime.linalg import eigh
from jaxerm.regularizers import Regularizer

_BLOCK = 8
"""Iterations of the splitting between its tests, which cost about as much as one."""
_LEAST_CAP = 16
"""Blocks that a model may take however few the rows."""
_LEAST_EIGENVALUE = 1e-2
"""Smaller ones count as this in the geometric mean that sets the splitting's weights."""
_RELAXATION = 1.7
_LEAP_RIDGE = 1e-2
_SOLVED = 1e-8
"""The squared change in a block, relative to the step, at which the splitting ends."""
_SPHERE_UNITS = 1e3
"""A point this many ε outside a ball is near enough for one more Newton step to land on it."""


class _Splitting(NamedTuple):
    probe: Array
    reached: Array
    """Where the last block of iterations ended, before any leap."""
    change: Array
    going: Array
    blocks: Array


class Metric(NamedTuple):
    """A weighted Gram matrix of the features, with the intercept eliminated. Outputs share it.

    An isotropic regularizer uses its eigenvalues and eigenvectors. Any other uses a diagonal
    matrix of splitting weights, and the inverse of the Gram matrix plus that diagonal.
    """

    gram: Array
    diagonal: Array
    matrix: Array
    centre: Array
    mass: Array

    @classmethod
    def build(cls, design: Design, rows: Array, regularizer: Regularizer) -> Self:
        copies, design = math.prod(design.outputs), design.for_one_output()
        gram = design.gram(rows) * design.column_max * design.column_max[:, None]
        centre, mass = jnp.zeros_like(gram[0]), jnp.ones_like(gram[0, 0])
        if design.intercept:
            centre, mass = gram[-1, :-1] / gram[-1, -1], gram[-1, -1]
            gram = gram[:-1, :-1] - mass * centre * centre[:, None]
        if regularizer.isotropic:
            values, vectors = eigh(gram, design.form.machine)
            values = jnp.maximum(values, RANK_UNITS * epsilon(gram) * values[-1])
            return cls(gram, values, vectors, centre, mass)
        sizes = regularizer._pooled(jnp.tile(jnp.diagonal(gram), copies))[: len(gram)]
        sizes = jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
        values, vectors = eigh(gram / sizes / sizes[:, None], design.form.machine)
        typical = 2 * jnp.exp(jnp.mean(jnp.log(jnp.maximum(values, _LEAST_EIGENVALUE))))
        vectors /= sizes[:, None]
        inverse = matmul(vectors / (values + typical), vectors.T)
        return cls(gram, typical * sizes * sizes, inverse, centre, mass)

    def times(self, problem: Problem, step: Array) -> Array:
        """Multiply by the whole Gram matrix, the intercept's row and column included."""
        theta, level = _parts(problem, step)
        image = matmul(theta, self.gram)
        if not problem.design.intercept:
            return image.ravel()
        level = self.mass * (level + jnp.sum(self.centre * theta, -1, keepdims=True))
        return jnp.append(image + level * self.centre, level)

    def squared_length(self, problem: Problem, step: Array) -> Array:
        return jnp.sum(step * self.times(problem, step))

    def minimise_model(
        self, problem: Problem, x: Array, gradient: Array, multiple: Array, wanted: Array
    ) -> Array:
        """Minimise the regularizer plus the model at x whose Hessian is `multiple` times this."""
        regularizer = problem.regularizer
        (theta, level), (slope, level_slope) = _parts(problem, x), _parts(problem, gradient)
        if problem.design.intercept:
            slope -= self.centre * level_slope
        if regularizer.isotropic:
            new = self._in_eigenbasis(regularizer, theta, slope, multiple)
            new = regularizer.retract(new.ravel()).reshape(theta.shape)
        else:
            # Only an exact model repays as much work as a pass over X.
            blocks = 2 * problem.n // (_BLOCK * len(self.gram)) if problem.loss.quadratic else 0
            blocks = min(max(blocks, _LEAST_CAP), 4 * _LEAST_CAP)
            new = when_any(
                wanted,
                lambda at: self._by_splitting(regularizer, at, slope, multiple, wanted, blocks),
                theta,
            )
        if not problem.design.intercept:
            return new.ravel()
        moved = jnp.sum(self.centre * (new - theta), -1, keepdims=True)
        return jnp.append(new, level - (level_slope / (multiple * self.mass) + moved))

    def solve(self, problem: Problem, gradient: Array, multiple: Array, ridge: Array) -> Array:
        """Invert `multiple` times this, plus an isotropic ridge. Outputs may differ in multiple."""

        def inverse(slope: Array) -> Array:
            rotated = divide(matmul(slope, self.matrix), multiple * self.diagonal + ridge)
            return matmul(rotated, self.matrix.T)

        return _with_intercept(inverse, problem, gradient, self.centre, multiple * self.mass)

    def _in_eigenbasis(
        self, regularizer: Regularizer, theta: Array, slope: Array, multiple: Array
    ) -> Array:
        """Minimise exactly. A ball acts as the ridge that puts the answer on its sphere."""
        _, l2, limits = regularizer.terms()
        here, slope = matmul(jnp.stack([theta, slope]), self.matrix)
        eigenvalues = multiple * self.diagonal
        ridge = jnp.zeros_like(multiple) if l2 is None else l2
        for _, radius in limits:
            rhs = eigenvalues * here - slope
            ridge = _ridge_for_radius(rhs.ravel(), jnp.resize(eigenvalues, rhs.size), radius)
        return theta - matmul(divide(slope + ridge * here, eigenvalues + ridge), self.matrix.T)

    def _by_splitting(
        self,
        penalty: Regularizer,
        theta: Array,
        slope: Array,
        multiple: Array,
        wanted: Array,
        most: int,
    ) -> Array:
        """Minimise by Douglas-Rachford splitting, at one d×d product an iteration, free of n.

        It iterates on the step rather than on θ, whose rounding would swallow the last digits.
        `most` limits the blocks of iterations.
        """
        shape, theta, slope = theta.shape, theta.ravel(), slope.ravel()
        diagonal = jnp.broadcast_to(self.diagonal, shape).ravel()
        rate = 1 / (multiple * diagonal)
        shrunk = functools.partial(penalty._prox_step, theta, step=rate)

        def reflect(_: Array, probe: Array) -> Array:
            step = shrunk(probe)
            target = (diagonal * (2 * step - probe) - slope / multiple).reshape(shape)
            return probe + _RELAXATION * (matmul(target, self.matrix).ravel() - step)

        def size(v: Array, w: Array) -> Array:
            return jnp.sum(diagonal * v * w)

        def block(last: _Splitting) -> _Splitting:
            reached = lax.fori_loop(0, _BLOCK, reflect, last.probe)
            change, step = reached - last.probe, shrunk(reached)
            squared_change = size(change, change)
            # A secant through the last two blocks leaps over the slowest mode (Anderson, 1965).
            turn = last.change - change
            leap = divide(size(turn, change), size(turn, turn) + _LEAP_RIDGE * squared_change) * (
                last.blocks > 0
            )
            small = _SOLVED * size(step, step) + epsilon(theta) ** 2 * size(theta, theta)
            going = (squared_change > small) & (last.blocks + 1 < most)
            probe = reached + leap * (reached - last.reached)
            return _Splitting(probe, reached, change, going, last.blocks + 1)

        probe = -rate * slope
        start = _Splitting(probe, probe, probe, wanted, jnp.int32(0))
        reached = loop(lambda last: last.going, block, start).reached
        return penalty._prox_after(theta, reached, rate).reshape(shape)


class DiagonalMetric(NamedTuple):
    """The diagonal of a `Metric`, for designs that have too many columns for the whole of it."""

    diagonal: Array
    centre: Array

    @classmethod
    def build(cls, design: Design, weights: Array, regularizer: Regularizer) -> Self:
        design = design.for_one_output()
        squares = jnp.square(design.column_norms(weights))
        if not design.intercept:
            return cls(squares, jnp.zeros_like(squares))
        centre = design.rmatvec(jnp.broadcast_to(weights, design.shape[0]))[:-1]
        return cls(jnp.maximum(squares[:-1] - centre * centre, 0), centre)

    def solve(self, problem: Problem, gradient: Array, multiple: Array, ridge: Array) -> Array:
        """Do as `Metric.solve`."""

        def inverse(slope: Array) -> Array:
            return divide(slope, multiple * self.diagonal + ridge)

        return _with_intercept(inverse, problem, gradient, self.centre, multiple)


def _with_intercept(
    inverse: Callable[[Array], Array], problem: Problem, gradient: Array, centre: Array, mass: Array
) -> Array:
    """Extend the inverse of a metric of the centred features by any intercept."""
    slope, level_slope = _parts(problem, gradient)
    if not problem.design.intercept:
        return inverse(slope).ravel()
    step = inverse(slope - centre * level_slope)
    return jnp.append(step, divide(level_slope, mass) - jnp.sum(centre * step, -1, keepdims=True))


def _parts(problem: Problem, x: Array) -> tuple[Array, Array]:
    """Return θ and any intercept, each along a last axis, after that of the outputs."""
    outputs = problem.design.outputs
    return problem.theta(x).reshape(*outputs, -1), x[problem.d :].reshape(
        *outputs, int(problem.design.intercept)
    )


def _ridge_for_radius(rhs: Array, eigenvalues: Array, radius: Array) -> Array:
    """Solve ‖rhs/(eigenvalues + ridge)‖ = radius by Newton's method, as Reinsch (1971) does."""
    radius = jnp.where(radius > 0, radius, 1)

    def newton(state: tuple[Array, Array]) -> tuple[Array, Array]:
        ridge = state[0]
        point = rhs / (eigenvalues + ridge)
        length = norm(point)
        rise = (length / radius - 1) / jnp.sum(jnp.square(point / length) / (eigenvalues + ridge))
        far = (length > radius * (1 + _SPHERE_UNITS * epsilon(rhs))) & (ridge + rise > ridge)
        return ridge + jnp.fmax(rise, 0), far

    lowest = jnp.maximum(jnp.max(jnp.abs(rhs) / radius - eigenvalues), 0)
    return loop(lambda state: state[1], newton, (lowest, jnp.bool_(True)))[0]
