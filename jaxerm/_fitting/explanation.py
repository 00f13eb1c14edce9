"""A plan in words."""

import inspect
from collections.abc import Iterator
from typing import Any

from jaxerm import _native
from jaxerm._core.arrays import format_bytes
from jaxerm._designs import Summation
from jaxerm._fitting import native_scope
from jaxerm._fitting.native import is_narrow
from jaxerm._fitting.task import Batch, Task
from jaxerm._fitting.traits import Traits
from jaxerm._fitting.xla.plan import Checks, Stage, plan
from jaxerm._fitting.xla.targets import are_independent


def describe(task: Task, batch: Batch | None) -> str:
    """Write one labelled line for each choice."""
    traits = Traits.of(task, batch)
    if native_scope.serves(task, traits):
        route = _native_lines(task, batch)
    else:
        route = _xla_lines(task, batch, traits)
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


def _xla_lines(task: Task, batch: Batch | None, traits: Traits) -> Iterator[tuple[str, str]]:
    reason = native_scope.obstacle(task, traits)
    yield "engine", f"xla, since the native one does not serve: {reason}"
    if are_independent(task.data):
        size, varying = (batch.size, batch.varying) if batch else (1, frozenset())
        batch, traits = (
            Batch(size * traits.outputs, varying | {"data.y"}),
            traits._replace(outputs=1),
        )
    stages = plan(traits, batch, task.machine).stages
    if batch is not None:
        yield "batch", _batch(batch, traits, stages[0])
    form = stages[0].form
    design = [
        "sparse" if traits.sparse else "dense",
        *["centred"] * traits.intercept,
        *["in its row space"] * form.row_space,
    ]
    if traits.sparse:
        design += [f"{traits.entries:,} entries stored, {traits.dense_columns:,} dense columns"]
    design += ["as given" if form.row_major else "transposed"] * (not traits.sparse)
    if form.rows_per_block < traits.n:
        design += [f"read {form.rows_per_block:,} rows at a time"]
    summation = Summation.TREE if traits.sparse else form.summation
    yield "design", f"{', '.join(design)}; rows are summed by {summation.value}"
    yield "linear solver", _named(stages[0].linear_solver)
    for index, stage in enumerate(stages):
        is_optional = index > 0 and not stages[index - 1].narrowed
        lines = [*_methods(stage.solver or task.solver), *_notes(stage, is_optional)]
        yield from zip([f"stage {index + 1}", *[""] * len(lines)], lines, strict=False)


def _methods(solver: Any) -> list[str]:
    return [_named(solver), *(_methods(solver.inner) if hasattr(solver, "inner") else [])]


def _notes(stage: Stage, is_optional: bool) -> list[str]:
    checks = stage.checks or Checks()
    notes = {
        "It runs in float64.": stage.widened,
        "It runs in float32, to find a start for the next stage.": stage.narrowed,
        "Of several minimisers, it gives the shortest.": checks.minimises_norm,
        "It looks for a direction along which the loss falls for ever.": checks.seeks_separation,
        "The dual point is projected on Xᵀs = 0 for features with little or no penalty.": (
            checks.corrector
        ),
        "Only members that need it take it. Outside jit it is compiled only then.": is_optional,
    }
    return [note for note, holds in notes.items() if holds]


def _batch(batch: Batch, traits: Traits, stage: Stage) -> str:
    designs = "each with its own design" if traits.own_designs(batch) else "on one design"
    at_once = min(stage.chunk, stage.anchors or batch.size)
    text = f"{batch.size:,} members {designs}, up to {at_once:,} at a time"
    return f"{text}, started from a path through {stage.anchors} of them" if stage.anchors else text


def _named(method: Any) -> str:
    """Give an algorithm's name, and the first line of its docstring."""
    summary = (inspect.getdoc(method) or "").partition("\n")[0]
    return f"{type(method).__name__}: {summary}"
