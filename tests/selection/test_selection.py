"""Cross-validation, leave-one-out, the bootstrap and the start of a lasso path."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Reference, difference, sample
from sklearn.linear_model import LogisticRegression, Ridge

import jaxerm as je

KEY = jax.random.key(0)


def test_cross_validation_matches_scikit_learn_fold_by_fold():
    X, y, weights = sample()
    penalties = np.logspace(1, -3, 6)
    result = je.cross_validate(
        KEY, X, y, "logistic", je.L2Penalty(penalties), folds=4, weights=weights, intercept=True
    )
    fold = np.asarray(result.fold)
    for label in (-1, 1):
        assert np.ptp(np.bincount(fold[(y == label) & (weights > 0)])) <= 1

    def model(rows, lam):
        peer = LogisticRegression(C=1 / (lam * weights[rows].sum()), tol=1e-12, solver="newton-cg")
        return peer.fit(X[rows], y[rows], weights[rows])

    held_out = np.zeros((6, 40))
    for k, f in np.ndindex(6, 4):
        scores = model(fold != f, penalties[k]).decision_function(X[fold == f])
        held_out[k, fold == f] = np.logaddexp(0, -y[fold == f] * scores)
    assert_allclose(result.loss, held_out @ weights / weights.sum(), rtol=1e-4)
    assert result.best == np.argmin(result.loss)
    assert result.regularizer.lam == penalties[result.best]
    assert_allclose(result.fit.theta, model(fold >= 0, penalties[result.best]).coef_[0], atol=1e-6)
    assert_allclose(result.stderr, np.std(result.fold_loss, 0, ddof=1) / 2, rtol=0.2)
    with pytest.raises(ValueError, match="folds must be a concrete integer from 2 to 36"):
        je.cross_validate(KEY, X, y, "logistic", je.L2Penalty(penalties), folds=37, weights=weights)


@pytest.mark.parametrize("d", [5, 30])
def test_leave_one_out_is_exact_for_ridge_and_differentiable(d):
    X, y, _ = sample("square", n=20, d=d)

    def refits(lam):
        rows = ~np.eye(20, dtype=bool)
        guesses = [Ridge(19 * lam).fit(X[r], y[r]).predict(X[~r])[0] for r in rows]
        return np.mean((guesses - y) ** 2) / 2

    def estimate(lam):
        return je.leave_one_out(X, y, "square", je.L2Penalty(lam), intercept=True)

    value, slope = jax.jit(jax.value_and_grad(estimate))(0.3)
    assert value == pytest.approx(refits(0.3), rel=1e-9)
    assert slope == pytest.approx(difference(refits, 0.3), rel=1e-6)


def test_leave_one_out_is_close_for_the_logistic_loss():
    X, y, _ = sample(n=80)
    rows = ~np.eye(80, dtype=bool)
    peer = LogisticRegression(C=1 / (79 * 0.01), fit_intercept=False)
    margins = np.array([y[~r] @ peer.fit(X[r], y[r]).decision_function(X[~r]) for r in rows])
    estimate = je.leave_one_out(X, y, "logistic", je.L2Penalty(0.01))
    assert estimate == pytest.approx(np.logaddexp(0, -margins).mean(), rel=5e-3)
    with pytest.raises(ValueError, match="smooth loss"):
        je.leave_one_out(X, y, "hinge", je.L2Penalty(0.01))


def test_bootstrap_of_a_mean_has_the_known_variance():
    _, y, weights = sample("square")
    kept = weights > 0
    means = je.bootstrap(KEY, np.ones((40, 1)), y, "square", weights=kept, replicates=2000).theta
    assert means.mean() == pytest.approx(y[kept].mean(), abs=0.03)
    assert means.var() == pytest.approx(y[kept].var() / 36, rel=0.1)


@pytest.mark.parametrize(
    ("name", "intercept"),
    [("logistic", True), ("square", False), ("hinge", True), ("absolute", True)],
)
def test_largest_l1_penalty_is_where_the_first_feature_enters(name, intercept):
    X, y, weights = sample(name)
    y = y.round()  # Ties put many rows on the kink.
    largest = float(je.largest_l1_penalty(X, y, name, weights=weights, intercept=intercept))
    above, below = (
        np.abs(Reference(X, y, name, je.L1Penalty(c * largest), weights, intercept).theta).max()
        for c in (1.001, 0.999)
    )
    assert above < 1e-7 < 1e-5 < below


def test_leave_one_out_says_when_rounding_hides_the_leverage():
    X, y, _ = sample("square", n=12, d=30)
    inverse = np.linalg.inv(X @ X.T + 11e-9 * np.eye(12))
    exact = np.mean((inverse @ y / np.diag(inverse)) ** 2) / 2
    assert_allclose(je.leave_one_out(X, y, "square", je.L2Penalty(1e-9)), exact, rtol=1e-4)
    with pytest.warns(UserWarning, match="leverage"):
        assert np.isnan(je.leave_one_out(X, y, "square", je.L2Penalty(1e-15)))


def test_a_lasso_path_starts_at_exactly_zero():
    for seed in range(12):
        X, y, _ = sample("square", seed=seed)
        lams = je.largest_l1_penalty(X, y, "square", intercept=True) * np.logspace(0, -1, 4)
        assert not je.sweep(X, y, "square", je.L1Penalty(lams), intercept=True).theta[0].any()
