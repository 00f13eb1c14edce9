"""Data on which rounding decides: the gap must stay true, and float64 must come to the rescue."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import Reference
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression, lars_path
from sklearn.svm import SVC

import jaxerm as je
from jaxerm._runtime.machine import TPU, assume
from jaxerm._runtime.precision import with_float64

pytestmark = [pytest.mark.slow, pytest.mark.both_engines]


@pytest.fixture(autouse=True)
def _as_users_have_it():
    with jax.enable_x64(False):
        yield


def coded(code, count):
    """Return data with a code in some rows of one class, which its sign puts on the right side."""
    random = np.random.default_rng(0)
    X = random.normal(size=(250, 4)).astype("f4")
    y = np.sign(2 * X[:, 0] + X[:, 1] + random.normal(size=250)).astype("f4")
    X[np.flatnonzero(y < 0)[:count], 0] = code
    return X, y


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_missing_value_codes_and_huge_entries(loss):
    for code, count in [(-9_999_999, 12), (-9_999_999, 50), (-1e6, 1), (-1e10, 1)]:
        X, y = coded(code, count)
        fit = je.fit(X, y, loss, je.L2Penalty(0.01), intercept=True).check()
        # Rows that far on the right side cost nothing at either size of the code.
        tame = Reference(np.maximum(X, -15), y, loss, je.L2Penalty(0.01), None, True)
        assert tame.check(fit, 1e-6) <= 1e-4
        assert fit.theta.dtype == fit.gap.dtype == np.float32


@pytest.mark.xla
def test_an_entry_beyond_float64_fails_with_a_true_gap():
    X, y = coded(-1e20, 1)
    with pytest.warns(je.ConvergenceWarning, match="Drop huge entries"):
        fit = je.fit(X, y, "logistic", je.L2Penalty(0.01), intercept=True)
    tame = Reference(np.maximum(X, -15), y, "logistic", je.L2Penalty(0.01), None, True)
    assert 0.1 < fit.objective - tame.optimum <= fit.gap


@pytest.mark.xla
def test_inside_jit_float64_settles_hard_members_unless_it_is_turned_off():
    X, y = coded(-1e10, 12)
    designs = np.stack([X, np.maximum(X, -100)])

    def fits(**options):
        fit = functools.partial(je.fit, y=y, loss="logistic", regularizer=je.L2Penalty(0.01))
        return jax.jit(jax.vmap(functools.partial(fit, **options)))(designs)

    plain, rescued = fits(float64=False), fits()
    with pytest.raises(je.ConvergenceError, match=r"1 of 2 members \(0\).*float64=True"):
        plain.check()
    wanted = LogisticRegression(C=1 / 2.5, fit_intercept=False, tol=1e-10)
    assert_allclose(rescued.check().theta[0], wanted.fit(np.float64(designs[1]), y).coef_[0], 1e-4)
    assert_allclose(rescued.theta[1], plain.theta[1], rtol=1e-4)


def test_the_float64_option_is_checked():
    X, y = coded(0, 0)
    with pytest.raises(ValueError, match="float64 must be True, False or None, not 'yes'"):
        je.fit(X, y, "logistic", float64="yes")
    with assume(TPU), pytest.raises(ValueError, match="a tpu has no float64"):
        je.fit(X, y, "logistic", float64=True)
    assert "float64." in je.explain(X, y, "logistic")
    assert "float64." not in je.explain(X, y, "logistic", float64=False)


def test_an_objective_far_below_the_rounding_of_the_margins():
    X = np.random.default_rng(0).normal(size=(25, 64))
    y = np.sign(X[:, :4].sum(1))
    for scale in (1, 100, 1000):
        fit = je.fit(np.float32(scale * X), y, "hinge", je.L2Penalty(0.01), intercept=True).check()
        theta = SVC(kernel="linear", C=4 * scale**2, tol=1e-9).fit(X, y).coef_[0] / scale
        assert np.linalg.norm(fit.theta - theta) <= 0.01 * np.linalg.norm(theta)
        assert fit.gap <= 2e-3 * fit.objective


def test_an_outlying_target_does_not_loosen_the_fit():
    X, y = np.repeat([[0.0], [1.0]], 101, 0), np.r_[np.arange(101.0), np.arange(10.0, 211, 2)]
    for outlier in (1e6, 9_999_999_999):
        y[-1] = outlier
        assert_allclose(je.fit(X, y, "absolute", intercept=True).check().theta, 60, atol=0.05)


def test_a_median_regression_with_codes_in_float64():
    for seed in range(6):
        random = np.random.default_rng(seed)
        X = random.normal(size=(60, 8))
        y = X.sum(1) + random.normal(size=60)
        X[random.random(X.shape) < 0.03 if seed < 4 else (7, 3)] = 99999
        costs, bounds = (
            np.r_[np.zeros(9), np.ones(120) / 60],
            [(None, None)] * 9 + [(0, None)] * 120,
        )
        equations = np.c_[X, np.ones(60), np.eye(60), -np.eye(60)]
        with jax.enable_x64(True):
            objective = float(je.fit(X, y, "absolute", intercept=True).check().objective)
        assert_allclose(objective, linprog(costs, A_eq=equations, b_eq=y, bounds=bounds).fun, 1e-8)


@pytest.mark.xla
def test_least_squares_on_columns_that_are_nearly_or_exactly_collinear():
    random = np.random.default_rng(0)
    levels = np.eye(4)[np.r_[3, random.integers(3, size=59)]]  # The last level has one row.
    X = np.float32(np.c_[levels, random.normal(size=(60, 4))])
    y = np.float32(X.sum(1) + 2 * random.normal(size=60))
    designs = np.stack([X] * 4)
    designs[1:, :, 5] = X[:, 4] + np.array([[1e-3], [2e-5], [1e-7]]) * X[:, 5]
    fits = jax.jit(lambda X: je.fit_batch(X, np.stack([y] * 4), "square", intercept=True))(designs)
    assert fits.converged.tolist()[:2] + fits.converged.tolist()[3:] == [True, True, False]
    for k, design in enumerate(np.float64(designs)):
        least = design @ np.linalg.lstsq(design, np.float64(y))[0] - y
        reached = design @ np.float64(fits.theta[k]) + np.float64(fits.intercept[k]) - y
        assert (reached @ reached - least @ least) / 120 <= fits.gap[k] + 1e-6


def test_float32_never_takes_columns_a_last_digit_apart_for_independent():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(4000, 64, 8)), 2 * random.normal(size=(4000, 64))
    X[..., 3] = X[..., 0] + 3e-8 * X[..., 3]
    with pytest.warns(je.ConvergenceWarning):
        fits = je.fit_batch(np.float32(X), y + X[..., :3].sum(2), "square", float64=False)
    assert not fits.converged.any()


def test_a_huge_entry_in_wide_data():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(24, 48)), random.normal(size=24)
    X[10, 3] = 1e11
    units = np.abs(X).max(0)
    stacked = np.r_[X, np.sqrt(24 * 0.1) * np.eye(48)] / units
    wanted = np.linalg.lstsq(stacked, np.r_[y, np.zeros(48)])[0] / units
    assert_allclose(je.fit(X, y, "square", je.L2Penalty(0.1)).check().theta, wanted, 0.01, 1e-5)


def test_an_exact_fit_keeps_its_small_coefficients():
    """Wampler's first polynomial (1970): every coefficient is 1, and x⁵ reaches three million."""
    X = np.arange(21.0)[:, None] ** np.arange(1, 6)
    fit = je.fit(X, 1 + X.sum(1), "square", intercept=True).check()
    assert_allclose(np.r_[fit.theta, fit.intercept], 1, rtol=1e-4)


