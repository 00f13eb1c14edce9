"""A quadratic model that a whole batch shares, and its minimiser under each regularizer."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxerm._linalg import eigh
from jaxerm._numerics import divide, epsilon, loop, matmul, norm, when_any
from jaxerm._problem.design import Design
from jaxerm._problem.problem import Problem
from jaxerm.regularizers import Penalty, Regularizer


class Metric(NamedTuple):
    """A weighted Gram matrix of the features, with the intercept eliminated.

    An isotropic regularizer uses its eigenvalues and eigenvectors. Any other uses a diagonal
    matrix of splitting weights, and the inverse of the Gram matrix plus that diagonal.
    """

    gram: Array
    diagonal: Array
    matrix: Array
    centre: Array
    mass: Array

    @classmethod
    def build(cls, design: Design, rows: Array, isotropic: bool) -> Self:
        gram = design.gram(rows) * design.unit * design.unit[:, None]
        centre, mass = jnp.zeros_like(gram[0]), jnp.ones_like(gram[0, 0])
        if design.intercept:
            centre, mass = gram[-1, :-1] / gram[-1, -1], gram[-1, -1]
            gram = gram[:-1, :-1] - mass * centre * centre[:, None]
        if isotropic:
            values, vectors = eigh(gram)
            values = jnp.maximum(values, 16 * epsilon(gram) * values[-1])
            return cls(gram, values, vectors, centre, mass)
        sizes = jnp.sqrt(jnp.where(jnp.diagonal(gram) > 0, jnp.diagonal(gram), 1))
        values, vectors = eigh(gram / sizes / sizes[:, None])
        typical = 3 * jnp.exp(jnp.mean(jnp.log(jnp.maximum(values, 1e-2))))
        vectors /= sizes[:, None]
        inverse = matmul(vectors / (values + typical), vectors.T)
        return cls(gram, typical * sizes * sizes, inverse, centre, mass)

    def squared_length(self, problem: Problem, step: Array) -> Array:
        theta = problem.theta(step)
        length = jnp.sum(theta * matmul(theta, self.gram))
        if problem.design.intercept:
            length += self.mass * jnp.square(step[-1] + jnp.sum(self.centre * theta))
        return length

    def minimise_model(
        self, problem: Problem, x: Array, gradient: Array, multiple: Array, wanted: Array
    ) -> Array:
        """Minimise the regularizer plus the model at x whose Hessian is `multiple` times this."""
        regularizer, theta, slope = problem.regularizer, problem.theta(x), problem.theta(gradient)
        if problem.design.intercept:
            slope -= self.centre * gradient[-1]
        if regularizer.isotropic:
            new = regularizer.retract(self._in_eigenbasis(regularizer, theta, slope, multiple))
        else:
            assert isinstance(regularizer, Penalty)

            def improve(_: Array, point: Array) -> Array:
                moved = slope + multiple * matmul(point - theta, self.gram)
                return self._by_splitting(regularizer, point, moved, multiple, wanted)

            # An exact model is worth a restart, which recovers the digits that rounding took.
            passes = 2 if problem.loss.quadratic else 1
            new = when_any(wanted, lambda start: lax.fori_loop(0, passes, improve, start), theta)
        if not problem.design.intercept:
            return new
        shift = gradient[-1] / (multiple * self.mass) + jnp.sum(self.centre * (new - theta))
        return jnp.append(new, x[-1] - shift)

    def _in_eigenbasis(
        self, regularizer: Regularizer, theta: Array, slope: Array, multiple: Array
    ) -> Array:
        """Minimise exactly. A ball acts as the ridge that puts the answer on its sphere."""
        _, l2, limits = regularizer.terms()
        here, slope = matmul(jnp.stack([theta, slope]), self.matrix)
        bend = multiple * self.diagonal
        ridge = jnp.zeros_like(multiple) if l2 is None else l2
        for _, radius in limits:
            ridge = _ridge_for_radius(bend * here - slope, bend, radius)
        return theta - matmul(self.matrix, divide(slope + ridge * here, bend + ridge))

    def _by_splitting(
        self, penalty: Penalty, theta: Array, slope: Array, multiple: Array, wanted: Array
    ) -> Array:
        """Minimise by Douglas-Rachford splitting, at one d×d product an iteration, free of n.

        It iterates on the step rather than on θ, whose rounding would swallow the last digits.
        """
        l1, l2 = penalty.strengths()
        rate = 1 / (multiple * self.diagonal)

        def shrunk(probe: Array) -> Array:
            step = (probe - rate * (l1 * jnp.sign(theta + probe) + l2 * theta)) / (1 + rate * l2)
            return jnp.where(jnp.abs(theta + probe) > rate * l1, step, -theta)

        def reflect(_: Array, probe: Array) -> Array:
            step = shrunk(probe)
            target = self.diagonal * (2 * step - probe) - slope / multiple
            return probe + 1.7 * (matmul(target, self.matrix) - step)

        def block(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            probe = lax.fori_loop(0, 8, reflect, state[0])
            change, step = probe - state[0], shrunk(probe)
            excess = jnp.sum(self.diagonal * (change * change - 1e-8 * step * step))
            return probe, (excess > 0) & (state[2] < 16), state[2] + 1

        start = -rate * slope, wanted, jnp.int32(1)
        return theta + shrunk(loop(lambda state: state[1], block, start)[0])


def _ridge_for_radius(pull: Array, bend: Array, radius: Array) -> Array:
    """Solve ‖pull/(bend + ridge)‖ = radius by Newton's method on its reciprocal (Reinsch, 1971)."""
    radius = jnp.where(radius > 0, radius, 1)

    def newton(state: tuple[Array, Array]) -> tuple[Array, Array]:
        ridge = state[0]
        point = pull / (bend + ridge)
        length = norm(point)
        rise = (length / radius - 1) / jnp.sum(jnp.square(point / length) / (bend + ridge))
        far = (length > radius * (1 + 1e3 * epsilon(pull))) & (ridge + rise > ridge)
        return ridge + jnp.fmax(rise, 0), far

    lowest = jnp.maximum(jnp.max(jnp.abs(pull) / radius - bend), 0)
    return loop(lambda state: state[1], newton, (lowest, jnp.bool_(True)))[0]
