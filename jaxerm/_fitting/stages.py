"""One member's way through the stages of its route: the start, each solver, and the status."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.checks import require
from jaxerm._core.control import only_if
from jaxerm._designs import prepare
from jaxerm._fitting.plan import Route
from jaxerm._fitting.result import Fit, Status
from jaxerm._fitting.task import Task
from jaxerm._problem.certificate import cost_of_noise, score_noise
from jaxerm._problem.problem import Problem
from jaxerm.solvers._base import Incumbent, Solver, Stop
from jaxerm.solvers._separation import lacks_a_class


class Outcome(NamedTuple):
    """What a stage hands on. It is in the user's variables, so any program can take it up."""

    fit: Fit
    gap: Array
    """The gap before the charge for noise in the scores, which each stage adds anew."""
    following: Array
    """The next stage that wants this member, or the number of stages if none does."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_alone(route: Route, stages: range, task: Task, outcome: Outcome | None = None) -> Outcome:
    """Run stages on a member that shares nothing."""
    data = task.data
    design = prepare(data.X, data.normalized_weights(), data.intercept, route.form)
    return run_stages(route, stages, task, data.problem(design, route.linear_solver), outcome)


def run_stages(
    route: Route, stages: range, task: Task, problem: Problem, outcome: Outcome | None
) -> Outcome:
    """Run each of these stages if it wants the member. Without an outcome, start from the first."""

    def resumed(index: int, last: Outcome) -> Outcome:
        fit = last.fit
        x = problem.feasible(problem.point(fit.theta, fit.intercept))
        start = Incumbent(x, fit.objective, last.gap, fit.steps, fit.history)
        return run_stage(route, index, task, problem, start)[0]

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
) -> tuple[Outcome, Array]:
    """Run one stage, by `solver` if that holds a batch's shared work. Also return its point x."""
    valid = jnp.isfinite(problem.scale).all()
    if route.validates:
        valid &= require(task.requirements())
    stop = task.stop._replace(max_steps=jnp.where(valid, task.stop.max_steps, 0))
    solver = solver or route.stages[index] or task.solver
    assert solver is not None
    best = solver.solve(problem, start, stop)

    following = jnp.int32(len(route.stages))
    for later, stage in reversed(list(enumerate(route.stages))[index + 1 :]):
        assert stage is not None
        following = jnp.where(stage._wanted(problem, best, stop), later, following)
    return Outcome(*_conclude(problem, best, task.stop, valid), following), best.x


def _conclude(problem: Problem, best: Incumbent, stop: Stop, valid: Array) -> tuple[Fit, Array]:
    """Certify the numbers that the user gets, which are rounded after a change of variables."""
    theta, intercept, rounding = problem.coefficients(best.x)
    noise, unbounded = score_noise(problem, best.x), lacks_a_class(problem)
    unbounded = unbounded if best.unbounded is None else unbounded | best.unbounded
    if problem.design.form.row_space:
        theta = problem.regularizer.retract(theta)
    objective, gap = best.objective, best.gap
    if problem.design.intercept:

        def as_rounded(_: Any) -> tuple[Array, Array]:
            moved = best.moved_to(problem, best.x + problem.pad(jnp.zeros_like(rounding), rounding))
            return moved.objective, moved.gap

        objective, gap = only_if(jnp.square(rounding) > noise, as_rounded, (objective, gap))
    best = best._replace(objective=objective, gap=gap + cost_of_noise(problem, noise))

    status = jnp.int32(Status.STALLED)
    for code, holds in [
        (Status.MAX_STEPS, best.steps >= stop.max_steps),
        (Status.CONVERGED, stop.met(problem, best)),
        (Status.NO_MINIMIZER, unbounded),
        (Status.INVALID_INPUT, ~valid),
    ]:
        status = jnp.where(holds, code.value, status)
    numbers = {"theta": theta, "intercept": intercept, "objective": objective, "gap": best.gap}
    numbers = {name: jnp.where(valid, number, jnp.nan) for name, number in numbers.items()}
    return Fit(**numbers, steps=best.steps, status=status, history=best.history), gap
