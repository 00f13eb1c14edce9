"""One rule for batches, weights on the penalty and on the rows, and requests that are too large."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracles import G, Reference, difference, sample
from sklearn.linear_model import QuantileRegressor

import jaxerm as je
from jaxerm._runtime.machine import CPU, assume

KEY = jax.random.key(0)
X, Y, _ = sample("square")
FACTORS = np.array([1, np.inf, 0.5, 0, np.inf])
KEPT = np.isfinite(FACTORS)


def ridge(lam, weights=None, y=Y, X=X):
    shares = np.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()
    return np.linalg.solve(X.T * shares @ X + lam * np.eye(X.shape[1]), X.T * shares @ y)


def test_a_vector_of_strengths_has_one_for_each_member_whatever_its_length():
    lams = np.array([1.0, 0.1, 0.01, 3.0, 0.5])
    wanted = [ridge(lam) for lam in lams]
    assert_allclose(je.sweep(X, Y, "square", je.L2Penalty(lams)).theta, wanted, atol=1e-6)
    assert_allclose(je.fit_batch(X, [Y] * 5, "square", je.L2Penalty(lams)).theta, wanted, atol=1e-6)
    assert "5 members" in je.explain(X, Y, "square", je.L2Penalty(lams))
    assert (
        "members"
        not in je.explain(X, Y, "square", je.L2Penalty(lams), call="fit").split("stage")[0]
    )
    assert_allclose(je.fit(X, Y, "square", je.L2Penalty(lams)).theta, ridge(lams))
    with pytest.raises(ValueError, match=r"y has 3, lam has 5\..*weights="):
        je.fit_batch(X, [Y] * 3, "square", je.L2Penalty(lams))
    with pytest.raises(ValueError, match="Pass call="):
        je.explain(X, np.ones((40, 40)), "square")


@pytest.mark.parametrize("call", [je.sweep, je.fit_batch])
def test_any_argument_may_carry_the_batch_axis_alone(call):
    tables = np.random.default_rng(1).uniform(size=(3, 40))
    penalty = je.L2Penalty(0.1)
    found = call(X, Y, "square", penalty, weights=tables)
    assert_allclose(found.theta, [ridge(0.1, w) for w in tables], atol=1e-6)
    found = call(X, Y, "square", penalty, offset=tables)
    assert_allclose(found.theta, [ridge(0.1, y=Y - offset) for offset in tables], atol=1e-6)
    found = call(X, Y, "square", je.L2Penalty(0.1, weights=tables[:, :5]))
    assert_allclose(found.theta, [ridge(0.1 * w) for w in tables[:, :5]], atol=1e-6)


def test_bounds_may_carry_the_batch_axis():
    found = je.sweep(G, G @ [2, -1], "square", upper=[[1, 1], [3, -2]])
    assert_allclose(found.theta, [[1, -1], [2, -2]], atol=1e-8)


def test_a_fan_of_quantiles_and_its_risk():
    taus = np.array([0.1, 0.3, 0.55, 0.9])
    loss = je.losses.Pinball(taus)
    fan = je.sweep(X, Y, loss, intercept=True).check()
    for tau, objective in zip(taus[::3], fan.objective[::3], strict=True):
        u = Y - QuantileRegressor(quantile=tau, alpha=0).fit(X, Y).predict(X)
        assert objective == pytest.approx(np.maximum(tau * u, (tau - 1) * u).mean())
    for n in (4, 7):  # As many rows as members, and another number.
        u = Y[:n] - np.asarray(fan.predict(X[:n]))
        wanted = np.maximum(taus[:, None] * u, (taus[:, None] - 1) * u).mean(1)
        assert_allclose(je.risk(fan, X[:n], Y[:n], loss), wanted)
        assert_allclose(jax.jit(je.risk)(fan, X[:n], Y[:n], loss), wanted)
    with pytest.raises(ValueError, match=r"shape of the batch, \(4,\)"):
        je.risk(fan, X[:3], Y[:3], je.losses.Pinball(taus[:3]))


@pytest.mark.parametrize(
    ("name", "kind", "design"),
    [
        ("square", je.L1Penalty, np.asarray),
        ("logistic", je.L2Penalty, je.sparse),
        ("hinge", je.L1Penalty, np.asarray),
    ],
)
def test_an_infinite_weight_holds_a_coefficient_at_zero(name, kind, design):
    X, y, _ = sample(name)
    X = X * (np.abs(X) > [0.8, 0.8, 0, 0, 0])
    fit = je.fit(design(X), y, name, kind(0.05, weights=FACTORS), intercept=True).check()
    wanted = Reference(X[:, KEPT], y, name, kind(0.05 * FACTORS[KEPT]), None, True)
    assert not fit.theta[~KEPT].any()
    assert_allclose(fit.theta[KEPT], wanted.theta, atol=1e-4)


def test_infinite_weights_in_batches_and_under_differentiation():
    def exact(lam, factors=FACTORS):
        theta, kept = np.zeros(5), np.isfinite(factors)
        theta[kept] = ridge(lam * factors[kept], X=X[:, kept])
        return theta

    lams = np.array([0, 0.1, 1, 2, 3])
    found = je.sweep(X, Y, "square", je.L2Penalty(lams, weights=FACTORS)).check().theta
    assert_allclose(found, [exact(lam) for lam in lams], atol=1e-6)
    assert not found[:, ~KEPT].any()
    assert_allclose(je.fit(X, Y, "square", je.L2Penalty(FACTORS)).theta, exact(1))
    net = je.ElasticNetPenalty(0.0, 2.0, weights=FACTORS)
    assert_allclose(je.fit(X, Y, "square", net).theta, exact(2), atol=1e-6)

    def theta(lam, factors):
        return je.fit(X, Y, "square", je.L2Penalty(lam, weights=factors)).theta

    each = np.stack([FACTORS, FACTORS[::-1]])
    found = jax.jit(jax.vmap(theta, (None, 0)))(0.3, each)
    assert_allclose(found, [exact(0.3, factors) for factors in each], atol=1e-9)
    in_lam, in_weights = jax.jit(jax.grad(lambda *given: theta(*given).sum(), (0, 1)))(0.3, FACTORS)
    assert in_lam == pytest.approx(difference(lambda lam: exact(lam).sum(), 0.3), rel=1e-5)
    assert np.isfinite(in_weights).all() and not in_weights[~KEPT].any()
    with pytest.raises(ValueError, match="whose bounds allow 0"):
        je.fit(X, Y, "square", je.L2Penalty(0.1, weights=FACTORS), lower=1.0)


def test_weights_are_matched_by_name():
    groups, weights = list("ttaac"), pd.Series({"t": 0.0, "a": np.inf, "c": 100.0})
    penalty = je.GroupL1Penalty(1.0, groups, weights)
    assert penalty.penalty(jnp.array([3.0, 4, 0, 0, 0])) == 0
    assert penalty.penalty(jnp.array([3.0, 4, 0, 1, 0])) == np.inf
    found = je.fit(X, Y, "square", penalty).check().theta
    assert_allclose(found, [*ridge(0, X=X[:, :2]), 0, 0, 0], atol=1e-6)
    frame, factors = pd.DataFrame(X, columns=list("abcde")), pd.Series(range(5), list("edcba"))
    found = je.sweep(frame, Y, "square", je.L2Penalty([1.0] * 5, weights=factors)).theta
    assert_allclose(found[0], ridge(np.arange(5)[::-1]), atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e-39), ("f4", 1e-44), ("f4", 1e38), ("f8", 1e-320), ("f8", 1e300)]
)
def test_row_weights_count_only_by_their_ratios(dtype, scale):
    weights = (scale * (1 + np.arange(40) % 3)).astype(dtype)
    wanted = ridge(0.1, np.float64(weights) / np.float64(weights.max()))
    population = je.distributions.Empirical(np.float32(X), Y, weights)
    assert_allclose(population.minimizer("square", je.L2Penalty(0.1)).theta, wanted, atol=1e-5)
    for call in weighted, WEIGHTED:
        theta, objective, risk = call(weights)
        assert_allclose(theta, wanted, atol=1e-5)
        assert risk + 0.1 * wanted @ wanted / 2 == pytest.approx(float(objective), rel=1e-5)


def weighted(weights):
    fit = je.fit(np.float32(X), Y, "square", je.L2Penalty(0.1), weights=weights)
    return fit.theta, fit.objective, je.risk(fit, np.float32(X), Y, "square", weights=weights)


WEIGHTED = jax.jit(weighted)
MANY = np.broadcast_to(0.1, 10**12)
WIDE = scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(40, 2 * 10**9))


@pytest.mark.parametrize(
    "request_",
    [
        lambda: je.fit(WIDE, Y, "square", je.L2Penalty(0.1)),
        lambda: je.sweep(X, Y, "square", je.L2Penalty(MANY)),
        lambda: je.cross_validate(KEY, X, Y, "square", je.L2Penalty(MANY)),
        lambda: je.bootstrap(KEY, X, Y, "square", replicates=10**9),
        lambda: je.fit(X, Y, "square", history=True, max_steps=2 * 10**9),
        lambda: je.risk(np.ones((10**5, 1)), np.ones((10**5, 1)), np.ones(10**5), "square"),
    ],
)
def test_what_cannot_be_held_is_refused_with_its_size(request_):
    with assume(CPU), pytest.raises(ValueError, match=r"would take [\d.]+ [GTP]iB"):
        request_()


@pytest.mark.parametrize(
    "name",
    [
        "sweep",
        "fit_batch",
        "explain",
        "diagnose",
        "cross_validate",
        "cross_validate_batch",
        "bootstrap",
        "leave_one_out",
        "standard_errors",
    ],
)
def test_the_options_of_fit_show_in_each_signature(name):
    own, given = (inspect.signature(f).parameters for f in (je.fit, getattr(je, name)))
    options = [p for p in own.values() if p.kind == p.KEYWORD_ONLY]
    assert [given[p.name].default for p in options] == [p.default for p in options]
    with pytest.raises(TypeError, match=rf"of {name}\(\)\. Did you mean 'max_steps'"):
        getattr(je, name)(max_step=3)
