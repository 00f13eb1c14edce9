"""Implicit derivatives against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import G_LABELS, G, L, Q, difference, sample

import jaxerm as je

pytestmark = pytest.mark.both_engines


def with_derivative(function):
    return jax.jit(lambda t: jax.jvp(function, (t,), (jnp.ones_like(t),)))


CASES = {
    "huber, per feature": (
        "square",
        lambda t: L.Huber(0.7 + t),
        lambda t: je.L2Penalty((0.1 + t) * np.arange(5.0)),
    ),
    "logistic, l1": ("logistic", lambda t: L.Logistic(), lambda t: je.L1Penalty(0.03 + t)),
    "hinge, l2 ball": ("hinge", lambda t: L.Hinge(), lambda t: je.L2Ball(0.6 + t)),
    "pinball, l1 ball": ("square", lambda t: L.Pinball(0.3 + t), lambda t: je.L1Ball(0.5 + t)),
    "insensitive, elastic": (
        "square",
        lambda t: L.EpsilonInsensitive(0.3 + t),
        lambda t: je.ElasticNetPenalty(0.05 + t, 0.1 - t),
    ),
    "smoothed hinge, box": (
        "hinge",
        lambda t: L.SmoothedHinge(0.5 + t),
        lambda t: je.LpBall(np.inf, 0.3 + t),
    ),
    "square, l1.5 ball": ("square", lambda t: L.Square(), lambda t: je.LpBall(1.5, 0.4 + t)),
    "square, l1l2 ball": ("square", lambda t: L.Square(), lambda t: je.L1L2Ball(0.6 + t, 0.4 + t)),
}


def moving_fit(case, dtype="f8", **options):
    """Return t -> (θ, intercept, objective), with every argument of the fit moving with t."""
    name, loss, regularizer = CASES[case]
    X, y, weights = (a.astype(dtype) for a in sample(name))
    dX, dy, dw = (a.astype(dtype) for a in sample("square", seed=1))

    def outputs(t):
        fit = je.fit(
            X + t * dX,
            y + t * dy if name == "square" else y,
            loss(t),
            regularizer(t),
            weights=weights + t * dw,
            intercept=True,
            **options,
        )
        return jnp.concatenate([fit.theta, fit.intercept[None], fit.objective[None]])

    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_argument_at_once(case):
    function = with_derivative(moving_fit(case))
    expected = difference(lambda t: function(t)[0], 0.0)
    assert_allclose(function(0.0)[1], expected, rtol=1e-6, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["logistic, l1", "hinge, l2 ball"])
def test_float32_reverse_and_second_order(case):
    first = with_derivative(moving_fit(case))
    mix = np.linspace(1, 2, 7, dtype="f4")
    slope = jax.value_and_grad(lambda t: moving_fit(case, "f4")(t) @ mix)
    (_, rate), (_, bend) = with_derivative(slope)(np.float32(0))
    assert_allclose(rate, first(0.0)[1] @ mix, rtol=1e-3)
    assert_allclose(bend, difference(lambda t: first(t)[1] @ mix, 0.0), rtol=1e-3)


def test_the_solver_and_the_size_of_the_cotangent_do_not_matter():
    X = Q * [1, 0.01]
    options = {"solver": je.solvers.ProjectedGradient(), "max_steps": 2}

    @jax.jit
    def pull(cotangent):
        _, back = jax.vjp(
            lambda lam: je.fit(X, X.sum(1), "square", je.L2Penalty(lam), **options).theta, 1e-4
        )
        return back(cotangent)[0]

    for size in (1e-200, 1, 1e200):
        found = [pull(size * row) / size for row in np.eye(2)]
        assert_allclose(found, [-1 / 1.0001**2, -2500], rtol=1e-9)


def test_hinge_with_duplicated_rows_on_raw_columns():
    X, y, _ = sample()
    X, y = np.tile(X * [1e3, 1, 1e-1, 1e2, 1e-2], (2, 1)), np.tile(y, 2)
    function = with_derivative(lambda lam: je.fit(X, y, "hinge", je.L2Penalty(lam)).theta)
    theta, rate = function(0.01)
    margin = X[np.abs(y * (X @ theta) - 1) < 1e-8]
    assert 0 < np.linalg.matrix_rank(margin) == len(margin) // 2 < 5
    across = np.linalg.svd(margin)[2][len(margin) // 2 :]
    assert_allclose(rate, -across.T @ across @ theta / 0.01, rtol=1e-6)


def test_balls_active_inactive_and_infinite_through_sweep():
    X, y = np.array([[-2.0], [-1], [1], [2], [0.01]]), [-1, -1, 1, 1, -1]
    radii = np.array([2.0, 100, np.inf])
    gradient = jax.jit(jax.grad(lambda r: je.sweep(X, y, "logistic", je.L2Ball(r)).theta.sum()))
    assert_allclose(gradient(radii), [1, 0, 0], atol=1e-9)


def test_one_bad_member_leaves_the_others_and_their_gradients_alone():
    X, y = np.stack([G] * 3), np.stack([G_LABELS] * 3)
    broken = X.copy()
    broken[1, 4, 0] = np.nan

    @jax.jit
    def run(X, lam):
        def outer(X, lam):
            fits = je.fit_batch(X, y, "logistic", je.L2Penalty(lam))
            return fits.theta[::2].sum(), fits

        return jax.grad(outer, (0, 1), has_aux=True)(X, lam)

    (gradients, fits), (expected, clean) = run(broken, 0.1), run(X, 0.1)
    assert_array_equal(fits.status, [0, je.Status.INVALID_INPUT, 0])
    assert np.isnan(fits.theta[1]).all()
    assert_array_equal(fits.theta[::2], clean.theta[::2])
    jax.tree.map(assert_allclose, gradients, expected)


def test_wide_data():
    X, y, _ = sample("square", n=10, d=520)
    function = with_derivative(lambda lam: je.fit(X, y, "square", je.L2Penalty(lam)).theta)
    kernel = X @ X.T + 10 * 0.1 * np.eye(10)
    expected = -10 * X.T @ np.linalg.solve(kernel, np.linalg.solve(kernel, y))
    assert_allclose(function(0.1)[1], expected, rtol=1e-6, atol=1e-12)


@pytest.mark.slow
def test_diagnosis_sees_kinks_and_ill_conditioning():
    diagnose = jax.jit(
        lambda X, radius: je.diagnose(X, X @ np.float32([3, 4]), "square", je.L2Ball(radius))
    )
    square = Q.astype("f4")
    assert diagnose(square, 2.0).reliable
    assert diagnose(square, 9.0).reliable
    assert diagnose(square, 5.0).degenerate
    twins = diagnose(square @ np.float32([[1, 1], [0, 1e-3]]), 9.0)
    assert twins.condition > 1e5
    assert twins.reliable  # Float64 has the digits.
    X = square @ np.float32([[1, 1], [0, 1e-3]])
    assert not je.diagnose(X, X[:, 0], "square", je.L2Penalty(1e-9), float64=False).reliable


@jax.jit
def _hinge_derivative(X, y, lam):
    def theta(t):
        return je.fit(X + t * X[::-1], y, "hinge", je.L2Penalty(lam * (1 + t))).theta

    return with_derivative(theta)(0 * lam)[1]


@pytest.mark.parametrize("lam", [1e-1, 1e-2, 1e-4])
def test_float32_finds_the_support_vectors_among_thousands_of_rows(lam):
    for seed in range(3):
        X, y, _ = (a.astype("f4") for a in sample("hinge", n=5000, d=12, seed=seed))
        found = _hinge_derivative(X, y, np.float32(lam))
        exact = _hinge_derivative(X.astype(float), y, np.float64(np.float32(lam)))
        assert np.linalg.norm(found - exact) <= 1e-3 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.xla
def test_an_unidentified_active_set_gives_nan_but_spares_the_objective(monkeypatch):
    monkeypatch.setattr("jaxerm._fitting.xla.solution._MOST_CHANGES", 0)
    X, y, _ = sample("hinge", n=23, d=2)

    def fit(lam):
        return je.fit(X, y, "hinge", je.L2Penalty(lam))

    value, tangent = with_derivative(lambda lam: (fit(lam).theta, fit(lam).objective))(0.1)
    assert np.isnan(tangent[0]).all()
    assert_allclose(tangent[1], value[0] @ value[0] / 2, rtol=1e-5)
    assert_allclose(jax.jit(jax.grad(lambda lam: fit(lam).objective))(0.1), tangent[1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_coefficient_that_only_an_l1_ball_decides_follows_the_radius(dtype):
    X, y, _ = sample("hinge", n=100, d=8)
    theta = with_derivative(lambda r: je.fit(X.astype(dtype), y, "hinge", je.L1Ball(r)).theta)
    value, tangent = theta(0.1)  # So small that no row reaches the kink.
    assert_allclose(np.abs(value).max(), 0.1, rtol=1e-5)
    assert_allclose(tangent, np.sign(value), atol=1e-5)
