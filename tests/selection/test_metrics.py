"""Metrics of cross-validation: their values, their direction and their ties, and default grids."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.model_selection import PredefinedSplit

import jaxerm as je
from jaxerm.estimators import ERMClassifier, ERMClassifierCV, ERMRegressor, ERMRegressorCV

KEY, LAMS, FOLDS = jax.random.key(0), np.array([30.0, 0.3, 1e-3]), np.arange(60) % 3
RIDGES, RANDOM = je.L2Penalty(LAMS), np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3)).round()  # Rows repeat, so scores tie.
WEIGHTS = RANDOM.uniform(0.2, 2, 60)
VALUES = 5 + X[:, 0] + 0.3 * RANDOM.normal(size=60)
COUNTS = RANDOM.poisson(np.exp(1 + X[:, 0] / 2))
TWO = np.array(["no", "yes"])[1 * (2 * X[:, 0] + RANDOM.logistic(size=60) > 0.8)]
THREE = 1 + (X + RANDOM.normal(size=X.shape)).argmax(1)
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}
PEERS = {
    "square": lambda lam, n: Ridge(lam * n),
    "poisson": lambda lam, n: PoissonRegressor(alpha=lam, **NEWTON),
    "logistic": lambda lam, n: LogisticRegression(C=1 / (lam * n), **NEWTON),
    "softmax": lambda lam, n: LogisticRegression(C=1 / (lam * n), **NEWTON),
}


def validated(y, loss, metric, **options):
    return je.cross_validate(
        KEY, X, y, loss, RIDGES, folds=FOLDS, metric=metric, intercept=True, **options
    )


@pytest.mark.parametrize(
    ("y", "loss", "metric", "scoring", "greater_is_better"),
    [
        (VALUES, "square", "r2", "r2", True),
        (VALUES, "square", metrics.r2_score, "r2", True),
        (VALUES, "square", metrics.mean_absolute_error, "neg_mean_absolute_error", False),
        (COUNTS, "poisson", "r2", "r2", True),
        (COUNTS, "poisson", "deviance", "neg_mean_poisson_deviance", False),
        (COUNTS, "poisson", metrics.mean_squared_error, "neg_mean_squared_error", False),
        (TWO, "logistic", "auc", "roc_auc", True),
        (TWO, "logistic", metrics.roc_auc_score, "roc_auc", True),
        (TWO, "logistic", "accuracy", "accuracy", True),
        (TWO, "logistic", lambda y, s: (s >= 0) == (y == "yes"), "accuracy", True),
        (THREE, "softmax", "auc", "roc_auc_ovr", True),
        (THREE, "softmax", "accuracy", "accuracy", True),
        (THREE, "softmax", lambda y, s: s.argmax(1) + 1 == y, "accuracy", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metrics_agree_with_scikit_learn(y, loss, metric, scoring, greater_is_better):
    found = validated(y, loss, metric, weights=WEIGHTS)
    wanted = np.zeros((3, 3))
    for fold, (train, test) in enumerate(PredefinedSplit(FOLDS).split()):
        for k, lam in enumerate(LAMS):
            model = PEERS[loss](lam, WEIGHTS[train].sum()).fit(X[train], y[train], WEIGHTS[train])
            score = metrics.get_scorer(scoring)(
                model, X[test], y[test], sample_weight=WEIGHTS[test]
            )
            wanted[fold, k] = score
    assert found.greater_is_better == greater_is_better
    assert_allclose(found.fold_loss, wanted if greater_is_better else -wanted, atol=1e-4)
    means = np.bincount(FOLDS, WEIGHTS) @ wanted
    assert means[found.best] == pytest.approx(means.max())


def test_metrics_under_jit_and_for_many_targets():
    eager = validated(VALUES, "square", "r2")
    for metric in "r2", lambda y, p: 1 - ((y - p) ** 2).sum() / ((y - y.mean()) ** 2).sum():
        traced = jax.jit(lambda y, metric=metric: validated(y, "square", metric))(VALUES)
        assert_allclose(traced.loss, eager.loss)
        assert traced.best == eager.best == np.argmax(eager.loss)
    many = je.cross_validate_batch(
        KEY, X, [VALUES, -VALUES], "square", RIDGES, folds=FOLDS, metric="r2", intercept=True
    )
    assert_allclose(many.loss, [eager.loss] * 2)
    assert many.best.tolist() == [eager.best] * 2


def test_a_tie_under_auc_goes_to_the_training_loss():
    arguments, options = (KEY, X[:, :1], TWO, "logistic", RIDGES), {"intercept": True}
    found = je.cross_validate(*arguments, metric="auc", **options)
    assert np.ptp(found.loss) == 0
    assert found.best == je.cross_validate(*arguments, **options).best > 0
    assert set(found.fit.predict(X[:, :1])) == {"no", "yes"}


def test_a_loss_parameter_alone_is_a_grid():
    loss = je.losses.Pinball([0.05, 0.5, 0.95])
    found = je.cross_validate(KEY, X, VALUES, loss, folds=FOLDS, metric="square", intercept=True)
    assert found.best == 1
    with pytest.raises(ValueError, match="differ in their Pinball loss"):
        je.cross_validate(KEY, X, VALUES, loss)


def test_an_offset_for_each_target_is_not_paired_with_the_strengths():
    found = je.cross_validate_batch(KEY, X, [VALUES] * 3, "square", RIDGES, offset=X.T)
    wanted = je.cross_validate_batch(KEY, X, VALUES[None] - X.T, "square", RIDGES)
    np.testing.assert_allclose(found.loss, wanted.loss, rtol=1e-5)


@pytest.mark.parametrize("level", [150.0, 150.1, 151.0])
def test_a_constant_fold_has_no_r2_however_its_mean_rounds(level):
    with pytest.raises(ValueError, match="first in fold 0"):
        validated(np.where(FOLDS == 0, level, VALUES), "square", "r2", weights=WEIGHTS)


@pytest.mark.parametrize(
    ("y", "loss", "metric", "message"),
    [
        (VALUES, "square", "accuracy", "needs a loss for classes"),
        (TWO, "logistic", "r2", "needs a regression loss"),
        (TWO, "hinge", "deviance", "needs a likelihood"),
        (VALUES, "square", "rmse", "one of 'accuracy', 'auc'"),
        (VALUES, "square", lambda y, p: 1.0, "above or below wrong ones"),
        (VALUES, "square", lambda y, p: np.mean(y - p), "above or below wrong ones"),
        (TWO, "logistic", metrics.accuracy_score, r"called as f\(y, scores\)"),
    ],
)
def test_a_metric_that_cannot_serve_is_refused(y, loss, metric, message):
    with pytest.raises(ValueError, match=message):
        validated(y, loss, metric)


@pytest.mark.filterwarnings("ignore:The best strength")
@pytest.mark.parametrize("regularizer", ["l2", "l1"])
@pytest.mark.parametrize("units", [1e-4, 1e4, np.array([1e-3, 1e3, 1])])
def test_the_default_grid_follows_the_scale_of_the_data(regularizer, units):
    model = ERMRegressorCV(regularizer=regularizer, cv=3).fit(X * units, VALUES)
    assert (
        model.score(X * units, VALUES) > LinearRegression().fit(X, VALUES).score(X, VALUES) - 0.01
    )


def test_a_choice_at_an_end_of_the_grid_is_reported():
    with pytest.warns(UserWarning, match="10, is at the end of the grid: it is the weakest"):
        ERMRegressorCV(lams=[1000, 100, 10], cv=3).fit(X, VALUES)


@pytest.mark.filterwarnings("ignore:The best strength")
def test_a_vector_lam_has_one_for_each_target():
    targets = np.column_stack([VALUES, COUNTS, X[:, 1] ** 2])
    found = ERMRegressor(lam=LAMS).fit(X, targets)
    assert_allclose(found.coef_, Ridge(60 * LAMS).fit(X, targets).coef_, atol=1e-6)
    chosen = ERMClassifierCV("logistic", lams=LAMS, cv=3, metric="auc").fit(X, THREE)
    again = ERMClassifier("logistic", lam=chosen.lam_).fit(X, THREE)
    assert_allclose(again.coef_, chosen.coef_, atol=1e-4)
    by_name, frame = pd.Series(LAMS, list("uvw"))[::-1], pd.DataFrame(targets, columns=list("uvw"))
    assert_allclose(ERMRegressor(lam=by_name).fit(X, frame).coef_, found.coef_)
    for lam, y in (LAMS, VALUES), (by_name, targets):
        with pytest.raises(ValueError, match="go in penalty_weights"):
            ERMRegressor(lam=lam).fit(X, y)
    with pytest.raises(ValueError, match="Rounding y to float32"):
        ERMRegressor().fit(np.float32(X), np.column_stack([VALUES, VALUES + 1.7e9]))


def test_penalty_weights_go_by_feature():
    found = ERMRegressor(lam=0.5, penalty_weights=[4, np.inf, 1]).fit(X, VALUES)
    wanted = Ridge(30).fit(X * [1 / 2, 0, 1], VALUES).coef_ * [1 / 2, 0, 1]
    assert_allclose(found.coef_, wanted, atol=1e-8)
