"""Cross-validation, of one target or of many."""

import functools
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np
from jax import Array

from jaxerm import losses
from jaxerm._core.arrays import to_array, to_exact_array
from jaxerm._core.caller import warn
from jaxerm._core.checks import as_flag, is_staged, is_traced
from jaxerm._core.names import by_name, check_rows, is_pandas, names_of
from jaxerm._core.namespace import xp
from jaxerm._core.nan_derivative import nan_unless
from jaxerm._core.result import Result
from jaxerm._fitting import (
    Batch,
    Call,
    ConvergenceWarning,
    Fit,
    FitOptions,
    Status,
    Task,
    read_call,
    takes_fit_options,
)
from jaxerm._fitting.targets import transposed
from jaxerm._runtime.chunks import map_parts, take
from jaxerm._runtime.devices import on_all_devices, on_device
from jaxerm._runtime.formula import Formula, eagerly
from jaxerm._runtime.machine import refuse_oversized
from jaxerm._runtime.progress import counted, in_parts
from jaxerm._selection import ridge
from jaxerm._selection.choice import choose
from jaxerm._selection.folds import Folds, Rows, read_folds
from jaxerm._selection.metrics import Metric, read_metric
from jaxerm._selection.scoring import Scores, held_out_scores, score_folds
from jaxerm.regularizers import Regularizer

_MEMBER_COPIES = 16
"""A member's share of the budget, in copies of its targets and its θ."""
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


@takes_fit_options
def cross_validate(
    key: Array,
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer | None = None,
    *,
    folds: Any = 5,
    groups: Any = None,
    metric: Any = None,
    one_standard_error: bool = False,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> CrossValidation:
    """Run `sweep` in each fold, and refit the best member. The losses are differentiable.

    A fold is a vector of weights, so X is never copied. The other options are those of `sweep`,
    but the members share the weights.

    Args:
        key: What draws the folds, if `folds` is their number.
        folds: Their number, in which case classes are stratified. Or each row's fold, with -1 for
            a row that is never held out; a scikit-learn splitter; or pairs (training, held-out)
            of index arrays.
        groups: A label for each row. Rows that share one are held out together. A splitter is
            handed them, and decides for itself.
        metric: What scores the held-out rows; by default the training loss. It is "accuracy",
            "auc", "r2", "deviance", a loss, or a function. A function is called as f(y, predicted
            values) for a regression, and as f(y, scores) for classes, and first on a few perfect
            and wrong predictions, which show whether greater is better. It returns a value for
            each row, of which the weighted mean is taken, or one value in all. It gets unequal
            weights as `sample_weight` if it has that parameter.
        one_standard_error: Whether the best member is the strongest regularizer whose metric is
            within one standard error of the best (Breiman et al., 1984).

    >>> X = jax.random.normal(jax.random.key(0), (40, 2))
    >>> penalties = je.L2Penalty([10.0, 1e-3])
    >>> int(je.cross_validate(jax.random.key(1), X, X[:, 0], "square", penalties).best)
    1
    """
    procedure = Procedure(key, folds, groups, metric, one_standard_error, progress)
    return _reported(*validate_one(procedure, X, y, loss, regularizer, options))


@takes_fit_options
def cross_validate_batch(
    key: Array,
    X: Any,
    y: Any,
    loss: str | losses.Loss,
    regularizer: Regularizer | None = None,
    *,
    folds: Any = 5,
    groups: Any = None,
    metric: Any = None,
    one_standard_error: bool = False,
    progress: bool = False,
    **options: Unpack[FitOptions],
) -> CrossValidation:
    """Do as `cross_validate` for each of B problems, which share the folds.

    As in `fit_batch`, any of these may have a batch axis: y of shape (B, n), X of shape (B, n, d),
    such as the layers of a network, and the weights or the offset, of shape (B, n). Pad narrower
    designs with columns of zeros. The folds are stratified only if the problems share y.

    Problems that differ in y alone are solved together, as many at a time as fit in `memory`.
    Outside `jit`, ridge regression then takes one decomposition for each fold, whatever the number
    of targets and strengths.

    >>> X = jax.random.normal(jax.random.key(0), (40, 2))
    >>> y = jnp.stack([X[:, 0], jnp.ones(40).at[::2].set(-1)])
    >>> penalties = je.L2Penalty([10.0, 1e-3])
    >>> je.cross_validate_batch(jax.random.key(1), X, y, "square", penalties).best.tolist()
    [1, 0]
    """
    procedure = Procedure(key, folds, groups, metric, one_standard_error, progress)
    return _reported(*validate_many(procedure, X, y, loss, regularizer, options))


def _reported(found: CrossValidation, failures: str) -> CrossValidation:
    if failures:
        warn(failures, ConvergenceWarning)
    return found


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
    call, batch = _read_sweep(procedure, X, y, loss, regularizer, options)
    check_rows(X, y=y, groups=procedure.groups, folds=procedure.folds)
    data = call.task.data
    split = read_folds(procedure.key, procedure.folds, _rows_of(call, procedure.groups))
    _refuse_oversized_scores(split.count * batch.size)
    metric = read_metric(procedure.metric, data, call.classes)
    call = call._replace(task=on_all_devices(call.task))
    scores = score_folds(call.task, batch, metric, split, procedure.progress)
    return _concluded(call, batch, None, scores, split, metric, procedure.one_standard_error)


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
    call, batch = _read_sweep(procedure, X, first, loss, regularizer, options)
    call = many._replace(task=on_all_devices(call.task))
    task, data = call.task, call.task.data
    rows = Rows(data.X, None, None, data.row_weights(), procedure.groups)
    split = read_folds(procedure.key, procedure.folds, rows)
    _refuse_oversized_scores(len(targets) * split.count * batch.size)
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
    return _concluded(call, batch, targets, scores, split, metric, procedure.one_standard_error)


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
    call = _read_sweep(procedure, first.pop("X"), first.pop("y"), loss, grid, first)[0]
    check_rows(shared["X"], groups=procedure.groups, folds=procedure.folds)
    rows = _rows_of(call, procedure.groups)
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


def _rows_of(call: Call, groups: Any) -> Rows:
    data, labelled = call.task.data, call.classes is not None and not call.task.data.has_columns
    y = transposed(data.y) if data.has_columns else data.y
    return Rows(data.X, y, data.y if labelled else None, data.row_weights(), groups)


def _read_sweep(
    procedure: Procedure, X: Any, y: Any, loss: Any, regularizer: Any, options: FitOptions
) -> tuple[Call, Batch]:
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


def _refuse_oversized_scores(fits: int) -> None:
    refuse_oversized(
        f"The scores of {fits:,} fits", fits * _SCORE_BYTES, "Use fewer folds or members."
    )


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


def _concluded(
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
