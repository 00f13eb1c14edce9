"""The native engine: a task in the arrays of src/interface.h, and their results as a `Fit`.

The formulas use only operators and methods, so an eager call stays in NumPy and compiles nothing.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxerm import _native
from jaxerm._core.checks import is_traced, namespace, require
from jaxerm._core.control import vary_together
from jaxerm._designs import Compressed, SparseMatrix
from jaxerm._fitting.result import Fit
from jaxerm._fitting.task import Batch, Data, Task
from jaxerm._native import Arrays
from jaxerm._runtime.chunks import map_marked
from jaxerm._runtime.compilation import Program
from jaxerm.regularizers import GroupL1Penalty, L1Ball, L1Penalty, L2Ball, L2Penalty

MOST_UNKNOWNS = 528
"""Beyond so many coefficients, a dense Hessian for each lane of a vector is too slow."""
_MOST_FEATURES, _MOST_OUTPUTS = 1024, 128
"""The limits where one Gram matrix serves in its place."""
_MOST_WIDE_FEATURES = 256
_BALLS: dict[type, int] = {L1Ball: 1, L2Ball: 2}
_BY_OUTPUT = "y", "offset", "start", "right_sides"
"""The inputs that have a row for each output."""


def coupled_outputs(data: Data) -> int:
    """Count the outputs of one problem. Targets that nothing ties are problems of their own."""
    ties = data.loss._multiclass or isinstance(data.regularizer, GroupL1Penalty | L1Ball | L2Ball)
    return data.outputs if data.outputs and ties else 1


def unknowns(data: Data) -> int:
    """Count the coefficients and intercepts that the kernels solve for together."""
    return (data.X.shape[-1] + data.intercept) * coupled_outputs(data)


def is_narrow(data: Data) -> bool:
    """Tell whether the solvers that form a Gram matrix of all the columns take the data."""
    n, d = data.X.shape[-2:]
    if isinstance(data.X, SparseMatrix | Compressed) or d > max(n, _MOST_WIDE_FEATURES):
        return False
    shares_gram = isinstance(data.regularizer, L2Penalty | L2Ball) and data.loss.smooth
    shares_gram &= data.bounds is None and not data.holds
    shares_gram &= d <= _MOST_FEATURES and coupled_outputs(data) <= _MOST_OUTPUTS
    return shares_gram or unknowns(data) <= MOST_UNKNOWNS


def solve(task: Task, batch: Batch | None) -> Fit:
    """Solve a concrete task with valid values. The fit's leaves are NumPy arrays."""
    task = task.replace(machine=dataclasses.replace(task.machine, threads=None))  # All the cores.
    if batch is None:
        return _solve(jax.tree.map(np.asarray, task), ())
    marks = batch.marks(task)
    whole = jax.tree.map(lambda a, mark: np.asarray(a)[() if mark else None], task, marks)
    return _solve(whole, (batch.size,))


@functools.partial(Program, static=1)
def stage(batch: Batch | None, task: Task) -> Fit:
    """Solve a task within a compiled program, which divides a batch among the devices."""
    if batch is None:
        return _solve(vary_together(task), ())
    member = functools.partial(stage, None)
    spread = task.machine if batch.spread else None
    return map_marked(member, task, batch.marks(task), batch.size, spread)


def _solve(task: Task, members: tuple[int, ...]) -> Fit:
    inputs = {"tol": task.stop.tol, "max_steps": task.stop.max_steps.astype("f4")}
    if is_traced(task):
        inputs["is_valid"] = jax.numpy.float32(require(task.requirements()))
    if task.init is not None:
        inputs["start"] = coefficient_rows(task.data, *task.init)
    types = fit_types(task.data, task.stop.tol.dtype)  # X itself may not have been rounded.
    return as_fit(task.data, call(task.data, task, members, inputs, types))


def fit_types(data: Data, dtype: Any) -> Arrays:
    """Give the types of the results from which `as_fit` makes a fit."""
    shape = data.outputs or 1, data.X.shape[-1] + 1
    return {"coefficients": (shape, dtype), "summary": ((1, 4), dtype)}


