"""The derivative of a failed member is NaN and never 0, and a masked member adds nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import difference, sample

import jaxerm as je

pytestmark = pytest.mark.both_engines

X, Y, WEIGHTS = sample("square")
TWINS = X[:, [0, 1, 2, 3, 0]]


def outputs(fit):
    return jnp.stack([fit.theta[..., 0], fit.intercept, fit.objective], -1)


def ridge_rate(lam):
    """Return dθ/dλ of ridge regression."""
    hessian = X.T @ X / 40 + lam * np.eye(5)
    return -np.linalg.solve(hessian, np.linalg.solve(hessian, X.T @ Y / 40))


@pytest.mark.parametrize("mode", [jax.jacrev, pytest.param(jax.jacfwd, marks=pytest.mark.slow)])
def test_any_invalid_argument_gives_nan_in_every_argument(mode):
    """The ℓ1 term holds θ at zero, so no NaN could pass through the optimality conditions."""

    def fit(X, y, weights, offset, delta, l1, lower):
        options = {"weights": weights, "offset": offset, "lower": lower, "intercept": True}
        return outputs(je.fit(X, y, je.losses.Huber(delta), je.L1Penalty(l1), **options))

    good = [np.asarray(a) for a in (X, Y, WEIGHTS, np.zeros(40), 1.0, 9.0, -1.0)]
    jacobian = jax.jit(mode(fit, range(7)))
    assert all(np.isfinite(part).all() for part in jacobian(*good))
    for place, value in enumerate([np.nan, np.inf, -1.0, np.nan, -1.0, -0.1, np.nan]):
        bad = [a.copy() for a in good]
        bad[place].flat[0] = value
        assert all(np.isnan(part).all() for part in jacobian(*bad)), place


def test_a_fit_with_no_minimiser_has_nan_derivatives():
    def fit(lam):
        return outputs(je.fit(X, X[:, 0] > 0, "logistic", je.L2Penalty(lam), intercept=True))

    with pytest.warns(je.ConvergenceWarning, match="minimiser") as caught:
        assert np.isnan(jax.jacrev(fit)(0.0)).all()
    assert len(caught) == 1


@pytest.mark.parametrize("batched", ["sweep", pytest.param("vmap", marks=pytest.mark.slow)])
def test_a_bad_member_spoils_a_shared_gradient_unless_it_is_masked(batched):
    def first(lams, scale):
        if batched == "sweep":
            return je.sweep(X, scale * Y, "square", je.L2Penalty(lams)).theta[:, 0]
        return jax.vmap(lambda lam: je.fit(X, scale * Y, "square", je.L2Penalty(lam)).theta[0])(
            lams
        )

    gradient = jax.jit(jax.grad(lambda *a: jnp.where(a[2], first(*a[:2]), 0).sum(), (0, 1)))
    lams, rate = np.array([0.1, -0.1]), ridge_rate(0.1)[0]
    theta = np.linalg.solve(X.T @ X + 4 * np.eye(5), X.T @ Y)[0]
    assert_allclose(np.append(*gradient(lams, 1.0, np.array([True, True]))), [rate, np.nan, np.nan])
    own, shared = gradient(lams, 1.0, np.array([True, False]))
    assert_allclose([own[0], shared], [rate, theta])
    assert_array_equal(own[1], 0)


def test_an_eager_nan_derivative_warns_unless_it_is_not_asked_for():
    def path(lams):
        return je.sweep(TWINS, Y, "square", je.L2Penalty(lams), intercept=True)

    def both(lams):
        return outputs(path(lams))[:, :2].sum()

    lams = np.array([0.1, 0.0])
    with pytest.warns(je.ConvergenceWarning, match=r"members \(1\).*not unique") as caught:
        assert_array_equal(np.isnan(jax.grad(both)(lams)), [False, True])
    assert len(caught) == 1
    with pytest.warns(je.ConvergenceWarning, match="not unique"):
        assert np.isnan(jax.jvp(both, (lams,), (lams,))[1])

    # Warnings are errors here, so these give none.
    assert np.isfinite(jax.grad(lambda lams: path(lams).theta[0].sum())(lams)).all()
    assert np.isfinite(jax.grad(lambda lams: path(lams).objective.sum())(lams)).all()
    assert np.isnan(jax.jit(jax.vjp(both, lams)[1])(1.0)[0][1])


@pytest.mark.slow
def test_leave_one_out_that_is_nan_has_a_nan_derivative_until_masked():
    wide, y, _ = sample("square", n=12, d=30)

    def estimate(lam, scale=1.0):
        return je.leave_one_out(wide, scale * y, "square", je.L2Penalty(lam))

    @jax.jit
    @jax.grad
    def slope(scale, kept):
        each = jax.vmap(estimate, (0, None))(np.array([0.1, -0.1, 1e-15]), scale)
        return jnp.where(kept, each, 0).sum()

    inverse = np.linalg.inv(wide @ wide.T + 1.1 * np.eye(12))
    twice_the_risk = np.mean((inverse @ y / np.diag(inverse)) ** 2)
    found = [slope(1.0, kept) for kept in np.eye(3, dtype=bool)]
    assert_allclose(found, [twice_the_risk, np.nan, np.nan], rtol=1e-6)
    with pytest.warns(je.ConvergenceWarning, match="leverage"):
        assert np.isnan(jax.grad(estimate)(1e-15))


def test_a_coefficient_that_is_held_at_zero_does_not_move():
    def theta(lam):
        penalty = je.L2Penalty(lam, weights=[1.0, 1.0, 1.0, 1.0, 1.0, np.inf])
        return je.fit(np.c_[X, Y], Y, "square", penalty).theta

    value, rate = jax.jit(lambda lam: (theta(lam), jax.jacrev(theta)(lam)))(0.1)
    assert value[5] == rate[5] == 0
    assert_allclose(rate[:5], ridge_rate(0.1))


@pytest.mark.parametrize("call", ["risk", pytest.param("cross_validate", marks=pytest.mark.slow)])
def test_the_risk_of_a_bad_member_has_a_nan_derivative_until_masked(call):
    """The hinge's own derivative at a NaN score is 0."""

    def risks(scale, lams):
        arguments = scale * X, Y > 0, "logistic", je.L2Penalty(lams)
        if call == "risk":
            return je.risk(je.sweep(*arguments), *arguments[:2], "hinge")
        return je.cross_validate(jax.random.key(0), *arguments, folds=2, metric="hinge").loss

    both = jax.jit(jax.value_and_grad(lambda *a: jnp.where(a[2], risks(*a[:2]), 0).sum(), (0, 1)))
    lams, first = np.array([0.1, -0.1]), np.array([True, False])
    assert_array_equal(np.isnan(np.append(*both(1.0, lams, ~first)[1])), [True, False, True])
    shared, own = both(1.0, lams, first)[1]
    assert_allclose(shared, difference(lambda s: both(s, lams, first)[0], 1.0), rtol=1e-5)
    assert own[1] == 0


