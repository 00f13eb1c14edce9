"""Cross-validating many problems, which are solved together if they differ in y alone."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.arrays import to_array, to_exact_array
from jaxerm._core.checks import is_staged
from jaxerm._core.names import by_name, check_rows, is_pandas, names_of
from jaxerm._fitting import (
    Batch,
    FitOptions,
    Task,
    read_call,
)
from jaxerm._runtime.chunks import map_parts, take
from jaxerm._runtime.devices import on_all_devices, on_device
from jaxerm._runtime.formula import eagerly
from jaxerm._runtime.progress import counted, in_parts
from jaxerm._selection import ridge
from jaxerm._selection.folds import Folds, Rows, read_folds
from jaxerm._selection.metrics import Metric, read_metric
from jaxerm._selection.scoring import Scores, score_folds
from jaxerm._selection.validation import (
    CrossValidation,
    Procedure,
    concluded,
    read_sweep,
    refuse_oversized_scores,
    rows_of,
    validate_one,
)

_MEMBER_COPIES = 16
"""A member's share of the budget, in copies of its targets and its θ."""


def validate_many(
    procedure: Procedure, X: Any, y: Any, loss: Any, regularizer: Any, options: FitOptions
) -> tuple[CrossValidation, str]:
    """Do as `cross_validate_batch`, but return the report of any failures with no warning."""
    weights, offset = options.get("weights"), options.get("offset", 0)
    has_outputs = losses.get(loss)._multiclass or np.ndim(y) > 2
    given = {"X": X, "y": y, "weights": weights, "offset": offset}
    axes = {"X": 2, "y": 1, "weights": 1, "offset": 1 + has_outputs}
    batched = {name: value for name, value in given.items() if _axes(value) > axes[name]}
    if not batched:
        raise ValueError(
            "X, y, the weights or the offset must have a batch axis, but X has shape "
            f"{np.shape(X)} and y shape {np.shape(y)}. For one problem use cross_validate."
        )
    if batched.keys() != {"y"}:
        return _one_by_one(procedure, {"X": X, "y": y, **options}, batched, loss, regularizer)
    by_row = {"groups": procedure.groups, "folds": procedure.folds, "weights": weights}
    check_rows(X, ["y"], y=y, **by_row, offset=offset if np.ndim(offset) == 1 else None)
    many = read_call("fit_batch", X, y, _first_member(loss), None, weights=weights)
    targets, classes = many.task.data.y, many.classes
    loss = many.task.data.loss if many.task.data.loss._multiclass else loss
    first = eagerly(lambda y: y[0].T, targets)
    call, batch = read_sweep(procedure, X, first, loss, regularizer, options)
    call = many._replace(task=on_all_devices(call.task))
    task, data = call.task, call.task.data
    rows = Rows(data.X, None, None, data.row_weights(), procedure.groups)
    split = read_folds(procedure.key, procedure.folds, rows)
    refuse_oversized_scores(len(targets) * split.count * batch.size)
    if (
        classes is not None and not data.loss._multiclass
    ):  # A function gets the first target's labels.
        classes = classes._replace(labels=classes.labels[0])
    metric = read_metric(procedure.metric, data.replace(y=targets), classes)
    general = functools.partial(_score_targets, task, batch, metric, split, procedure.progress)
    if ridge.applies(task, batch, metric, split, targets):
        scores = ridge.score_folds(task, targets, split)
        if (unproved := np.flatnonzero(scores.status.any((1, 2)))).size:
            scores.loss[unproved], scores.status[unproved], *_ = general(take(targets, unproved))
    else:
        scores = general(targets)
    return concluded(call, batch, targets, scores, split, metric, procedure.one_standard_error)


def _axes(value: Any) -> int:
    """Count the axes of an array, or of a list of arrays, frames or sparse matrices."""
    return 1 + _axes(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)


