"""Running stages on a batch, with all the work on a shared design done once."""

import functools
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import Partial

from jaxerm._core.control import when_any
from jaxerm._designs import Design
from jaxerm._fitting.chain import along_chain
from jaxerm._fitting.path import Schedule, along_path
from jaxerm._fitting.plan import Chain, Plan, Route
from jaxerm._fitting.stages import Outcome, first_point, run_alone, run_stage, run_stages
from jaxerm._fitting.task import Batch, Task
from jaxerm._problem.problem import Problem
from jaxerm._runtime.chunks import map_chunks
from jaxerm.solvers._base import Solver, Stop


class _Shared(NamedTuple):
    merge: Partial
    design: Design
    problem: Problem | None
    """The problem, if the members differ in nothing but the regularizer."""

    def member(self, route: Route, arrays: list[Array]) -> tuple[Task, Problem]:
        task = self.merge(arrays)
        if self.problem is None:
            return task, task.data.problem(self.design, route.linear_solver)
        return task, self.problem.with_regularizer(task.data.whole_regularizer())


def run_batch(
    plan: Plan,
    stages: range,
    batch: Batch,
    task: Task,
    outcomes: Outcome | None = None,
    schedule: Schedule | None = None,
) -> Outcome:
    """Run these stages on every member. A path's schedule is made here unless it is given."""
    route = plan.route
    over = functools.partial(map_chunks, spread=task.machine if batch.spread else None)
    if batch.own_designs(task.data.holds):
        members, merge = batch.split(task)
        alone = Partial(functools.partial(_alone, route, stages), merge)
        return over(alone, (members, outcomes), plan.chunk)

    task = route.in_working_dtype(task)
    (members, merge), weights = batch.split(task), task.metric_weights
    if weights is None:
        weights = task.data.normalized_weights()
        weights = weights.mean(0) if batch.varies("data.weights") else weights
    first = batch.take(task, 0).data
    design = first.design(weights, route.form)
    own_samples = any(batch.varies(f"data.{part}") for part in ("y", "weights", "loss", "offset"))
    shared = _Shared(
        merge, design, None if own_samples else first.problem(design, route.linear_solver)
    )

    if outcomes is None and (solver := route.stages[0].solver) and (chunk := plan.shared_chunk):
        share = functools.partial(solver._share, design, regularizer=first.whole_regularizer())

        def run(solver: Solver, members: Any, guesses: Any, stop: Stop) -> tuple[Outcome, Array]:
            one = Partial(functools.partial(_first_stage, route), shared, solver, stop)
            return over(one, (members, guesses), chunk)

        if plan.path is None:
            outcomes, _ = run(share(weights), members, None, task.stop)
        elif isinstance(plan.path, Chain):
            assert shared.problem is not None
            advance = functools.partial(run, share(weights), stop=task.stop)
            outcomes = along_chain(advance, shared.problem.origin, members, plan.path)
        else:
            assert shared.problem is not None
            schedule = schedule or Schedule.of(members[0], plan.path)
            outcomes = along_path(run, share, shared.problem, schedule, task.stop, batch.size)
        stages = stages[1:]

    def rest(outcomes: Any) -> Outcome:
        later = Partial(functools.partial(_on_shared_design, route, stages), shared)
        return over(later, (members, outcomes), plan.chunk)

    if outcomes is None:
        return rest(None)
    return (
        when_any((outcomes.following < stages.stop).any(), rest, outcomes) if stages else outcomes
    )


def _alone(route: Route, stages: range, merge: Partial, member: Any) -> Outcome:
    arrays, outcome = member
    return run_alone(route, stages, merge(arrays), outcome)


def _on_shared_design(route: Route, stages: range, shared: _Shared, member: Any) -> Outcome:
    arrays, outcome = member
    return run_stages(route, stages, *shared.member(route, arrays), outcome)


@functools.partial(jax.jit, static_argnums=0)  # A traced function is quicker to vmap.
def _first_stage(
    route: Route, shared: _Shared, solver: Solver, stop: Stop, member: Any
) -> tuple[Outcome, Array]:
    arrays, guess = member
    task, problem = shared.member(route, arrays)
    task = task if guess is None else task.replace(stop=stop)
    return run_stage(route, 0, task, problem, first_point(task, problem, guess), solver)
