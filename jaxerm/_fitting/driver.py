"""Running a plan: stage by stage where results can be looked at, and as one program elsewhere."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxerm._core.checks import is_staged, is_traced
from jaxerm._core.control import vary_together
from jaxerm._fitting.batch import run_batch
from jaxerm._fitting.derivative import differentiable
from jaxerm._fitting.padding import padded
from jaxerm._fitting.path import Schedule
from jaxerm._fitting.plan import Plan, derivative_plan, plan
from jaxerm._fitting.result import Fit
from jaxerm._fitting.stages import Outcome, run_alone
from jaxerm._fitting.task import Batch, Task
from jaxerm._fitting.traits import Traits
from jaxerm._runtime.chunks import equal_parts, take, with_chunked_vmap
from jaxerm._runtime.compilation import program
from jaxerm._runtime.devices import on_all_devices, partitioned, placed_like
from jaxerm._runtime.progress import in_parts
from jaxerm._runtime.threads import map_calls

_GROUP_GROWTH = 4
"""Later stages take a power of this many members at a time, so that few sizes are compiled."""


def solve(task: Task, batch: Batch | None = None, progress: bool = False) -> Fit:
    """Solve a task whose concrete values have been checked, differentiably."""
    if batch is not None and progress:
        members, merge = batch.split(task)

        def part(members: list[Array]) -> Fit:
            return solve(merge(members), batch._replace(size=len(members[0])))

        return in_parts(part, members, progress=True, label="fits")

    task = task if batch is None else on_all_devices(task)
    traits = Traits.of(task, batch)
    # Outside `jit`, this gives back the concrete values that `grad` was called on.
    frozen = jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, task)
    fit = _stage_by_stage(traits, batch, frozen) if not is_staged(frozen) else None
    if fit is None:
        fit = _all_stages(traits, batch, frozen)
    if not is_traced(task.data):
        return fit
    return differentiable(derivative_plan(traits, task.machine), batch, task.data, fit)


@functools.partial(program, static=2)
def _all_stages(traits: Traits, batch: Batch | None, task: Task) -> Fit:
    """Chain the stages under conditions. A `vmap` of one member is planned as a batch."""

    def run(batch: Batch | None, task: Task) -> Fit:
        chosen = plan(traits, batch, task.machine)
        return _run(chosen, range(chosen.first_stages), batch, task).fit

    def many(task: Task, marks: Task) -> Fit:
        return run(Batch.of(task, marks), task)

    solver: Any = functools.partial(run, batch)
    if traits.solver is None or not traits.solver._may_hold_tracers:
        chunk = 1 if batch else plan(traits, batch, task.machine).chunk
        solver = with_chunked_vmap(solver, chunk, None if batch else many)
    return partitioned(solver, vary_together(task))


def _run(chosen: Plan, stages: range, batch: Batch | None, task: Task, *more: Any) -> Outcome:
    if batch is None:
        return run_alone(chosen.route, stages, task, *more[:1])
    return run_batch(chosen, stages, batch, task, *more)


@functools.partial(program, static=3)
def _some_stages(
    chosen: Plan, stages: range, batch: Batch | None, whole: Any, part: Any
) -> Outcome:
    """Run stages on the members at the indices in `part`, or on all, from any earlier outcomes."""

    def run(arguments: Any) -> Outcome:
        (task, schedule), (indices, outcomes) = arguments
        if batch is not None and indices is not None:
            task = batch.take(task, indices)
        return _run(chosen, stages, batch, task, outcomes, schedule)

    return partitioned(run, (whole, part))


def _stage_by_stage(traits: Traits, batch: Batch | None, task: Task) -> Fit | None:
    """Compile each stage when some member first needs it, and run it on those members alone.

    Returns None if the results turn out traced, through numbers that a solver closes over.
    """
    chosen = plan(traits._replace(eager=True), batch, task.machine)
    X, size, task = task.data.X, batch and batch.size, padded(task, batch, chosen)
    batch = batch and batch._replace(size=chosen.members)
    outcomes = _first_stages(chosen, batch, task)
    if is_traced(outcomes):
        return None
    for index in range(chosen.first_stages, len(chosen.route.stages)):
        if not (wanted := np.asarray(outcomes.following) == index).any():
            continue
        stage = range(index, index + 1)
        if batch is None:
            outcomes = _some_stages(chosen, stage, None, (task, None), (None, outcomes))
        elif (indices := np.flatnonzero(wanted[:size])).size:
            outcomes = _on_members(chosen, stage, batch, task, indices, jax.device_get(outcomes))
    if batch is None or (size == batch.size and isinstance(outcomes.gap, Array)):
        return outcomes.fit
    return placed_like(take(jax.device_get(outcomes.fit), slice(size)), X)


def _first_stages(chosen: Plan, batch: Batch | None, task: Task) -> Outcome:
    stages, schedule = range(chosen.first_stages), None
    if batch is not None and chosen.threads > 1 and chosen.shared_chunk is None:
        return _on_members(chosen, stages, batch, task, np.arange(batch.size), None)
    if batch is not None and chosen.path is not None:
        schedule = Schedule.of(batch.split(task)[0][0], chosen.path)
    return _some_stages(chosen, stages, batch, (task, schedule), (None, None))


def _on_members(
    chosen: Plan, stages: range, batch: Batch, task: Task, indices: Any, outcomes: Outcome | None
) -> Outcome:
    """Run stages on some members, a chunk for each call, and merge their outcomes on the host."""
    longest = chosen.chunk * task.machine.devices
    if outcomes is None:
        length = equal_parts(len(indices), longest)[1]
    else:
        length = min(_GROUP_GROWTH ** math.ceil(math.log(len(indices), _GROUP_GROWTH)), longest)
    groups = np.resize(indices, (math.ceil(len(indices) / length), length)).astype(np.int32)
    items = [(group, take(outcomes, group)) for group in groups]
    parts = map_calls(_some_stages, (chosen, stages, batch), (task, None), items, chosen.threads)
    if is_traced(parts):
        return parts[0]
    found = jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(indices)], *parts)

    def merged(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        old = old.copy()
        old[indices] = new
        return old

    return found if outcomes is None else jax.tree.map(merged, outcomes, found)
