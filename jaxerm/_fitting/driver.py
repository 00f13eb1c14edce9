"""Giving a task to an engine, and its solution a derivative."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxerm._core.checks import is_staged, is_traced
from jaxerm._fitting import native, native_scope
from jaxerm._fitting.derivative import Attached, Plans, attach, with_warning
from jaxerm._fitting.implicit import sparse_jvp
from jaxerm._fitting.native_derivative import NativePlan
from jaxerm._fitting.result import Fit
from jaxerm._fitting.status import Status
from jaxerm._fitting.task import Batch, Task, Unrounded
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla import engine as xla
from jaxerm._fitting.xla.derivative_plan import derivative_plans
from jaxerm._fitting.xla.solution import XlaPlan
from jaxerm._fitting.xla.targets import are_independent
from jaxerm._runtime.compilation import Program
from jaxerm._runtime.devices import on_all_devices, placed_like
from jaxerm._runtime.platforms import on_cpu_or_else
from jaxerm._runtime.progress import in_parts
from jaxerm.solvers import Newton

_SCORE_ARRAYS = 8
"""How many arrays of the scores' shape the Lagrangian's derivatives hold at once."""


def solve(
    task: Task,
    batch: Batch | None = None,
    progress: bool = False,
    unrounded: Unrounded | None = None,
) -> Fit:
    """Solve a task whose concrete values have been checked, differentiably.

    An eager call reads the `unrounded` arrays in place of the task's.
    """
    unrounded = unrounded or {}
    if batch is not None and progress:
        members, merge = batch.split(task)

        def part(some: tuple[list[Array], Unrounded]) -> Fit:
            size = len(some[0][0])
            return solve(merge(some[0]), batch._replace(size=size), False, unrounded | some[1])

        return in_parts(part, (members, _by_member(batch, unrounded)), progress=True, label="fits")

    task = task if batch is None else on_all_devices(task)
    traits = Traits.of(task, batch)
    # Outside `jit`, this gives back the concrete values that `grad` was called on.
    frozen = jax.tree.map(_frozen, task) if is_traced(task) else task
    if not native_scope.serves(frozen, traits if frozen is task else Traits.of(frozen, batch)):
        return _by_xla(traits, batch, task, unrounded)
    if is_staged(frozen):
        return _staged(traits, batch, task.replace(engine=None))
    is_spread = batch is not None and jax.process_count() > 1
    if is_spread or not (traits.checked or _is_valid(frozen)):
        fit = native.stage(batch, frozen)
    else:
        fit = native.solve(frozen.with_data(**unrounded), batch)
        if not (native.is_narrow(task.data) or task.engine):
            fit = _with_failures_by_xla(frozen, batch, fit, unrounded)
        fit = placed_like(fit, frozen.data.X)
    return _with_native_derivative(traits, batch, task, fit)


def _with_failures_by_xla(task: Task, batch: Batch | None, fit: Fit, unrounded: Unrounded) -> Fit:
    """Solve again the members that the wide kernels left open, and keep what XLA settles.

    Those kernels do not correct their dual point, which columns with huge entries or scales need.
    """
    had_steps = np.asarray(task.stop.max_steps) >= Newton.default_steps
    is_open = (fit.status == Status.STALLED) | ((fit.status == Status.MAX_STEPS) & had_steps)
    if not np.any(is_open):
        return fit
    task, chosen = task.laid_out(), np.flatnonzero(is_open)
    if batch is not None:
        unrounded = unrounded | {k: a[chosen] for k, a in _by_member(batch, unrounded).items()}
        task, batch = batch.take(task, chosen), batch._replace(size=len(chosen))
    other = jax.device_get(xla.solve(Traits.of(task, batch), batch, task, unrounded))
    if batch is None:
        return other if other.converged else fit
    fit, settled = jax.tree.map(np.array, fit), other.converged
    for old, new in zip(*map(jax.tree.leaves, (fit, other)), strict=True):
        old[chosen[settled]] = new[settled]
    return fit


def _by_member(batch: Batch, unrounded: Unrounded) -> Unrounded:
    return {k: a for k, a in unrounded.items() if batch.varies(f"data.{k}") and len(a) > 1}


def _frozen(leaf: Any) -> Any:
    return lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def _is_valid(task: Task) -> bool:
    return all(np.all(requirement.holds) for requirement in task.requirements())


@functools.partial(Program, static=2)
def _staged(traits: Traits, batch: Batch | None, task: Task) -> Fit:
    """Take the native engine, unless the program turns out to be for another platform."""

    def by_kernels(task: Task) -> Fit:
        fit = native.stage(batch, lax.stop_gradient(task))
        return _with_native_derivative(traits, batch, task, fit)

    return on_cpu_or_else(by_kernels, lambda task: _by_xla(traits, batch, task, {}), task)


def _with_native_derivative(traits: Traits, batch: Batch | None, task: Task, fit: Fit) -> Fit:
    if not is_traced(task.data):
        return fit
    if native_scope.differentiates(task.data):
        own = traits.entries if batch and batch.varies("data.X") else 0
        member_bytes = 8 * (3 * own + _SCORE_ARRAYS * traits.n * traits.outputs)
        plans: Plans = (NativePlan(task.machine, task.memory, max(task.memory // member_bytes, 1)),)
    else:
        plans = tuple(map(XlaPlan, derivative_plans(traits, task.machine)))
    return with_warning(attach(plans, batch, task.data, fit, task.stop.tol))


def _by_xla(traits: Traits, batch: Batch | None, task: Task, unrounded: Unrounded) -> Fit:
    frozen = jax.tree.map(_frozen, task)
    if not is_traced(task.data):
        return xla.solve(traits, batch, frozen, unrounded)
    if is_staged(frozen):
        # If a jitted function closes over X, XLA would evaluate its products while compiling.
        task = task.with_data(X=lax.optimization_barrier(task.data.X))
        frozen = jax.tree.map(_frozen, task)
    # The search for the exact solution keeps no history, and takes all targets as one problem.
    is_plain = task.history_length is None and not are_independent(task.data)
    # In it, members with one X share a design, through which held-out rows could choose among many
    # minimisers. Traced weights may yet become such members, under `vmap`.
    may_hold_out = is_traced(task.data.weights) or (batch and batch.varies("data.weights"))
    if may_hold_out and not (batch and batch.varies("data.X")):
        is_plain &= traits.restrained and not traits.lacks_ridge
    if traits.planned and traits.exhaustive and is_plain and is_staged(frozen):
        return with_warning(_exact_if_differentiated(traits, batch, task))
    fit = xla.solve(traits, batch, frozen, {})
    plans = tuple(map(XlaPlan, derivative_plans(traits, task.machine)))
    return with_warning(attach(plans, batch, task.data, fit, task.stop.tol))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _exact_if_differentiated(traits: Traits, batch: Batch | None, task: Task) -> Attached:
    """A derivative needs the exact solution, so its search takes the place of the last stage."""
    fit = xla.solve(traits, batch, task, {})
    return fit, fit.status == Status.CONVERGED.value


def _exact_jvp(traits: Traits, batch: Batch | None, primals: Any, tangents: Any) -> Any:
    task = jax.tree.map(_frozen, primals[0])
    start = xla.begin(traits, batch, task)
    plans = tuple(map(XlaPlan, derivative_plans(traits, task.machine, completes=True)))
    attached = functools.partial(attach, plans, batch, fit=start, tol=task.stop.tol)
    return sparse_jvp(attached, primals[0].data, tangents[0].data)


_exact_if_differentiated.defjvp(_exact_jvp, symbolic_zeros=True)
