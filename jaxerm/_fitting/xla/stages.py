"""One member in one stage: a solver proposes a point, which is certified, and then routed."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._core.checks import require
from jaxerm._core.control import only_if, select
from jaxerm._core.tolerances import ROUNDING_SHARE
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Status
from jaxerm._fitting.task import Data, Task
from jaxerm._fitting.xla import minimum_norm, separation
from jaxerm._fitting.xla.conclusion import Conclusion, certify
from jaxerm._fitting.xla.plan import Checks, Stage
from jaxerm._problem.problem import Problem
from jaxerm._runtime.precision import cast_floats
from jaxerm.solvers import Newton
from jaxerm.solvers._base import Incumbent, Solver, Stop


class Outcome(NamedTuple):
    """What a stage hands on. It is in the user's variables, so any program can take it up."""

    fit: Fit
    is_open: Any
    """Whether the member needs the next stage."""
    is_near: Any
    """Whether its point is a better start for that stage than the first point was."""


class Proposal(NamedTuple):
    """A solver's answer, and whether the objective was found to fall for ever."""

    best: Incumbent
    is_separable: Any = False


@functools.partial(jax.jit, static_argnums=0)
def run_alone(stage: Stage, task: Task, last: Outcome | None) -> Outcome:
    """Run a stage on a member that shares nothing."""
    data = (task := in_working_dtype(stage, task)).data
    design = data.design(data.normalized_weights(), stage.form)
    return run_stage(stage, task, data.problem(design, stage.linear_solver), last)


def in_working_dtype(stage: Stage, task: Task) -> Task:
    return cast_floats(task, jnp.float64) if stage.widened else task


def run_stage(
    stage: Stage,
    task: Task,
    problem: Problem,
    last: Outcome | None,
    guess: Array | None = None,
    solver: Solver | None = None,
) -> Outcome:
    """Run a stage, unless the `last` one settled the member. `solver` holds any shared work."""
    # The last stage must serve huge entries, and the cheaper bound needs a smooth loss.
    problem = problem.replace(entrywise=stage.checks is not None or not problem.loss.smooth)
    dtype = jnp.float32 if stage.widened else problem.scale.dtype
    valid = jnp.isfinite(problem.scale).all()
    valid &= require(task.requirements()) if stage.validates else True

    def run(last: Outcome | None) -> Outcome:
        start = _first_point(task, problem, guess, last)
        stop = _stop(stage, task, problem, valid, start, is_guessed=guess is not None)
        chosen = solver or stage.solver or task.solver
        assert chosen is not None
        proposal = checked(stage.checks, problem, chosen.solve(problem, start, stop), stop)
        exact = problem if stage.shares else problem.accurate()
        end = certify(exact, proposal.best.x, proposal.best.duals, stop.tol, dtype, stage.checks)
        fit = cast_floats(as_fit(task.data, problem, proposal, end, valid, task.stop), dtype)
        is_open = _is_open(stage, problem, fit, end, task.stop) & valid
        # Where Newton's method has failed, it does better from the first point than from there.
        is_near = end.meets_tol | (stage.solver != Newton())
        return Outcome(fit if last is None else _better(fit, last.fit), is_open, is_near)

    return run(None) if last is None else only_if(last.is_open, run, last)


def _first_point(
    task: Task, problem: Problem, guess: Array | None, last: Outcome | None
) -> Incumbent:
    """Start from the first of these that will do: the last stage's point, `init`, and the guess."""
    x = problem.feasible(problem.origin if guess is None else guess)

    def if_finite(x: Array, theta: Array, intercept: Array | None) -> Array:
        given = problem.point(theta, jnp.zeros_like(theta[0]) if intercept is None else intercept)
        if intercept is None:
            given = problem.with_theta(x, problem.theta(given))
        u = problem.loss_inputs(given := problem.feasible(given))
        size = problem.objective(given, u) + problem.mean(problem.loss.phi_prime(u) ** 2)
        return jnp.where(jnp.isfinite(size), given, x)

    start = Incumbent.at(x if task.init is None else if_finite(x, *task.init), task.history_length)
    if last is None:
        return start
    fit = cast_floats(last.fit, x.dtype)
    x = jnp.where(last.is_near, if_finite(start.x, fit.theta, fit.intercept), start.x)
    history = jax.tree.map(lambda a: a - problem.constant, fit.history)
    return start._replace(x=x, steps=fit.steps, history=history)


