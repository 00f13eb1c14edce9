"""Conformal intervals and sets against their definitions, and their coverage in a simulation."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

import jaxerm as je

pytestmark = pytest.mark.both_engines

RANDOM, N, RIDGE = np.random.default_rng(0), 29, je.L2Penalty(0.1)
X, NEW = RANDOM.normal(size=(N, 3)), RANDOM.normal(size=(4, 3)) * [[1], [1], [3], [12]]
Y = X[:, 0] + RANDOM.standard_t(2, N) + 10


def test_jackknife_plus_follows_its_definition():
    years, counts = RANDOM.uniform(1, 3, N), RANDOM.poisson(3, N)
    own, new = np.empty(N), np.empty((N, 2))
    for i, kept in enumerate(~np.eye(N, dtype=bool)):
        peer = PoissonRegressor(alpha=0.1 / years[kept].mean(), tol=1e-12, max_iter=1000)
        peer.fit(X[kept], counts[kept] / years[kept], years[kept])
        own[i], new[i] = years[i] * peer.predict(X[[i]])[0], 2 * peer.predict(NEW[:2])
    residuals = np.abs(counts - own)[:, None]
    offsets = {"offset": np.log(years), "offset_new": np.log(2), "intercept": True}
    found = je.conformal(X, counts, NEW[:2], "poisson", RIDGE, level=0.9, **offsets)
    assert_allclose(found.lower, np.sort(new - residuals, 0)[3 - 1], atol=1e-4)
    assert_allclose(found.upper, np.sort(new + residuals, 0)[27 - 1], atol=1e-4)
    assert (found.guaranteed, found.method) == (0.8, "jackknife+") and "0.8" in repr(found)


def test_full_ridge_ends_where_refits_start_to_reject():
    def is_kept(x, z):
        rows, targets = np.vstack([X, x]), np.append(Y, z)
        residuals = np.abs(targets - Ridge(0.1 * (N + 1)).fit(rows, targets).predict(rows))
        return np.sum(residuals >= residuals[-1]) > 6

    found = je.conformal(X, Y, NEW, "square", RIDGE, level=0.8, method="full", intercept=True)
    assert found.guaranteed == 0.8 and np.isfinite(found.upper[:3]).all()
    for x, *ends in zip(NEW, found.lower, found.upper, strict=True):
        for side, end in zip((-1, 1), ends, strict=True):
            assert is_kept(x, np.clip(end - side * 1e-6, -1e6, 1e6))
            beyond = end + side * np.geomspace(1e-6, 1e4, 30)
            assert np.isinf(end) or not any(is_kept(x, z) for z in beyond)


@pytest.mark.parametrize("classes", [["no", "yes"], ["ash", "elm", "oak"]])
def test_sets_of_classes_follow_their_definition(classes):
    labels = np.array(classes)[(X + RANDOM.normal(size=X.shape))[:, : len(classes)].argmax(1)]
    wanted = np.empty((len(NEW), len(classes)))
    for i, k in np.ndindex(wanted.shape):
        rows, y = np.vstack([X, NEW[i]]), np.append(labels, classes[k])
        peer = LogisticRegression(C=1 / (0.1 * (N + 1)), tol=1e-10).fit(rows, y)
        own = peer.predict_proba(rows)[np.arange(N + 1), np.searchsorted(classes, y)]
        wanted[i, k] = np.mean(own <= own[-1])
    loss, frames = "softmax" if classes[2:] else "logistic", [pd.DataFrame(a) for a in (X, NEW)]
    frames = [frame.add_prefix("x") for frame in frames]
    found = je.conformal(frames[0], labels, frames[1].iloc[:, ::-1], loss, RIDGE, intercept=True)
    assert_allclose(found.p_values, wanted)
    assert_array_equal(found.sets, wanted > 0.1 + 1e-9)
    assert list(found.classes) == list(found.to_frame()) == classes


@pytest.mark.default_engine
@pytest.mark.parametrize(
    ("loss", "method"),
    [("square", "full"), ("absolute", "jackknife+"), ("logistic", "full")],
)
def test_coverage_under_heavy_tails(loss, method):
    """Full conformal prediction covers with probability exactly 16/20 here."""
    covered, random = [], np.random.default_rng(1)
    for _ in range(150):
        rows = random.standard_t(3, (39, 2))
        y = rows[:, 0] + random.standard_cauchy(39)
        y = y > 0 if loss == "logistic" else y
        found = je.conformal(rows[:19], y[:19], rows[19:], loss, RIDGE, level=0.8, method=method)
        if found.sets is None:
            covered.append(np.mean((found.lower <= y[19:]) & (y[19:] <= found.upper)))
        else:
            covered.append(np.asarray(found.sets)[np.arange(20), y[19:].astype(int)].mean())
    assert abs(np.mean(covered) - 0.8) < (0.03 if method == "full" else 0.05)


@pytest.mark.parametrize("method", ["jackknife+", "full"])
def test_too_few_rows_give_an_infinite_interval(method):
    few, enough = (
        je.conformal(X[:n], Y[:n], NEW[:1], "square", RIDGE, method=method) for n in (8, 9)
    )
    assert (few.lower[0], few.upper[0]) == (-np.inf, np.inf) and np.isfinite(enough.upper[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("y", "loss", "method"),
    [(Y, "square", "jackknife+"), (Y, "square", "full"), (Y > 10, "hinge", None)],
)
def test_jit_sparse_rows_and_small_parts_agree(y, loss, method, monkeypatch):
    def run(X, new):
        return jax.tree.leaves(je.conformal(X, y, new, loss, RIDGE, method=method, intercept=True))

    wanted = run(X, NEW)
    monkeypatch.setattr("jaxerm._selection.coverage._PAIRS_AT_ONCE", 3 * N)
    monkeypatch.setattr("jaxerm._selection.coverage._FEWEST_REFITS", 1)
    for found in (
        jax.jit(run)(X, NEW),
        run(*(je.sparse(scipy.sparse.csr_array(a)) for a in (X, NEW))),
    ):
        assert_allclose(
            np.float64(found), np.float64(wanted), rtol=1e-5, atol=0.04 * (loss == "hinge")
        )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"max_steps": 0}, je.ConvergenceError, "needs every refit"),
        (
            {"y": X[:, 0] > 0, "loss": "logistic", "regularizer": None},
            je.ConvergenceError,
            "separable",
        ),
        ({"weights": np.ones(N)}, ValueError, "exchangeable"),
        ({"offset": Y}, ValueError, "offset_new"),
        ({"level": 90}, ValueError, "level must be"),
        ({"loss": "absolute", "method": "full"}, ValueError, "use 'jackknife\\+'"),
        ({"y": Y > 10, "loss": "hinge", "method": "jackknife+"}, ValueError, "use 'full'"),
        ({"X_new": NEW[:, :2]}, ValueError, "3 columns"),
        ({"X": X[:, [0, 0, 1]], "regularizer": None, "method": "full"}, ValueError, "collinear"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        je.conformal(
            **{"X": X, "y": Y, "X_new": NEW, "loss": "square", "regularizer": RIDGE} | changes
        )