def call(
    data: Data, limits: Any, members: tuple[int, ...], inputs: Arrays, results: Arrays
) -> Arrays:
    """Run the kernels on the data and further inputs, all of which have the members' axes.

    `limits` gives the `machine` and the `memory`. `results` has the own shape and the dtype of
    each. They come back with one more axis before their own, for the problems of the targets.
    """
    axes = len(members)
    outputs, kernels = coupled_outputs(data), _native.kernels()
    problems = (data.outputs or 1) // outputs
    assert kernels is not None

    def shaped(name: str, array: Any) -> Any:
        own = array.shape[axes:]
        rows = own[0] if name == "X" or (name in _BY_OUTPUT and len(own) == 2) else 1
        split = problems if name in _BY_OUTPUT and rows > 1 else 1
        return array.reshape(*array.shape[:axes], split, rows // split, math.prod(own) // rows)

    kind, design = _design(data, axes)
    inputs = design | _arrays(data, axes) | inputs
    arrays = {k: shaped(k, a) for k, a in inputs.items() if a is not None}
    types = {
        name: _native.Kind((*members, problems, min(rows, outputs), columns), np.dtype(dtype))
        for name, ((rows, columns), dtype) in results.items()
    }
    settings = _native.Settings(
        loss=_native.LOSSES.index(type(data.loss).__name__),
        ball=_BALLS.get(type(data.regularizer), 0),
        input=kind,
        features=data.X.shape[-1],
        outputs=outputs,
        has_intercept=data.intercept,
        threads=limits.machine.workers(2**10),
        memory=min(limits.memory, 2**62),
    )
    if is_traced(arrays):
        return vary_together(_native.stage(kernels, settings, arrays, types), arrays)
    return _native.run(kernels, settings, arrays, types)


def _design(data: Data, axes: int) -> tuple[_native.Input, Arrays]:
    if not isinstance(data.X, SparseMatrix | Compressed):
        return _native.Input.NARROW if is_narrow(data) else _native.Input.WIDE, {"X": data.X}
    # All members share a sparse X, so its leading axes have length one.
    X = Compressed.of(jax.tree.map(lambda part: part.reshape(part.shape[axes:]), data.X))
    parts = {name: getattr(X, name) for name in ("places", "entries", "indices", "starts")}
    parts = {k: a.reshape((1,) * axes + a.shape) for k, a in (parts | {"X": X.block}).items()}
    return _native.Input.SPARSE_ROWS if X.by_rows else _native.Input.SPARSE_COLUMNS, parts


def _arrays(data: Data, axes: int) -> Arrays:
    regularizer: Any = data.regularizer
    selects = isinstance(regularizer, L1Penalty | GroupL1Penalty)
    numbers = dict(vars(regularizer))
    numbers["l1" if selects else "l2"] = numbers.pop("lam", numbers.get("l2"))
    numbers["factors"] = numbers.pop("weights", None)
    if isinstance(regularizer, GroupL1Penalty):
        index = regularizer._index(data.X.shape[-1])
        numbers["groups"] = index.astype("i4").reshape((1,) * axes + (-1,))
        numbers["factors"] = jax.tree.map(lambda each: each[..., index], numbers["factors"])
    lower, upper = data.bounds or (None, None)
    rows = {"y": data.y, "weights": data.weights, "offset": data.offset}
    parameter = next(iter(jax.tree.leaves(data.loss)), None)
    return rows | numbers | {"loss_parameter": parameter, "lower": lower, "upper": upper}


def coefficient_rows(data: Data, theta: Any, intercept: Any) -> Any:
    """Lay θ and the intercept out by output. An intercept of None becomes NaN."""
    xp = namespace((theta, intercept))
    theta = theta.swapaxes(-1, -2) if data.outputs else theta[..., None, :]
    level = np.nan if intercept is None else intercept if data.outputs else intercept[..., None]
    level = xp.broadcast_to(xp.asarray(level, theta.dtype), theta.shape[:-1])
    return xp.concatenate([theta, level[..., None]], -1)


def theta_and_intercept(data: Data, rows: Any) -> tuple[Any, Any]:
    """Undo `coefficient_rows`."""
    if data.outputs:
        return rows[..., :-1].swapaxes(-1, -2), rows[..., -1]
    return rows[..., 0, :-1], rows[..., 0, -1]


def by_output(result: Any) -> Any:
    """Join the targets' problems in a result of `call` that has a row for each output."""
    return result.reshape(*result.shape[:-3], -1, result.shape[-1])


def as_fit(data: Data, results: Arrays) -> Fit:
    """Read a fit off the results. Several targets give their sums, and their worst status."""
    summary = by_output(results["summary"])
    objective, gap = summary[..., 0].sum(-1), summary[..., 1].sum(-1)
    if (count := summary.shape[-2]) > 1:  # The sums are rounded.
        gap += count * np.finfo(gap.dtype).eps * (objective + gap)
    counts = (summary[..., k].max(-1).astype(np.int32) for k in (2, 3))
    fit = Fit(
        *theta_and_intercept(data, by_output(results["coefficients"])), objective, gap, *counts
    )
    return fit.replace(through_origin=not data.intercept, link=data.loss.link)
