"""Running a plan: stage by stage where results can be looked at, and as one program elsewhere."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxerm._core.checks import is_staged, is_traced
from jaxerm._core.control import vary_together, when_any
from jaxerm._fitting import native, native_scope
from jaxerm._fitting.batch import run_batch
from jaxerm._fitting.derivative import Plans, differentiable
from jaxerm._fitting.derivative_plan import derivative_plans
from jaxerm._fitting.native_derivative import NativePlan
from jaxerm._fitting.pacing import quick_calls
from jaxerm._fitting.padding import padded
from jaxerm._fitting.path import Schedule
from jaxerm._fitting.plan import Path, Plan, plan
from jaxerm._fitting.result import Fit
from jaxerm._fitting.solution import XlaPlan
from jaxerm._fitting.stages import Outcome, run_alone
from jaxerm._fitting.status import Status
from jaxerm._fitting.task import Batch, Task, Unrounded
from jaxerm._fitting.traits import Traits
from jaxerm._runtime.chunks import equal_parts, take, with_chunked_vmap
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.devices import on_all_devices, partitioned, placed_like
from jaxerm._runtime.platforms import on_cpu_or_else
from jaxerm._runtime.precision import with_float64
from jaxerm._runtime.progress import PARTS, in_parts
from jaxerm._runtime.threads import map_calls
from jaxerm.solvers import Newton

_GROUP_GROWTH = 4
"""Later stages take a power of this many members at a time, so that few sizes are compiled."""
_SCORE_ARRAYS = 8
"""How many arrays of the scores' shape the Lagrangian's derivatives hold at once."""


def solve(
    task: Task,
    batch: Batch | None = None,
    progress: bool = False,
    repeats: int = 1,
    unrounded: Unrounded | None = None,
) -> Fit:
    """Solve a task whose concrete values have been checked, differentiably.

    `repeats` is how many calls of this shape the caller makes for one answer. An eager call of the
    native engine reads the `unrounded` arrays in place of the task's.
    """
    unrounded = unrounded or {}
    if batch is not None and progress:
        members, merge = batch.split(task)
        own = {k: a for k, a in unrounded.items() if batch.varies(f"data.{k}") and len(a) > 1}

        def part(some: tuple[list[Array], Unrounded]) -> Fit:
            size = len(some[0][0])
            return solve(
                merge(some[0]), batch._replace(size=size), False, PARTS, unrounded | some[1]
            )

        return in_parts(part, (members, own), progress=True, label="fits")

    task = task if batch is None else on_all_devices(task)
    traits = Traits.of(task, batch)
    # Outside `jit`, this gives back the concrete values that `grad` was called on.
    frozen = jax.tree.map(_frozen, task) if is_traced(task) else task
    if not native_scope.serves(frozen, traits if frozen is task else Traits.of(frozen, batch)):
        fit = _by_xla(traits, batch, frozen, repeats)
        return _with_derivative(False, traits, batch, task, fit)
    if is_staged(frozen):
        return _staged(traits, batch, task.replace(engine=None))
    is_spread = batch is not None and jax.process_count() > 1
    if is_spread or not (traits.checked or _is_valid(frozen)):
        fit = native.stage(batch, frozen)
    else:
        fit = native.solve(frozen.with_data(**unrounded), batch)
        if not (native.is_narrow(task.data) or task.engine):
            fit = _with_failures_by_xla(frozen, batch, fit)
        fit = placed_like(fit, frozen.data.X)
    return _with_derivative(True, traits, batch, task, fit)


def _with_failures_by_xla(task: Task, batch: Batch | None, fit: Fit) -> Fit:
    """Solve again the members that the wide kernels left open, and keep what XLA settles.

    Those kernels do not correct their dual point, which columns with huge entries or scales need.
    """
    had_steps = np.asarray(task.stop.max_steps) >= Newton.default_steps
    is_open = (fit.status == Status.STALLED) | ((fit.status == Status.MAX_STEPS) & had_steps)
    if not np.any(is_open):
        return fit
    task, chosen = task.laid_out(), np.flatnonzero(is_open)
    if batch is not None:
        task, batch = batch.take(task, chosen), batch._replace(size=len(chosen))
    other = jax.device_get(_by_xla(Traits.of(task, batch), batch, task, 1))
    if batch is None:
        return other if other.converged else fit
    fit, settled = jax.tree.map(np.array, fit), other.converged
    for old, new in zip(*map(jax.tree.leaves, (fit, other)), strict=True):
        old[chosen[settled]] = new[settled]
    return fit


def _frozen(leaf: Any) -> Any:
    return lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def _is_valid(task: Task) -> bool:
    return all(np.all(requirement.holds) for requirement in task.requirements())


@functools.partial(Program, static=2)
def _staged(traits: Traits, batch: Batch | None, task: Task) -> Fit:
    """Take the native engine, unless the program turns out to be for another platform."""

    def by_engine(is_native: bool, task: Task) -> Fit:
        frozen = lax.stop_gradient(task)
        fit = native.stage(batch, frozen) if is_native else _all_stages(traits, batch, frozen)
        return _with_derivative(is_native, traits, batch, task, fit)

    return on_cpu_or_else(*(functools.partial(by_engine, flag) for flag in (True, False)), task)


def _with_derivative(
    is_native: bool, traits: Traits, batch: Batch | None, task: Task, fit: Fit
) -> Fit:
    if not is_traced(task.data):
        return fit
    plans: Plans = tuple(map(XlaPlan, derivative_plans(traits, task.machine)))
    if is_native and native_scope.differentiates(task.data):
        own = traits.entries if batch and batch.varies("data.X") else 0
        member_bytes = 8 * (3 * own + _SCORE_ARRAYS * traits.n * traits.outputs)
        plans = (NativePlan(task.machine, task.memory, max(task.memory // member_bytes, 1)),)
    return differentiable(plans, batch, task.data, fit, lax.stop_gradient(task.stop.tol))


def _by_xla(traits: Traits, batch: Batch | None, task: Task, repeats: int) -> Fit:
    task = task.replace(engine=None)  # The choice must not make a program of its own.
    fit = None if is_staged(task) else _stage_by_stage(traits, batch, task, repeats)
    return _all_stages(traits, batch, task) if fit is None else fit


@functools.partial(Program, static=2)
def _all_stages(traits: Traits, batch: Batch | None, task: Task) -> Fit:
    """Chain the stages under conditions. A `vmap` of one member is planned as a batch."""

    def run(batch: Batch | None, task: Task) -> Fit:
        chosen = plan(traits, batch, task.machine)
        outcomes = _run(chosen, range(chosen.first_stages), batch, _Whole(task), _Part())
        if (fallback := chosen.fallback) is None:
            return outcomes.fit

        def again(outcomes: Outcome) -> Outcome:
            return _run(fallback, range(1), batch, _Whole(task), _Part(None, outcomes))

        outcomes = _handed_on(chosen, outcomes)
        return when_any((outcomes.following == 0).any(), again, outcomes).fit

    def many(task: Task, marks: Task) -> Fit:
        return run(Batch.of(task, marks), task)

    solver: Any = functools.partial(run, batch)
    if traits.solver is None or not traits.solver._may_hold_tracers:
        chunk = 1 if batch else plan(traits, batch, task.machine).chunk
        solver = with_chunked_vmap(solver, chunk, None if batch else many)
    return partitioned(solver, vary_together(task))


class _Whole(NamedTuple):
    """What every run of a call's programs is given."""

    task: Task
    schedule: Schedule | None = None


