"""What a fit returns, and the predictions that it makes."""

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxerm._core.arithmetic import matmul
from jaxerm._core.checks import finite, is_traced, require
from jaxerm._core.labels import Classes
from jaxerm._core.module import static
from jaxerm._core.names import Names, are_positions, by_output
from jaxerm._core.namespace import numpy_version, stop_gradient, xp
from jaxerm._core.predictors import require_offset, rows_for
from jaxerm._core.result import SHOWN_ROWS, Result, format_table
from jaxerm._designs import Matrix, SparseMatrix, as_matrix
from jaxerm._fitting.status import Circumstances, ConvergenceError, Status, failure_report
from jaxerm._fitting.targets import read_offset
from jaxerm._runtime.chunks import take
from jaxerm._runtime.formula import Formula, eagerly
from jaxerm._runtime.machine import refuse_oversized

if TYPE_CHECKING:
    import pandas

_SHOWN_MEMBERS = 6


class Fit(Result):
    """A solution with its certificate. The fields of a batched fit have leading batch axes.

    Attributes:
        theta: The coefficients, of shape (d,), or (d, K) with K classes or targets.
        intercept: The intercept, or 0 if none was fitted; with K outputs, one for each.
        objective: The weighted mean loss plus the penalty.
        gap: A duality gap, which proves that objective - optimum <= gap. Rounding is charged to it.
        steps: The number of steps taken.
        status: A `Status` value.
        history: With `history=True`, the objective at the start and after each step, then NaN.
        feature_names: A tuple of the columns of X if it was a DataFrame, and otherwise None.
        through_origin: Whether it was fitted with no intercept, which certificates make use of.
        link: What `predict` makes of a score. See `Loss.link`.
        output_names: A tuple of the columns of y if it was a DataFrame of several targets.
        labels, label_names: What `classes` reads: each member's labels as an array, which are
            places in a tuple of names if they are text. A regression has neither.
        has_offset: Whether it was fitted with an offset, and so needs one to score rows.
    """

    theta: Array
    intercept: Array
    objective: Array
    gap: Array
    steps: Array
    status: Array
    history: Array | None = None
    feature_names: Names | None = static(default=None)
    through_origin: bool = static(default=False)
    link: str | None = static(default=None)
    output_names: Names | None = static(default=None)
    labels: Array | None = None
    label_names: Names | None = static(default=None)
    has_offset: bool = static(default=False)

    @property
    def outputs(self) -> int | None:
        """The number of scores for each row, or None if there is just one."""
        return self.theta.shape[-1] if np.ndim(self.theta) > np.ndim(self.status) + 1 else None

    @property
    def converged(self) -> Array:
        """Whether the gap met `tol`, a minimiser exists, and any derivative taken is known."""
        return eagerly(operator.eq, self.status, Status.CONVERGED.value)

    @property
    def classes(self) -> Any:
        """A classifier's labels as an array, in the order of `predict_proba`; otherwise None.

        It has the axes of the members or outputs first if their labels differ, or are traced.
        """
        if (classes := self._classes()) is None:
            return None
        if is_traced(classes.labels):
            return classes.as_given(classes.labels)
        each = np.asarray(classes.labels).reshape(-1, classes.labels.shape[-1])
        return classes.as_given(each[0] if np.all(each == each[0]) else np.asarray(classes.labels))

    def _classes(self) -> Classes | None:
        """A classifier that records no labels has those of its loss: -1 and +1, or 0 to K - 1."""
        if self.link not in ("sign", "logit", "softmax"):
            return None
        if self.labels is not None:
            return Classes(self.labels, self.label_names)
        if self.link == "softmax":
            return Classes(np.arange(self.theta.shape[-1], dtype=np.int32))
        return Classes(np.array([-1, 1], self.theta.dtype))

    def scores(self, X: Any, *, offset: Any = None) -> Array:
        """Return Xθ + intercept + offset, of shape (n,) or (n, K) after any batch axes.

        X may be one design per member. The columns of a DataFrame are matched to `feature_names`,
        in whatever order they come. A fit that was made with an offset needs one here too.
        """
        require_offset(self, offset)
        X = rows_for(self, X, () if self.outputs else ("offset",), offset=offset)
        X = as_matrix(X, ndim=None, to_score=True)
        offset = by_output(offset, self.output_names, "offset", "the fit")
        offset = read_offset(offset, (*self.status.shape, X.shape[-2]), X.dtype, self.outputs)
        count = max(self.theta.size * X.shape[-2], math.prod(X.shape)) // X.shape[-1]
        return linear_scores.sized(count, bool(self.outputs), self.theta, self.intercept, X, offset)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Return the fitted value for a regression, and the predicted label for a classifier.

        With a log link the value is exp(score), and with the binomial loss its sigmoid.
        Labels come as they were given, and text as a
        NumPy array. Of two classes, a score of 0 or more predicts the second. A member whose
        coefficients are NaN predicts no class: NaN, None, or an integer that is not a label. No
        boolean can say so, so with boolean labels it raises. Inside `jit`, `vmap` and `grad`, where
        it could not raise, booleans come as the floats 0 and 1.
        """
        if self.link is None:
            raise ValueError(
                "This fit does not record whether it is a regression or a classifier. Say which, "
                "by fit.replace(link='identity') or fit.replace(link='sign'), or use fit.scores."
            )
        scores = self.scores(X, offset=offset)
        if (classes := self._classes()) is None:
            return fitted_values(self.link, scores)
        if is_traced(scores) and classes.labels.dtype == bool:
            classes = Classes(classes.labels.astype(scores.dtype))
        can_be_nan = jnp.issubdtype(classes.labels.dtype, jnp.floating)
        if not (can_be_nan or is_traced(scores)) and np.isnan(scores).any():
            require([finite("X", as_matrix(X, ndim=None, to_score=True))])
            require([] if offset is None else [finite("offset", offset)])
            if classes.labels.dtype == bool:  # No boolean can stand for "no class".
                self.check()
        shape = self.link == "softmax", bool(self.outputs)
        return classes.as_given(
            _predicted_labels.sized(scores.size, *shape, scores, classes.labels)
        )

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return the probabilities of the `classes`, along a last axis."""
        if self.link not in ("logit", "softmax", "sigmoid"):
            remedy = " If this one was, call fit.replace(link='logit')." * (self.link is None)
            raise ValueError(
                f"predict_proba needs the 'logistic', 'softmax' or 'binomial' loss.{remedy}"
            )
        scores = self.scores(X, offset=offset)
        return _probabilities.sized(scores.size, self.link, scores)

    def coefficients(self) -> "pandas.Series | pandas.DataFrame":
        """Return θ by feature: a pandas Series, or a frame with a row per member and output."""
        import pandas

        theta = self._by_feature()
        names = pandas.Index(self.feature_names or range(theta.shape[-1]))
        if theta.ndim == 1:
            return pandas.Series(theta, names, name="theta")
        rows = theta.reshape(-1, len(names))
        index: Any = self.output_names and list(self.output_names)
        if self.outputs and theta.ndim > 2:
            levels = range(len(rows) // self.outputs), index or range(self.outputs)
            index = pandas.MultiIndex.from_product(levels, names=["member", "output"])
        return pandas.DataFrame(rows, index, names)

    def _by_feature(self) -> np.ndarray:
        return np.array(self.theta).swapaxes(-1, -2) if self.outputs else np.array(self.theta)

    def member(self, index: Any) -> "Fit":
        """Pick members of a batched fit."""
        return take(self, index)

    def check(self) -> "Fit":
        """Return the fit, or raise `ConvergenceError` naming the failed members and the remedy."""
        if is_traced(self.status):
            raise ValueError("check() needs concrete values: call it outside jit and vmap.")
        if report := failure_report(self.status, self._circumstances()):
            raise ConvergenceError(report)
        return self

    def _circumstances(self) -> Circumstances:
        stalled = np.asarray(self.status) == Status.STALLED
        known = not is_traced(self.objective)
        return Circumstances(
            self.theta.dtype,
            self.link,
            overflowed=known and not np.isfinite(np.asarray(self.objective)[stalled]).all(),
            lacks_class=False if self.through_origin else None,
        )

    def columns(self) -> dict[str, Any]:
        return {
            "objective": self.objective,
            "gap": self.gap,
            "steps": self.steps,
            "nonzeros": np.count_nonzero(self.theta, axis=(-2, -1) if self.outputs else -1),
            "status": np.array([status.name.lower() for status in Status])[np.asarray(self.status)],
        }

    def heading(self) -> str:
        converged = np.asarray(self.status) == Status.CONVERGED
        count = f"{converged.sum()} of {converged.size}"
        outputs = f" and {self.outputs} outputs" if self.outputs else ""
        return f"Fit of {self._by_feature().shape[-1]} features{outputs}: {count} converged"

    def _details(self) -> str:
        names, theta = self.feature_names, self._by_feature()
        if names is None or are_positions(names) or theta.shape[-1] != len(names):
            return ""
        members = list(np.ndindex(theta.shape[:-1]))
        if len(members) > _SHOWN_MEMBERS:
            members = members[: _SHOWN_MEMBERS // 2] + members[-_SHOWN_MEMBERS // 2 :]
        shown = {f"theta{list(member) or ''}": theta[member] for member in members}
        return f"\n\n{format_table({'feature': list(map(str, names)), **shown}, SHOWN_ROWS)}"


def fitted_values(link: str, scores: Any) -> Array:
    """Turn a regression's scores into the values that it predicts."""
    return _means.sized(np.size(scores), link, scores) if link in ("log", "sigmoid") else scores


@functools.partial(Formula, static=1)
def _means(link: str, scores: Array) -> Array:
    return xp.exp(scores) if link == "log" else _sigmoid(scores)


@functools.partial(Formula, static=2)
def _predicted_labels(softmax: bool, vector: bool, scores: Array, labels: Array) -> Array:
    """Pick each row's label. `labels` has the members' axes, any outputs, and the classes last."""
    if labels.ndim > 1:  # Make room for the rows.
        labels = xp.expand_dims(labels, -3 if vector and not softmax else -2)
    if softmax:
        unknown, best = xp.isnan(scores).any(-1), scores.argmax(-1)
        each = xp.broadcast_to(labels, scores.shape)
        found = xp.take_along_axis(each, best[..., None], -1)[..., 0]
    else:
        unknown, found = xp.isnan(scores), xp.where(scores >= 0, labels[..., 1], labels[..., 0])
    if labels.dtype == bool:
        return found
    if xp.issubdtype(labels.dtype, xp.floating):
        return xp.where(unknown, xp.nan, found)
    return xp.where(unknown, xp.minimum(labels[..., 0], 0) - 1, found)


@functools.partial(Formula, static=1)
def _probabilities(link: str, scores: Array) -> Array:
    if link == "softmax":
        terms = xp.exp(scores - stop_gradient(scores.max(-1, keepdims=True)))
        return terms / terms.sum(-1, keepdims=True)
    return xp.stack([_sigmoid(-scores), _sigmoid(scores)], -1)


_sigmoid = numpy_version(lambda scores: 1 / (1 + np.exp(-scores)))(jax.nn.sigmoid)


@functools.partial(Formula, static=1)
def linear_scores(vector: bool, theta: Array, intercept: Array, X: Matrix, offset: Any) -> Array:
    """Score the rows of X, which is shared by the members or has their batch axes.

    Those of a `vector` predictor have the outputs last, and its offset has the rows last.
    """
    theta = theta.swapaxes(-1, -2) if vector else theta
    batch = theta.shape[: -1 - vector]
    if X.shape[-1] != theta.shape[-1]:
        raise ValueError(f"X must have {theta.shape[-1]} columns, but has shape {X.shape}.")
    if X.ndim > 2 and batch and X.shape[:-2] != batch[2 - X.ndim :]:
        raise ValueError(f"X has shape {X.shape}, but the fit's batch is {batch}.")
    count = math.prod(theta.shape[:-1]) * X.shape[-2]
    refuse_oversized(f"{count:,} scores", count * X.dtype.itemsize, "Score fewer rows at a time.")
    if isinstance(X, SparseMatrix):
        scores = (X @ theta.reshape(-1, X.shape[1]).T).T.reshape(*theta.shape[:-1], len(X))
        scores += intercept[..., None]
    elif X.ndim == 2 or vector:
        scores = matmul(theta, X.swapaxes(-1, -2)) + intercept[..., None]
    else:
        scores = matmul(X, theta[..., None])[..., 0] + intercept[..., None]
    scores = scores if offset is None else scores + offset
    return scores.swapaxes(-1, -2) if vector else scores
