"""scikit-learn estimators whose fits carry a duality gap."""

import warnings
from numbers import Real
from typing import Any, Self

import jax
import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

import jaxerm
from jaxerm import losses
from jaxerm._core.arrays import to_array
from jaxerm._core.checks import require, weight_requirements
from jaxerm._fitting import Batch, read_call, solve
from jaxerm._runtime.compilation import round_up
from jaxerm._runtime.machine import machine_of
from jaxerm.regularizers import L1Penalty, L2Penalty, Regularizer

__all__ = ["ERMClassifier", "ERMRegressor"]

_PENALTIES = {"l2": L2Penalty, "l1": L1Penalty}
_COLUMN_COST = 4096
"""A column costs at least as much as this many entries, since the Hessian grows with it too."""
_INPUT: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


class _LinearModel(BaseEstimator):
    """Fits one linear function for each row of a matrix of targets."""

    def __init__(
        self,
        loss: str | losses.Loss,
        regularizer: str | Regularizer | None,
        lam: float | None,
        fit_intercept: bool,
        solver: Any,
        tol: float | None,
        max_steps: int | None,
    ) -> None:
        self.loss = loss
        self.regularizer = regularizer
        self.lam = lam
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.tol = tol
        self.max_steps = max_steps

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _regularizer(self, total_weight: float) -> Regularizer | None:
        if self.regularizer is None or isinstance(self.regularizer, Regularizer):
            if self.lam is not None:
                raise ValueError(
                    f"lam applies to regularizer='l2' or 'l1', not to {self.regularizer!r}. Put "
                    "the strength in the regularizer, or leave lam at None."
                )
            return self.regularizer
        if not isinstance(self.regularizer, str) or self.regularizer not in _PENALTIES:
            raise ValueError(
                "regularizer must be 'l2', 'l1', None or an object such as jaxerm.L2Ball(1.0), "
                f"but it is {self.regularizer!r}."
            )
        return _PENALTIES[self.regularizer](1 / total_weight if self.lam is None else self.lam)

    def _solve(self, X: Any, targets: np.ndarray, weights: np.ndarray) -> None:
        regularizer = self._regularizer(weights.sum())
        # Penalised columns of zeros change no answer. They round the shape up, as `solve` does the
        # rows, so that the folds and the feature subsets of a search share a compilation.
        n, d = X.shape
        is_uniform = isinstance(self.regularizer, str) and isinstance(self.lam, Real | None)
        columns = round_up(d, max(n, _COLUMN_COST)) if is_uniform and self.lam != 0 else d
        float64 = X.dtype == np.float64 and machine_of().float64
        with jax.enable_x64(float64):
            task, _ = read_call(
                "fit",
                np.pad(to_array(X, "X"), [(0, 0), (0, columns - d)]),
                targets[0],
                self.loss,
                regularizer,
                weights=weights / weights.max(),
                intercept=bool(self.fit_intercept),
                solver=self.solver,
                tol=self.tol,
                max_steps=self.max_steps,
            )
            if len(targets) == 1:
                fit = jax.tree.map(lambda leaf: np.asarray(leaf)[None], solve(task))
            else:
                task = task.with_data(y=targets.astype(task.data.X.dtype))
                fit = jax.device_get(solve(task, Batch(len(targets), frozenset({"data.y"}))))
        try:
            fit.check()
        except jaxerm.ConvergenceError as failure:
            warnings.warn(str(failure), jaxerm.ConvergenceWarning, stacklevel=3)
        self.coef_, self.intercept_ = np.array(fit.theta[:, :d]), np.array(fit.intercept)
        self.gap_, self.converged_ = np.array(fit.gap), np.array(fit.converged)
        self.n_iter_ = np.array(fit.steps)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_INPUT) @ self.coef_.T + self.intercept_


