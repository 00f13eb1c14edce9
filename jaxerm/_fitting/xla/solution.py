"""The exact solution near a fit, and how it moves with the problem, by its KKT system."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxerm._core.control import only_if, select, vary_together
from jaxerm._core.tolerances import DERIVATIVE_ERROR
from jaxerm._fitting.implicit import Known, divide, root
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Status
from jaxerm._fitting.task import Data
from jaxerm._fitting.xla.conclusion import certify
from jaxerm._fitting.xla.derivative_plan import DerivativePlan
from jaxerm._fitting.xla.stages import Proposal, as_fit, checked
from jaxerm._problem import kkt
from jaxerm._problem.active_set import ActiveSet, Point
from jaxerm._problem.problem import Problem
from jaxerm._runtime.chunks import map_marked, with_chunked_vmap
from jaxerm._runtime.machine import Machine
from jaxerm._runtime.precision import packed, unpacked
from jaxerm.solvers import Newton
from jaxerm.solvers._base import Incumbent, Stop
from jaxerm.solvers._newton import descend
from jaxerm.solvers._refinement import Refined

_MOST_CHANGES = 200


class Solution(NamedTuple):
    """A fit's problem stated again, with its exact solution if it has one."""

    problem: Problem
    exists: Array
    exact: Refined

    @classmethod
    def near(cls, plan: DerivativePlan, data: Data, fit: Fit) -> Self:
        problem, x, exists = restated(plan, data, fit)
        is_near = fit.converged if plan.completes and data.loss.smooth else None
        return cls(problem, exists, exact_solution(plan, problem, x, exists, is_near))

    @classmethod
    def at(cls, plan: DerivativePlan, problem: Problem, x: Array, exists: Array) -> Self:
        return cls(problem, exists, exact_solution(plan, problem, x, exists))

    def divide(self, plan: DerivativePlan, rhs: Point) -> Point:
        """Solve the linearised KKT system, differentiably in everything."""
        return divide(XlaPlan(plan), self.problem, self.exact.active, self.exact.point, rhs)


def restated(plan: DerivativePlan, data: Data, fit: Fit) -> tuple[Problem, Array, Array]:
    """Return a fit's problem, its point, and whether a minimiser exists."""
    problem, exists = shared_problem(plan, data), has_minimizer(fit)
    fixed = lax.stop_gradient(problem)
    x = fixed.point(*lax.stop_gradient((fit.theta, fit.intercept)))
    return problem, jnp.where(exists & jnp.isfinite(fit.objective), x, fixed.origin), exists


def has_minimizer(fit: Fit) -> Array:
    return (fit.status != Status.NO_MINIMIZER.value) & (fit.status != Status.INVALID_INPUT.value)


def shared_problem(plan: DerivativePlan, data: Data) -> Problem:
    """State the problem, on valid values, so that a `vmap` over weights still shares one design."""
    data = data.with_invalid_replaced()
    weights = lax.stop_gradient(data.normalized_weights())
    if weights.ndim:
        weights = _mean_if_shared(lax.stop_gradient(data.X), weights)
    return data.problem(data.design(weights, plan.form), plan.linear_solver)


@jax.custom_batching.custom_vmap
def _mean_if_shared(X: Array, weights: Array) -> Array:
    """Return the weights, or their mean over a `vmap` that shares X, which then stays shared."""
    return weights


@_mean_if_shared.def_vmap
def _average(size: int, batched: list[bool], X: Array, weights: Array) -> tuple[Array, bool]:
    if any(jax.tree.leaves(batched[0])) or not batched[1]:
        return weights, batched[1]
    return _mean_if_shared(X, weights.mean(0)), False


def exact_solution(
    plan: DerivativePlan, problem: Problem, x: Array, exists: Array, is_near: Array | None = None
) -> Refined:
    """Refine x, whichever solver found it, until it solves the KKT system of its active set.

    The resulting `point` is differentiable in the problem. An x that `is_near` needs no descent.
    """

    def solve(arguments: tuple[Problem, Array, Array, Any]) -> Refined:
        problem, x, exists, is_near = arguments
        steps = jnp.where(exists, jnp.int32(Newton.default_steps), 0)
        stop = Stop(jnp.full_like(problem.baseline, problem.eps**plan.accuracy), steps)
        duals = problem.loss.phi_prime(problem.loss_inputs(x))
        duals = jnp.broadcast_to(duals, problem.design.scores_shape)
        near = Proposal(Incumbent.at(x)._replace(duals=duals), jnp.bool_(False))
        if plan.descent is not None:
            descent = functools.partial(_descend, plan, problem, stop)
            near = descent(near) if is_near is None else only_if(~is_near, descent, near)
        start, is_separable = near
        changes = jnp.where(exists & ~is_separable, _MOST_CHANGES, 0)
        return plan.refine(problem, start, stop, changes)._replace(is_separable=is_separable)

    arguments = vary_together(lax.stop_gradient((problem, x, exists, is_near)))
    exact = with_chunked_vmap(solve, plan.chunk)(arguments)
    return exact._replace(point=root(XlaPlan(plan), problem, exact.active, exact.point))