@pytest.mark.parametrize("loss", ["square", "absolute"])
def test_a_huge_row_that_fits_does_not_pass_for_an_exact_fit(loss):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 4))
    y = X @ [2, -1, 0.5, 1] + 0.3 * random.normal(size=200)
    designs, targets = np.float32([X] * 3), np.float32([y] * 3)
    designs[0, :6, 0] = targets[0, :6] = -9999
    for k, factor in [(1, 1e5), (2, 1e8)]:
        designs[k, 0], targets[k, 0] = factor * X[0], factor * y[0]
    fits = jax.jit(functools.partial(je.fit_batch, loss=loss, intercept=True))(designs, targets)
    assert fits.converged[:2].all()
    for k in np.flatnonzero(fits.converged):
        A, y = np.c_[np.float64(designs[k]), np.ones(200)], np.float64(targets[k])
        if loss == "square":
            wanted = np.linalg.lstsq(A, y)[0]
        else:
            wanted = -linprog(-y, A_eq=A.T, b_eq=np.zeros(5), bounds=(-1, 1)).eqlin.marginals
        assert_allclose(fits.theta[k], wanted[:4], atol=1e-2)


def test_the_fallback_takes_a_solver_that_closes_over_traced_numbers():
    X, y = coded(0, 0)

    def theta(rate):
        solver = je.solvers.Optax(optax.sgd(rate))
        return je.fit(X, y, "square", solver=solver, max_steps=300).theta

    wanted = np.linalg.lstsq(X, y)[0]
    assert_allclose(jax.jit(jax.vmap(theta))(np.float32([0.3, 0.6])), [wanted] * 2, atol=2e-3)


