"""Eager calls on a CPU run their formulas in NumPy: they compile nothing, and agree with JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import LOSSES, difference, sample

import jaxerm as je
from jaxerm import _native

pytestmark = pytest.mark.skipif(_native.kernels() is None, reason="the kernels were not built")

L = je.losses
KEY, FOLDS = jax.random.key(0), np.arange(43) % 3
PENALTIES = je.L2Penalty(np.array([1.0, 0.1, 0.01]))


def data(name, columns=None):
    """Return X, y and weights as JAX arrays, in float32 and in a shape that no other file has."""
    return [jax.device_put(np.float32(a)) for a in sample(name, 43, 4, columns=columns)]


def fits(link, *outputs):
    """Make up three members, of which the last has failed."""
    theta = np.random.default_rng(0).normal(size=(3, 4, *outputs)).astype("f4")
    theta[2], zeros, status = np.nan, np.zeros(3, "f4"), np.int32([0, 0, 4])
    return jax.device_put(je.Fit(theta, theta[:, 0], zeros, zeros, status, status, link=link))


@pytest.fixture
def agrees(compiled, monkeypatch):
    """Assert that a call compiles nothing but draws, and returns what it does through JAX."""

    def check(call, rtol=1e-5):
        compiled()
        found = call()
        assert set(compiled()) <= {"_shuffle", "_resample"}
        with monkeypatch.context() as patch:
            patch.setattr("jaxerm._runtime.formula.numpy_serves", lambda _: False)
            wanted = call()
        for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
            assert isinstance(a, jax.Array)
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            assert_allclose(np.asarray(a), np.asarray(b), rtol, 1e-6)
        return found

    return check


@pytest.mark.parametrize(
    ("link", "outputs"), [("log", ()), ("logit", ()), ("logit", (2,)), ("softmax", (3,))]
)
def test_predictions(agrees, link, outputs):
    fit, (X, *_) = fits(link, *outputs), data("square")
    offset = jax.device_put(np.linspace(-200, 200, 43, dtype="f4"))  # Exponentials overflow.
    agrees(lambda: (fit.scores(X, offset=1.0), fit.predict(X, offset=offset)))
    if link != "log":
        agrees(lambda: fit.predict_proba(X, offset=offset))


def test_members_and_printing(agrees, compiled):
    fit = fits("logit")
    agrees(lambda: (fit.converged, fit.member(1).check(), fit.member(np.array([2, 0]))))
    compiled()
    assert "2 of 3 converged" in repr(fit)
    assert compiled() == []


EVALUATED = {"zero_one": L.ZeroOne(), "ramp": L.Ramp(0.5), "perceptron": L.Perceptron()}


@pytest.mark.parametrize("name", [*LOSSES, *EVALUATED])
def test_risk(agrees, name):
    loss, (X, y, weights) = (LOSSES | EVALUATED)[name], data("hinge" if name in EVALUATED else name)
    fit = fits(loss.link, *[3] * (name == "softmax"))
    found = agrees(lambda: je.risk(fit, X, y, loss, weights=weights))
    assert np.isnan(found).tolist() == [False, False, True]


def test_risk_of_many_targets_and_batched_losses(agrees):
    X, Y, _ = data("square", columns=2)
    fit, softmax, labels = fits("identity", 2), fits("softmax", 3), data("softmax")[1]
    agrees(lambda: je.risk(fit, X, Y, L.Huber([0.1, 1.0, 2.0]), offset=Y))
    agrees(lambda: je.risk(softmax, X, labels, "zero_one"))


def test_own_losses_and_many_scores_go_through_jax(compiled):
    class Doubled(L.Square):
        def phi(self, u):
            return jnp.zeros_like(u).at[:].add(u * u)

    (X, y, _), theta = data("square"), np.ones(4)
    assert_allclose(je.risk(theta, X, y, Doubled()), 2 * je.risk(theta, X, y, "square"), 1e-6)
    compiled()
    fits("identity").scores(np.ones((2**17, 4), "f4"))
    assert compiled() == ["linear_scores"]


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("logistic", "auc"),
        ("hinge", "accuracy"),
        ("poisson", "r2"),
        ("square", lambda y, predicted: abs(y - predicted)),
    ],
)
def test_cross_validation(agrees, name, metric):
    X, y, weights = data(name)
    options = {"metric": metric, "weights": weights, "intercept": True, "folds": 3}
    agrees(lambda: je.cross_validate(KEY, X, y, name, PENALTIES, **options), rtol=1e-4)


@pytest.mark.parametrize("name", ["square", "huber"])
def test_cross_validation_of_many_targets(agrees, name):
    X, Y, _ = data("square", columns=2)
    arguments = KEY, X, jax.device_put(np.asarray(Y).T), LOSSES[name], PENALTIES
    agrees(lambda: je.cross_validate_batch(*arguments, folds=FOLDS, intercept=True), rtol=1e-4)


def test_bootstrap(agrees):
    X, y, _ = data("logistic")
    agrees(lambda: je.bootstrap(KEY, X, y, "logistic", je.L2Penalty(0.1), replicates=3))


@pytest.mark.parametrize(("name", "robust"), [("tweedie", False), ("modified_huber", True)])
def test_standard_errors(agrees, compiled, name, robust):
    X, y, weights = data(name)
    arguments = X, y, LOSSES[name], je.L2Penalty(0.1), robust
    options = {"weights": weights, "weight_kind": "precision", "intercept": True}
    found = agrees(lambda: je.standard_errors(*arguments, **options))
    agrees(found.interval)
    compiled()
    assert "Student's t" in repr(found)
    assert compiled() == []


def test_leave_one_out(agrees, monkeypatch):
    X, y, weights = data("poisson")

    def estimate():
        return je.leave_one_out(X, y, "poisson", je.L2Penalty(0.1), weights=weights, intercept=True)

    found = agrees(estimate)
    monkeypatch.setattr("jaxerm._selection.leave_out.numpy_serves", lambda _: False)
    assert_allclose(found, estimate(), 1e-6)  # That solves the KKT system.


@pytest.mark.parametrize("intercept", [False, True])
def test_largest_l1_penalty(agrees, intercept):
    X, y, weights = data("logistic")
    options = {"weights": weights, "offset": np.linspace(0, 1, 43), "intercept": intercept}
    agrees(lambda: je.largest_l1_penalty(X, y, "logistic", **options))


@pytest.mark.parametrize(
    "name", [name for name, loss in LOSSES.items() if not isinstance(loss, L.Softmax)]
)
def test_closed_forms_are_the_derivatives(name):
    profile, u = LOSSES[name]._profile(np.arange(40.0) % 3), np.linspace(-3, 2.9, 40)
    for function, derivative in itertools.pairwise(
        [profile.phi, profile.phi_prime, profile.phi_second]
    ):
        assert_allclose(derivative(u), difference(function, u), 1e-6, 1e-9)


@pytest.mark.filterwarnings("ignore:The best strength")
@pytest.mark.parametrize(("name", "penalty"), [("logistic", "l1"), ("absolute", "l2")])
def test_cross_validated_estimators(compiled, name, penalty):
    X, y, _ = sample(name, 43, 4)
    kind = je.estimators.ERMClassifierCV if name == "logistic" else je.estimators.ERMRegressorCV
    assert kind(name, penalty, lams=4, cv=3).fit(X, y).score(X, y) > 0
    assert compiled() == []
