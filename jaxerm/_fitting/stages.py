"""One member's way through the stages of its route: the start, each solver, and the status."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.checks import require
from jaxerm._core.control import only_if, select
from jaxerm._core.tolerances import ROUNDING_SHARE
from jaxerm._fitting.conclusion import conclude
from jaxerm._fitting.plan import Route
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Status
from jaxerm._fitting.task import Task
from jaxerm._problem.convergence import may_be_zero
from jaxerm._problem.problem import Problem
from jaxerm._runtime.precision import cast_floats
from jaxerm.solvers import Newton
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._separation import lacks_a_class


class Outcome(NamedTuple):
    """What a stage hands on. It is in the user's variables, so any program can take it up."""

    fit: Fit
    gap: Array
    """The gap that the solver measured, with no charge for rounding."""
    following: Any
    """The next stage that wants this member. Past the last come the fallback, then none."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_alone(route: Route, stages: range, task: Task, outcome: Outcome | None = None) -> Outcome:
    """Run stages on a member that shares nothing."""
    task = route.in_working_dtype(task)
    data = task.data
    design = data.design(data.normalized_weights(), route.form)
    return run_stages(route, stages, task, data.problem(design, route.linear_solver), outcome)


def run_stages(
    route: Route, stages: range, task: Task, problem: Problem, outcome: Outcome | None
) -> Outcome:
    """Run each of these stages if it wants the member. Without an outcome, start from the first."""

    def resumed(index: int, last: Outcome) -> Outcome:
        stage, fit = route.stages[index], last.fit
        start = first_point(task, problem)
        if not route.last_resort:
            x = problem.feasible(problem.point(fit.theta, fit.intercept))
            gap = start.gap if stage.repeats else last.gap
            objective, history = jax.tree.map(
                lambda a: a - problem.constant, (fit.objective, fit.history)
            )
            start = Incumbent(x, objective, gap, fit.steps, history)
        new = run_stage(route, index, task, problem, start, dtype=fit.theta.dtype)[0]
        return new._replace(fit=_better(new.fit, fit))

    for index in stages:
        if outcome is None:
            outcome, _ = run_stage(route, index, task, problem, first_point(task, problem))
        else:
            outcome = only_if(
                outcome.following == index, functools.partial(resumed, index), outcome
            )
    assert outcome is not None
    return outcome


def first_point(task: Task, problem: Problem, guess: Array | None = None) -> Incumbent:
    """Start from the guess, or else the user's `init` if its loss is finite, or else the origin."""
    x = problem.feasible(problem.origin if guess is None else guess)
    if task.init is not None:
        theta, intercept = task.init
        given = problem.point(theta, jnp.zeros_like(theta[0]) if intercept is None else intercept)
        if intercept is None:
            given = problem.with_theta(x, problem.theta(given))
        given = problem.feasible(given)
        u = problem.loss_inputs(given)
        size = problem.objective(given, u) + problem.mean(problem.loss.phi_prime(u) ** 2)
        x = jnp.where(jnp.isfinite(size), given, x)
    return Incumbent.at(x, task.history_length)


def run_stage(
    route: Route,
    index: int,
    task: Task,
    problem: Problem,
    start: Incumbent,
    solver: Solver | None = None,
    dtype: Any = None,
) -> tuple[Outcome, Array]:
    """Run one stage, by `solver` if that holds a batch's shared work. Also return its point x.

    The outcome is rounded to `dtype`, if that is given.
    """
    valid = jnp.isfinite(problem.scale).all()
    if route.validates:
        valid &= require(task.requirements())
    stop = task.stop._replace(max_steps=jnp.where(valid, task.stop.max_steps, 0))
    stage, dtype = route.stages[index], dtype or start.x.dtype
    solver = solver or stage.solver or task.solver
    assert solver is not None
    last, unknown = len(route.stages) - 1, jnp.full_like(start.gap, jnp.inf)
    if stage.solver is None:  # The caller's solver may hand over to one that keeps its slopes.
        start = start._replace(slopes=jnp.full(problem.design.scores_shape, jnp.nan, start.x.dtype))
    elif index < last and problem.loss.smooth:  # A cheap proof will do, as the last stage follows.
        start = start._replace(proved=unknown)
    best = solver.solve(problem, start, stop)
    if stage.solver is None:
        plain = problem.loss.phi_prime(problem.loss_inputs(best.x))
        best = best._replace(slopes=jnp.where(jnp.isnan(best.slopes), plain, best.slopes))
    for finisher in stage.finishers:
        best = _finished(finisher, problem, best, stop)
    met = stop.met(problem, best)
    end = conclude(problem, best, stop.tol, met, dtype, stage.corrector, thorough=index == last)
    # Float64 may hold an objective that the caller's dtype does not.
    numbers = task.data.without_held(end.theta), end.intercept, end.objective, end.gap
    converged = end.converged & (jnp.abs(end.objective) <= jnp.finfo(dtype).max)

    unbounded = lacks_a_class(problem)
    status = jnp.int32(Status.STALLED)
    for code, holds in [
        (Status.MAX_STEPS, best.steps >= stop.max_steps),
        (Status.CONVERGED, converged),
        (Status.NO_MINIMIZER, unbounded if best.unbounded is None else unbounded | best.unbounded),
        (Status.INVALID_INPUT, ~valid),
    ]:
        status = jnp.where(holds, code.value, status)
    theta, intercept, objective, gap = (jnp.where(valid, number, jnp.nan) for number in numbers)
    history = jax.tree.map(lambda a: a + problem.constant, best.history)
    fit = Fit(theta, intercept, objective, gap, best.steps, status, history)
    fit = fit.replace(through_origin=not problem.design.intercept, link=task.data.loss.link)

    # Steps that run out, where the library chose them and their number, have met rounding too.
    ample = (stop.max_steps >= Newton.default_steps) & (stage.solver is not None)
    unsettled = (status == Status.STALLED.value) | ((status == Status.MAX_STEPS.value) & ample)
    if problem.n > task.data.X.shape[-1] and not problem.loss._classifies:
        # An exact fit of more rows than features has no gap to vouch for its small coefficients.
        unsettled |= (
            (status == Status.CONVERGED.value) & ~end.relative & (end.objective > problem.constant)
        )
    following = jnp.int32(len(route.stages)) + ~unsettled
    for later, candidate in reversed(list(enumerate(route.stages))[index + 1 :]):
        wanted = ~met & (best.steps < stop.max_steps) & (not candidate.repeats)
        if later == last:
            wanted |= ~converged & (met | may_be_zero(problem, best.objective))
        for finisher in candidate.finishers:
            wanted |= finisher._wanted(problem, best, stop)
        following = jnp.where(wanted & valid, later, following)
    return cast_floats(Outcome(fit, best.gap, following), dtype), best.x


def _finished(finisher: Solver, problem: Problem, best: Incumbent, stop: Stop) -> Incumbent:
    best = best._replace(unbounded=jnp.bool_(False) if best.unbounded is None else best.unbounded)
    wanted = finisher._wanted(problem, best, stop)
    return only_if(wanted, lambda best: finisher.solve(problem, best, stop), best)


def _better(new: Fit, old: Fit) -> Fit:
    """Keep an earlier stage's numbers if a later one fails, and does worse."""
    highest = jnp.maximum(old.objective, old.gap)  # A larger gap says that rounding hides the rest.
    worse = ~(new.gap <= old.gap) | ~(new.objective <= (1 + ROUNDING_SHARE) * highest)
    worse &= ~new.converged & jnp.isfinite(old.objective)
    return select(worse, old.replace(status=new.status, steps=new.steps, history=new.history), new)
