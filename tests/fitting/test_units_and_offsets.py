"""Data in awkward units, at users' defaults: float32, with NumPy's float64 arrays as input."""

import os
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso, Ridge

import jaxerm as je


@pytest.fixture(autouse=True, params=["native", "xla"])
def _in_float32_on_each_engine(_engine, request, monkeypatch):
    monkeypatch.setenv("JAXERM_ENGINE", "xla" if request.param == "xla" else "")
    with jax.enable_x64(False):
        yield


def excess(fit, X, y):
    """Return how far a fit is from least squares, on the arrays as they were passed."""
    A = np.c_[X - X.mean(0), np.ones(len(X))]
    best = A @ np.linalg.lstsq(A, y, rcond=1e-14)[0]
    ours = X @ np.float64(fit.theta) + float(fit.intercept)
    return (np.mean((ours - y) ** 2) - np.mean((best - y) ** 2)) / 2


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
@pytest.mark.parametrize("options", [{}, {"float64": False}], ids=["default", "float32 only"])
@pytest.mark.parametrize("regularizer", [None, je.L2Penalty(1e-12)], ids=["none", "l2"])
def test_the_gap_is_for_the_arrays_that_were_passed(regularizer, options):
    random = np.random.default_rng(0)
    start, seconds = 1.7e9 + random.uniform(0, 3e7, 2000), random.uniform(0, 60, 2000)
    times, y = np.c_[start, start + seconds], seconds / 60 + 0.01 * random.normal(size=2000)
    shifted = 3e4 + random.normal(size=(2000, 2))
    for X, target in (times, y), (shifted, shifted @ [30, -30] + y / 100):
        fit = je.fit(X, target, "square", regularizer, intercept=True, **options)
        assert excess(fit, X, target) <= fit.gap + 1e-9
        assert fit.converged or options or X is shifted


@pytest.mark.parametrize("seed", [0, 13])
def test_centred_wide_least_squares_gives_the_shortest_solution(seed):
    random = np.random.default_rng(seed)
    features = np.maximum(random.normal(size=(40, 8)) @ random.normal(size=(8, 160)), 0)
    X, y = features - features.mean(0), random.normal(size=40)
    fit = je.fit(X.astype("f4"), y, "square").check()
    assert_allclose(fit.theta, np.linalg.lstsq(X, y, rcond=1e-10)[0], atol=1e-5)


@pytest.mark.parametrize("spare", ["zeros", "copies"])
def test_columns_that_add_no_rank_change_no_score(spare):
    random = np.random.default_rng(0)
    A = np.maximum(random.normal(size=(40, 8)) @ random.normal(size=(8, 30)), 0)
    X, y = np.c_[A, np.tile(A, 4) * (spare == "copies")], random.normal(size=40)
    fit = je.fit(X, y, "square").check()
    assert_allclose(fit.theta, np.linalg.lstsq(X, y, rcond=1e-10)[0], atol=1e-5)


def test_each_target_meets_tol_in_its_own_units():
    random = np.random.default_rng(0)
    X = random.normal(size=(300, 20)) + 2 * random.normal(size=(300, 1))
    Y = (X @ random.normal(size=(20, 3)) + random.normal(size=(300, 3))) * [1000, 1, 30]
    offset, lams = random.normal(size=(300, 3)), np.array([0.1, 0.5])
    options = {"intercept": True, "offset": offset}
    path = je.sweep(X, Y, "square", je.L1Penalty(lams), **options).check()
    for k, lam in enumerate(lams):
        wanted = Lasso(lam, tol=1e-12, max_iter=10**5).fit(X, Y - offset)
        assert_allclose(path.theta[k, :, 1], wanted.coef_[1], atol=2e-4)
        assert_array_equal(path.theta[k, :, 1] == 0, wanted.coef_[1] == 0)
        assert_allclose(path.intercept[k], wanted.intercept_, rtol=1e-3, atol=1e-3)
    again = je.fit(X, Y, "square", je.L1Penalty(0.1), init=path.member(1), **options).check()
    assert_allclose(again.theta[:, 1], path.theta[0, :, 1], atol=2e-4)