def _one_by_one(
    procedure: Procedure, shared: dict[str, Any], batched: dict[str, Any], loss: Any, grid: Any
) -> tuple[CrossValidation, str]:
    """Cross-validate problems that share no design, each as a batch of members in each fold."""
    if len(sizes := {len(value) for value in batched.values()}) > 1:
        found = ", ".join(f"{name} has {len(value)}" for name, value in batched.items())
        raise ValueError(f"Batch axes must have one length, but {found}.")
    if "X" in batched:
        if len(shapes := {np.shape(X) for X in batched["X"]}) > 1:
            raise ValueError(
                f"The designs must have one shape, but they have {sorted(shapes)}. Pad the "
                "narrower ones with columns of zeros."
            )
        batched["X"] = by_name(batched["X"], names_of(batched["X"]), "X", "X[0]")

    def member(k: int) -> dict[str, Any]:
        return {name: a.iloc[k] if is_pandas(a) else a[k] for name, a in batched.items()}

    def validate(own: dict[str, Any], procedure: Procedure) -> tuple[CrossValidation, str]:
        options: Any = shared | own
        X, y = options.pop("X"), options.pop("y")
        return validate_one(procedure._replace(progress=False), X, y, loss, grid, options)

    first: Any = shared | member(0)
    call = read_sweep(procedure, first.pop("X"), first.pop("y"), loss, grid, first)[0]
    check_rows(shared["X"], groups=procedure.groups, folds=procedure.folds)
    rows = rows_of(call, procedure.groups)
    rows = rows._replace(y=None, classes=None) if "y" in batched else rows
    rows = rows._replace(weights=np.ones(len(rows.weights))) if "weights" in batched else rows
    folds = read_folds(procedure.key, procedure.folds, rows)
    procedure = procedure._replace(folds=folds, groups=None)
    if is_staged(call.task, batched, folds):
        arrays = {name: to_array(value, name) for name, value in batched.items()}
        found, reports = jax.lax.map(lambda own: validate(own, procedure)[0], arrays), []
    else:
        problems = counted(range(sizes.pop()), procedure.progress, "problems")
        each, failures = zip(*(validate(member(k), procedure) for k in problems), strict=True)
        reports = [f"Problem {k}: {text}" for k, text in enumerate(failures) if text]
        if len({(jax.tree.structure(one), one.fit.theta.shape) for one in each}) > 1:
            raise ValueError(
                "The problems must have the same classes. Use the same labels in each, or for the "
                "softmax declare them by Softmax(K)."
            )
        found = on_device(jax.tree.map(lambda *parts: np.stack(parts), *each))
    same = take((found.fold, found.greater_is_better), 0)
    return found.replace(fold=same[0], greater_is_better=same[1]), "\n".join(reports[:3])


def _first_member(loss: Any) -> losses.Loss:
    return losses.get(loss).map_numbers(
        lambda a: eagerly(lambda b: b.ravel()[0], to_exact_array(a, "loss"))
    )


def _score_targets(
    task: Task, batch: Batch, metric: Metric, folds: Folds, progress: bool, targets: Any
) -> Scores:
    """Return scores of shape (targets, folds, members), from batches of every pair."""

    def score(some: Any) -> tuple[Array, Array, Array | None]:
        (members, merge), count = batch.split(task), len(some)
        members = take(members, np.tile(np.arange(batch.size, dtype=np.int32), count))
        every = merge(members).with_data(y=eagerly(lambda y: y.repeat(batch.size, 0), some))
        wide = Batch(count * batch.size, batch.varying | {"data.y"})
        found = score_folds(every, wide, metric, folds, False)
        return jax.tree.map(
            functools.partial(eagerly, lambda a: a.reshape(-1, count, batch.size).swapaxes(0, 1)),
            (found.loss, found.status, found.training_loss),
        )

    (n, d), itemsize = task.data.X.shape, task.data.X.dtype.itemsize
    each = _MEMBER_COPIES * batch.size * (task.data.outputs or 1) * (n + d) * itemsize
    longest, staged = max(task.memory // each, 1), is_staged(task, targets, folds)
    parts = functools.partial(map_parts, score, longest=longest, staged=staged)
    held_out = folds.weights(task.data.row_weights(), np.arange(folds.count, dtype=np.int32))[1]
    loss, status, training_loss = in_parts(parts, targets, progress=progress, label="targets")
    return Scores(loss, status, held_out.sum(1), training_loss)