class _Part(NamedTuple):
    """The members that one run takes, or None for all, and what earlier stages made of them."""

    indices: Any = None
    outcomes: Outcome | None = None


def _run(chosen: Plan, stages: range, batch: Batch | None, whole: _Whole, part: _Part) -> Outcome:
    def run(whole: _Whole, part: _Part) -> Outcome:
        if batch is None:
            return run_alone(chosen.route, stages, whole.task, part.outcomes)
        task = whole.task if part.indices is None else batch.take(whole.task, part.indices)
        return run_batch(chosen, stages, batch, task, part.outcomes, whole.schedule)

    return with_float64(run, whole, part) if chosen.route.last_resort else run(whole, part)


def _handed_on(chosen: Plan, outcomes: Outcome) -> Outcome:
    """Number the stages as the plan's fallback does."""
    return outcomes._replace(following=outcomes.following - len(chosen.route.stages))


@functools.partial(Program, static=3)
def _some_stages(
    chosen: Plan, stages: range, batch: Batch | None, whole: _Whole, part: _Part
) -> Outcome:
    return partitioned(lambda inputs: _run(chosen, stages, batch, *inputs), (whole, part))


def _stage_by_stage(traits: Traits, batch: Batch | None, task: Task, repeats: int) -> Fit | None:
    """Compile each stage when some member first needs it, and run it on those members alone.

    Returns None if the results turn out traced, through numbers that a solver closes over.
    """
    chosen = plan(traits._replace(eager=True), batch, task.machine)
    rounded = batch and batch._replace(size=chosen.members)
    call = _Call(chosen, rounded, padded(task, batch, chosen), quick_calls(traits, chosen, repeats))
    if (outcomes := call.first_stages()) is None:
        return None
    size = batch and batch.size
    for index in range(chosen.first_stages, len(chosen.route.stages)):
        outcomes = call.later_stage(index, outcomes, size)
    if chosen.fallback is not None:
        on_host = outcomes._replace(following=np.asarray(outcomes.following))
        outcomes = call._replace(plan=chosen.fallback).later_stage(
            0, _handed_on(chosen, on_host), size
        )
    if rounded == batch and isinstance(outcomes.gap, Array):
        return outcomes.fit
    return placed_like(take(jax.device_get(outcomes.fit), slice(size)), task.data.X)