def test_a_warm_start_always_moves():
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 10))
    y, penalty = 3 * X[:, 0] + random.logistic(size=2000) > 0, je.L2Penalty(0.01)
    full = je.fit(X, y, "logistic", penalty)
    without = je.sweep(X, y, "logistic", penalty, weights=1 - np.eye(2000)[:50], init=full).check()
    assert np.all(np.any(np.asarray(without.theta) != np.asarray(full.theta), axis=1))


def test_folds_of_targets_with_a_large_mean_do_not_stall():
    random = np.random.default_rng(0)
    X = random.normal(size=(60, 100))
    Y = (0.4 * X[:, :8] @ random.normal(size=(8, 4)) + random.normal(size=(60, 4))).T + 1e4
    X[:, 0], X[:, 1] = np.round(2010 + 5 * X[:, 0]), 5e4 * np.exp(X[:, 1] / 2)
    penalty, key = je.L2Penalty(np.logspace(1, -6, 6)), jax.random.key(0)
    found = je.cross_validate_batch(key, X, Y, "square", penalty, folds=4, intercept=True)
    assert not np.any(found.failed)
    out = np.asarray(found.fold) == 0
    guesses = Ridge(45e-6, solver="svd").fit(X[~out], Y[0, ~out]).predict(X[out])
    assert_allclose(found.fold_loss[0, 0, -1], np.mean((guesses - Y[0, out]) ** 2) / 2, rtol=5e-3)


def test_the_host_plans_a_long_sweep_in_little_memory():
    X = np.random.default_rng(0).normal(size=(20, 2)).astype("f4")
    y, lams = np.round(np.exp(X[:, 0])), np.logspace(0, -3, 100_000, dtype="f4")
    je.sweep(X, y, "poisson", je.L2Penalty(lams), memory=2**22).check()
    tracemalloc.start()
    je.sweep(X, y, "poisson", je.L2Penalty(lams), memory=2**22)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22 + 16 * lams.nbytes  # The budget, and the results.


def test_a_constant_target_that_float32_cannot_hold_converges():
    X = np.random.default_rng(0).normal(size=(30, 3))
    fit = je.fit(X, np.c_[X[:, 0], np.full(30, 3.3)], "square", je.L2Penalty(0.1), intercept=True)
    assert fit.converged and fit.intercept[1] == np.float32(3.3) and not fit.theta[:, 1].any()


def test_members_with_their_own_offsets_can_be_cross_validated():
    random = np.random.default_rng(0)
    X, offset, key = random.normal(size=(60, 3)), random.normal(size=(2, 60)), jax.random.key(0)
    y = X[:, 0] + offset[0] + random.normal(size=60)
    found = je.cross_validate(key, X, y, "square", je.L2Penalty([0.0, 10]), offset=offset)
    assert_allclose(found.fit.theta, np.linalg.lstsq(X, y - offset[0])[0], atol=1e-5)


@pytest.mark.parametrize("layout", [np.asarray, je.sparse], ids=["dense", "sparse"])
def test_on_collinear_columns_the_derivative_in_a_weak_ridge_is_right_or_nan(layout):
    random = np.random.default_rng(0)
    X = np.eye(3, dtype="f4")[random.integers(3, size=100)]
    y = (X @ [1, 2, 4] + random.normal(size=100)).astype("f4")
    U, s, V = np.linalg.svd((X - X.mean(0, dtype=float)) / 10, full_matrices=False)
    moments, rows = (s * (U.T @ y) / 10)[:2], layout(X)
    options = {"intercept": True, "engine": os.environ["JAXERM_ENGINE"] or "native"}

    def first(lam):
        return je.fit(rows, y, "square", je.L2Penalty(lam), **options).theta[0]

    lams = np.logspace(-5, -13, 17, dtype="f4")
    found = np.array(list(map(jax.jit(jax.grad(first)), lams)))
    wanted = -(V[:2, 0] * moments / (s[:2] ** 2 + lams[:, None]) ** 2).sum(1)
    assert np.isfinite(found[:3]).all()
    assert_allclose(np.where(np.isnan(found), wanted, found), wanted, rtol=2e-3)
