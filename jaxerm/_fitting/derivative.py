"""Implicit differentiation of the solution, through the KKT system on its active set."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxerm._batching import chunked, map_marked, split_marked
from jaxerm._fitting.result import Fit, Status
from jaxerm._fitting.task import Data, typical_shares
from jaxerm._numerics import norm, select, vary_together
from jaxerm._problem.design import LONG_SUM
from jaxerm._problem.face import Face, Point, lagrangian, residual, solve_kkt
from jaxerm._problem.problem import Problem
from jaxerm.solvers._barrier import has_kinks
from jaxerm.solvers._base import Progress, Stop
from jaxerm.solvers._newton import Newton, descend
from jaxerm.solvers._polish import Polished, polish

Outputs = tuple[Array, Array, Array]

_MOST_CHANGES = 200


def differentiable(data: Data, fit: Fit) -> Fit:
    """Make a solver's answer depend on the data, and blank the members that were invalid."""
    found = _solution(data, (fit.theta, fit.intercept, fit.objective), fit.status)
    return _blanked(fit, found)


def differentiable_batch(data: Data, marks: Data, fits: Fit) -> Fit:
    """Apply `differentiable` to the members that the marked leaves hold, within the budget."""
    options: dict[str, Any] = {"memory": data.memory, "spread": True, "least": 64}
    options["member_bytes"] = min(8 * data.product_bytes(), data.memory)

    # The chunks are traced and compiled only if a derivative is taken.
    @jax.custom_jvp
    def solutions(data: Data, found: Outputs, status: Array) -> Outputs:
        return found

    def solutions_jvp(primals: tuple[Data, Outputs, Array], tangents: Any) -> tuple[Any, Any]:
        def mapped(data: Data) -> Outputs:
            members = data, lax.stop_gradient(primals[1]), primals[2]
            flags = marks, (True,) * 3, True
            return map_marked(lambda member: _solution(*member), members, flags, **options)

        return _jvp(mapped, primals[0], tangents[0])

    solutions.defjvp(solutions_jvp, symbolic_zeros=True)
    found = solutions(data, (fits.theta, fits.intercept, fits.objective), fits.status)
    return jax.vmap(_blanked)(fits, found)


def _blanked(fit: Fit, found: Outputs) -> Fit:
    valid = fit.status != Status.INVALID_INPUT.value
    numbers = zip(("theta", "intercept", "objective", "gap"), (*found, fit.gap), strict=True)
    return fit.replace(
        **{name: jnp.where(valid, a, jnp.full_like(a, jnp.nan)) for name, a in numbers}
    )


def _jvp(function: Callable[[Any], Any], primal: Any, tangent: Any) -> tuple[Any, Any]:
    """Differentiate in the perturbed leaves only: zeros cost products, and meet infinities."""
    moving = jax.tree.map(lambda leaf: not isinstance(leaf, SymbolicZero), tangent)
    leaves, merge = split_marked(primal, moving)
    return jax.jvp(
        lambda leaves: function(merge(leaves)), (leaves,), (split_marked(tangent, moving)[0],)
    )


@jax.custom_jvp
def _solution(data: Data, found: Outputs, status: Array) -> Outputs:
    return found


def _solution_jvp(primals: tuple[Data, Outputs, Array], tangents: Any) -> tuple[Outputs, Outputs]:
    data, found, status = primals[0], lax.stop_gradient(primals[1]), primals[2]
    exists = _exists(status)

    def at_exact_solution(data: Data) -> tuple[Outputs, tuple[Array, Array]]:
        problem, _, start, exact = refine(data, *found[:2], status)
        point = exact.point
        outputs = (*problem.coefficients(point.x), lagrangian(problem, exact.face, point))
        moved = lax.stop_gradient(point.x) - start
        near = norm(problem.scale * moved) <= 0.05 * norm(problem.scale * start)
        trusted = exact.settled & near & (status == Status.CONVERGED.value)
        return outputs, (trusted, exact.identified)

    (exact, (trusted, identified)), (tangent, _) = _jvp(at_exact_solution, data, tangents[0])
    if not data.loss.smooth:  # With other rows on the kinks, θ's derivative is another altogether.
        known = jnp.where(identified | ~exists, 1, jnp.full_like(found[2], jnp.nan))
        tangent = known * tangent[0], known * tangent[1], tangent[2]
    # A converged solution gives way to its refinement, so that what is computed from it, and
    # multiplies the derivative in the chain rule, is as accurate as the derivative.
    value = select(trusted, lax.stop_gradient(exact), found)
    value = jax.tree.map(
        lambda v, e: v + jnp.where(exists, e - lax.stop_gradient(e), 0), value, exact
    )
    return value, jax.tree.map(lambda t: jnp.where(exists, t, 0), tangent)