class ERMClassifier(ClassifierMixin, _LinearModel):
    """A linear classifier for any labels. More than two classes are one batch, one against rest.

    It minimises the weighted mean loss plus the penalty, in the dtype of X. The defaults give
    the model of scikit-learn's `LogisticRegression()` for two classes.

    Args:
        loss: A margin loss, or its name.
        regularizer: "l2", "l1", None, or any regularizer object.
        lam: The strength of "l2" or "l1". None is 1 over the total weight, which is C = 1.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        class_weight: A weight for each label, or "balanced" for equal total weights.
        solver, tol, max_steps: As in `jaxerm.fit`.

    Attributes:
        classes_: The labels, sorted.
        coef_: Shape (1, d) for two classes, and otherwise a row for each class.
        intercept_, gap_, converged_, n_iter_: One entry for each row of `coef_`.

    >>> model = je.estimators.ERMClassifier().fit([[0.0], [1.0], [4.0], [5.0]], list("aabb"))
    >>> model.predict([[0.5], [4.5]]).tolist()
    ['a', 'b']
    """

    def __init__(
        self,
        loss: str | losses.Loss = "logistic",
        regularizer: str | Regularizer | None = "l2",
        *,
        lam: float | None = None,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        solver: Any = None,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(loss, regularizer, lam, fit_intercept, solver, tol, max_steps)
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. Whole-number weights act as repeated rows."""
        if not losses.get(self.loss)._classifies:
            raise ValueError(
                f"{self.loss!r} is a regression loss: use 'quadratic' or ERMRegressor."
            )
        X, y = validate_data(self, X, y, **_INPUT)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        weights = _sample_weights(sample_weight, len(y))
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(codes, weights)
            weights = weights * totals[totals > 0].mean() / np.where(totals > 0, totals, 1)[codes]
        else:
            weights = weights * compute_class_weight(self.class_weight, classes=classes, y=y)[codes]
        require(weight_requirements(weights))
        if len(np.unique(codes[weights > 0])) < 2:
            raise ValueError("y must hold two classes or more with weight, but holds one class.")
        positives = np.arange(len(classes))[1 if len(classes) == 2 else 0 :]
        self._solve(X, np.where(codes == positives[:, None], 1, -1), weights)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the scores: shape (n,) for two classes, positive for the later, else (n, k)."""
        scores = self._scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Return the class of the highest score; a tie goes to the first, as in scikit-learn."""
        best = self._class_scores(X).argmax(axis=1)
        return self.classes_[best]

    def _is_logistic(self) -> bool:
        return self.loss == "logistic" or isinstance(self.loss, losses.Logistic)

    @available_if(_is_logistic)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of `predict_proba`, accurate in the tails."""
        return log_softmax(log_expit(self._class_scores(X)), axis=1)

    @available_if(_is_logistic)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's sigmoid of its score, scaled to sum to 1. Logistic loss only."""
        return np.exp(self.predict_log_proba(X))

    def _class_scores(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return np.hstack([-scores, scores]) if len(self.classes_) == 2 else scores


class ERMRegressor(RegressorMixin, _LinearModel):
    """A linear regression with any regression loss, solved in the dtype of X.

    The arguments are those of `ERMClassifier`, and the defaults give scikit-learn's `Ridge()`.

    Attributes:
        coef_: Shape (d,).
        intercept_, gap_, converged_, n_iter_: Scalars.

    >>> model = je.estimators.ERMRegressor(lam=1.0).fit([[-1.0], [1.0]], [0.0, 4.0])
    >>> model.coef_.round(6).tolist(), round(float(model.intercept_), 6)
    ([1.0], 2.0)
    """

    def __init__(
        self,
        loss: str | losses.Loss = "square",
        regularizer: str | Regularizer | None = "l2",
        *,
        lam: float | None = None,
        fit_intercept: bool = True,
        solver: Any = None,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(loss, regularizer, lam, fit_intercept, solver, tol, max_steps)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. Whole-number weights act as repeated rows."""
        if losses.get(self.loss)._classifies:
            raise ValueError(f"{self.loss!r} is a classification loss: use ERMClassifier.")
        X, y = validate_data(self, X, y, y_numeric=True, **_INPUT)
        y = check_array(y, ensure_2d=False, dtype=X.dtype, input_name="y")
        self._solve(X, y[None], _sample_weights(sample_weight, len(y)))
        for name in ("coef_", "intercept_", "gap_", "converged_", "n_iter_"):
            setattr(self, name, getattr(self, name)[0])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return X @ coef_ + intercept_."""
        return self._scores(X)


def _sample_weights(weights: Any, size: int) -> np.ndarray:
    weights = np.asarray(1.0 if weights is None else weights, np.float64)
    if weights.shape not in ((), (size,)):
        raise ValueError(f"sample_weight must have shape ({size},), but has shape {weights.shape}.")
    if not weights.any():
        raise ValueError("sample_weight is zero everywhere. Give some row a positive weight.")
    weights = np.broadcast_to(weights, size)
    require(weight_requirements(weights))
    return weights
