"""Projections and support functions, against cvxpy and finite differences."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import difference, sample
from scipy.optimize import lsq_linear

import jaxerm as je

BALLS = {
    "l2": (je.L2Ball, lambda x, r: [cp.norm2(x) <= r]),
    "l1": (je.L1Ball, lambda x, r: [cp.norm1(x) <= r]),
    "l1.5": (lambda r: je.LpBall(1.5, r), lambda x, r: [cp.pnorm(x, 1.5, approx=False) <= r]),
    "l4": (lambda r: je.LpBall(4, r), lambda x, r: [cp.pnorm(x, 4, approx=False) <= r]),
    "box": (lambda r: je.LpBall(np.inf, r), lambda x, r: [cp.norm_inf(x) <= r]),
    "l1l2": (
        lambda r: je.L1L2Ball(1.3 * r, r),
        lambda x, r: [cp.norm1(x) <= 1.3 * r, cp.norm2(x) <= r],
    ),
}


@pytest.mark.parametrize(("make", "limits"), BALLS.values(), ids=BALLS)
def test_projection_and_support(make, limits):
    v, x = np.array([3.0, -2.0, 0.5, 0.0, 1.7]), cp.Variable(5)

    @jax.jit
    def both(radius):
        return jax.jvp(lambda r: (make(r).project(v), make(r).support(v)), (radius,), (1.0,))

    (nearest, support), rates = both(1.2)
    cp.Problem(cp.Minimize(cp.sum_squares(x - v)), limits(x, 1.2)).solve(cp.CLARABEL)
    np.testing.assert_allclose(nearest, x.value, atol=2e-4)
    assert support == pytest.approx(cp.Problem(cp.Maximize(v @ x), limits(x, 1.2)).solve(), 1e-6)
    for k, rate in enumerate(rates):
        np.testing.assert_allclose(rate, difference(lambda r, k=k: both(r)[0][k], 1.2), atol=1e-8)
    np.testing.assert_array_equal(both(0.0)[0][0], 0)
    np.testing.assert_allclose(both(np.inf)[0][0], v)


def test_l2_projection_at_zero_and_at_the_edge_of_float32():
    ball = je.L2Ball(1.0)
    np.testing.assert_array_equal(jax.jacobian(ball.project)(np.zeros(2)), np.eye(2))
    np.testing.assert_allclose(ball.project(np.float32([3e20, 4e20])), [0.6, 0.8], rtol=1e-6)


class NonNegativeRidge(je.regularizers.Regularizer):
    """The example of docs/extending.md, with a floor of its own."""

    lam: float
    floor: float
    separable = True

    def penalty(self, theta):
        return self.lam * (theta * theta).sum(-1) / 2

    def prox(self, v, step):
        return jnp.maximum(v / (1 + step * self.lam), self.floor)

    def retract(self, theta):
        return jnp.maximum(theta, self.floor)

    def fenchel_gap(self, theta, v):
        best = jnp.maximum(v / self.lam, self.floor)
        return jnp.sum((theta - best) * (self.lam * (theta + best) / 2 - v)), 1.0

    def unrestrained(self):
        return False


def test_a_regularizer_of_ones_own_gets_a_true_gap_and_derivatives():
    X, y, _ = sample("square")

    def exact(lam, floor):
        stacked = np.r_[X, np.sqrt(40 * lam) * np.eye(5)], np.r_[y, np.zeros(5)]
        return lsq_linear(*stacked, bounds=(floor, np.inf), method="bvls", tol=1e-14)

    def fit(lam, floor, steps=10_000):
        return je.fit(X, y, "square", NonNegativeRidge(lam, floor), max_steps=steps)

    best = exact(0.3, 0.05)
    assert 0 < np.sum(best.x == 0.05) < 5
    stopped = jax.jit(fit)
    for steps in (0, 2, 10_000):
        found = stopped(0.3, 0.05, steps)
        assert 0 <= found.objective - best.cost / 40 + 1e-14 <= found.gap + 2e-14
    assert found.converged
    by_lam, by_floor = jax.jit(jax.jacrev(lambda *a: fit(*a).theta, (0, 1)))(0.3, 0.05)
    np.testing.assert_allclose(by_lam, difference(lambda t: exact(t, 0.05).x, 0.3), atol=1e-7)
    np.testing.assert_allclose(by_floor, difference(lambda t: exact(0.3, t).x, 0.05), atol=1e-7)
    with pytest.raises(ValueError, match="needs a smooth loss"):
        je.fit(X, y, "absolute", NonNegativeRidge(0.3, 0.0))
    with pytest.raises(ValueError, match="Newton needs a regularizer with `terms`"):
        je.fit(X, y, "square", NonNegativeRidge(0.3, 0.0), solver=je.solvers.Newton())
