"""Prediction intervals and sets that cover a new row's target, whatever the data's distribution."""

import functools
import math
from typing import Any, Literal, Unpack

import jax
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import matmul
from jaxerm._core.arrays import is_sparse
from jaxerm._core.checks import (
    cast,
    finite,
    is_staged,
    is_traced,
    namespace,
    plain_scalar,
    require,
    within,
)
from jaxerm._core.module import static
from jaxerm._core.names import Names, by_name, check_rows
from jaxerm._core.namespace import xp
from jaxerm._core.result import Result
from jaxerm._designs import as_matrix
from jaxerm._designs.matrices import take_rows, zero_columns
from jaxerm._fitting import (
    Batch,
    Call,
    ConvergenceError,
    Data,
    DerivativePlan,
    Fit,
    FitOptions,
    Traits,
    derivative_plans,
    fitted_values,
    linear_scores,
    read_call,
    solve,
    takes_fit_options,
)
from jaxerm._fitting.smooth import SmoothProblem
from jaxerm._fitting.targets import read_offset
from jaxerm._fitting.xla.layout import LARGEST_FACTOR
from jaxerm._runtime.chunks import map_parts
from jaxerm._runtime.devices import on_device
from jaxerm._runtime.formula import Formula, eagerly
from jaxerm._selection.refits import dense, members_at_once, refits_without_each
from jaxerm.losses import Loss, Square
from jaxerm.regularizers import Regularizer

_PAIRS_AT_ONCE = 2**22
"""How many pairs of a training row and a new row to hold at a time."""
_FEWEST_REFITS = 64
_TIED_UNITS = 16
"""Losses within this many ε are equal. A tie keeps a label, so rounding can only add to a set."""


class Conformal(Result):
    """For each of m new rows, an interval or a set of classes. See `conformal`.

    Attributes:
        guaranteed: The proved least probability that a new row's target is covered.
        level: The coverage that was asked for, which the method nearly has in practice.
        method: "jackknife+" or "full".
        lower, upper: The ends of each interval, of shape (m,), or None for classes.
        sets: Whether each class is in each row's set, of shape (m, K), or None for a regression.
        p_values: For classes, the share of the n + 1 rows whose loss is at least the new row's.
        classes: The labels of the K columns of `sets`.
    """

    guaranteed: float = static()
    level: float = static()
    method: str = static()
    lower: Array | None = None
    upper: Array | None = None
    sets: Array | None = None
    p_values: Array | None = None
    classes: Names | None = static(default=None)

    def columns(self) -> dict[str, Any]:
        if self.sets is None:
            return {"lower": self.lower, "upper": self.upper}
        names = self.classes or [f"class {k}" for k in range(self.sets.shape[-1])]
        return dict(zip(map(str, names), np.moveaxis(np.asarray(self.sets), -1, 0), strict=True))

    def heading(self) -> str:
        kind = "intervals" if self.sets is None else "sets"
        proved = f"coverage of at least {self.guaranteed:.4g} is proved"
        return f"Conformal {kind} ({self.method}) at level {self.level:.4g}; {proved}"


