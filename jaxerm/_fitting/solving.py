"""From a task to its certified fit: the start, the solver and the status."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxerm._checks import require
from jaxerm._fitting.arguments import task_requirements
from jaxerm._fitting.free_directions import settle
from jaxerm._fitting.result import Fit, Status
from jaxerm._fitting.task import Task
from jaxerm._numerics import norm, only_if
from jaxerm._problem.problem import Problem
from jaxerm.solvers import Newton, Spectral
from jaxerm.solvers._base import Progress, Stop


def is_tuned(task: Task) -> bool:
    """Tell whether the solver is one that may work in the row space."""
    return task.solver is None or isinstance(task.solver, Newton | Spectral)


@jax.jit
def solve_alone(task: Task) -> Fit:
    """Solve a task that shares nothing."""
    design = task.data.design(task.data.shares(), narrow=is_tuned(task), briefly=is_tuned(task))
    return solve_problem(task, task.data.problem(design))


def solve_problem(task: Task, problem: Problem) -> Fit:
    progress = (task.solver or Newton()).solve(problem, *begin(task, problem))
    return conclude(task, problem, *settle(problem, progress, task.stop))


def _is_valid(task: Task, problem: Problem) -> Array:
    return jnp.isfinite(problem.scale).all() & require(task_requirements(task))


def begin(task: Task, problem: Problem, guess: Array | None = None) -> tuple[Progress, Stop]:
    """Choose the starting point. An invalid member takes no steps."""
    x = problem.origin
    if task.init is not None:
        theta, intercept = task.init
        x = problem.point(theta, jnp.zeros_like(theta[0]) if intercept is None else intercept)
        if intercept is None:
            x = problem.with_theta(problem.origin, problem.theta(x))
        x = problem.feasible(x)
        u = problem.arguments(x)
        finite = jnp.isfinite(
            problem.objective(x, u) + problem.mean(problem.loss.phi_prime(u) ** 2)
        )
        x = jnp.where(finite, x, problem.origin)
    if guess is not None:
        x = jnp.where(jnp.isfinite(guess).all(), problem.feasible(guess), x)
    max_steps = jnp.where(_is_valid(task, problem), task.stop.max_steps, 0)
    return Progress.at(x, task.history_length), task.stop._replace(max_steps=max_steps)


def conclude(task: Task, problem: Problem, progress: Progress, escapes: Array) -> Fit:
    """Certify the numbers that the user gets, which are rounded after a change of variables."""
    theta, intercept = problem.coefficients(progress.x)
    noise = problem.eps * norm(problem.scale * progress.x)
    if problem.design.basis is not None:
        theta = problem.regularizer.retract(theta)
    if problem.design.intercept:
        x = progress.x.at[-1].set(problem.point(theta, intercept)[-1])
        moved = jnp.abs(x[-1] - progress.x[-1]) > noise
        progress = only_if(moved, lambda progress: progress.moved_to(problem, x), progress)
    if problem.loss.smooth:  # Scores that cancel carry noise, which the gap cannot see.
        bend = problem.loss.phi_second(jnp.array([0, 1 - 1e-6], noise.dtype)).max()
        progress = progress._replace(gap=progress.gap + bend * noise * noise / 2)

    valid = _is_valid(task, problem)
    outcomes = {
        Status.INVALID_INPUT: ~valid,
        Status.NO_MINIMIZER: escapes,
        Status.CONVERGED: task.stop.met(problem, progress),
        Status.MAX_STEPS: progress.steps >= task.stop.max_steps,
    }
    codes = [jnp.int32(status) for status in outcomes]
    status = jnp.select(list(outcomes.values()), codes, jnp.int32(Status.STALLED))
    return Fit(theta, intercept, *progress[1:4], status, progress.history)
