"""Complexity, excess risk, calibration and the hold-out certificate for many classes."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Reference, sample
from scipy.special import softmax
from scipy.stats import beta, entropy

import jaxerm as je

KEY = jax.random.key(0)
X, Y, _ = sample("softmax")
DUAL_NORMS = {
    "frobenius": np.linalg.norm,
    "group": lambda sums: np.linalg.norm(sums, axis=1).max(),
    "nuclear": lambda sums: np.linalg.norm(sums, 2),
}


@pytest.mark.parametrize("norm", DUAL_NORMS)
def test_vector_classes_by_enumeration(norm):
    signs = np.reshape(list(itertools.product([-1, 1], repeat=8)), (-1, 4, 2))
    wanted = 3 * np.mean([DUAL_NORMS[norm](X[:4].T @ each) for each in signs]) / 4
    found = je.rademacher(KEY, je.classes.VectorLinear(2, 3.0, norm), X[:4])
    assert_allclose(found.value, wanted)
    assert found.kind == "exact" and wanted <= found.ceiling <= 2 * wanted


@pytest.mark.parametrize("regularizer", [je.L2Ball(1.0), je.L2Penalty(0.1)], ids=["ball", "ridge"])
def test_the_propositions_on_three_classes(regularizer):
    population = je.distributions.Empirical(X, Y)
    study = je.excess_risk(KEY, population, "softmax", regularizer, [64, 256], replicates=64)
    assert_allclose(study.optimum, Reference(X, Y, "softmax", regularizer).optimum, rtol=1e-8)
    R, n = np.sqrt(np.mean(X**2) * 5), np.array([64, 256])
    ball = 2 * 2**0.5 * R * np.sqrt(6 / n)
    assert_allclose(study.bound, ball if study.proposition == 4 else 32 * 2 * R**2 / (0.1 * n))
    assert_allclose(study.rademacher, study.D * R * np.sqrt(3 / n), rtol=0.1)
    assert_allclose(study.rademacher_bound, 4 * study.rademacher, rtol=1e-4)
    assert (study.objective_excess > 0).all() and (
        study.objective_excess < study.objective_bound
    ).all()


def test_risks_of_a_population_with_classes():
    population = je.distributions.Empirical(np.eye(2)[[0, 0, 0, 0, 1]], [0, 0, 1, 2, 1])
    assert_allclose(population.bayes_risk(), 0.4)
    assert_allclose(population.bayes_risk("softmax"), 0.8 * entropy([2, 1, 1]))
    assert_allclose(population.risk(np.zeros((2, 3)), "softmax"), np.log(3))
    with pytest.raises(ValueError, match="Empirical"):
        je.distributions.GaussianClasses([1.0]).bayes_risk("poisson")


def test_the_softmax_is_calibrated_as_the_logistic_loss_is():
    random = np.random.default_rng(0)
    eta, scores = random.dirichlet(np.full(4, 0.3), 5000), random.normal(0, 0.5, (5000, 4))
    excess = je.calibration.conditional_excess("softmax", eta, scores)
    assert_allclose(excess, entropy(eta, softmax(scores, 1), axis=1), atol=1e-12)
    regret = eta.max(1) - eta[np.arange(5000), scores.argmax(1)]
    assert (je.calibration.psi("softmax", regret) <= excess).all()
    tight = je.calibration.conditional_excess("softmax", [0.2, 0.8, 0], [0, 0, -50])
    assert_allclose(je.calibration.psi_inverse("softmax", tight), 0.6)


def test_the_hold_out_certificate_counts_wrong_classes():
    fit = je.fit(X, Y, "softmax", je.L2Penalty(0.03), intercept=True)
    errors, found = int(np.sum(fit.predict(X) != Y)), je.certify.holdout(fit, X, Y)
    assert_allclose(found.value, beta.ppf(0.95, errors + 1, 40 - errors))
    assert_allclose(found.constant_error, 1 - np.bincount(Y).max() / 40)
    assert_allclose(je.distributions.Empirical(X, Y).risk(fit, "zero_one"), errors / 40)
    with pytest.raises(ValueError, match="one score"):
        je.certify.margin(fit, X, Y)