class _Call(NamedTuple):
    """An eager call, padded to the sizes of its plan."""

    plan: Plan
    batch: Batch | None
    task: Task
    quick_calls: int

    def first_stages(self) -> Outcome | None:
        plan, stages, schedule = self.plan, range(self.plan.first_stages), None
        if plan.shared_chunk is None and self.task.machine.workers(plan.threads) > 1:
            length = equal_parts(plan.members, plan.chunk)[1]
            return self._on_members(stages, np.arange(plan.members), length, None)
        if self.batch is not None and isinstance(plan.path, Path):
            schedule = Schedule.of(self.batch.split(self.task)[0][0], plan.path)
        return self._on_all(stages, schedule, None)

    def later_stage(self, index: int, outcomes: Outcome, size: int | None) -> Outcome:
        """Run a stage on those of the first `size` members that it wants."""
        wanted = np.flatnonzero(np.asarray(outcomes.following).ravel()[:size] == index)
        if not wanted.size:
            return outcomes
        stage = range(index, index + 1)
        if self.batch is None:
            return self._on_all(stage, None, outcomes)
        length = _GROUP_GROWTH ** math.ceil(math.log(len(wanted), _GROUP_GROWTH))
        length = min(length, self.plan.chunk * self.task.machine.devices)
        outcomes = jax.tree.map(np.array, outcomes)
        found = self._on_members(stage, wanted, length, outcomes)
        for old, new in zip(*map(jax.tree.leaves, (outcomes, found)), strict=True):
            old[wanted] = new
        return outcomes

    def _on_all(self, stages: range, schedule: Schedule | None, last: Outcome | None) -> Any:
        arguments = self.plan, stages, self.batch, _Whole(self.task, schedule), _Part(None, last)
        build = _some_stages.build_for(arguments, self.quick_calls)
        return build and build(*arguments)

    def _on_members(
        self, stages: range, indices: np.ndarray, length: int, last: Outcome | None
    ) -> Any:
        """Take `length` members in each call, and join their outcomes on the host."""
        groups = np.resize(indices, (math.ceil(len(indices) / length), length)).astype(np.int32)
        items = [_Part(group, take(last, group)) for group in groups]
        static, shared = (self.plan, stages, self.batch), _Whole(self.task)
        if not (build := _some_stages.build_for((*static, shared, items[0]), self.quick_calls)):
            return None
        threads = self.task.machine.workers(min(self.plan.threads, len(items)))
        parts = map_calls(build, static, shared, items, threads)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(indices)], *parts)
