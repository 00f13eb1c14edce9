"""Running a stage on a batch, with all the work on a shared design done once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxerm._designs import Design
from jaxerm._fitting.task import Batch, Task
from jaxerm._fitting.xla.path import along_path
from jaxerm._fitting.xla.plan import Stage
from jaxerm._fitting.xla.stages import Outcome, in_working_dtype, run_alone, run_stage
from jaxerm._problem.problem import Problem
from jaxerm._runtime.chunks import map_chunks
from jaxerm.regularizers._base import without_ridge
from jaxerm.solvers._base import Solver, Stop


class _Shared(NamedTuple):
    merge: Partial
    design: Design
    problem: Problem | None
    """The problem, if the members differ in nothing but the regularizer."""


def run_batch(stage: Stage, batch: Batch, task: Task, last: Outcome | None) -> Outcome:
    """Run a stage on every member that the `last` one left open, or on all if it is the first."""
    spread = task.machine if batch.spread else None
    over = functools.partial(map_chunks, chunk=stage.chunk, spread=spread)
    if stage.own_designs:
        members, merge = batch.split(task)
        return over(Partial(functools.partial(_alone, stage), merge), (members, last))

    task = in_working_dtype(stage, task)
    (members, merge), weights = batch.split(task), task.metric_weights
    if weights is None:
        weights = task.data.normalized_weights()
        weights = weights.mean(0) if batch.varies("data.weights") else weights
    first = batch.take(task, 0).data
    design = first.design(weights, stage.form)
    own_rows = any(batch.varies(f"data.{part}") for part in ("y", "weights", "loss", "offset"))
    shared = _Shared(
        merge, design, None if own_rows else first.problem(design, stage.linear_solver)
    )

    def share(weights: Array) -> Solver | None:
        if stage.solver is None or not stage.shares:
            return None
        return stage.solver._share(design, weights, first.whole_regularizer())

    def run(solver: Solver | None, members: Any, guesses: Any, stop: Stop | None) -> Outcome:
        one = Partial(functools.partial(_on_shared_design, stage), shared, solver, stop)
        return over(one, (members, last, guesses))

    if stage.anchors:
        assert shared.problem is not None
        return along_path(run, share, shared.problem, members[0], stage.anchors, task.stop)
    outcomes = run(share(weights), members, None, None)
    holds_out = batch.varies("data.weights") and task.metric_weights is None
    if stage.checks is not None or not holds_out:
        return outcomes
    # Where a traced strength is zero, held-out rows have helped to choose among the minimisers.
    # Such a member starts again in the last stage, on a design of its own.
    regularizer = batch.by_member_and_feature(task.data.regularizer)
    is_free = jnp.atleast_2d(without_ridge(regularizer)).any(1)
    return Outcome(outcomes.fit, outcomes.is_open | is_free, outcomes.is_near & ~is_free)


def _alone(stage: Stage, merge: Partial, member: Any) -> Outcome:
    arrays, last = member
    return run_alone(stage, merge(arrays), last)


@functools.partial(jax.jit, static_argnums=0)  # A traced function is quicker to vmap.
def _on_shared_design(
    stage: Stage, shared: _Shared, solver: Solver | None, stop: Stop | None, member: Any
) -> Outcome:
    arrays, last, guess = member
    task = shared.merge(arrays)
    if shared.problem is None:
        problem = task.data.problem(shared.design, stage.linear_solver)
    else:
        problem = shared.problem.with_regularizer(task.data.whole_regularizer())
    return run_stage(stage, task.replace(stop=stop or task.stop), problem, last, guess, solver)