def _stop(
    stage: Stage, task: Task, problem: Problem, valid: Array, start: Incumbent, is_guessed: bool
) -> Stop:
    most = jnp.where(valid, task.stop.max_steps, 0)
    most = most if stage.most_steps is None else jnp.minimum(most, stage.most_steps)
    # A refit that took no step would show no effect of its data. And under a strong regularizer
    # θ = 0 meets `tol`, but has lost the direction of θ.
    must_move = task.init is not None or not (problem.regularizer._zeroes or is_guessed)
    # A start from float32 can meet `tol` while θ has only float32's digits, so it too takes a step.
    least = 1 + (start.steps if stage.checks is None else 0)
    return Stop(task.stop.tol, most, least if must_move and stage.solver is not None else None)


def checked(checks: Checks | None, problem: Problem, best: Incumbent, stop: Stop) -> Proposal:
    """Settle what no gap shows: which of several minimisers to give, and whether there is one."""
    may_move, no = stop.max_steps > 0, jnp.bool_(False)
    if checks and checks.minimises_norm:
        shorten = functools.partial(minimum_norm.shortest, problem, stop)
        best = only_if(minimum_norm.may_be_nonunique(problem) & may_move, shorten, best)
    if not (checks and checks.seeks_separation):
        return Proposal(best)
    wanted = separation.is_possible(problem) & may_move
    return Proposal(best, only_if(wanted, lambda _: separation.is_separable(problem, best.x), no))


def as_fit(
    data: Data, problem: Problem, proposal: Proposal, end: Conclusion, valid: Any, stop: Stop
) -> Fit:
    """Give a certified proposal its status."""
    best, status = proposal.best, jnp.int32(Status.STALLED)
    for code, holds in [
        (Status.MAX_STEPS, best.steps >= stop.max_steps),
        (Status.CONVERGED, end.converged),
        (Status.NO_MINIMIZER, proposal.is_separable | separation.lacks_a_class(problem)),
        (Status.INVALID_INPUT, ~valid),
    ]:
        status = jnp.where(holds, code.value, status)
    numbers = data.without_held(end.theta), end.intercept, end.objective, end.gap
    theta, intercept, objective, gap = (jnp.where(valid, number, jnp.nan) for number in numbers)
    history = jax.tree.map(lambda a: a + problem.constant, best.history)
    fit = Fit(theta, intercept, objective, gap, best.steps, status, history)
    return fit.replace(through_origin=not data.intercept, link=data.loss.link)


def _is_open(stage: Stage, problem: Problem, fit: Fit, end: Conclusion, stop: Stop) -> Array:
    """Tell whether more steps, more precision or the checks could change the answer."""
    is_unsettled = fit.status == Status.STALLED.value
    is_unsettled |= (fit.status == Status.MAX_STEPS.value) & end.meets_tol
    if stage.checks is not None:
        return is_unsettled
    needs_checks = minimum_norm.may_be_nonunique(problem) | separation.is_possible(problem)
    return is_unsettled | (needs_checks & (stop.max_steps > 0))


def _better(new: Fit, old: Fit) -> Fit:
    """Keep the earlier stage's numbers if the later one fails, and does worse."""
    # An objective that is below its own gap is unreliable, so the gap stands in for it.
    highest = jnp.maximum(old.objective, old.gap)
    worse = ~(new.gap <= old.gap) | ~(new.objective <= (1 + ROUNDING_SHARE) * highest)
    worse &= ~new.converged & jnp.isfinite(old.objective)
    worse &= new.status != Status.INVALID_INPUT.value  # Rounded data may have looked valid.
    return select(worse, old.replace(status=new.status, steps=new.steps, history=new.history), new)
