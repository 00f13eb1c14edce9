"""Certificates, populations and studies give the same numbers however classes are labelled."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxerm as je
from jaxerm.distributions import Empirical, GaussianClasses, GaussianRegression, from_sampler

KEY, PENALTY, LAW = jax.random.key(0), je.L2Penalty(0.01), GaussianClasses([1.5, 0.0, 0.0])
X, Y = map(np.asarray, LAW.sample(KEY, 120))
THREE = X.argmax(1)
PAIRS = [np.array(pair) for pair in ([1, 2], [-5.0, 0.0], ["no", "yes"], [False, True])]


def labelled(pair):
    return pair[(Y > 0).astype(int)]


@pytest.mark.parametrize("pair", PAIRS)
def test_certificates_and_risks_read_a_fits_classes(pair):
    y = labelled(pair)
    fit = je.fit(X, y, "logistic", PENALTY)
    for method in je.certify.holdout, je.certify.margin, je.certify.pac_bayes:
        assert_allclose(method(fit, X, y).value, method(fit.theta, X, Y).value)
    errors = fit.predict(X) != y
    assert_allclose(Empirical(X, y).risk(fit, "zero_one"), errors.mean())
    assert_allclose(Empirical(X, y).risk(fit.theta, "zero_one"), errors.mean())
    assert_allclose(Empirical(X[Y < 0], y[Y < 0]).risk(fit, "zero_one"), errors[Y < 0].mean())
    assert_allclose(Empirical(X, y).minimizer("logistic", PENALTY).theta, fit.theta, 1e-4)


def test_traced_labels_are_read_too_and_unknown_ones_are_not():
    fit = je.fit(X, y := labelled(PAIRS[0]), "logistic", PENALTY)
    traced = jax.jit(lambda fit, y: je.certify.holdout(fit, X, y).value)
    assert_allclose(traced(fit, y), je.certify.holdout(fit.theta, X, Y).value)
    assert np.isnan(traced(fit, y - 1))
    for call in (
        lambda: je.certify.holdout(fit, X, y - 1),
        lambda: Empirical(X, y - 1).risk(fit, "hinge"),
        lambda: LAW.risk(fit, "hinge"),
    ):
        with pytest.raises(ValueError, match="the fit's classes are"):
            call()


def test_a_fit_with_an_offset_is_refused():
    fit = je.fit(X, Y, "logistic", PENALTY, offset=1.0)
    for call in lambda: je.certify.holdout(fit, X, Y), lambda: LAW.risk(fit, "hinge"):
        with pytest.raises(ValueError, match="offset"):
            call()


@pytest.mark.parametrize("pair", PAIRS[::2])
def test_trained_classifiers_predict_the_labels_given(pair):
    y = labelled(pair)
    picked, signed = (je.certify.compression(X, own, "logistic", PENALTY) for own in (y, Y))
    assert picked.value == signed.value and picked.fit.classes.tolist() == pair.tolist()
    assert_array_equal(np.delete(picked.fit.predict(X) == y, picked.picked), True)
    for start in picked.fit, picked.fit.theta:
        centre = je.certify.pac_bayes_centre(start, X, y)
        assert_array_equal(centre.predict(X), pair[(X @ centre.theta > 0).astype(int)])
        error = je.certify.pac_bayes_margin(centre, X, y).empirical_error
        assert_allclose(error, np.mean(centre.predict(X) != y))


@pytest.mark.parametrize("names", [np.array([1, 2, 3]), np.array(["a", "b", "c"])])
def test_a_population_has_only_the_classes_that_occur(names):
    law, fit = Empirical(X, names[THREE]), je.fit(X, names[THREE], "softmax", PENALTY)
    best = law.minimizer("softmax", PENALTY)
    assert_allclose(best.theta, fit.theta, atol=1e-4)
    assert_allclose([law.risk(own, "softmax") for own in (fit, best.theta)], best.risk, 1e-4)
    assert_allclose(Empirical(np.ones((3, 1)), names).bayes_risk(), 2 / 3)
    with pytest.raises(ValueError, match="5 columns, but y holds 3 classes"):
        Empirical(X, 10 + THREE).risk(np.zeros((3, 5)), "softmax")


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "count"), [("logistic", 2), ("softmax", 3)])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_study_does_not_depend_on_the_labels(loss, count, sampled):
    def study(first):
        def draw(key, n):
            rows = jax.random.normal(key, (n, 3))
            return rows, first + rows[:, :count].argmax(1)

        law = from_sampler(draw, evaluation_rows=64) if sampled else Empirical(*draw(KEY, 64))
        return je.excess_risk(KEY, law, loss, PENALTY, [2], replicates=8, predict=False)

    jax.tree.map(assert_allclose, study(1), study(0))


def test_weights_multiply_a_grid_of_strengths_by_feature():
    """With identity covariance, ridge's optimum is (noise² + Σ θⱼ² sⱼ/(1 + sⱼ))/2."""
    law, lam, weights = GaussianRegression([1.0, 2.0]), np.array([0.1, 1.0]), np.array([4.0, 0.0])
    strengths = np.outer(lam, weights)
    exact = (1 + (strengths / (1 + strengths)) @ [1, 4]) / 2
    for penalty in je.L2Penalty(lam, weights=weights), je.L2Penalty(1.0, weights=strengths):
        assert_allclose(je.predict_excess_risk(law, "square", penalty, [9]).optimum, exact)
    with pytest.raises(ValueError, match="weights must be finite"):
        je.predict_excess_risk(law, "square", je.L2Penalty(1.0, weights=[1, np.inf]), [9])


@pytest.mark.slow
@pytest.mark.parametrize("law", [LAW, Empirical(X, Y)])
def test_a_study_with_weights_is_that_of_their_product(law):
    weights = np.array([4.0, 0.5, 2.0])
    weighted, product = (
        je.excess_risk(KEY, law, "logistic", penalty, [8], replicates=3)
        for penalty in (je.L2Penalty([0.5], weights=weights), je.L2Penalty(weights[None] / 2))
    )
    assert weighted.lam == 0.25 and weighted.grid == 0.5
    for name in "excess", "bound", "fast_bound", "predicted", "D":
        assert_allclose(getattr(weighted, name), getattr(product, name), 1e-4)


def test_a_population_matches_numbers_to_its_features_by_name():
    law = Empirical(pd.DataFrame(X, columns=list("abc")), Y)
    numbers = pd.Series({"c": 0.1, "b": 1.0, "a": 5.0})
    exact = je.fit(X, Y, "logistic", je.L2Penalty(np.array([5, 1, 0.1])))
    for penalty in je.L2Penalty(numbers), je.L2Penalty(1.0, weights=numbers):
        assert_allclose(law.minimizer("logistic", penalty).objective, exact.objective)
    found = je.predict_excess_risk(law, "logistic", je.L2Penalty(1.0, weights=numbers), [9])
    assert_allclose(found.optimum, exact.objective)
    with pytest.raises(ValueError, match="weights="):
        je.predict_excess_risk(law, "logistic", je.L2Penalty(numbers), [9])
