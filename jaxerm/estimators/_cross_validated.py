"""Estimators that choose their strength by cross-validation."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv

from jaxerm import losses
from jaxerm._core.caller import warn
from jaxerm._core.checks import as_count
from jaxerm._core.names import check_rows
from jaxerm._fitting import Fit
from jaxerm._selection import Procedure, validate_many, validate_one
from jaxerm.estimators._base import PENALTIES, LinearModel, Sample
from jaxerm.estimators._classifier import ERMClassifier
from jaxerm.estimators._grid import default_grid
from jaxerm.estimators._regressor import ERMRegressor
from jaxerm.regularizers import Regularizer

_GRID_LENGTH = 16


class _CrossValidated(LinearModel):
    lams: Any
    cv: Any
    metric: Any
    one_standard_error: bool
    lams_: Any
    lam_: Any

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, offset: Any = None
    ) -> Self:
        """Choose the strength and refit on all rows. Rows that share a group share a fold."""
        check_rows(X, y=y, groups=groups)
        return self._fit(X, y, sample_weight, offset, groups=groups)

    def _solve(self, sample: Sample, groups: Any = None) -> tuple[Fit, str]:
        named = isinstance(self.regularizer, str) and self.regularizer in PENALTIES
        grid = self._grid(sample) if named else self.lams
        if (regularizer := self._regularizer("lams", grid, None)) is None:
            raise ValueError("With regularizer=None there is nothing to choose.")
        folds = list(self._splitter(sample, groups).split(sample.X, sample.y, groups))
        single = len(sample.targets) == 1
        found, failures = (validate_one if single else validate_many)(
            Procedure(None, folds, None, self.metric, self.one_standard_error),
            sample.X,
            sample.targets[0] if single else sample.targets,
            sample.loss,
            regularizer,
            self._options(sample),
        )
        if (lost := np.flatnonzero(np.isnan(found.loss).all(-1))).size:
            raise ValueError(f"No strength can be chosen for target {lost[0]}: its metric is NaN.")
        self.cv_loss_, self.cv_stderr_ = np.array(found.loss), np.array(found.stderr)
        self.best_index_ = np.array(found.best)[()]
        self.lams_, self.lam_ = (grid, grid[self.best_index_]) if named else (None, None)
        if named and grid.ndim == 1:
            _warn_of_ends(grid, self.lam_)
        return found.fit, failures

    def _splitter(self, sample: Sample, groups: Any) -> Any:
        if groups is not None and isinstance(self.cv, Integral | None):
            return (StratifiedGroupKFold if is_classifier(self) else GroupKFold)(self.cv or 5)
        return check_cv(self.cv, sample.y, classifier=is_classifier(self))

    def _grid(self, sample: Sample) -> np.ndarray:
        if np.ndim(self.lams):
            return np.array(self.lams, np.float64)
        length = as_count("lams", _GRID_LENGTH if self.lams is None else self.lams)
        intercept, weights = bool(self.fit_intercept), self._penalty_weights()
        return default_grid(str(self.regularizer), length, sample, intercept, weights)


def _warn_of_ends(grid: np.ndarray, chosen: Any) -> None:
    """Report a choice beyond which a better strength may lie. Of two values, each is an end."""
    ends = {"strongest": grid.max(), "weakest": grid.min()} if len(np.unique(grid)) > 2 else {}
    for name, end in ends.items():
        if end > 0 and (count := np.count_nonzero(chosen == end)):
            whose = f" for {count} of {np.size(chosen)} targets" if np.ndim(chosen) else ""
            warn(
                f"The best strength{whose}, {end:.3g}, is at the end of the grid: it is the {name} "
                "that was tried. To see whether a better one lies beyond, pass wider lams."
            )


class ERMClassifierCV(_CrossValidated, ERMClassifier):
    """An `ERMClassifier` whose strength is chosen by cross-validation, the grid as one batch.

    Classes that are fitted one against the rest each get their own strength.

    Args:
        regularizer: "l2", "l1", "group", or an object whose numbers have a batch axis.
        lams: The strengths of a named penalty, or their number; by default 16. They then follow the
            scale of the data. For standardised columns, those of "l2" run from 100 to 1e-4/n, and
            the others three decades down from the least that gives θ = 0. A warning says when the
            best is at an end of the grid.
        cv: The number of stratified folds, or anything that scikit-learn's `check_cv` takes.
        metric, one_standard_error: As in `jaxerm.cross_validate`. For a class against the rest, a
            function gets y as -1 and +1.

    Attributes, besides those of `ERMClassifier`:
        lams_, lam_: The grid and the strength chosen, or None for a regularizer object.
        best_index_: The place of the choice in the grid.
        cv_loss_, cv_stderr_: The held-out metric of each strength, and its standard error.

    With several problems, all but `lams_` have a first axis for them.

    >>> X, y = np.arange(12.0)[:, None], list("aaaabbbbcccc")
    >>> float(je.estimators.ERMClassifierCV("softmax", lams=[9, 0.1], cv=2).fit(X, y).lam_)
    0.1
    """

    def __init__(
        self,
        loss: str | losses.Loss | None = None,
        regularizer: str | Regularizer = "l2",
        *,
        lams: Any = None,
        penalty_weights: Any = None,
        cv: Any = 5,
        metric: Any = None,
        one_standard_error: bool = False,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        solver: Any = None,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.loss, self.regularizer, self.lams, self.cv = loss, regularizer, lams, cv
        self.penalty_weights = penalty_weights
        self.metric, self.one_standard_error = metric, one_standard_error
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.solver, self.tol, self.max_steps = solver, tol, max_steps


class ERMRegressorCV(_CrossValidated, ERMRegressor):
    """An `ERMRegressor` with the arguments and attributes of `ERMClassifierCV`.

    Each column of a matrix y gets its own strength, unless groups or a ball tie them together.

    >>> X = np.arange(12.0)[:, None]
    >>> float(je.estimators.ERMRegressorCV(lams=[9, 0.1]).fit(X, 2 * X[:, 0]).lam_)
    0.1
    """

    def __init__(
        self,
        loss: str | losses.Loss = "square",
        regularizer: str | Regularizer = "l2",
        *,
        lams: Any = None,
        penalty_weights: Any = None,
        cv: Any = 5,
        metric: Any = None,
        one_standard_error: bool = False,
        fit_intercept: bool = True,
        solver: Any = None,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.loss, self.regularizer, self.lams, self.cv = loss, regularizer, lams, cv
        self.penalty_weights = penalty_weights
        self.metric, self.one_standard_error = metric, one_standard_error
        self.fit_intercept = fit_intercept
        self.solver, self.tol, self.max_steps = solver, tol, max_steps
