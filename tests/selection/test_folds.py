"""Folds and metrics of one's own, and many targets."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import sample
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.metrics import median_absolute_error
from sklearn.model_selection import GroupKFold, PredefinedSplit, TimeSeriesSplit, cross_val_score

import jaxerm as je

KEY, LAMS = jax.random.key(0), np.logspace(1, -2, 4)
X, Y, WEIGHTS = sample("square")
GROUPS = np.arange(40) // 4
GIVEN = np.where(GROUPS == 0, -1, GROUPS % 3)


def ridge_losses(X, y, splits, metric):
    """Return the held-out metric of each strength in each fold, by scikit-learn."""
    return [
        [
            metric(y[test], Ridge(lam * len(train)).fit(X[train], y[train]).predict(X[test]))
            for lam in LAMS
        ]
        for train, test in splits
    ]


def half_squares(y, scores):
    return np.mean(np.square(y - scores)) / 2


@pytest.mark.parametrize(
    ("options", "splitter"),
    [
        ({"folds": GroupKFold(3), "groups": GROUPS}, GroupKFold(3)),
        ({"folds": GIVEN}, PredefinedSplit(GIVEN)),
        ({"folds": TimeSeriesSplit(3), "metric": median_absolute_error}, TimeSeriesSplit(3)),
        ({"folds": GIVEN, "metric": lambda y, s: (y - s) ** 2 / 2}, PredefinedSplit(GIVEN)),
    ],
)
def test_given_folds_and_metrics(options, splitter):
    found = je.cross_validate(KEY, X, Y, "square", je.L2Penalty(LAMS), intercept=True, **options)
    metric = median_absolute_error if isinstance(splitter, TimeSeriesSplit) else half_squares
    wanted = ridge_losses(X, Y, splitter.split(X, Y, options.get("groups")), metric)
    assert_allclose(found.fold_loss, wanted, rtol=1e-6)


def test_groups_stay_together_and_one_standard_error_prefers_strength():
    arguments = KEY, X, Y, "square", je.L2Penalty(np.array([0.1, 0.5, 0.8, 20]))
    options = {"folds": 3, "groups": np.array(list("abcdefghij"))[GROUPS], "intercept": True}
    found = je.cross_validate(*arguments, **options, one_standard_error=True)
    assert (np.ptp(np.reshape(found.fold, (10, 4)), 1) == 0).all()
    least = np.argmin(found.loss)
    assert (
        found.best == np.flatnonzero(found.loss <= (found.loss + found.stderr)[least]).max() > least
    )


def test_many_classes_are_stratified_and_a_fold_that_lacks_one_is_reported():
    X, y, _ = sample("softmax")
    arguments, options = ("softmax", je.L2Penalty(LAMS)), {"folds": 3, "intercept": True}
    found = je.cross_validate(KEY, X, y, *arguments, metric="zero_one", **options)
    assert all(np.ptp(np.bincount(found.fold[y == k])) <= 1 for k in range(3))
    assert_allclose(found.loss * 40, np.round(found.loss * 40), atol=1e-9)
    rare = np.where(np.arange(40) == 2, 2, y % 2)
    with pytest.warns(je.ConvergenceWarning, match="a class has no rows"):
        found = je.cross_validate(KEY, X, rare, *arguments, metric="zero_one", **options)
    assert (found.failed == 1).all() and found.fit.converged


@pytest.mark.parametrize("d", [5, 50])
def test_ridge_for_many_targets(d):
    X, targets, _ = sample("square", d=d, columns=3)
    found = je.cross_validate_batch(
        KEY, X, targets.T, "square", je.L2Penalty(LAMS), folds=GIVEN, intercept=True
    )
    for k, y in enumerate(targets.T):
        wanted = ridge_losses(X, y, PredefinedSplit(GIVEN).split(), half_squares)
        assert_allclose(found.fold_loss[k], wanted, rtol=1e-8)
        assert found.best[k] == np.argmin(np.mean(wanted, 0))
        assert_allclose(
            found.fit.theta[k], Ridge(40 * LAMS[found.best[k]]).fit(X, y).coef_, atol=1e-7
        )


def test_counts_for_many_targets_in_a_small_budget():
    X, targets, _ = sample("poisson", columns=4)
    found = je.cross_validate_batch(
        KEY, X, targets.T, "poisson", je.L2Penalty(LAMS), folds=GIVEN, intercept=True, memory=60_000
    )
    peer = PoissonRegressor(alpha=LAMS[2], solver="newton-cholesky", tol=1e-12)
    options = {"cv": PredefinedSplit(GIVEN), "scoring": "neg_mean_poisson_deviance"}
    wanted = [-cross_val_score(peer, X, y, **options) / 2 for y in targets.T]
    assert_allclose(found.fold_loss[..., 2], wanted, rtol=1e-4)