def test_the_largest_penalty_of_invalid_data_has_a_nan_derivative():
    largest = jax.grad(lambda w: je.largest_l1_penalty(X, Y, "square", weights=w))
    assert np.isnan(jax.jit(largest)(-WEIGHTS)).all()


KEY, COIN = jax.random.key(0), je.distributions.BiasedCoin
FORMULAS = {
    "bound": lambda a: je.bounds.monte_carlo_factor(draws=1000, delta=a),
    "calibration": lambda a: je.calibration.optimal_risk("logistic", a),
    "population": lambda a: COIN(a).risk(jnp.ones(1), "logistic"),
    "complexity": lambda a: je.rademacher(KEY, je.classes.Linear(je.L2Ball(a)), X, draws=8).value,
    "features": lambda a: je.features.random_fourier(KEY, X, 4, bandwidth=a)(X)[0, 0],
    "prediction": lambda a: je.predict_excess_risk(
        COIN(0.5), "logistic", je.L2Penalty(a), [8]
    ).risk[0],
    "certificate": lambda a: (
        je.certify.pac_bayes_margin(jnp.array([3.0]), SIDES[:, None], SIDES, delta=a).value
    ),
}
SIDES = np.tile([-1.0, 1.0], 50)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_any_result_of_an_invalid_number_has_a_nan_derivative(name):
    formula = FORMULAS[name]
    rate = jax.jit(jax.grad(formula))
    assert np.isnan(rate(-5.0))
    assert_allclose(rate(0.3), (formula(0.3 + 1e-4) - formula(0.3 - 1e-4)) / 2e-4, rtol=1e-3)
