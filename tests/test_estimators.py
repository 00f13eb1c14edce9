"""The estimators against scikit-learn's own checks and models, with JAX in its default float32."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxerm as je
from jaxerm.estimators import ERMClassifier, ERMClassifierCV, ERMRegressor, ERMRegressorCV

N = 60
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 3))
TARGETS = X @ [1.0, -2.0, 0.0] + 0.5 + RANDOM.normal(size=N)
TWO = np.where(TARGETS > 1, "ill", "fit")
THREE = np.array(["low", "mid", "high"])[np.digitize(TARGETS, [-1, 2])]
MATRIX = np.c_[TARGETS, X[:, 0] ** 2]
WEIGHTS = RANDOM.integers(0, 4, N)
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}


@pytest.fixture(autouse=True)
def _without_float64():
    with jax.enable_x64(False):
        yield


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The best strength")
@pytest.mark.parametrize(
    "estimator",
    [
        ERMClassifier(),
        ERMRegressor(),
        ERMClassifier("logistic"),
        ERMRegressor("poisson"),
        ERMClassifierCV(),
        ERMClassifierCV("logistic"),
        ERMRegressorCV(),
    ],
    ids=repr,
)
def test_check_estimator(estimator):
    unfair = {"check_regressor_multioutput": "It passes negative targets, whatever the tags say."}
    expected = unfair if estimator.loss == "poisson" else {}
    check_estimator(estimator, expected_failed_checks=expected, on_skip=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "y"),
    [
        (ERMClassifier(), linear_model.LogisticRegression(**NEWTON), TWO),
        (ERMClassifier(lam=1 / (3 * N)), linear_model.LogisticRegression(C=3, **NEWTON), TWO),
        (ERMClassifier("hinge", lam=1 / (3 * N)), svm.SVC(kernel="linear", C=3, tol=1e-9), TWO),
        (
            ERMClassifier("squared_hinge", lam=1 / (3 * N), fit_intercept=False),
            svm.LinearSVC(C=3, fit_intercept=False, tol=1e-10),
            TWO,
        ),
        (ERMClassifier("quadratic", lam=2 * 3 / N), linear_model.RidgeClassifier(alpha=3), TWO),
        (ERMClassifier("softmax"), linear_model.LogisticRegression(**NEWTON), THREE),
        (ERMClassifier("softmax"), linear_model.LogisticRegression(C=2, **NEWTON), TWO),
        (ERMRegressor(lam=3 / N), linear_model.Ridge(alpha=3), TARGETS),
        (ERMRegressor(lam=3 / N), linear_model.Ridge(alpha=3), MATRIX),
        (
            ERMRegressor("square", "group", lam=0.2),
            linear_model.MultiTaskLasso(0.2, tol=1e-12),
            MATRIX,
        ),
        (
            ERMRegressor("gamma", lam=0.1),
            linear_model.GammaRegressor(alpha=0.1, **NEWTON),
            TARGETS**2,
        ),
        (
            ERMRegressor("poisson", lam=0.1),
            linear_model.PoissonRegressor(alpha=0.1, **NEWTON),
            TARGETS**2,
        ),
        (ERMRegressor("square", "l1", lam=0.2), linear_model.Lasso(0.2, tol=1e-12), TARGETS),
        (
            ERMRegressor("square", je.ElasticNetPenalty(0.2 * 0.3, 0.2 * 0.7)),
            linear_model.ElasticNet(0.2, l1_ratio=0.3, tol=1e-12),
            TARGETS,
        ),
        (
            ERMRegressor(je.losses.Pinball(0.71), "l1", lam=0.05),
            linear_model.QuantileRegressor(quantile=0.71, alpha=0.05),
            TARGETS,
        ),
        (
            ERMRegressor(je.losses.EpsilonInsensitive(0.1), lam=1 / (3 * N)),
            svm.SVR(kernel="linear", C=3, epsilon=0.1, tol=1e-9),
            TARGETS,
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_documented_conversions(ours, theirs, y):
    ours.fit(X, y), theirs.fit(X, y)
    np.testing.assert_allclose(ours.coef_.ravel(), theirs.coef_.ravel(), atol=2e-4)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=2e-4)
    assert ours.coef_.dtype == np.float64 and np.all(ours.converged_)
    shown = "predict_proba" if hasattr(ours, "predict_proba") else "predict"
    if y.dtype == float or shown == "predict_proba":
        np.testing.assert_allclose(getattr(ours, shown)(X), getattr(theirs, shown)(X), 1e-3, 1e-3)


@pytest.mark.parametrize("class_weight", ["balanced", {"ill": 5.0}])
def test_class_and_sample_weights(class_weight):
    ours = ERMClassifier(class_weight=class_weight).fit(X, TWO, WEIGHTS)
    theirs = linear_model.LogisticRegression(class_weight=class_weight, **NEWTON)
    theirs.fit(X.repeat(WEIGHTS, axis=0), TWO.repeat(WEIGHTS))
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


def test_the_default_for_many_classes_is_that_of_scikit_learn():
    ours, theirs = ERMClassifier(), linear_model.LogisticRegression(**NEWTON)
    ours, theirs = (model.fit(X, THREE).predict_proba(X) for model in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_margin_loss_fits_many_classes_one_against_the_rest():
    ours = ERMClassifier("logistic").fit(X, THREE)
    theirs = OneVsRestClassifier(linear_model.LogisticRegression(**NEWTON)).fit(X, THREE)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    np.testing.assert_allclose(ours.predict_proba(1e6 * X).sum(axis=1), 1)
    assert not hasattr(ERMClassifier("hinge"), "predict_proba")


def test_a_grid_search_over_a_pipeline_survives_pickling():
    grid = {"ermclassifier__lam": [1e3, 1e-2]}
    search = GridSearchCV(make_pipeline(StandardScaler(), ERMClassifier()), grid, cv=3).fit(X, TWO)
    assert search.best_index_ == 1 and search.best_score_ > 0.75
    copy = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(copy.predict_proba(X), search.predict_proba(X))


@pytest.mark.parametrize(
    ("ours", "plain", "y", "scoring"),
    [
        (ERMClassifierCV("softmax"), ERMClassifier("softmax"), THREE, "neg_log_loss"),
        (ERMRegressorCV(metric="absolute"), ERMRegressor(), TARGETS, "neg_mean_absolute_error"),
    ],
    ids=["classifier", "regressor"],
)
def test_cross_validated_estimators_agree_with_a_grid_search(ours, plain, y, scoring):
    lams = [1.0, 0.1, 0.01, 1e-4]
    ours = ours.set_params(lams=lams, cv=3).fit(X, y)
    theirs = GridSearchCV(plain, {"lam": lams}, cv=3, scoring=scoring).fit(X, y)
    np.testing.assert_allclose(ours.cv_loss_, -theirs.cv_results_["mean_test_score"], rtol=1e-4)
    assert ours.lam_ == theirs.best_params_["lam"]
    np.testing.assert_allclose(ours.coef_, theirs.best_estimator_.coef_, atol=1e-4)


def test_each_target_gets_a_strength_of_its_own():
    model = ERMRegressorCV().fit(X, MATRIX, groups=np.arange(N) // 6)
    assert model.lam_[0] < 0.1 < model.lam_[1] and model.predict(X).shape == MATRIX.shape


def test_objects_as_parameters_survive_cloning_and_pickling():
    model = ERMRegressor(
        je.losses.Huber(2.0), je.L2Ball(1.0), solver=je.solvers.ProjectedGradient()
    )
    assert pickle.loads(pickle.dumps(clone(model))).get_params() == model.get_params()


def test_float32_stays_float32_and_sparse_equals_dense():
    dense = ERMRegressor().fit(X.astype(np.float32), TARGETS)
    assert dense.coef_.dtype == np.float32
    other = clone(dense).fit(sparse.csc_array(X), TARGETS)
    np.testing.assert_allclose(other.predict(sparse.coo_array(X)), dense.predict(X), atol=1e-3)
    assert not jax.config.jax_enable_x64


def test_a_fit_without_a_minimiser_warns():
    with pytest.warns(je.ConvergenceWarning):
        model = ERMClassifier(lam=0.0).fit(X, X[:, 0] > 0)
    assert not model.converged_.any()


@pytest.mark.parametrize(
    ("estimator", "weights", "message"),
    [
        (ERMClassifier(lam=-1.0), None, "lam must be non-negative"),
        (ERMClassifier(regularizer=je.L2Ball(1.0), lam=1.0), None, "lam applies to"),
        (ERMClassifier(regularizer="ridge"), None, "regularizer must be"),
        (ERMClassifier("square"), None, "regression loss"),
        (ERMRegressor("hinge"), None, "classification loss"),
        (ERMClassifier(), -WEIGHTS, "non-negative"),
        (ERMClassifier(), TWO == "ill", "one class"),
    ],
)
def test_bad_arguments_are_named(estimator, weights, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, TWO, weights)


def test_fits_in_threads_leave_the_warning_filters_alone():
    ERMClassifier().fit(X, TWO)
    package = Path(je.__file__).parent
    assert [
        path for path in package.rglob("*.py") if "catch_warnings" in path.read_text("utf-8")
    ] == []
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: ERMClassifier().fit(X, TWO), range(8)))
    assert not any(entry[2] is je.ConvergenceWarning for entry in warnings.filters)