def test_a_loss_that_names_float32_stays_in_float32():
    class Narrow(je.losses.MarginLoss):
        def phi(self, u):
            return jax.nn.softplus(-jnp.float32(u))

    X, y = coded(0, 0)
    wanted = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10).fit(np.float64(X), y)
    fit = jax.jit(lambda X: je.fit(X, y, Narrow()))(X)
    assert_allclose(fit.check().theta, wanted.coef_[0], atol=5e-3)
    with pytest.raises(ValueError, match="Narrow has no float64"):
        je.fit(X, y, Narrow(), float64=True)


def test_targets_whose_squares_underflow():
    X, y = coded(0, 0)
    wanted = np.linalg.solve(X.T @ X + 2.5 * np.eye(4), X.T @ y)
    assert_allclose(je.fit(X, 1e-25 * y, "square", je.L2Penalty(0.01)).theta, 1e-25 * wanted, 1e-3)


def test_the_derivative_of_a_wide_lasso_follows_the_exact_path():
    X = np.random.default_rng(1).normal(size=(25, 65)).astype("f4").astype(float)
    X, y = X[:, 1:], np.float32(X[:, :5].sum(1)).astype(float)

    @jax.jit
    def tangent(lam):
        return jax.jvp(lambda t: je.fit(X, y, "square", je.L1Penalty(t)).theta, (lam,), (1.0,))[1]

    lams, _, path = lars_path(X, y, method="lasso", eps=1e-16)
    for lam in lams[0] * np.array([1e-2, 1e-3, 1e-5]):
        k = np.searchsorted(-lams, -lam)
        wanted = (path[:, k] - path[:, k - 1]) / (lams[k] - lams[k - 1])
        assert np.linalg.norm(tangent(float(lam)) - wanted) <= 1e-4 * np.linalg.norm(wanted)


def test_members_without_a_derivative_say_so_and_can_be_masked():
    random = np.random.default_rng(0)
    X, y = (random.normal(size=shape).astype("f4") for shape in [(4, 30, 3), (4, 30)])
    X[0, 0, 0], X[1, :, 1] = 3.4e38, X[1, :, 0]
    strengths = np.float32([[1], [0], [1], [1]])

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(lam, kept):
        fits = je.fit_batch(X, y, "square", je.L2Penalty(lam * strengths))
        return jnp.where(kept[:, None], fits.theta, 0).sum(), fits.status

    hessians = np.float64(X.mT[2:] @ X[2:]) / 30 + 0.1 * np.eye(3)
    theta = np.linalg.solve(hessians, X.mT[2:] @ y[2:, :, None] / 30)
    found, status = gradient(0.1, np.arange(4) >= 2)
    assert_allclose(found, -np.linalg.solve(hessians, theta).sum(), rtol=1e-5)
    assert status[1] != je.Status.CONVERGED and not status[2:].any()
    assert np.isnan(gradient(0.1, np.arange(4) >= 1)[0])


def test_a_converged_fit_whose_minimiser_is_not_unique_has_no_derivative():
    X, y = coded(0, 0)
    X[:, 1] = X[:, 0]

    def total(y):
        fit = je.fit(X, y, "square")
        return fit.theta[0], fit

    with jax.enable_x64(True):
        X, y = np.float64(X), np.float64(y)
        gradient, fit = jax.jit(jax.grad(total, has_aux=True))(y)
    assert np.isnan(gradient).all()
    with pytest.raises(je.ConvergenceError, match="NaN for a derivative"):
        fit.check()


def test_float64_survives_every_transformation():
    """In float32 this function is zero, and so are its derivatives."""

    def tiny_cube(x):
        def within(x):
            wide = jnp.float64(x)
            return jnp.float32(
                1e9 * (jnp.dot(jnp.stack([1e-9 * wide**2, 1]), wide * jnp.ones(2)) - wide)
            )

        return with_float64(within, x)

    x = np.float32([1, 2, 3])
    assert_allclose(tiny_cube(x[1]), 8, rtol=1e-5)
    assert_allclose(jax.jit(jax.vmap(jax.jit(tiny_cube)))(x), x**3, rtol=1e-5)
    assert_allclose(jax.grad(lambda x: jax.lax.map(tiny_cube, x).sum())(x), 3 * x**2, rtol=1e-5)
    assert_allclose(jax.jit(jax.vmap(jax.hessian(tiny_cube)))(x), 6 * x, rtol=1e-5)