_solution.defjvp(_solution_jvp, symbolic_zeros=True)


def shared_problem(data: Data) -> Problem:
    """State the problem so that a `vmap` over weights still shares one design."""
    shares = lax.stop_gradient(data.shares())
    if shares.ndim:
        shares = typical_shares(lax.stop_gradient(data.X), shares)
    # Reverse mode makes products of its own, which drift over many rows unless X is transposed.
    return data.problem(data.design(shares, narrow=False, briefly=len(data.y) <= LONG_SUM))


def _exists(status: Array) -> Array:
    return status < Status.NO_MINIMIZER.value


class Refined(NamedTuple):
    problem: Problem
    exists: Array
    start: Array
    exact: Polished


def refine(data: Data, theta: Array, intercept: Array, status: Array) -> Refined:
    """State a fit's problem again, and find its exact solution if it has one."""
    problem, exists = shared_problem(data.harmless()), _exists(status)
    fixed = lax.stop_gradient(problem)
    x = jnp.where(exists, fixed.point(*lax.stop_gradient((theta, intercept))), fixed.origin)
    return Refined(problem, exists, x, exact_solution(data, problem, x, exists))


def exact_solution(data: Data, problem: Problem, x: Array, exists: Array) -> Polished:
    """Refine x, whichever solver found it, until it solves the KKT system of its active set.

    The resulting `point` is differentiable in the problem.
    """
    narrows = data.narrows

    def solve(arguments: tuple[Problem, Array, Array]) -> Polished:
        problem, x, exists = arguments
        easy = problem.loss.smooth and not has_kinks(problem.regularizer)
        tol = jnp.full_like(problem.baseline, problem.eps ** (0.7 if easy else 0.85))
        stop = Stop(tol, jnp.where(exists, jnp.int32(Newton.default_steps), 0))
        small = problem.on(problem.design.narrowed()) if narrows else problem
        start = Progress.at(small.feasible(small.design.narrow(x)))
        progress, slopes = descend(small, start, stop)
        progress = progress._replace(x=small.design.widen(progress.x))
        return polish(problem, progress, slopes, stop, jnp.where(exists, _MOST_CHANGES, 0))

    arguments = vary_together(lax.stop_gradient((problem, x, exists)))
    exact = chunked(solve, data.newton_bytes(), data.memory)(arguments)
    return exact._replace(point=_root(_solver(data), problem, exact.face, exact.point))


def divide_by_kkt(data: Data, problem: Problem, face: Face, point: Point, rhs: Point) -> Point:
    """Solve the linearised KKT system, differentiably in everything."""
    return _divide(_solver(data), problem, face, point, rhs)


def _solver(data: Data) -> Callable[[Any], Point]:
    """Return the KKT solve, which under `vmap` factorises once for many right sides."""
    memory, newton_bytes, product_bytes = data.memory, data.newton_bytes(), data.product_bytes()

    def solve(arguments: Any) -> Point:
        return solve_kkt(*arguments)[0]

    def many(arguments: Any, marks: Any) -> Point:
        if any(jax.tree.leaves(marks[:-1])):
            return map_marked(solve, arguments, marks, member_bytes=newton_bytes, memory=memory)
        return map_marked(
            solve, arguments, marks, member_bytes=product_bytes, memory=memory, least=256
        )

    return chunked(solve, newton_bytes, memory, many)


def _divide(solve: Any, problem: Problem, face: Face, point: Point, rhs: Point) -> Point:
    # One flat vector, since JAX cannot transpose a solve whose right side has a constant leaf.
    flat, unflatten = ravel_pytree(rhs)
    fixed = lax.stop_gradient((problem, face, point))

    def product(step: Array) -> Array:
        _, image = jax.jvp(lambda at: residual(problem, face, at), (point,), (unflatten(step),))
        return ravel_pytree(image)[0]

    def inverse(_: Any, flat: Array) -> Array:
        return ravel_pytree(solve((*fixed, unflatten(flat))))[0]

    return unflatten(lax.custom_linear_solve(product, flat, inverse, symmetric=True))


def _root(solve: Callable[[Any], Point], problem: Problem, face: Face, point: Point) -> Point:
    """Return `point`, as the function of the problem that keeps the KKT residual at zero."""

    @jax.custom_jvp
    def root(problem: Problem, face: Face, point: Point) -> Point:
        return point

    def root_jvp(primals: tuple[Problem, Face, Point], tangents: Any) -> tuple[Point, Point]:
        problem, face, _ = primals
        point = root(*primals)  # Itself differentiable, which gives the higher orders.
        _, drift = _jvp(lambda problem: residual(problem, face, point), problem, tangents[0])
        return point, _divide(solve, problem, face, point, jax.tree.map(jnp.negative, drift))

    root.defjvp(root_jvp, symbolic_zeros=True)
    return root(problem, face, point)
