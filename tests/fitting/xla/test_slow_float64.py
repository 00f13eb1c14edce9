"""Float64 fits on a GPU whose float64 is slow, where a stage in float32 finds the start."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import LOSSES, Reference, sample

import jaxerm as je
from jaxerm._fitting.xla import engine, plan
from jaxerm._runtime.machine import GPU, assume

pytestmark = pytest.mark.xla
CONSUMER = dataclasses.replace(GPU, slow_float64=True)


@pytest.fixture(autouse=True)
def every_job_is_large(monkeypatch):
    monkeypatch.setattr(plan, "_SLOW_STEP", 0)
    with assume(CONSUMER):
        yield


@pytest.fixture
def steps(monkeypatch):
    """The steps that each eager stage has reached, and whether it ran in float32."""
    seen, run = [], engine._one_stage

    def recorded(stage, *arguments):
        outcome = run(stage, *arguments)
        seen.append((stage.narrowed, np.asarray(outcome.fit.steps)))
        return outcome

    monkeypatch.setattr(engine, "_one_stage", recorded)
    return seen


def test_float32_takes_all_steps_but_the_last(steps):
    X, y, _ = sample("logistic", 200, 5)
    fit = je.fit(X, y, "logistic", ridge := je.L2Penalty(1e-3), intercept=True)
    (is_narrow, early), (_, total) = steps
    assert is_narrow and early >= 3 and total == early + 1
    assert fit.theta.dtype == np.float64 and fit.converged and fit.gap < 1e-10
    assert Reference(X, y, "logistic", ridge, intercept=True).check(fit, 1e-9) < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "regularizer"),
    [("hinge", je.L2Ball(0.5)), ("huber", je.L1Penalty(0.05)), ("poisson", je.L2Penalty(0.1))],
)
def test_other_pairs_reach_the_optimum_inside_jit(name, regularizer):
    X, y, _ = sample(name, 200, 5)
    fit = jax.jit(lambda X: je.fit(X, y, LOSSES[name], regularizer, intercept=True))(X)
    assert fit.converged
    assert Reference(X, y, name, regularizer, intercept=True).check(fit, 1e-8) < 1e-7


def test_data_that_float32_cannot_hold_lose_nothing():
    X, y, _ = sample("logistic", 200, 5)
    members = np.stack([X, X * 1e45, X + 1e9, X * np.nan])
    ridge = je.L2Penalty(1e-3 * np.array([1, 1e90, 1, 1]))
    fits = jax.jit(lambda X: je.fit_batch(X, y, "logistic", ridge, intercept=True))(members)
    assert fits.status.tolist() == [je.Status.CONVERGED] * 3 + [je.Status.INVALID_INPUT]
    wanted = Reference(X, y, "logistic", je.L2Penalty(1e-3), intercept=True).theta
    assert_allclose(fits.theta[:3] * np.array([[1], [1e45], [1]]), [wanted] * 3, atol=1e-4)


@pytest.mark.slow
def test_the_derivative_has_the_digits_of_float64():
    X, y, _ = sample("logistic", 200, 5)

    def theta(lam):
        return je.fit(X, y, "logistic", je.L2Penalty(lam)).theta

    point = np.asarray(theta(0.01))
    p = 1 / (1 + np.exp(-X @ point))
    hessian = X.T @ (X * (p * (1 - p))[:, None]) / len(X) + 0.01 * np.eye(5)
    assert_allclose(jax.jit(jax.jacfwd(theta))(0.01), -np.linalg.solve(hessian, point), rtol=1e-8)


@pytest.mark.slow
def test_a_value_that_only_rounding_makes_valid_gives_nan():
    X, y, _ = sample("logistic", 200, 5)
    fit = jax.jit(lambda lam: je.fit(X, y, "logistic", je.L2Penalty(lam)))(-1e-60)
    assert fit.status == je.Status.INVALID_INPUT
    assert np.isnan(fit.theta).all() and np.isnan(fit.objective)
