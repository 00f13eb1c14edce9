"""Running a plan: stage by stage where results can be looked at, and as one program elsewhere."""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxerm._core.checks import finite, is_staged, is_traced, require
from jaxerm._core.control import vary_together, when_any
from jaxerm._core.tolerances import default_tol
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Status
from jaxerm._fitting.task import Batch, Task, Unrounded
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla import targets
from jaxerm._fitting.xla.batch import run_batch
from jaxerm._fitting.xla.plan import Stage, plan
from jaxerm._fitting.xla.stages import Outcome, run_alone
from jaxerm._runtime.chunks import map_marked, take, with_chunked_vmap
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.devices import partitioned, placed_like
from jaxerm._runtime.precision import cast_floats, with_float64

_GROUP_GROWTH = 4
"""The last stage takes a power of this many members at a time, so that few sizes are compiled."""


def solve(traits: Traits, batch: Batch | None, task: Task, unrounded: Unrounded) -> Fit:
    """Run all the stages. The last reads the `unrounded` arrays, if it is eager and in float64."""
    task = task.replace(engine=None)  # The choice must not make a program of its own.
    if is_staged(task):
        return _as_one_program(traits, True, batch, task)
    given = 8 if "X" in unrounded else traits.itemsize
    traits = traits._replace(rounded=bool(unrounded), given_itemsize=given)
    return _by_target(_stage_by_stage, traits, batch, task, task.with_data(**unrounded))


def begin(traits: Traits, batch: Batch | None, task: Task) -> Fit:
    """Run all but the last stage, and give the members that need it the status `STALLED`."""
    return _as_one_program(traits, False, batch, task.replace(engine=None))


def _by_target(run: Any, traits: Traits, batch: Batch | None, *tasks: Task) -> Fit:
    if not targets.are_independent(tasks[0].data):
        return run(traits, batch, *tasks)
    return targets.target_by_target(
        functools.partial(run, traits._replace(outputs=1)), batch, *tasks
    )


@functools.partial(Program, static=3)
def _as_one_program(traits: Traits, to_the_end: bool, batch: Batch | None, task: Task) -> Fit:
    """Chain the stages under conditions. A `vmap` of one member is planned as a batch."""

    def run(traits: Traits, batch: Batch | None, task: Task) -> Fit:
        stages, needed_from = plan(traits, batch, task.machine)
        if not (stages := stages[needed_from : None if to_the_end else -1]):
            return _unsolved(batch, task)
        outcomes = _run(stages[0], batch, task, None)
        for stage in stages[1:]:
            later = functools.partial(_run, stage, batch, task)
            outcomes = when_any(outcomes.is_open.any(), later, outcomes)
        status = jnp.where(
            outcomes.is_open & (not to_the_end), Status.STALLED.value, outcomes.fit.status
        )
        return outcomes.fit.replace(status=status)

    def many(task: Task, marks: Task) -> Fit:
        return _by_target(run, traits, Batch.of(task, marks), task)

    solver: Any = functools.partial(_by_target, run, traits, batch)
    if traits.solver is None or not traits.solver._may_hold_tracers:
        chunk = 1 if batch else plan(traits, batch, task.machine).stages[-1].chunk
        solver = with_chunked_vmap(solver, chunk, None if batch else many)
    return partitioned(solver, vary_together(task))


def _run(stage: Stage, batch: Batch | None, task: Task, last: Outcome | None) -> Outcome:
    def run(task: Task, last: Outcome | None) -> Outcome:
        return (
            run_alone(stage, task, last) if batch is None else run_batch(stage, batch, task, last)
        )

    if not stage.narrowed:
        return with_float64(run, task, last) if stage.widened else run(task, last)
    tol = jnp.maximum(task.stop.tol, default_tol(task.data.loss.smooth, False))
    rounded = cast_floats(task.replace(stop=task.stop._replace(tol=tol)), jnp.float32)
    fit, _, is_near = cast_floats(run(rounded, None), jnp.float64)
    # The gap and the status are those of the rounded data, and say nothing of the user's.
    unproved = fit.replace(
        gap=jnp.full_like(fit.gap, jnp.inf), status=jnp.full_like(fit.status, Status.STALLED)
    )
    return Outcome(unproved, jnp.ones_like(is_near), is_near)


def _unsolved(batch: Batch | None, task: Task) -> Fit:
    """Return the fits of members that no stage has seen."""
    if batch is not None:
        return map_marked(functools.partial(_unsolved, None), task, batch.marks(task), batch.size)
    data, valid = task.data, require([finite("X", task.data.X), *task.requirements()])
    unknown = jnp.where(valid, jnp.inf, jnp.nan).astype(task.stop.tol.dtype)
    intercept = jnp.broadcast_to(unknown, data.outputs or ())
    theta = jnp.broadcast_to(unknown, (data.X.shape[-1], *intercept.shape))
    status = jnp.where(valid, jnp.int32(Status.STALLED), Status.INVALID_INPUT.value)
    fit = Fit(theta, intercept, unknown, unknown, 0 * status, status)
    return vary_together(fit.replace(through_origin=not data.intercept, link=data.loss.link), task)


@functools.partial(Program, static=2)
def _one_stage(stage: Stage, batch: Batch | None, task: Task, chosen: Any, last: Any) -> Outcome:
    """Run a stage on the `chosen` members, or on all if that is None."""

    def run(arguments: Any) -> Outcome:
        task, chosen, last = arguments
        some = task if batch is None or chosen is None else batch.take(task, chosen)
        return _run(stage, batch, some, last)

    return partitioned(run, (task, chosen, last))


def _stage_by_stage(traits: Traits, batch: Batch | None, task: Task, unrounded: Task) -> Fit:
    """Compile each stage when some member first needs it, and run it on those members alone."""
    outcomes = None
    for stage in plan(traits, batch, task.machine).stages:
        if outcomes is not None and is_traced(outcomes):  # A solver closes over a traced number.
            return _as_one_program(traits, True, batch, lax.stop_gradient(task))
        if outcomes is not None and not np.any(np.asarray(outcomes.is_open)):
            break
        is_exact = stage.widened and traits.rounded
        with jax.enable_x64(True) if is_exact else contextlib.nullcontext():
            own = unrounded if is_exact else task
            if batch is None or outcomes is None or np.all(np.asarray(outcomes.is_open)):
                outcomes = _one_stage(stage, batch, own, None, outcomes)
            else:
                outcomes = placed_like(_on_open_members(stage, batch, own, outcomes), task.data.X)
    assert outcomes is not None
    return outcomes.fit


def _on_open_members(stage: Stage, batch: Batch, task: Task, outcomes: Outcome) -> Outcome:
    outcomes, task = jax.tree.map(np.array, outcomes), jax.device_put(task)
    wanted = np.flatnonzero(outcomes.is_open).astype(np.int32)
    length = _GROUP_GROWTH ** math.ceil(math.log(len(wanted), _GROUP_GROWTH))
    length = min(length, stage.chunk * task.machine.devices)
    groups = np.resize(wanted, (math.ceil(len(wanted) / length), length))
    found = [_one_stage(stage, batch, task, group, take(outcomes, group)) for group in groups]
    for group, new in zip(groups, jax.device_get(found), strict=True):
        for old, leaf in zip(*map(jax.tree.leaves, (outcomes, new)), strict=True):
            old[group] = leaf
    return outcomes
