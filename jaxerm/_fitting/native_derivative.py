"""The native engine's part of the derivative rule: the exact solution, and its KKT system.

All is in the user's variables and in float64. The kernels find the active set and solve the linear
systems, so JAX compiles only the Lagrangian's derivatives.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxerm._core.arithmetic import matmul
from jaxerm._core.checks import require
from jaxerm._core.control import select
from jaxerm._core.nan_derivative import total, with_derivative
from jaxerm._designs import SparseMatrix
from jaxerm._fitting import native
from jaxerm._fitting.evaluation import mean_loss
from jaxerm._fitting.implicit import Known, root
from jaxerm._fitting.result import Fit
from jaxerm._fitting.task import Data
from jaxerm._fitting.xla.solution import has_minimizer
from jaxerm._problem.active_set import of_line
from jaxerm._runtime.machine import Machine
from jaxerm._runtime.precision import cast_floats, packed, unpacked, with_float64


class _Point(NamedTuple):
    coefficients: Array
    """θ and then the intercept, for each output."""
    multipliers: Array
    """That of the ball, and then those of any rows on kinks."""


class _Active(NamedTuple):
    """`held` and `pieces` are as in src/interface.h."""

    held: Array
    pieces: Array
    signs: Array
    binds: Array
    is_known: Array


class NativePlan(NamedTuple):
    """What `differentiable` needs of an engine."""

    machine: Machine
    memory: int
    batch_chunk: int
    completes: bool = False

    def search(self, data: Data, fit: Fit, tol: Array) -> tuple[Fit, Any, Known]:
        """Return the fit at the exact solution, that solution, and what is known of it."""
        refined, exact, known = with_float64(self._search, data, fit, tol)
        # With kinks, the objective's derivative needs the duals of the closer solution.
        solved = has_minimizer(fit) & (refined.converged | known | fit.converged & data.loss.smooth)
        return refined, exact, Known(solved & known, solved)

    def moving(self, data: Data, exact: Any) -> tuple[Array, Array, Array]:
        """Return θ, the intercept and the objective, as functions of the data."""

        def widened(data: Data, exact: Any) -> Any:
            wide, (active, point) = cast_floats(data, np.float64), unpacked(exact)
            wide = wide.with_invalid_replaced()
            point = select(active.is_known, root(self, wide, active, point), point)
            coefficients = _restricted(wide, active, point.coefficients)
            objective = _lagrangian(wide, active, point) + _first_order_only(
                active.is_known, total(wide)
            )
            found = *native.theta_and_intercept(data, coefficients), objective
            return cast_floats(found, data.X.dtype)

        return with_float64(widened, data, exact)

    def residual(self, data: Data, active: _Active, point: _Point) -> _Point:
        return _residual(data, active, point)

    # Inside `shard_map`, a linear solve mistypes the constants that it hoists. `jit` keeps them in.
    @functools.partial(jax.jit, static_argnums=0)
    def solve_kkt(self, data: Data, active: _Active, point: _Point, right: _Point) -> _Point:
        inputs = {
            "start": point.coefficients,
            "given_multipliers": point.multipliers,
            "given_pieces": active.pieces,
            "right_sides": right.coefficients,
            "right_constraints": right.multipliers,
        }
        types = {"solutions": point.coefficients, "solved_constraints": point.multipliers[None]}
        found = native.call(
            data, self, (), inputs, {k: (a.shape, a.dtype) for k, a in types.items()}
        )
        return _Point(native.by_output(found["solutions"]), found["solved_constraints"][0, 0])

    def _search(self, data: Data, fit: Fit, tol: Array) -> Any:
        types = native.fit_types(data, data.X.dtype)
        shape, kinked = types["coefficients"][0], 0 if data.loss.smooth else data.X.shape[0]
        types |= {"exact": (shape, "f8"), "held": (shape, "f4"), "is_known": ((1, 1), "f4")}
        types |= {"multipliers": ((1, 1 + kinked), "f8"), "pieces": ((1, kinked), "f4")}
        inputs = {
            "tol": tol,
            "is_valid": jnp.float32(has_minimizer(fit) & require(data.requirements())),
            "start": native.coefficient_rows(data, fit.theta, fit.intercept),
        }
        found = native.call(data, self, (), inputs, types)
        point = _Point(native.by_output(found["exact"]), found["multipliers"][0, 0])
        # A lost point may be infinite, and then even a cotangent of zero would come out as NaN.
        is_sound = jnp.isfinite(found["summary"][..., 0]).all()
        point = select(is_sound, point, jax.tree.map(jnp.zeros_like, point))
        signs, binds = jnp.sign(point.coefficients).astype("f4"), point.multipliers[0] > 0
        held, known = native.by_output(found["held"]), found["is_known"].all()
        active = _Active(held, found["pieces"].ravel(), signs, binds, known)
        return native.as_fit(data, found), packed((active, point)), known


@jax.custom_jvp
def _first_order_only(known: Array, source: Array) -> Array:
    """Return 0, with a second derivative of NaN unless `known`, since that depends on θ's first."""
    return jnp.zeros_like(source)


