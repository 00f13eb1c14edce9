"""Cross-validating one problem: its folds are scored, and the best member is refitted."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxerm._core.caller import warn
from jaxerm._core.checks import as_flag, is_traced
from jaxerm._core.names import check_rows
from jaxerm._core.namespace import xp
from jaxerm._core.nan_derivative import nan_unless
from jaxerm._core.result import Result
from jaxerm._fitting import (
    Batch,
    Call,
    Fit,
    FitOptions,
    Status,
    read_call,
)
from jaxerm._fitting.targets import transposed
from jaxerm._runtime.devices import on_all_devices, on_device
from jaxerm._runtime.formula import Formula, eagerly
from jaxerm._runtime.machine import refuse_oversized
from jaxerm._selection.choice import choose
from jaxerm._selection.folds import Folds, Rows, read_folds
from jaxerm._selection.metrics import Metric, read_metric
from jaxerm._selection.scoring import Scores, held_out_scores, score_folds
from jaxerm.regularizers import Regularizer

_SCORE_BYTES = 24
"""What is kept of each fit in a fold: its metric, its training loss and its status."""


class CrossValidation(Result):
    """The held-out loss of each member of a sweep, and the best member refitted on all rows.

    From `cross_validate_batch`, all but `fold` have a leading axis of problems.

    Attributes:
        loss: The metric on the held-out rows, averaged over the folds, of shape (B,).
        stderr: Its standard error, from the spread between the folds.
        best: The index of the best metric among the members whose folds all converged, or among
            all members if there is none. A tie goes to the least training loss on the held-out
            rows, and then to the strongest regularizer.
        fit: The best member, fitted on all rows.
        regularizer: The best member's regularizer.
        fold: The first fold that held each row out, or -1 if none did, of shape (n,).
        fold_loss: The metric in each fold, of shape (folds, B).
        status: The `Status` of each of those fits.
        greater_is_better: Whether the metric is a score, such as R², and not a loss.
        scores: Each row's out-of-fold score: that of the best member in the row's `fold`, with any
            offset. It has shape (n,) or (n, K), and is NaN for a row that no fold held out.
    """

    loss: Array
    stderr: Array
    best: Array
    fit: Fit
    regularizer: Regularizer
    fold: Array
    fold_loss: Array
    status: Array
    greater_is_better: Array | None = None
    scores: Array | None = None

    @property
    def failed(self) -> Array:
        """The number of folds in which each member did not converge."""
        return eagerly(lambda codes: (codes != Status.CONVERGED.value).sum(-2), self.status)

    def columns(self) -> dict[str, Any]:
        *targets, member = np.indices(self.loss.shape)
        columns = {
            "member": member,
            "loss": self.loss,
            "stderr": self.stderr,
            "failed": self.failed,
        }
        return {"target": targets[-1], **columns} if targets else columns

    def heading(self) -> str:
        name = f"{self.status.shape[-2]}-fold cross-validation"
        name += ", greater being better" if np.asarray(self.greater_is_better).any() else ""
        if self.best.ndim:
            return f"{name} of {self.best.size} problems"
        return f"{name}: the best member is {self.best}"


class Procedure(NamedTuple):
    """The arguments of `cross_validate` that are not those of `sweep`."""

    key: Any
    folds: Any
    groups: Any
    metric: Any
    one_standard_error: bool
    progress: bool = False


def validate_one(
    procedure: Procedure, X: Any, y: Any, loss: Any, regularizer: Any, options: FitOptions
) -> tuple[CrossValidation, str]:
    """Do as `cross_validate`, but return the report of any failures with no warning."""
    call, batch = read_sweep(procedure, X, y, loss, regularizer, options)
    check_rows(X, y=y, groups=procedure.groups, folds=procedure.folds)
    data = call.task.data
    split = read_folds(procedure.key, procedure.folds, rows_of(call, procedure.groups))
    refuse_oversized_scores(split.count * batch.size)
    metric = read_metric(procedure.metric, data, call.classes)
    call = call._replace(task=on_all_devices(call.task))
    scores = score_folds(call.task, batch, metric, split, procedure.progress)
    return concluded(call, batch, None, scores, split, metric, procedure.one_standard_error)


def rows_of(call: Call, groups: Any) -> Rows:
    """Describe the rows that the folds divide."""
    data, labelled = call.task.data, call.classes is not None and not call.task.data.has_columns
    y = transposed(data.y) if data.has_columns else data.y
    return Rows(data.X, y, data.y if labelled else None, data.row_weights(), groups)


def read_sweep(
    procedure: Procedure, X: Any, y: Any, loss: Any, regularizer: Any, options: FitOptions
) -> tuple[Call, Batch]:
    """Check the arguments, and return the sweep that each fold runs."""
    as_flag("one_standard_error", procedure.one_standard_error)
    _refuse_batched(options.get("weights"))
    call = read_call("sweep", X, y, loss, regularizer, **options)
    assert call.batch is not None
    return call, call.batch


def _refuse_batched(weights: Any) -> None:
    if np.ndim(weights) > 1:
        raise ValueError(
            f"weights has shape {np.shape(weights)}, but cross-validation takes one for each row: "
            "they weigh the held-out rows too, so members with their own could not be compared."
        )


def refuse_oversized_scores(fits: int) -> None:
    """Raise if the scores of so many fits would not fit in memory."""
    refuse_oversized(
        f"The scores of {fits:,} fits", fits * _SCORE_BYTES, "Use fewer folds or members."
    )


def concluded(
    call: Call,
    batch: Batch,
    targets: Any,
    scores: Scores,
    folds: Folds,
    metric: Metric,
    one_standard_error: bool,
) -> tuple[CrossValidation, str]:
    """Choose the best member, for each of any `targets`, and refit it."""
    coefficients, scores = scores.coefficients, scores._replace(coefficients=None)
    unscored = is_traced(scores) or _warn_of_nan(scores)
    (members, merge), data = batch.split(call.task), call.task.data
    rule = batch, data.X.shape[1], bool(one_standard_error)
    mean, stderr, best, members = choose(
        *rule, metric.greater_is_better, data.regularizer, members, scores
    )
    shared = {k: a for k, a in call.unrounded.items() if not batch.varies(f"data.{k}")}
    call = call._replace(task=merge(members), batch=None, unrounded=shared)
    if targets is not None:
        winners = Batch(len(targets), batch.varying | {"data.y"})
        call = call._replace(task=call.task.with_data(y=targets), batch=winners)
    refit = call.solve()
    failures = call.failures(refit, scores.status)
    refit = _without_choice(refit, mean) if unscored else refit
    if coefficients is not None:
        coefficients = eagerly(lambda parts, k: [a[:, k] for a in parts], coefficients, best)
    held_out = held_out_scores(call.task, call.batch, folds, coefficients)
    rest = call.task.data.regularizer, folds.fold, scores.loss, scores.status
    found = CrossValidation(
        mean, stderr, best, refit, *on_device((*rest, metric.greater_is_better, held_out))
    )
    return found, failures


def _warn_of_nan(scores: Scores) -> bool:
    """Tell whether the metric failed on a fit that did not. Raise if it left nothing to choose."""
    places = np.argwhere(np.isnan(scores.loss) & (np.asarray(scores.status) == Status.CONVERGED))
    if len(places):
        *target, fold, member = places[0]
        whose = "".join(f" of target {k}" for k in target)
        fault = (
            f"The metric is NaN in {len(places)} fits, first in fold {fold} for member {member}"
            f"{whose}, as when a fold has one class or a constant target."
        )
        remedy = "Use fewer folds, or a metric that every fold defines."
        if np.isnan(scores.loss).any(-2).all():
            raise ValueError(f"{fault} No member is left to choose. {remedy}")
        warn(f"{fault} Those cannot be chosen, and a target with none left is NaN. {remedy}")
    return bool(len(places))


@Formula
def _without_choice(fit: Fit, mean: Array) -> Fit:
    lost = xp.isnan(mean).all(-1)

    def blanked(values: Array) -> Array:
        return nan_unless(
            ~lost.reshape(lost.shape + (1,) * (values.ndim - lost.ndim)), values, values
        )

    numbers = {
        name: blanked(getattr(fit, name)) for name in ("theta", "intercept", "objective", "gap")
    }
    return fit.replace(**numbers, status=xp.where(lost, Status.INVALID_INPUT.value, fit.status))
