"""Certificates against reference values, direct formulas and simulation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxerm as je
from jaxerm._core.module import Module

METHODS = [je.certify.margin, je.certify.pac_bayes, je.certify.holdout]
N = 1000
COSINES = np.repeat([0.5, 0.3, -0.1, 0.7, 0.2], N // 5)
ROWS = np.column_stack([COSINES, np.sqrt(1 - COSINES**2)])
LABELS = np.resize([1.0, -1.0], N)
X, THETA = LABELS[:, None] * ROWS, np.array([3.0, 0.0])


class Affine(Module):
    """The part of a Fit that a certificate reads."""

    theta: jax.Array
    intercept: jax.Array


def kl_upper(q, c):
    def excess(p):
        return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - c

    return optimize.brentq(excess, q, 1 - 1e-16, xtol=1e-15)


def normal_divergence(mean, covariance):
    """KL(Normal(mean, covariance) ‖ Normal(0, I))."""
    return (mean @ mean + np.trace(covariance) - len(mean) - np.linalg.slogdet(covariance)[1]) / 2


def test_reference_values():
    assert je.certify.kl_inverse(0.1, 0.05) == pytest.approx(0.22007860110692462, rel=1e-12)
    gibbs = je.certify.pac_bayes(THETA, X, LABELS, delta=0.05, mu=4)
    budget = (np.log(1 + 4**2 / 2) + np.log(2 * np.sqrt(N) / 0.05)) / N
    wanted = kl_upper(stats.norm.cdf(-4 * COSINES).mean(), budget)
    assert gibbs.terms["gibbs_bound"] == pytest.approx(wanted, rel=1e-12)
    assert gibbs.value == 2 * gibbs.terms["gibbs_bound"]
    for errors, n, limit in [(0, 100, 0.029513049607039935), (38, 1000, 0.04951287025592599)]:
        assert je.certify.binomial_upper(errors, n, 0.05) == pytest.approx(limit, rel=1e-12)
        y = np.arange(n) >= errors
        certificate = je.certify.holdout([1.0], np.ones((n, 1)), y, delta=0.05)
        assert certificate.value == pytest.approx(limit, rel=1e-12)
    assert je.certify.binomial_upper(7, 7, 0.05) == 1


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-9), (np.float32, 1e-5)])
def test_kl_inverse_at_the_edges(dtype, rtol):
    q, c = np.array([[0, 1e-12, 0.3, 0.3, 0.999], [0.01, 0.01, 1e-6, 3.0, 1e-4]], dtype)
    expected = [kl_upper(float(a), float(b)) for a, b in zip(q, c, strict=True)]
    np.testing.assert_allclose(je.certify.kl_inverse(q, c), expected, rtol=rtol)
    assert je.certify.kl_inverse(dtype(1), dtype(0.1)) == 1


def test_kl_inverse_gradient():
    found = jax.jit(jax.grad(je.certify.kl_inverse, (0, 1)))(0.1, 0.05)
    expected = optimize.approx_fprime([0.1, 0.05], lambda at: kl_upper(*at), 1e-8)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_margin_bound_is_the_sum_of_its_terms():
    certificate = je.certify.margin(THETA, X, LABELS, delta=0.05)
    terms, gamma = certificate.terms, float(certificate.terms["margin"])
    share = float(certificate.spending["this_margin"])
    expected = {
        "ramp_loss": np.clip(1 - COSINES / gamma, 0, 1).mean(),
        "complexity": 2 / gamma / np.sqrt(N),
        "confidence": np.sqrt(2 * np.log(1 / share) / N),
    }
    assert {name: float(terms[name]) for name in expected} == pytest.approx(expected)
    assert certificate.value == pytest.approx(sum(expected.values()))
    assert 0 < share < 0.05 / 10


def test_measured_complexity_and_the_l1_norm_can_tighten_the_margin_bound():
    y = np.resize([1.0, -1.0], 400)
    rows = np.random.default_rng(0).choice([-1.0, 1.0], (400, 60))
    rows[:, 0] = y
    theta = np.eye(60)[0]
    l2, l1 = (je.certify.margin(theta, rows, y, p=p) for p in (2, 1))
    measured = je.certify.margin(theta, rows, y, p=1, key=jax.random.key(0))
    assert measured.value < l1.value < l2.value
    assert sum(measured.spending.values()) == pytest.approx(0.05)
    signs = np.random.default_rng(1).choice([-1.0, 1.0], (2000, 400))
    truth = 2 * np.abs(signs @ rows / 400).max(1).mean() / measured.terms["margin"]
    assert truth < measured.terms["complexity"] < 1.1 * truth


@pytest.mark.parametrize("prior", [None, np.array([2.0, -0.2])])
def test_pac_bayes_finds_the_best_posterior(prior):
    certificate = je.certify.pac_bayes(THETA, X, LABELS, delta=0.05, prior=prior)
    length, share = certificate.terms["prior_length"], float(certificate.spending["this_prior"])
    centre = np.zeros(2) if prior is None else float(length) * prior / np.linalg.norm(prior)
    assert share == pytest.approx(0.05 if prior is None else 0.005)

    def bound(mu, sigma):
        divergence = normal_divergence(sigma * np.array([mu, 0]) - centre, sigma**2 * np.eye(2))
        budget = (divergence + np.log(2 * np.sqrt(N) / share)) / N
        return 2 * kl_upper(stats.norm.cdf(-mu * COSINES).mean(), budget)

    chosen = (float(certificate.terms[name]) for name in ("mu", "sigma"))
    assert certificate.value == pytest.approx(bound(*chosen), rel=1e-10)
    tried = itertools.product(np.linspace(0.1, 40, 80), np.geomspace(0.03, 2, 20))
    assert certificate.value <= min(itertools.starmap(bound, tried)) + 1e-6


@pytest.mark.parametrize("intercept", [False, True])
def test_a_trained_posterior_has_the_bound_that_it_states(intercept):
    random = np.random.default_rng(0)
    rows = random.normal(size=(500, 3)) * np.array([[5, 0.2, 1]])
    y = np.where(rows[:, 1] > 0.02, "yes", "no")
    start = je.fit(rows, y, "logistic", je.L2Penalty(0.1), intercept=intercept)
    found = je.certify.pac_bayes_posterior(start, rows, y)
    mean = np.append(found.centre.theta, [found.centre.intercept] * intercept)
    signed = np.where(y == "yes", 1, -1)[:, None] * np.c_[rows, np.ones((500, int(intercept)))]
    spreads = np.sqrt(np.einsum("ij,jk,ik->i", signed, found.covariance, signed))
    budget = (normal_divergence(mean, found.covariance) + np.log(2 * 500**0.5 / 0.05)) / 500
    wanted = kl_upper(stats.norm.cdf(-(signed @ mean) / spreads).mean(), budget)
    assert found.randomized_value == pytest.approx(wanted, rel=1e-8) == found.value / 2
    assert found.value < 0.6 * je.certify.pac_bayes(start, rows, y).value
    assert found.empirical_error == pytest.approx(np.mean(found.centre.predict(rows) != y))


@pytest.mark.parametrize("certify", METHODS)
def test_what_every_certificate_promises(certify):
    certificate = certify(THETA, X, LABELS, delta=0.05)
    assert certificate.method == certify.__name__
    assert certificate.empirical_error == pytest.approx(0.2)
    assert 0.2 < certificate.value < 1
    assert 0.4 < certificate.constant_floor < 0.5 - 1.645 * 0.5 / len(X) ** 0.5
    assert certificate.beats_constant == (certificate.value < certificate.constant_floor)
    assert sum(certificate.spending.values()) == pytest.approx(0.05)
    assert certificate.method in repr(certificate) and len(certificate.assumptions) >= 2
    assert certify(THETA, X, LABELS, delta=0.001).value > certificate.value
    for same in (certify(1e200 * THETA, X, LABELS), certify(THETA, X, LABELS > 0)):
        assert same.value == pytest.approx(certificate.value)
    assert certify(0 * THETA, X, LABELS).value > 0.5


@pytest.mark.parametrize("certify", METHODS)
def test_an_intercept_is_a_constant_feature_even_if_it_is_zero(certify):
    for intercept in (0.3, 0.0):
        affine = certify(Affine(np.array([3.0]), np.array(intercept)), X[:, :1], LABELS)
        linear = certify([3.0, intercept], np.column_stack([X[:, 0], np.ones(N)]), LABELS)
        assert affine.value == pytest.approx(float(linear.value), rel=1e-10)


@pytest.mark.parametrize("certify", METHODS)
def test_float32_batches_under_jit_isolate_a_bad_member(certify):
    thetas = np.array([THETA, [np.nan, 1.0]], np.float32)
    batch = jax.jit(certify)(thetas, X.astype(np.float32), LABELS)
    assert {leaf.dtype for leaf in jax.tree.leaves(batch)} == {np.dtype(np.float32)}
    delta = 0.025 if certify is je.certify.holdout else 0.05  # Only it pays for a batch.
    np.testing.assert_allclose(batch.value[0], certify(THETA, X, LABELS, delta=delta).value, 1e-4)
    assert np.isnan(batch.value[1]) and not batch.beats_constant[1]


def test_each_certificate_fails_no_more_often_than_delta():
    """The classifier overfits: its training error is below its risk nearly every time."""
    population = je.distributions.GaussianClasses(2 * np.eye(20, dtype=np.float32)[0])
    delta, trials = 0.2, 120

    def trial(key):
        X, y = population.sample(key, 900)
        products = y[:, None] * X
        prior, theta = products[:30].mean(0), products[:600].mean(0)
        # The classifier is tilted towards its own training errors, which hides them.
        wrong = products[:600] @ theta < 0
        theta += 0.02 * jnp.sum(products[:600] * wrong[:, None], 0)
        certificates = [
            je.certify.margin(theta, X[:600], y[:600], delta=delta),
            je.certify.pac_bayes(theta, X[:600], y[:600], delta=delta),
            je.certify.pac_bayes(theta, X[30:600], y[30:600], delta=delta, prior=prior),
            je.certify.holdout(theta, X[600:], y[600:], delta=delta),
        ]
        values = jnp.array([certificates[0].empirical_error, *(c.value for c in certificates)])
        return values, population.risk(theta, "zero_one")

    keys = jax.random.split(jax.random.key(0), trials)
    values, risks = map(np.asarray, jax.lax.map(trial, keys))
    naive, *rates = (values < risks[:, None]).mean(0)
    assert naive > 0.7
    assert max(rates) <= delta
    assert rates[-1] > delta / 3  # Hold-out is nearly exact, so a slack limit would show here.
    assert np.all(np.diff(values[:, 1:].mean(0)) < 0) and values[:, 1].mean() < 1


def test_holdout_coverage_is_exact():
    n, delta = 60, 0.1
    limits = np.asarray(je.certify.binomial_upper(np.arange(n + 1), n, delta))
    risks = np.concatenate([np.linspace(0.001, 0.999, 500), limits[:-1] + 1e-9])
    failure = (
        stats.binom.pmf(np.arange(n + 1), n, risks[:, None]) * (limits < risks[:, None])
    ).sum(1)
    assert delta - 1e-6 < failure.max() <= delta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: je.certify.margin(THETA, X, LABELS, delta=1.0), "delta must be in"),
        (lambda: je.certify.margin(THETA, X, LABELS, delta=[0.1]), "delta must be one number"),
        (lambda: je.certify.margin(THETA, X, LABELS, p=0.5), "p must be"),
        (lambda: je.certify.margin(THETA[:1], X, LABELS), r"theta must have shape \(..., 2\)"),
        (lambda: je.certify.margin([np.nan, 0], X, LABELS), "theta must be finite"),
        (lambda: je.certify.margin(je.L2Ball(1.0), X, LABELS), "an array or a Fit"),
        (lambda: je.certify.pac_bayes(THETA, X, LABELS + 2), "labels"),
        (lambda: je.certify.pac_bayes(THETA, X, LABELS[:, None]), "y must have shape"),
        (lambda: je.certify.pac_bayes(THETA, X, LABELS, prior=np.eye(2)), "one classifier"),
        (lambda: je.certify.pac_bayes(THETA, X, LABELS, mu=-1), "mu must be non-negative"),
        (lambda: je.certify.holdout(THETA, X * np.inf, LABELS), "X must be finite"),
        (lambda: je.certify.holdout(THETA, X[:0], LABELS[:0]), "empty"),
        (lambda: je.certify.holdout(THETA, X, LABELS, candidates=0), "candidates"),
        (lambda: jax.jit(je.certify.holdout)(THETA, X, LABELS, delta=0.1), "concrete delta"),
        (lambda: je.certify.binomial_upper(11, 10, 0.1), "errors must be in"),
        (lambda: je.certify.binomial_upper(0.5, 10, 0.1), "whole number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("certify", [*METHODS, je.certify.pac_bayes_posterior])
def test_a_fit_with_an_intercept_can_be_closed_over_by_jit(certify):
    fit = je.fit(X, LABELS, "logistic", je.L2Penalty(0.1), intercept=True)
    found = jax.jit(lambda rows: certify(fit, rows, LABELS).value)(X)
    assert found == pytest.approx(float(certify(fit, X, LABELS).value), rel=1e-3)
