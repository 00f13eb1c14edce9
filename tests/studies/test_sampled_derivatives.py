"""A derivative of an estimate from random draws is that of the expectation, an error or NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxerm as je
from jaxerm import distributions as laws

KEY, PENALTY, THETA = jax.random.key(0), je.L2Penalty(0.1), np.ones(1)
GRADIENTS = {
    "grad": jax.grad,
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "forward": jax.jacfwd,
}


class Labels(laws.Sampler):
    slope: float = 1.0
    evaluation_rows = 1024

    def sample(self, key, n):
        for_rows, for_labels = jax.random.split(key)
        X = jax.random.normal(for_rows, (n, 1))
        return X, jax.random.bernoulli(for_labels, jax.nn.sigmoid(self.slope * X[:, 0]))


class Mixture(laws.Sampler):
    shift: float
    prior: float

    def sample(self, key, n):
        return laws.GaussianClasses(jnp.stack([self.shift]), prior=self.prior).sample(key, n)


def normal(key, n):
    return jax.random.normal(key, (n,))


def in_numpy(key, n):
    return np.random.default_rng(jax.random.key_data(key).tolist()).normal(size=n)


def in_a_loop(s, key, n):
    return jax.lax.map(lambda x: jnp.where(x > s, 1.0, 0.0), normal(key, n))


def regression(feature, s):
    def draw(key, n):
        return feature(s, key, n)[:, None], np.ones(n)

    return laws.from_sampler(draw, evaluation_rows=4096).risk(THETA, "square")


@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.parametrize(
    "call",
    [
        lambda law: law.risk(THETA, "logistic"),
        lambda law: law.minimizer("logistic", PENALTY).objective,
        lambda law: je.predict_excess_risk(law, "logistic", PENALTY, [8]).risk[0],
    ],
)
def test_a_derivative_through_labels_is_refused(gradient, call):
    with pytest.raises(ValueError, match="discontinuous"):
        gradient(lambda slope: call(Labels(slope)))(1.0)


@pytest.mark.parametrize(
    "feature",
    [
        lambda s, key, n: jnp.floor(s * normal(key, n)),
        lambda s, key, n: s * jnp.sign(normal(key, n) - s),
        lambda s, key, n: 1.0 * jax.random.poisson(key, s, (n,)),
        lambda s, key, n: jax.random.binomial(key, 5, s, (n,)),
        lambda s, key, n: 1.0 * jax.random.categorical(key, jnp.stack([s, -s]), shape=(n,)),
        lambda s, key, n: 1.0 * (s > in_numpy(key, n)),
        in_a_loop,
    ],
)
def test_a_derivative_through_a_discrete_feature_is_refused(feature):
    with pytest.raises(ValueError, match="discontinuous"):
        jax.grad(lambda s: regression(feature, s))(0.5)


@pytest.mark.parametrize("noise", [normal, in_numpy])
def test_a_derivative_through_continuous_draws_is_kept(noise):
    """E(1 - sx)²/2 has the derivative s."""
    found = jax.grad(lambda s: regression(lambda s, key, n: s * noise(key, n), s))(2.0)
    assert found == pytest.approx(2, rel=0.1)


def test_each_field_is_judged_by_itself():
    def risk(law):
        return law.risk(THETA, "logistic")

    exact = jax.grad(lambda shift: risk(laws.GaussianClasses(shift[None])))(0.5)
    found = jax.grad(jax.jit(lambda shift, prior: risk(Mixture(shift, prior))))(0.5, 0.5)
    assert found == pytest.approx(float(exact), rel=0.02)
    with pytest.raises(ValueError, match="discontinuous"):
        jax.grad(lambda prior: risk(Mixture(0.5, prior)))(0.5)


def test_the_derivative_in_theta_is_that_of_the_law_or_nan():
    law, exact = Labels(), laws.GaussianDesign([1.0])

    def risks(theta, slope):
        return jnp.stack([Labels(slope).risk(theta, loss) for loss in ("logistic", "zero_one")])

    found = jax.jit(jax.jacrev(risks))(3 * THETA, 1.0)
    np.testing.assert_allclose(found[0], jax.grad(exact.risk)(3 * THETA, "logistic"), atol=0.04)
    assert np.isnan(found[1]) and np.isnan(jax.jacfwd(law.risk)(THETA, "zero_one"))


@pytest.mark.parametrize(
    "law",
    [
        Labels,
        laws.BiasedCoin,
        lambda p: laws.Empirical([[1.0], [2.0]], [1, -1], jnp.stack([p, 1 - p])),
        lambda p: laws.Memorizer(3, 0.5, rare=p),
    ],
)
def test_a_study_has_no_derivative_in_a_probability(law):
    with pytest.raises(ValueError, match="discontinuous"):
        jax.grad(lambda p: je.excess_risk(KEY, law(p), "logistic", PENALTY, [8]).risk[0])(0.3)


@pytest.mark.slow
def test_a_study_of_a_sampler_has_a_derivative_in_the_strength():
    def risks(lam):
        options = {"replicates": 4, "predict": False}
        study = je.excess_risk(KEY, Labels(), "logistic", je.L2Penalty(lam), [8], **options)
        return jnp.concatenate([study.risk, study.zero_one_risk])

    smooth, step = jax.jacrev(risks)(0.1)
    np.testing.assert_allclose(smooth, (risks(0.1001) - risks(0.0999))[0] / 0.0002, rtol=1e-3)
    assert np.isnan(step)


def test_an_expected_complexity_is_refused_only_if_it_uses_the_labels():
    def complexity(variance, function_class):
        law = laws.GaussianDesign([1.0], variance)
        return je.expected_rademacher(KEY, function_class, law, 2, replicates=4).value

    value, slope = jax.value_and_grad(complexity)(1.0, je.classes.Linear(je.L2Ball(1.0)))
    assert slope == pytest.approx(float(value) / 2)
    with pytest.raises(ValueError, match="discontinuous"):
        jax.grad(complexity)(1.0, je.classes.LossClass("hinge", je.L2Ball(1.0)))
