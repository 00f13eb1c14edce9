"""The classifier: a softmax, or one margin for each class against the rest."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from jaxerm import losses
from jaxerm._core.checks import require, weight_requirements
from jaxerm._core.names import check_rows, is_pandas, listed
from jaxerm._core.tensors import from_tensors
from jaxerm.estimators._base import LinearModel, Sample
from jaxerm.regularizers import Regularizer


class ERMClassifier(ClassifierMixin, LinearModel):
    """A linear classifier for any labels: a softmax, or else a batch of one class against the rest.

    It minimises the weighted mean loss plus the penalty, in the dtype of X. The defaults give
    the model of scikit-learn's `LogisticRegression()`.

    Args:
        loss: A margin loss or the softmax, or its name. None is the logistic loss for two classes,
            and the softmax for more.
        regularizer: "l2", "l1", "group" (each feature across the outputs), None, or an object.
        lam: The strength of a named penalty. None is 1 over the total weight, which is C = 1. A
            vector has one for each target, or for each class that is fitted against the rest.
        penalty_weights: What multiplies a named penalty for each feature. Zero leaves the feature
            free, and inf holds its coefficients at zero.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        class_weight: A weight for each label, or "balanced" for equal total weights.
        solver, tol, max_steps: As in `jaxerm.fit`.

    Attributes:
        classes_: The labels of the rows with positive weight, sorted.
        coef_: Shape (1, d) for two classes, and otherwise a row for each class.
        intercept_, gap_, converged_, n_iter_: One entry for each row of `coef_`.

    >>> model = je.estimators.ERMClassifier().fit([[0.0], [1.0], [4.0], [5.0]], list("aabb"))
    >>> model.predict([[0.5], [4.5]]).tolist()
    ['a', 'b']
    """

    def __init__(
        self,
        loss: str | losses.Loss | None = None,
        regularizer: str | Regularizer | None = "l2",
        *,
        lam: Any = None,
        penalty_weights: Any = None,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        solver: Any = None,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(
            loss, regularizer, lam, penalty_weights, fit_intercept, solver, tol, max_steps
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit the model. Whole-number weights act as repeated rows.

        An `offset` is a known part of each row's score, which predictions then need too.
        """
        return self._fit(X, y, sample_weight, offset)

    def _fit(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> Self:
        if self.loss is not None and not losses.get(self.loss)._classifies:
            raise ValueError(
                f"{self.loss!r} is a regression loss: use 'quadratic' or ERMRegressor."
            )
        X, y, weights, offset = self._read(X, y, sample_weight, offset)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(codes, weights)
            weights = weights * totals[totals > 0].mean() / np.where(totals > 0, totals, 1)[codes]
        else:
            weights = weights * _class_weights(self.class_weight, classes.tolist())[codes]
        require(weight_requirements(weights))
        if len(classes := classes[np.unique(codes[weights > 0])]) < 2:
            raise ValueError("y must hold two classes or more with weight, but holds one class.")
        loss = losses.get(self.loss or ("softmax" if len(classes) > 2 else "logistic"))
        labels = np.where(weights > 0, y, classes[0])  # Any label serves with no weight.
        if loss._multiclass:
            loss._for_classes(len(classes))
            loss = loss.replace(classes=None)
        if loss._multiclass and offset is not None:
            raise ValueError(
                "An offset that all classes share does not change the softmax. For one that "
                "differs by class use jaxerm.fit, or pass loss='logistic' for one against the rest."
            )
        is_one_problem = loss._multiclass or len(classes) == 2
        targets = labels[None] if is_one_problem else np.where(labels == classes[:, None], 1, -1)
        self._learn(
            Sample(X, codes, targets, weights, loss, tuple(classes.tolist()), offset), **options
        )
        if loss._multiclass and len(classes) == 2:
            self.coef_, self.intercept_ = (
                np.diff(a, axis=0) for a in (self.coef_, self.intercept_)
            )
            self._keep_first(slice(1))
        self.classes_ = classes
        return self

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the scores: shape (n,) for two classes, positive for the later, else (n, k)."""
        scores = self._scores(X, offset)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the class of the highest score; a tie goes to the first, as in scikit-learn."""
        best = self._class_scores(X, offset).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the weighted share of the rows that are predicted rightly."""
        check_rows(X, y=y, sample_weight=sample_weight)
        y, weights = from_tensors(y), from_tensors(sample_weight)
        return accuracy_score(y, self.predict(X, offset), sample_weight=weights)

    def _has_probabilities(self) -> bool:
        kinds = losses.Logistic, losses.Softmax
        return self.loss in (None, "logistic", "softmax") or isinstance(self.loss, kinds)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the logarithms of `predict_proba`, accurate in the tails."""
        scores = self._class_scores(X, offset)
        joint = self._link == losses.Softmax.link and len(self.classes_) > 2
        return log_softmax(scores if joint else log_expit(scores), axis=1)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the softmax; for the logistic loss, the classes' sigmoids scaled to sum to 1."""
        return np.exp(self.predict_log_proba(X, offset))

    def _class_scores(self, X: Any, offset: Any = None) -> np.ndarray:
        scores = self._scores(X, offset)
        return np.hstack([-scores, scores]) if len(self.classes_) == 2 else scores


def _class_weights(given: Any, classes: list[Any]) -> np.ndarray:
    """Look each class up, as itself or as text. One that is left out has weight 1."""
    if not (given is None or isinstance(given, Mapping) or is_pandas(given)):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, not {given!r}.")
    given = {} if given is None else dict(given)
    as_text = {str(key): key for key in given}
    keys = [label if label in given else as_text.get(str(label), label) for label in classes]
    # A fold may lack a class, so a key with no class is a mistake only if a class has no key.
    if (unknown := [key for key in given if key not in keys]) and not given.keys() >= set(keys):
        raise ValueError(
            f"class_weight has the labels {listed(unknown)}, but the classes are {listed(classes)}."
        )
    return np.array([given.get(key, 1) for key in keys], np.float64)
