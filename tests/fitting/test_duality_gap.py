"""`duality_gap` is above the excess that cvxpy finds, and close to it."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import LOSSES, Reference, sample

import jaxerm as je

X, Y, WEIGHTS = sample("square")
RIDGE = je.L2Penalty(0.1)
slow = pytest.mark.slow


def excess(reference, theta, intercept):
    for variable, value in zip(reference._variables, (theta, intercept), strict=True):
        variable.value = np.asarray(value, float)
    return reference._total.value - reference.optimum


@pytest.mark.parametrize(
    ("name", "regularizer", "bounds"),
    [
        ("logistic", RIDGE, {}),
        ("hinge", RIDGE, {}),
        pytest.param("pinball", je.L1Penalty(0.05), {}, marks=slow),
        pytest.param("poisson", None, {}, marks=slow),
        pytest.param("square", je.L1Ball(0.5), {}, marks=slow),
        pytest.param("huber", RIDGE, {"lower": -0.1, "upper": 0.3}, marks=slow),
        pytest.param("softmax", je.GroupL1Penalty(0.05), {}, marks=slow),
    ],
)
def test_it_is_true_and_tight_at_any_distance(name, regularizer, bounds):
    X, y, weights = sample(name)
    offset = 0 if name == "softmax" else X[:, 0] / 4
    reference = Reference(X, y, name, regularizer, weights, True, offset, **bounds)
    best, level = (np.array(variable.value) for variable in reference._variables)
    options = bounds if name == "softmax" else bounds | {"offset": offset}
    for distance in 1e-6, 1e-3, 1:
        theta, b = (1 - distance) * best, level + distance
        gap = je.duality_gap(theta, X, y, LOSSES[name], regularizer, b, weights, **options)
        assert -1e-9 <= gap - excess(reference, theta, b) <= 2e-8
    if bounds or isinstance(regularizer, je.L1Ball):
        outside = 1.001 * best, X, y, LOSSES[name], regularizer, level, weights
        assert je.duality_gap(*outside, **options) == np.inf


def test_a_fit_in_float32_is_certified_in_float64_and_by_xla(monkeypatch):
    frame = pd.DataFrame(X.astype("f4"), columns=list("abcde"))
    y = Y.astype("f4")
    with jax.enable_x64(False):
        fit = je.fit(frame, y, "square", RIDGE, intercept=True)
        monkeypatch.setenv("JAXERM_ENGINE", "native")
        monkeypatch.delattr("jaxerm._native.run")
        gap = je.duality_gap(fit, frame[list("edcba")], y, "square", RIDGE)
    reference = Reference(frame, y, "square", RIDGE, intercept=True)
    assert gap.dtype == np.float32
    assert excess(reference, fit.theta, fit.intercept) - 1e-11 <= gap <= 1e-9


@slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_under_jit_and_vmap(dtype):
    A, y = X.astype(dtype), Y.astype(dtype)
    reference = Reference(A, y, "square", RIDGE)
    thetas = np.array([0 * reference.theta, reference.theta, np.nan * reference.theta], dtype)

    def gap(theta):
        return je.duality_gap(theta, A, y, "square", RIDGE)

    with jax.enable_x64(dtype == "f8"):
        found = jax.jit(jax.vmap(gap))(thetas)
        assert np.isnan(jax.grad(gap)(thetas[0])).all()
    assert_allclose(found, [excess(reference, thetas[0], 0), 0, np.nan], 1e-6, 1e-9)


@slow
def test_a_feature_that_is_held_must_be_zero():
    penalty = je.L2Penalty(0.1, weights=[1, 1, 1, 1, np.inf])
    fit = je.fit(X, Y, "square", penalty)
    assert je.duality_gap(fit, X, Y, "square", penalty) < 1e-9
    assert je.duality_gap(fit.theta + 1e-9, X, Y, "square", penalty) == np.inf


@pytest.mark.parametrize(
    ("theta", "intercept", "message"),
    [
        (np.zeros(4), None, "one entry per feature"),
        (np.zeros((2, 5)), None, "batch axis"),
        (np.full(5, np.nan), None, "theta must be finite"),
        (np.zeros(5), True, "must be its value"),
        (np.zeros(5), np.zeros(2), r"intercept must have shape \(\)"),
        (je.Fit(np.zeros(5), *np.zeros(5)), 1.0, "its own intercept"),
    ],
)
def test_bad_coefficients_are_refused(theta, intercept, message):
    with pytest.raises(ValueError, match=message):
        je.duality_gap(theta, X, Y, "square", RIDGE, intercept)