@takes_fit_options
def conformal(
    X: Any,
    y: Any,
    X_new: Any,
    loss: str | Loss,
    regularizer: Regularizer | None = None,
    *,
    level: float = 0.9,
    method: Literal["jackknife+", "full"] | None = None,
    offset_new: Any = None,
    **options: Unpack[FitOptions],
) -> Conformal:
    """Give each row of X_new an interval, or a set of classes, that covers its target.

    Write α = 1 - level. The guarantee is on average over the data and the new row, and needs only
    that all n + 1 rows are exchangeable, and that the regularizer was chosen without them. Too few
    rows for the level give an infinite interval, or every class. A refit that fails raises
    `ConvergenceError`; inside `jit` it gives NaN ends or p-values, and every class.

    Args:
        method: "jackknife+" (Barber, Candès, Ramdas and Tibshirani, 2021) serves any regression,
            by n refits, and guarantees 1 - 2α. "full" (Vovk, Gammerman and Shafer, 2005) guarantees
            1 - α. It serves classes, by a refit for each new row and class, and the square loss
            under an `L2Penalty` or none, in closed form, as the least interval that holds the set.
            By default a regression takes the first, and a classifier the second.
        offset_new: The offset of the new rows, if the fit has one.

    >>> X, y = jnp.ones((9, 1)), jnp.arange(9.0)
    >>> found = je.conformal(X, y, X[:1], "square", level=0.8)
    >>> found.lower.round(4).tolist(), found.upper.round(4).tolist()
    ([0.0], [8.0])
    """
    if is_traced(level) or np.ndim(level):
        raise ValueError("level must be one concrete number.")
    require([within("level", level, 0, 1, "()")])
    if options.get("weights") is not None:
        raise ValueError("conformal takes no weights, since its rows must be exchangeable.")
    if (options.get("offset") is None) != (offset_new is None):
        raise ValueError("offset= and offset_new= go together: pass both, or neither.")
    if method not in (None, "jackknife+", "full"):
        raise ValueError(f"method must be 'jackknife+', 'full' or None, but it is {method!r}.")
    call = read_call("fit", X, y, loss, regularizer, **options)
    data, level = call.task.data, float(str(plain_scalar(level)))
    method = method or ("full" if data.loss._classifies else "jackknife+")
    _refuse_unserved(call, method)
    check_rows(X_new, offset=offset_new)
    if np.ndim(X_new) != 2 or not np.shape(X_new)[0]:
        raise ValueError(f"X_new must be a matrix of rows, but has shape {np.shape(X_new)}.")
    new = as_matrix(by_name(X_new, call.feature_names, "X_new"), to_score=True)
    if new.shape[1] != data.X.shape[1]:
        raise ValueError(f"X_new must have {data.X.shape[1]} columns, but has shape {new.shape}.")
    offset = read_offset(offset_new, new.shape[:1], data.X.dtype, data.outputs)
    require([finite("X_new", new), *([] if offset is None else [finite("offset_new", offset)])])
    # A target is kept if at least this many training rows conform no better.
    rank = math.floor(round((1 - level) * (data.X.shape[0] + 1), 9))

    result = functools.partial(Conformal, level=level, method=method)
    if method == "jackknife+":
        lower, upper = on_device(_jackknife_plus(call, new, offset, rank))
        return result(max(round(2 * level - 1, 12), 0.0), lower=lower, upper=upper)
    if not data.loss._classifies:
        lower, upper = on_device(_full_ridge(call, new, offset, rank))
        return result(level, lower=lower, upper=upper)
    counts = _full_classes(call, dense(new), offset)
    sets, p_values = on_device((~(counts < rank), (counts + 1) / (data.X.shape[0] + 1)))
    assert call.classes is not None
    labels = call.classes.labels
    classes = (
        None if is_traced(labels) else tuple(np.asarray(call.classes.as_given(labels)).tolist())
    )
    return result(level, sets=sets, p_values=p_values, classes=classes)


def _refuse_unserved(call: Call, method: str) -> None:
    data, traits = call.task.data, Traits.of(call.task)
    if data.has_columns:
        raise ValueError("conformal takes one target for each row. Call it on each column of y.")
    if data.loss._classifies and method != "full":
        raise ValueError("jackknife+ gives intervals for a regression. For classes use 'full'.")
    is_ridge = type(data.loss) is Square and traits.has_terms
    is_ridge &= not (traits.kinked or traits.constrained) and traits.d <= LARGEST_FACTOR
    if method == "full" and not (data.loss._classifies or is_ridge):
        raise ValueError(
            "method='full' serves classes, and the square loss under an L2Penalty or none with up "
            f"to {LARGEST_FACTOR:,} features. For any other regression use 'jackknife+'."
        )


def _require_converged(call: Call, fits: Fit) -> None:
    if report := call.failures(fits):
        raise ConvergenceError(f"The guarantee needs every refit. {report}")