def _descend(plan: DerivativePlan, problem: Problem, stop: Stop, start: Proposal) -> Proposal:
    assert plan.descent is not None
    if plan.reduced_solver is not None:
        problem = problem.in_row_space(plan.reduced_solver)
    space = problem.design.variables
    # The refinement that follows is the crossover of Newton's method.
    solve = descend if plan.descent == Newton() else plan.descent.solve
    best = solve(problem, Incumbent.at(problem.feasible(space.to_reduced(start.best.x))), stop)
    best, is_separable = checked(plan.checks, problem, best, stop)
    return Proposal(best._replace(x=space.from_reduced(best.x)), jnp.bool_(is_separable))


class XlaPlan(NamedTuple):
    """What `differentiable` needs of an engine."""

    plan: DerivativePlan

    @property
    def machine(self) -> Machine:
        return self.plan.form.machine

    @property
    def completes(self) -> bool:
        return self.plan.completes

    @property
    def batch_chunk(self) -> int:
        return self.plan.batch_chunk

    def search(self, data: Data, fit: Fit, tol: Array) -> tuple[Fit, Any, Known]:
        """Return the fit at the exact solution, that solution, and what is known of it."""
        return self.plan.call(functools.partial(self._search, fit.theta.dtype), data, fit, tol)

    def moving(self, data: Data, exact: Any) -> tuple[Array, Array, Array]:
        """Return θ, the intercept and the objective, as functions of the data."""

        def moving(data: Data, exact: Any) -> tuple[Array, Array, Array]:
            problem, (active, point) = shared_problem(self.plan, data), unpacked(exact)
            point = root(self, problem, active, point)
            theta, intercept = problem.coefficients(problem.canonical(point.x))
            return data.without_held(theta), intercept, kkt.lagrangian(problem, active, point)

        return self.plan.call(moving, data, exact)

    def residual(self, problem: Problem, active: ActiveSet, point: Point) -> Point:
        return kkt.residual(problem, active, point)

    def solve_kkt(self, problem: Problem, active: ActiveSet, point: Point, right: Point) -> Point:
        def solve(arguments: Any) -> Point:
            if self.plan.solves_once:
                return kkt.solve_once(*arguments)
            return kkt.solve_kkt(*arguments)[0]

        def many(arguments: Any, marks: Any) -> Point:
            """Factorise once if only the right side varies."""
            chunk = self.plan.chunk if any(jax.tree.leaves(marks[:-1])) else self.plan.right_sides
            return map_marked(solve, arguments, marks, chunk)

        return with_chunked_vmap(solve, self.plan.chunk, many)((problem, active, point, right))

    def _search(self, dtype: Any, data: Data, fit: Fit, tol: Array) -> tuple[Fit, Any, Known]:
        problem, exists, exact = Solution.near(self.plan, data, fit)
        best = exact.best._replace(steps=fit.steps + exact.best.steps)
        end = certify(problem.accurate(), best.x, best.duals, tol, dtype, self.plan.checks)
        stop = Stop(tol, fit.steps + Newton.default_steps)
        refined = as_fit(
            data, problem, Proposal(best, exact.is_separable), end, jnp.bool_(True), stop
        )
        solved = exists & has_minimizer(refined) & (fit.converged | end.solved)
        duals_known = exact.identified | end.solved | problem.loss.smooth
        known = Known(
            solved & exact.settled & (exact.error <= DERIVATIVE_ERROR), solved & duals_known
        )
        # A lost point may be infinite, and then even a cotangent of zero would come out as NaN.
        pair = exact.active, select(solved, exact.point, jax.tree.map(jnp.zeros_like, exact.point))
        return refined, packed(pair) if self.plan.widened else pair, known