@_first_order_only.defjvp
def _first_order_only_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    zero = _first_order_only(*primals)
    return zero, with_derivative(zero, zero, *primals) * tangents[1]


def _restricted(data: Data, active: _Active, coefficients: Array) -> Array:
    """Put the entries that are held where they belong, differentiably in the bounds."""
    at = jnp.zeros_like(coefficients)
    for side, bound in zip((1, 3), data.bounds or (), strict=False):
        bound = jnp.append(jnp.broadcast_to(bound, data.X.shape[1]), 0)
        at = jnp.where(active.held == side, bound, at)
    return jnp.where(active.held > 0, at, coefficients)


def _lagrangian(data: Data, active: _Active, point: _Point) -> Array:
    """Evaluate a smooth function that is stationary at the solution, and equals the optimum there.

    Unknowns that the active set does not use get a square of their own, which keeps them in place.
    """
    coefficients, loss = _restricted(data, active, point.coefficients), data.loss
    theta, (ball, rows) = coefficients[:, :-1], jnp.split(point.multipliers, [1])
    is_sparse = isinstance(data.X, SparseMatrix)
    scores = (data.X @ theta.T).T if is_sparse else matmul(theta, jnp.asarray(data.X).T)
    scores += coefficients[:, -1:]
    scores += 0 if data.offset is None else data.offset
    weights = jnp.broadcast_to(data.normalized_weights(), data.X.shape[:1])
    if lines := loss.lines():
        (sign, shift), line = loss.chart(data.y), active.pieces // 2
        u = sign * scores[0] - shift
        slope, offset = (of_line(line, part, u) for part in zip(*lines, strict=True))
        off_kink = jnp.where(active.pieces % 2 == 1, u - of_line(line, loss.corners(), u), rows / 2)
        value = jnp.sum(weights * (slope * u + offset) + rows * off_kink)
    else:
        vector = data.outputs is not None
        value = mean_loss(loss, data.y, scores.T if vector else scores[0], weights, vector)

    excess, regularizer = ball / 2, data.replace(bounds=None).whole_regularizer()
    if (radius := getattr(regularizer, "radius", None)) is None:
        value += regularizer.penalty(theta.ravel())
    else:
        ((p, _),), radius = regularizer.terms().limits, jnp.where(active.binds, radius, 0)
        size = jnp.sum(theta * (active.signs[:, :-1] if p == 1 else theta))
        excess = jnp.where(active.binds, (size - radius**p) / p, excess)
    unused = point.coefficients - lax.stop_gradient(point.coefficients)
    return value + jnp.sum(ball * excess) + jnp.sum(jnp.where(active.held > 0, unused, 0) ** 2) / 2


_residual = jax.jit(jax.grad(_lagrangian, argnums=2))
