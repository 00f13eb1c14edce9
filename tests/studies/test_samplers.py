"""A sampler's estimated risks cover the exact ones of the law that it draws from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxerm as je
from jaxerm.distributions import GaussianClasses, Sampler, from_sampler

KEY, LAW, PENALTY = jax.random.key(0), GaussianClasses([0.8, 0.0]), je.L2Penalty(0.1)


def in_numpy(key, n):
    """Its rows are sorted by label, so that no part of a sample is a sample."""
    random = np.random.default_rng(jax.random.key_data(key).tolist())
    y = np.sort(random.choice([-1, 1], n))
    return np.outer(y, LAW.mean) + random.normal(size=(n, 2)), y


class Known(Sampler):
    shift: float
    evaluation_rows = 4096

    def sample(self, key, n):
        return GaussianClasses(jnp.array([self.shift, 0.0])).sample(key, n)

    def bayes_risk(self, loss="zero_one"):
        return LAW.bayes_risk(loss)

    def feature_scale(self):
        return 2.0


def test_a_risk_is_within_its_standard_error():
    thetas, law = np.array([[1.0, 0.5], [3.0, 0.0]]), from_sampler(in_numpy)
    error = np.abs(law.risk(thetas, "logistic") - LAW.risk(thetas, "logistic"))
    stderr = law.risk_stderr(thetas, "logistic")
    assert np.all(error < 4 * stderr) and np.all(stderr < 0.005)
    always = je.certify.Centre(np.zeros(2), np.ones(()))  # Its error varies between classes alone.
    assert law.risk_stderr(always, "zero_one") == pytest.approx(0.5 / 256, rel=0.3)
    assert LAW.risk_stderr(thetas, "logistic").tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("law", [from_sampler(in_numpy, evaluation_rows=4096), Known(0.8)])
def test_a_study_agrees_with_that_of_the_exact_law(law):
    found, exact = (je.excess_risk(KEY, own, "logistic", PENALTY, [24, 200]) for own in (law, LAW))
    noise = np.hypot(found.objective_stderr, exact.objective_stderr)
    assert np.all(np.abs(found.objective_excess - exact.objective_excess) < 3 * noise)
    assert np.all(np.abs(found.risk - exact.risk) < 4 * np.hypot(found.risk_stderr, found.stderr))
    assert np.all(found.risk_stderr > 0) and "estimated on 4,096 rows" in str(found)
    np.testing.assert_allclose(found.predicted, exact.predicted, rtol=0.1)
    assert (found.R == 2) == (found.zero_one_bound is not None) == isinstance(law, Known)


@pytest.mark.slow
def test_a_field_of_a_sampler_can_be_batched():
    def risk(shift):
        return je.excess_risk(
            KEY, Known(shift), "logistic", PENALTY, [24], replicates=4, predict=False
        ).risk

    np.testing.assert_allclose(jax.vmap(risk)(jnp.array([0.8, 2.0]))[1], risk(2.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda key, n: LAW.sample(KEY, n), "same rows for every key"),
        (lambda key, n: LAW.sample(key, 7), "asked for 64 rows"),
        (lambda key, n: LAW.sample(key, n)[0], r"must return \(X, y\)"),
        (lambda key, n: (np.ones(n), np.ones(n)), r"sampler's X must have shape \(n, d\)"),
    ],
)
def test_a_bad_sampler_is_named(draw, message):
    with pytest.raises(ValueError, match=message):
        je.excess_risk(
            KEY, from_sampler(draw, evaluation_rows=64), "logistic", PENALTY, [4], replicates=2
        )


def test_numpy_randomness_is_not_frozen_into_a_trace():
    law = from_sampler(lambda key, n: (np.random.default_rng().normal(size=(n, 1)), np.ones(n)))
    with pytest.raises(ValueError, match="same rows for every key"):
        je.expected_rademacher(KEY, je.classes.Linear(je.L2Ball(1.0)), law, 4)
