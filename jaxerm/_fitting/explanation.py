"""A plan in words."""

import inspect
from collections.abc import Iterator
from typing import Any

from jaxerm import _native
from jaxerm._core.arrays import format_bytes
from jaxerm._core.checks import is_staged
from jaxerm._designs import Summation
from jaxerm._fitting import native_scope
from jaxerm._fitting.native import is_narrow
from jaxerm._fitting.plan import Path, Plan, Stage, plan
from jaxerm._fitting.task import Batch, Task
from jaxerm._fitting.traits import Traits
from jaxerm._runtime.machine import Machine
from jaxerm.solvers._crossover import Crossover


def describe(task: Task, batch: Batch | None) -> str:
    """Write one labelled line for each choice."""
    traits = Traits.of(task, batch)._replace(eager=not is_staged(task))
    if native_scope.serves(task, traits):
        route = _native_lines(task, batch)
    else:
        route = _xla_lines(task, batch, traits, plan(traits, batch, task.machine))
    return "\n".join(f"{label:15}{text}" for label, text in (*_setting(task, traits), *route))


def _setting(task: Task, traits: Traits) -> Iterator[tuple[str, str]]:
    data, machine = task.data, task.machine
    regularizer = type(data.regularizer).__name__.replace("NoPenalty", "no regularizer")
    parts = [
        f"{traits.n:,} × {traits.d:,} in {data.X.dtype}",
        type(data.loss).__name__,
        regularizer,
    ]
    parts += [f"{traits.outputs:,} outputs"] * (traits.outputs > 1)
    parts += ["bounds"] * (data.bounds is not None) + ["an offset"] * (data.offset is not None)
    yield "problem", ", ".join(parts + ["an intercept"] * traits.intercept)
    budget = f"a budget of {format_bytes(task.memory)}"
    yield "machine", f"{machine.devices} × {machine.platform}, {budget}"


def _native_lines(task: Task, batch: Batch | None) -> Iterator[tuple[str, str]]:
    kernels, threads = _native.kernels(), task.machine.workers(2**10)
    assert kernels is not None
    yield "engine", f"native, built for {kernels.instruction_set}, on up to {threads} threads"
    if batch is not None:
        yield "batch", f"{batch.size:,} members"
    if is_narrow(task.data):
        smooth, kinked = "The proximal Newton method", "An interior-point method"
    else:
        smooth = "The projected Newton method, with conjugate gradients on a working set"
        kinked = "Dual coordinate ascent, or the method of multipliers"
    yield "solver", f"{smooth if task.data.loss.smooth else kinked}, with iterates in float64."


def _xla_lines(
    task: Task, batch: Batch | None, traits: Traits, plan: Plan
) -> Iterator[tuple[str, str]]:
    machine, route = task.machine, plan.route
    reason = native_scope.obstacle(task, traits)
    yield "engine", f"xla, since the native one does not serve: {reason}"
    if batch is not None:
        yield "batch", _batch(batch, traits, plan, machine)
    padding = [f"{plan.rows:,} rows"] * (plan.rows > traits.n)
    padding += [f"{plan.members:,} members"] * (batch is not None and plan.members > batch.size)
    if padding:
        yield "padding", f"to {' and '.join(padding)}, so that nearby sizes share a compilation"
    design = [
        "sparse" if traits.sparse else "dense",
        *["centred"] * traits.intercept,
        *["in its row space"] * route.form.row_space,
    ]
    if traits.sparse:
        design += [f"{traits.entries:,} entries stored, {traits.dense_columns:,} dense columns"]
    design += ["as given" if route.form.row_major else "transposed"] * (not traits.sparse)
    if route.form.rows_per_block < plan.rows:
        design += [f"read {route.form.rows_per_block:,} rows at a time"]
    summation = Summation.TREE if traits.sparse else route.form.summation
    yield "design", f"{', '.join(design)}; rows are summed by {summation.value}"
    yield "linear solver", _named(route.linear_solver)
    for index, stage in enumerate(route.stages):
        when = "Only for members that need it" if index else ""
        when += ", and compiled only then" if index >= plan.first_stages else ""
        lines = [*_methods(task, stage), *[f"{when}."] * bool(when)]
        yield from zip([f"stage {index + 1}", *[""] * len(lines)], lines, strict=False)
    if plan.fallback is not None:
        yield "fallback", "A member that float32 cannot settle is solved again in float64."


def _methods(task: Task, stage: Stage) -> list[str]:
    solver = stage.solver or task.solver
    methods = [*solver.methods, solver] if isinstance(solver, Crossover) else [solver]
    lines = [_named(method) for method in (*methods, *stage.finishers)]
    correction = "The dual point is projected on Xᵀs = 0 for features with little or no penalty."
    return lines + [correction] * (stage.corrector is not None)


def _batch(batch: Batch, traits: Traits, plan: Plan, machine: Machine) -> str:
    designs = "each with its own design" if batch.own_designs(traits.holds) else "on one design"
    at_once = min(plan.shared_chunk or plan.chunk, plan.path.width if plan.path else plan.members)
    text = f"{batch.size:,} members {designs}, up to {at_once:,} at a time"
    if isinstance(plan.path, Path):
        return f"{text}, started from a path through {plan.path.anchors} of them"
    if plan.path is not None:
        return f"{text}, each started from those with a stronger penalty"
    threads = 1 if plan.shared_chunk else machine.workers(plan.threads)
    return f"{text} on each of {threads} threads" if threads > 1 else text


def _named(method: Any) -> str:
    """Give an algorithm's name, and the first line of its docstring."""
    summary = (inspect.getdoc(method) or "").partition("\n")[0]
    return f"{type(method).__name__}: {summary}"
