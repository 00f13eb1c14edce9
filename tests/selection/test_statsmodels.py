"""The statistician's table, and the binomial losses, against statsmodels."""

import functools
import os

import jax
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.base import clone

import jaxerm as je
from jaxerm.estimators import ERMClassifier, ERMRegressor, ERMRegressorCV

pytestmark = pytest.mark.both_engines

RANDOM, N = np.random.default_rng(0), 120
X, GROUPS = RANDOM.normal(size=(N, 2)), RANDOM.choice(list("abcdefghijk"), N)
A, MEAN = np.column_stack([X, np.ones(N)]), np.exp(X[:, 0] / 2 + 1)
OFFSET, WEIGHTS, TRIALS = (
    RANDOM.normal(size=N) / 3,
    RANDOM.integers(1, 4, N),
    RANDOM.integers(1, 9, N),
)
SUCCESSES, COUNTS = (
    RANDOM.binomial(TRIALS, expit(X[:, 0])),
    RANDOM.negative_binomial(2, 2 / (2 + MEAN)),
)
FAMILIES, LOG = sm.families, sm.families.links.Log()
MODELS = {
    "square": ("square", FAMILIES.Gaussian(), MEAN + RANDOM.normal(size=N)),
    "logistic": ("logistic", FAMILIES.Binomial(), 1.0 * (SUCCESSES > TRIALS / 2)),
    "poisson": ("poisson", FAMILIES.Poisson(), COUNTS),
    "gamma": ("gamma", FAMILIES.Gamma(LOG), RANDOM.gamma(3, MEAN / 3)),
    "negative binomial": (
        je.losses.NegativeBinomial(2.0),
        FAMILIES.NegativeBinomial(alpha=0.5),
        COUNTS,
    ),
    "soft labels": ("binomial", FAMILIES.Binomial(), SUCCESSES / TRIALS),
}


def assert_same_table(found, peer):
    assert_allclose(np.append(found.fit.theta, found.fit.intercept), peer.params, atol=1e-5)
    assert_allclose(np.append(found.stderr, found.intercept_stderr), peer.bse, rtol=1e-5)


@pytest.mark.parametrize("kind", [None, "frequency", "precision"])
@pytest.mark.parametrize("name", MODELS)
def test_deviance_likelihood_and_aic(name, kind):
    loss, family, y = MODELS[name]
    weights = {"weights": WEIGHTS, "weight_kind": kind} if kind else {}
    theirs = {"freq_weights" if kind == "frequency" else "var_weights": WEIGHTS} if kind else {}
    found = je.standard_errors(X, y, loss, offset=OFFSET, intercept=True, **weights)
    peer = sm.GLM(y, A, family, offset=OFFSET, **theirs).fit(tol=1e-13)
    assert_same_table(found, peer)
    assert_allclose(found.deviance, peer.deviance, rtol=1e-8)
    if name == "square" and kind == "precision":
        peer = sm.WLS(y - OFFSET, A, WEIGHTS).fit()
    if not (name == "soft labels" and kind):  # There the weights are trials, as in the next test.
        assert_allclose([found.log_likelihood, found.aic], [peer.llf, peer.aic], rtol=1e-7)


def test_successes_out_of_trials():
    y, options = SUCCESSES / TRIALS, {"weights": TRIALS, "intercept": True}
    found = je.standard_errors(X, y, "binomial", weight_kind="precision", **options)
    peer = sm.GLM(np.c_[SUCCESSES, TRIALS - SUCCESSES], A, FAMILIES.Binomial()).fit(tol=1e-13)
    assert_same_table(found, peer)
    assert_allclose([found.deviance, found.aic], [peer.deviance, peer.aic], rtol=1e-8)
    assert_allclose(found.fit.predict(X), peer.fittedvalues, atol=1e-5)
    assert f"AIC {peer.aic:.6g}" in repr(found)
    with pytest.raises(ValueError, match="'binomial', with any trials as weights"):
        je.fit(X, y, "logistic", **options)
    with pytest.raises(ValueError, match="successes/trials"):
        je.fit(X, SUCCESSES, "binomial")
    with pytest.raises(ValueError, match="log-odds"):
        je.risk(found.fit, X, y, "square")


def test_the_softmax_likelihood():
    y = (X + RANDOM.gumbel(size=X.shape)).argmax(1) + (RANDOM.random(N) < 0.4)
    found, peer = je.standard_errors(X, y, "softmax", intercept=True), sm.MNLogit(y, A).fit(disp=0)
    assert_allclose([found.log_likelihood, found.aic], [peer.llf, peer.aic], rtol=1e-8)


