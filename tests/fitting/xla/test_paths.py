"""Sweeps long enough to start most members from their neighbours, each member against cvxpy.

The l2 cases have one shape, so that they share their compilations.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Reference, sample
from scipy.optimize import minimize_scalar
from scipy.special import expit

import jaxerm as je

pytestmark = pytest.mark.xla
X, Y, _ = sample(n=60)
SIZE = 50
SHARED_STEPS = je.solvers.Spectral.default_steps - je.solvers.Newton.default_steps
"""A member that took more steps than this was finished by Newton's method."""


def shuffled(values):
    return np.random.default_rng(0).permutation(values)


def check_members(fits, X, y, kind, values, *, intercept):
    """Check the status, objective and gap of each member, and return cvxpy's coefficients."""
    fits, thetas = jax.device_get(fits).check(), []
    rounding, tol = (3e-9, 1e-10) if X.dtype == "f8" else (1e-6, 1e-6)
    assert fits.theta.dtype == X.dtype
    assert np.all(fits.gap <= tol * fits.objective + 64 * np.finfo(X.dtype).eps)
    for k, value in enumerate(values):
        reference = Reference(X, y, "logistic", kind(float(value)), intercept=intercept)
        reference.check(fits.member(k), rounding)
        thetas.append(reference.theta)
    return np.array(thetas)


def test_l2_path_with_an_intercept():
    lams = shuffled(np.r_[np.logspace(1, -4, SIZE - 2), 0.1, 0.1])
    fits = je.sweep(X, Y, "logistic", je.L2Penalty(lams), intercept=True)
    exact = check_members(fits, X, Y, je.L2Penalty, lams, intercept=True)
    assert_allclose(fits.theta, exact, atol=1e-4)


def test_l1_path_in_float32():
    """The largest penalties leave θ = 0, and the path has a corner wherever a feature enters."""
    design, lams = X.astype("f4"), shuffled(np.logspace(0, -3, SIZE, dtype="f4"))
    fits = je.sweep(design, Y, "logistic", je.L1Penalty(lams))
    exact = check_members(fits, design, Y, je.L1Penalty, lams, intercept=False)
    support = np.abs(exact) > 1e-6
    assert {0, 5} < set(support.sum(1))
    assert_array_equal(np.asarray(fits.theta) != 0, support)
    assert_allclose(fits.theta, exact, atol=5e-3)


def test_l2_ball_path():
    """The path stops moving once the ball holds the free minimiser."""
    radii = shuffled(np.geomspace(0.01, 10, SIZE))
    fits = je.sweep(X, Y, "logistic", je.L2Ball(radii))
    exact = check_members(fits, X, Y, je.L2Ball, radii, intercept=False)
    assert 5 < np.sum(np.linalg.norm(exact, axis=1) < 0.99 * radii) < SIZE - 5
    assert_allclose(fits.theta, exact, atol=1e-4)


def test_one_member_without_a_minimiser_spoils_no_other():
    separable = np.sign(X[:, 0] - X[:, 1])
    lams = shuffled(np.r_[np.logspace(1, -2, SIZE - 1), 0])
    with pytest.warns(je.ConvergenceWarning, match=rf"1 of {SIZE} members \({lams.argmin()}\)"):
        fits = je.sweep(X, separable, "logistic", je.L2Penalty(lams), intercept=True)
    assert_array_equal(fits.status, np.where(lams > 0, je.Status.CONVERGED, je.Status.NO_MINIMIZER))
    others = jax.device_get(fits).member(lams > 0)
    exact = check_members(others, X, separable, je.L2Penalty, lams[lams > 0], intercept=True)
    assert_allclose(others.theta, exact, atol=1e-4)


def test_one_badly_conditioned_member_is_finished_alone():
    """With next to no penalty, only the few rows nearest the separating plane have curvature."""
    separable = np.sign(X[:, 0] - X[:, 1])
    lams = shuffled(np.r_[np.logspace(1, -1, SIZE - 1), 1e-12])
    fits = je.sweep(X, separable, "logistic", je.L2Penalty(lams), intercept=True)
    hard = lams == 1e-12
    assert_array_equal(fits.steps > SHARED_STEPS, hard)
    exact = check_members(fits, X, separable, je.L2Penalty, lams, intercept=True)
    assert_allclose(np.asarray(fits.theta)[~hard], exact[~hard], atol=1e-4)

    # That member's objective is near cvxpy's tolerance, so Newton steps refine cvxpy's answer.
    rows, ridge = separable[:, None] * np.c_[X, np.ones(60)], np.r_[np.full(5, 1e-12), 0]

    def objective(x):
        return np.logaddexp(0, -rows @ x).mean() + ridge @ x**2 / 2

    best = np.r_[exact[hard][0], 0]
    best[-1] = minimize_scalar(lambda b: objective(np.r_[best[:-1], b]), (-1, 1)).x
    for _ in range(20):
        p = expit(-rows @ best)
        hessian = rows.T * (p * (1 - p)) @ rows / 60 + np.diag(ridge)
        best -= np.linalg.solve(hessian, ridge * best - p @ rows / 60)
    fit = jax.device_get(fits).member(hard.argmax())
    assert -1e-20 <= objective(np.r_[fit.theta, fit.intercept]) - objective(best) <= fit.gap + 1e-20