def _new_rows(call: Call, new: Any, offset: Any, function: Any, longest: int) -> Any:
    """Call function(rows, offset) on the new rows, a part at a time."""

    def part(chosen: Any) -> Any:
        own = None if offset is None else eagerly(lambda a, k: a[..., k], offset, chosen)
        rows = take_rows(new, chosen) if is_sparse(new) else eagerly(lambda a, k: a[k], new, chosen)
        return function(cast(rows, call.task.data.X.dtype), own)

    every = np.arange(new.shape[0], dtype=np.int32)
    return map_parts(part, every, max(longest, 1), is_staged(call.task, new, offset))


def _jackknife_plus(call: Call, new: Any, offset: Any, rank: int) -> tuple[Array, Array]:
    data = call.task.data
    fits, own = refits_without_each(call)
    _require_converged(call, fits)
    left_out = fitted_values(data.loss.link, own)

    def ends(rows: Any, offset: Any) -> tuple[Array, Array]:
        scores = linear_scores(False, fits.theta, fits.intercept, rows, offset)
        predicted = fitted_values(data.loss.link, scores)
        return _order_statistics(rank, predicted, data.y, left_out, fits.converged)

    return _new_rows(call, new, offset, ends, _PAIRS_AT_ONCE // max(data.X.shape))


@functools.partial(Formula, static=1)
def _order_statistics(rank: int, predicted: Array, y: Array, left_out: Array, solved: Array) -> Any:
    """Return the rank-th smallest of μ₋ᵢ(x) - Rᵢ, and the rank-th largest of μ₋ᵢ(x) + Rᵢ."""
    residuals, blank = xp.abs(y - left_out)[:, None], xp.where(solved.all(), 0 * y[0], np.nan)
    if not rank:
        return 0 * predicted[0] - np.inf + blank, 0 * predicted[0] + np.inf + blank
    lower, upper = xp.sort(predicted - residuals, 0), xp.sort(predicted + residuals, 0)
    return lower[min(rank, len(y)) - 1] + blank, upper[-min(rank, len(y))] + blank


def _full_ridge(call: Call, new: Any, offset: Any, rank: int) -> tuple[Array, Array]:
    task, n = call.task, call.task.data.X.shape[0]
    # A refit averages over n + 1 rows, which weighs the penalty more against their sum.
    task = task.with_data(X=dense(task.data.X), regularizer=_stronger(n, task.data.regularizer))
    fit = call._replace(task=task).solve()
    _require_converged(call, fit)
    plan = derivative_plans(Traits.of(task), task.machine)[-1]
    ends = functools.partial(_ridge_ends, plan, rank, task.data, fit)
    lower, upper = _new_rows(call, new, offset, ends, _PAIRS_AT_ONCE // n)
    if not is_traced(lower) and np.isnan(lower).any():
        raise ValueError(
            "method='full' needs a unique fit, and the columns are collinear or more than the "
            "rows. Add an L2Penalty, or use 'jackknife+'."
        )
    return lower, upper


@functools.partial(Formula, static=1)
def _stronger(n: int, regularizer: Regularizer) -> Regularizer:
    return regularizer._scaled((n + 1) / n)


@functools.partial(Formula, static=2)
def _ridge_ends(
    plan: DerivativePlan, rank: int, data: Data, fit: Fit, rows: Any, offset: Any
) -> Any:
    """Return the ends of the full conformal set for ridge regression.

    Add the row (x, z), and let t be its residual. Then z = x·θ + (1 + h)t, and row i has the
    residual eᵢ - cᵢt, where h = xᵀG⁻¹x and cᵢ = xᵢᵀG⁻¹x for the penalised Gram matrix G of X.
    """

    def ends(data: Data, fit: Fit, rows: Any, offset: Array | None) -> tuple[Array, Array]:
        problem = SmoothProblem.of(data)
        x = problem.solution_near(fit)
        u = problem.loss_inputs(x)
        inverse, regular = problem.inverse(problem.hessian(problem.curvature(u)))
        rows = zero_columns(rows, data.regularizer._held()) if data.holds else rows
        if problem.centre is not None:
            rows = xp.column_stack([rows - problem.centre, xp.ones_like(rows[:, 0])])
        solved = matmul(rows, inverse) / u.shape[1]
        h, c = (solved * rows).sum(1), matmul(problem.A, solved.T).T
        centre = matmul(rows, x[0]) + (0 if offset is None else offset)
        centre = xp.where(regular & fit.converged, centre, np.nan)
        return tuple(centre + side * (1 + h) * _reach(-side * u, c, rank) for side in (-1, 1))

    return plan.call(ends, data, fit, rows, offset)


def _reach(e: Array, c: Array, rank: int) -> Array:
    """Return the greatest t >= 0 at which |eᵢ - cᵢt| >= t for at least `rank` rows i.

    A row counts at t = 0, stops at its first positive root, and counts again from any second.
    """
    e = xp.where(e == 0, np.finfo(np.float32).tiny, e)
    roots = xp.stack([e / (c + 1), e / (c - 1)])
    roots = xp.sort(xp.where(roots > 0, roots, np.inf), 0)
    changes = xp.concatenate([xp.where(roots[0] < np.inf, -1, 0), roots[1] < np.inf], 1)
    roots = xp.concatenate([*roots], 1)
    order = xp.argsort(roots, 1)
    roots, changes = (xp.take_along_axis(a, order, 1) for a in (roots, changes))
    after = c.shape[1] + xp.cumsum(changes, 1)
    farthest = xp.where(after - changes >= rank, roots, 0).max(1)
    return xp.where(after[:, -1] >= rank, np.inf, farthest)


def _full_classes(call: Call, new: Any, offset: Any) -> Array:
    """For each new row and class, count the training rows whose loss is at least the new row's."""
    task, data = call.task, call.task.data
    X, n = dense(data.X), data.X.shape[0]
    codes = np.asarray(np.arange(data.outputs) if data.outputs else [-1, 1], data.y.dtype)

    def counted(rows: Any, offset: Any) -> Array:
        """One design holds each new row once for each class, and each member weighs one copy."""
        own, size = namespace((X, data.y, data.offset, rows, offset)), len(rows) * len(codes)

        def joined(old: Any, added: Any, axis: int) -> Any:
            return own.concatenate([old, own.repeat(own.asarray(added), len(codes), axis)], axis)

        weights = np.hstack([np.ones((size, n), X.dtype), np.eye(size, dtype=X.dtype)])
        y = own.concatenate([data.y, np.tile(codes, len(rows))])
        offset = None if offset is None else joined(data.offset, offset, -1)
        extended = task.with_data(X=joined(X, rows, 0), y=y, weights=weights, offset=offset)
        fits = solve(extended, Batch(size, frozenset({"data.weights"})))
        _require_converged(call, fits)
        return _no_better(n, len(codes), extended.data, fits)

    refits = min(max(n // 4, _FEWEST_REFITS), members_at_once(call) // 2)
    counts = _new_rows(call, new, offset, counted, refits // len(codes))
    return counts if is_traced(counts) else jax.device_get(counts)


@functools.partial(Formula, static=2)
def _no_better(n: int, classes: int, data: Data, fits: Fit) -> Array:
    scores = linear_scores(bool(data.outputs), fits.theta, fits.intercept, data.X, data.offset)
    losses = data.loss(data.y, scores)
    eps = np.finfo(losses.dtype).eps
    # Losses that the solver cannot tell apart count as tied, as do those of rows on a kink.
    error = xp.sqrt(xp.maximum(fits.gap, eps * fits.objective) * fits.objective)
    own = (xp.diagonal(losses[:, n:]) * (1 - _TIED_UNITS * eps) - error)[:, None]
    counts = (losses[:, :n] >= own).sum(1).astype(losses.dtype)
    return xp.where(fits.converged, counts, np.nan).reshape(-1, classes)
