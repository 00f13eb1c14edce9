"""The regressor, of one target or of a matrix of them."""

from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, column_or_1d

from jaxerm import losses
from jaxerm._core.checks import require
from jaxerm._core.names import check_rows, is_pandas, names_of
from jaxerm._core.tensors import from_tensors
from jaxerm.estimators._base import PENALTIES, LinearModel, Sample
from jaxerm.regularizers import Regularizer


class ERMRegressor(RegressorMixin, LinearModel):
    """A linear regression with any regression loss, solved in the dtype of X.

    The arguments are those of `ERMClassifier`, and the defaults give scikit-learn's `Ridge()`.
    The columns of a matrix y are a batch of problems, or one problem under groups or a ball.

    Attributes:
        coef_: Shape (d,), or (K, d) for K targets.
        intercept_, gap_, converged_, n_iter_: Scalars, or one for each target.

    >>> model = je.estimators.ERMRegressor(lam=1.0).fit([[-1.0], [1.0]], [0.0, 4.0])
    >>> model.coef_.round(6).tolist(), round(float(model.intercept_), 6)
    ([1.0], 2.0)
    """

    def __init__(
        self,
        loss: str | losses.Loss = "square",
        regularizer: str | Regularizer | None = "l2",
        *,
        lam: Any = None,
        penalty_weights: Any = None,
        fit_intercept: bool = True,
        solver: Any = None,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(
            loss, regularizer, lam, penalty_weights, fit_intercept, solver, tol, max_steps
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        loss = losses.BY_NAME.get(self.loss) if isinstance(self.loss, str) else self.loss
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = getattr(loss, "link", None) in ("log", "sigmoid")
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit the model. Whole-number weights act as repeated rows.

        An `offset` is a known part of each row's score, which predictions then need too.
        """
        return self._fit(X, y, sample_weight, offset)

    def _fit(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> Self:
        if (loss := losses.get(self.loss))._classifies:
            raise ValueError(f"{self.loss!r} is a classification loss: use ERMClassifier.")
        names = names_of(y) if is_pandas(y) and y.ndim == 2 else None
        X, y, weights, offset = self._read(
            X, y, sample_weight, offset, y_numeric=True, multi_output=True
        )
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        y = column_or_1d(y, warn=True) if y.size == len(y) else y
        require([*loss.requirements(), loss._target_requirement(y)])
        given = self.regularizer
        separable = getattr(
            PENALTIES.get(given) if isinstance(given, str) else given, "separable", 1
        )
        targets = y.T if y.ndim == 2 and separable else y[None]
        self._learn(Sample(X, y, targets, weights, loss, names, offset), **options)
        self._keep_first(0 if y.ndim == 1 else slice(None))
        return self

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the mean: X @ coef_.T + intercept_ + offset, through the inverse of any link."""
        scores = self._scores(X, offset)
        return {"log": np.exp, "sigmoid": expit}.get(str(self._link), np.asarray)(scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return R², the weighted share of the variance of y that is explained."""
        check_rows(X, y=y, sample_weight=sample_weight)
        y, weights = from_tensors(y), from_tensors(sample_weight)
        return r2_score(y, self.predict(X, offset), sample_weight=weights)
