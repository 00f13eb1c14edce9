"""Pick-to-Learn and the PAC-Bayes bound with a margin, against formulas and by simulation."""

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxerm as je
from jaxerm.certify._compression import _limit

LAW, PENALTY = je.distributions.GaussianClasses([1.5, 0.0, 0.0]), je.L2Penalty(0.01)
X, Y = map(np.asarray, LAW.sample(jax.random.key(0), 120))


def pick(rows=X[20:], labels=Y[20:], **options):
    options = {"initial": (X[:20], Y[:20])} | options
    return je.certify.compression(rows, labels, "logistic", PENALTY, **options)


def test_the_limit_solves_its_equation():
    assert _limit(8, 266, 0.05) == pytest.approx(0.069217, abs=1e-6)
    for k, n in [(0, 1), (0, 10**6), (3, 4), (40_000, 10**5)]:
        p = _limit(k, n, 0.05)
        assert_allclose(0.05 * stats.binom.sf(k, n, p), n * p * stats.binom.pmf(k, n, p), 1e-6)
    assert _limit(5, 5, 0.05) == 1


@pytest.mark.parametrize("batch", [1, 3])
def test_the_picked_rows_alone_give_the_classifier(batch):
    found = pick(batch=batch)
    rows = np.append(np.arange(20), 20 + found.picked)
    assert_allclose(found.fit.theta, je.fit(X[rows], Y[rows], "logistic", PENALTY).theta, 1e-4)
    assert np.all(np.delete(Y * (X @ found.fit.theta), rows) > 0)
    assert found.value == _limit(len(found.picked), 100, 0.05) and found.method == "compression"
    again = pick(X[20 + found.picked][::-1], Y[20 + found.picked][::-1], batch=batch)
    assert again.picked.tolist() == list(range(len(found.picked)))[::-1]


def test_the_order_of_the_rows_breaks_no_tie():
    forward, backward = (pick(X[::step], Y[::step], initial=None) for step in (1, -1))
    assert forward.picked.tolist() == (119 - backward.picked).tolist()


def test_initial_rows_that_are_in_x_too_are_refused():
    with pytest.raises(ValueError, match="20 initial rows are in X too"):
        pick(X, Y)


def test_sparse_rows_and_a_stored_certificate(tmp_path):
    found = pick(sp.csr_array(X[20:]))
    je.io.save(tmp_path / "c.json", found)
    assert je.io.restore(tmp_path / "c.json").results.picked.tolist() == pick().picked.tolist()


@pytest.mark.slow
def test_many_classes():
    labels = X.argmax(1)
    found = je.certify.compression(X, labels, "softmax", PENALTY, intercept=True)
    assert np.all(np.delete(np.asarray(found.fit.predict(X)) == labels, found.picked))
    assert found.empirical_error < found.value < 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": 1}, "delta"),
        ({"initial": X}, "a pair"),
        ({"initial": (X[:, :2], Y)}, "2 columns"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        pick(**options)


def test_the_margin_bound_follows_its_formula():
    theta = np.array([1.0, 0, 0])
    found = je.certify.pac_bayes_margin(theta, X, Y, mu=5, margins=[0, 1.5])
    margins, sigma = np.array([0, 1.5, 0, 1.5]), np.repeat([1, (3 / (3 + 5**2)) ** 0.5], 2)
    cosines = Y * X[:, 0] / np.linalg.norm(X, axis=1)
    errors = special.ndtr(np.subtract.outer(margins / sigma, 5 * cosines)).mean(1)
    divergence = np.repeat([5**2 / 2, 3 / 2 * np.log(1 + 5**2 / 3)], 2)
    gibbs = je.certify.kl_inverse(errors, (divergence + np.log(4 * 120**0.5 / 0.05)) / 120)
    assert_allclose(found.value, np.min(gibbs / special.ndtr(margins / sigma)), 1e-12)
    plain = je.certify.pac_bayes(theta, X, Y)
    assert plain.value == 2 * plain.randomized_value
    assert plain.value == je.certify.pac_bayes_margin(theta, X, Y, margins=0).value


@pytest.mark.slow
def test_none_fails_more_often_than_delta():
    """At so large a delta, a bound that is too small by a little would fail too often."""
    delta, law, shares = 0.3, je.distributions.GaussianClasses([2.0, 0.0, 0.0]), []
    for key in jax.random.split(jax.random.key(1), 80):
        rows, labels = map(np.asarray, law.sample(key, 200))
        late, early = (rows[20:], labels[20:]), (rows[:20], labels[:20])
        picked = pick(*late, initial=early, delta=delta)
        options = {"delta": delta, "prior": je.fit(*early, "logistic", PENALTY)}
        centre = je.certify.pac_bayes_centre(picked.fit, *late, **options)
        before, after = (
            je.certify.pac_bayes_margin(theta, *late, **options).value
            for theta in (picked.fit, centre)
        )
        assert np.array_equal(centre.predict(rows), np.sign(rows @ centre.theta))
        assert after <= before + 1e-4
        trained = je.certify.pac_bayes_posterior(centre, rows, labels, delta=delta, steps=300)
        bounds = (picked.fit, picked.value), (centre, after), (trained.centre, trained.value)
        shares.append([law.risk(classifier, "zero_one") / bound for classifier, bound in bounds])
    assert np.all(np.mean(np.array(shares) > 1, 0) <= delta)
    assert np.all(np.median(shares, 0) > [0.4, 0.2, 0.1])
