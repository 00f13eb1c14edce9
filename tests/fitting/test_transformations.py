"""jit, vmap and chunking change nothing but speed."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import sample

import jaxerm as je

pytestmark = [pytest.mark.slow, pytest.mark.both_engines]

X, Y, WEIGHTS = sample("square")
PENALTIES = np.random.default_rng(0).permutation(np.logspace(1, -4, 50))


def ridge(X, y, lam, weights=None):
    w = np.ones(len(y)) if weights is None else weights
    return np.linalg.solve((X.T * w) @ X + lam * w.sum() * np.eye(X.shape[1]), (X.T * w) @ y)


def test_sweep_in_any_order_budget_or_parts(capsys):
    path = je.sweep(X, Y, "square", je.L2Penalty(PENALTIES)).check()
    assert_allclose(path.theta, [ridge(X, Y, lam) for lam in PENALTIES], atol=1e-5)
    tight = je.sweep(X, Y, "square", je.L2Penalty(PENALTIES), memory=12_000)
    assert_allclose(tight.theta, path.theta, atol=1e-12)
    shown = je.sweep(X, Y, "square", je.L2Penalty(PENALTIES[:19]), progress=True)
    assert_allclose(shown.theta, path.theta[:19], atol=1e-5)
    assert "19/19" in capsys.readouterr().err
    assert_allclose(je.risk(path, X, Y, "square"), ((path.theta @ X.T - Y) ** 2).mean(1) / 2)
    assert len(path.to_frame()) == 50
    assert "50 of 50 converged" in repr(path)


def test_nested_vmap_over_data_weights_and_penalties():
    designs, weights = np.stack([X, 2 * X[::-1]]), np.stack([WEIGHTS, WEIGHTS[::-1], WEIGHTS + 1])

    def one(X, weights, lam):
        return je.fit(X, Y, "square", je.L2Penalty(lam), weights=weights).theta

    nested = jax.vmap(jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None)), (0, None, None))
    expected = [[[ridge(A, Y, lam, w) for lam in PENALTIES[:4]] for w in weights] for A in designs]
    assert_allclose(jax.jit(nested)(designs, weights, PENALTIES[:4]), expected, atol=1e-5)


def test_a_batch_of_one_member():
    X, y, _ = (np.float32(a) for a in sample("square", n=64, d=16))
    fits = jax.vmap(lambda y: je.fit(X, y, "square", je.L2Penalty(0.1)))(y[None])
    assert_allclose(fits.theta[0], ridge(X, y, 0.1), atol=1e-5)


def test_vmap_of_jvp_of_vmap():
    def path(lams):
        return jax.vmap(lambda lam: je.fit(X, Y, "square", je.L2Penalty(lam)).theta)(lams)

    jacobian = jax.jit(jax.jacfwd(path))(PENALTIES[:3])
    for k, lam in enumerate(PENALTIES[:3]):
        rate = -np.linalg.solve(X.T @ X / 40 + lam * np.eye(5), ridge(X, Y, lam))
        assert_allclose(jacobian[k], np.outer(rate, np.arange(3) == k), atol=1e-10)


def test_history_and_warm_start():
    options = {"history": True, "max_steps": 30, "intercept": True}
    fit = je.fit(X, Y > 0, "logistic", je.L2Penalty(0.01), **options)
    seen, unused = np.split(np.asarray(fit.history), [fit.steps + 1])
    assert np.isnan(unused).all()
    assert (np.diff(seen) < 1e-15).all()
    share = np.mean(Y > 0)
    assert seen[0] == pytest.approx(-share * np.log(share) - (1 - share) * np.log(1 - share))
    assert seen[-1] == pytest.approx(float(fit.objective), rel=1e-14)
    assert je.fit(X, Y > 0, "logistic", je.L2Penalty(0.01), init=fit, **options).steps <= 1


def test_a_fit_does_not_copy_a_design_that_is_larger_than_the_budget():
    def fit(X, y, weights):
        return je.fit(X, y, "logistic", je.L2Penalty(0.1), weights=weights, memory=2**27)

    shapes = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(10**6, 100), (10**6,), (10**6,)]]
    assert jax.jit(fit).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**27


def test_a_sweep_does_not_copy_the_design_for_each_member():
    def path(X, y, lams):
        return jax.vmap(lambda lam: je.fit(X, y, "logistic", je.L2Penalty(lam)))(lams)

    shapes = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(2000, 50), (2000,), (256,)]]
    scratch = jax.jit(path).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 8 * 256 * 2000 * 4


@pytest.mark.parametrize("regularizer", [je.L2Penalty, je.L1Penalty])
def test_wide_data_form_no_square_matrix(regularizer):
    gradient = jax.grad(lambda lam, X, y: je.fit(X, y, "logistic", regularizer(lam)).theta.sum())
    shapes = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(), (2000, 50_000), (2000,)]]
    text = jax.jit(gradient).lower(*shapes).as_text()
    assert "2000x50000" in text
    assert not re.search(r"5000\dx5000\d", text)