@pytest.mark.parametrize("name", ["square", "logistic", "poisson"])
def test_clustered_errors(name):
    loss, family, y = MODELS[name]
    codes = np.unique(GROUPS, return_inverse=True)[1]
    peer = sm.GLM(y, A, family).fit(cov_type="cluster", cov_kwds={"groups": codes}, tol=1e-13)
    found = je.standard_errors(X, y, loss, intercept=True, clusters=GROUPS)
    assert_same_table(found, peer)
    assert found.degrees_of_freedom == 10 and "Clustered" in repr(found)
    if name == "square":
        traced = jax.jit(lambda g: je.standard_errors(X, y, loss, intercept=True, clusters=g))
        assert_same_table(traced(7 * codes), peer)
        peer = sm.WLS(y, A, WEIGHTS).fit(cov_type="cluster", cov_kwds={"groups": codes})
        weighted = {"weights": WEIGHTS, "weight_kind": "sampling", "intercept": True}
        assert_same_table(je.standard_errors(X, y, loss, clusters=codes, **weighted), peer)
        with pytest.raises(ValueError, match="at least two"):
            je.standard_errors(X, y, loss, clusters=0 * codes)


@pytest.mark.filterwarnings("ignore::jaxerm.ConvergenceWarning")
@pytest.mark.parametrize(("name", "dtype"), [("soft labels", "f4"), ("negative binomial", "f8")])
def test_the_gaps_of_early_stops_are_true_on_narrow_wide_and_sparse_data(name, dtype):
    loss, _, y = MODELS[name]
    wide = np.column_stack([X, RANDOM.normal(size=(N, 600)) * (RANDOM.random((N, 600)) < 0.05)])
    cases = [(X * 30, je.L1Ball(0.01)), (wide, je.L1Penalty(0.02))]
    cases += [(je.sparse(scipy.sparse.csr_array(wide.astype(dtype))), je.L2Penalty(0.1))]
    for rows, regularizer in cases[: 1 if os.environ["JAXERM_ENGINE"] else 3]:
        rows = rows.astype(dtype) if isinstance(rows, np.ndarray) else rows
        fit = functools.partial(je.fit, rows, y, loss, regularizer, weights=TRIALS, intercept=True)
        best = fit().check()
        risk = np.average(je.losses.get(loss)(y, np.float64(best.scores(rows))), weights=TRIALS)
        assert_allclose(best.objective, risk + regularizer.penalty(best.theta), rtol=1e-5)
        for early in (fit(max_steps=steps) for steps in range(3)):
            assert -1e-6 <= early.objective - best.objective <= early.gap + 1e-6


@pytest.mark.parametrize("loss", [je.losses.Binomial(), je.losses.NegativeBinomial(0.7)])
def test_the_conjugate_and_the_far_tails(loss):
    for y, score in [(0.0, 0.3), (0.2, -2.0), (0.9, 1.0), (1.0, -0.5)]:
        slope = float(loss.derivative(y, score))
        best = minimize_scalar(
            lambda z, y=y, s=slope: float(loss(y, z)) - s * z, (score, score + 1)
        )
        assert_allclose(loss.conjugate(y, slope), -best.fun, atol=1e-10)
        for far in (-800.0, -40.0, 40.0, 800.0):
            assert_allclose(jax.grad(loss, 1)(y, far), loss.derivative(y, far), atol=1e-12)


def test_the_derivative_in_soft_labels_and_in_the_size():
    def slope(scale, size):
        soft = je.fit(X, scale * SUCCESSES / TRIALS, "binomial", je.L2Penalty(0.1), tol=1e-14)
        counts = je.fit(X, COUNTS, je.losses.NegativeBinomial(size), intercept=True, tol=1e-14)
        return soft.theta[0] + counts.theta[0]

    wanted = [(slope(0.9001, 2.0) - slope(0.8999, 2.0)), (slope(0.9, 2.0001) - slope(0.9, 1.9999))]
    assert_allclose(
        jax.grad(slope, (0, 1))(0.9, 2.0), np.divide(wanted, 2e-4), rtol=1e-3, atol=1e-5
    )


def test_separated_proportions_have_no_minimiser():
    y = np.where(X[:, 0] > 0, 1.0, 0.0)
    with pytest.warns(je.ConvergenceWarning, match="separable"):
        assert je.fit(X, y, "binomial", intercept=True).status == je.Status.NO_MINIMIZER


def test_the_estimators_take_an_offset():
    for model, name in [
        (ERMRegressor("poisson", None), "poisson"),
        (ERMRegressor("binomial", None), "soft labels"),
        (ERMRegressorCV("poisson", lams=[1e-9, 1e-10]), "poisson"),
        (ERMClassifier(regularizer=None), "logistic"),
    ]:
        _, family, y = MODELS[name]
        peer, model = sm.GLM(y, A, family, offset=OFFSET).fit(), model.fit(X, y, offset=OFFSET)
        is_classifier = name == "logistic"
        found = model.predict_proba(X, OFFSET)[:, 1] if is_classifier else model.predict(X, OFFSET)
        assert_allclose(found, peer.fittedvalues, rtol=1e-4)
        assert model.score(X, y, offset=OFFSET) > 0
        with pytest.raises(ValueError, match="offset="):
            model.predict(X)
        assert clone(model).fit(X, y).predict(X).shape == (N,)
