"""Losses and regularizers against cvxpy: at convergence, and stopped early.

Each pair costs a compilation. So the l2 regularizers meet every loss, and the others a rotating
few. Weights and the intercept rotate too.
"""

import re

import jax
import numpy as np
import optax
import pytest
from oracles import CONVEX_LOSSES, Reference, sample

import jaxerm as je

pytestmark = pytest.mark.xla
REGULARIZERS = {
    "l2": je.L2Penalty,
    "l2_ball": lambda t: je.L2Ball(0.1 / t**0.5),
    "none": lambda t: None,
    "l1": je.L1Penalty,
    "elastic": lambda t: je.ElasticNetPenalty(t, t / 2),
    "l1_ball": lambda t: je.L1Ball(0.2 / t**0.5),
    "l1.5_ball": lambda t: je.LpBall(1.5, 0.1 / t**0.5),
    "l4_ball": lambda t: je.LpBall(4, 0.1 / t**0.5),
    "box": lambda t: je.LpBall(np.inf, 0.1 / t**0.5),
    "l1l2_ball": lambda t: je.L1L2Ball(0.13 / t**0.5, 0.1 / t**0.5),
}


def pairs():
    smooth = [name for name, loss in CONVEX_LOSSES.items() if loss.smooth]
    kinked = [name for name in CONVEX_LOSSES if name not in smooth]
    chosen = [(a, b) for a in CONVEX_LOSSES for b in ("l2", "l2_ball")]
    for k, kind in enumerate(list(REGULARIZERS)[2:]):
        chosen += [(smooth[k % len(smooth)], kind), (kinked[k % len(kinked)], kind)]
    return [(a, b, "f4" if (k + k // 2) % 2 else "f8") for k, (a, b) in enumerate(chosen)]


def cases():
    """Give each pair weights, an intercept, both or neither, out of step with the other cycles."""
    extras = ["weights+intercept", "plain", "intercept", "weights"]
    return [
        pytest.param(*pair, extras[(k + k // 4) % 4], marks=pytest.mark.slow if k % 3 else ())
        for k, pair in enumerate(pairs())
    ]


def certified(
    name, kind, dtype, strengths, *, shape=(40, 5), weighted=True, intercept=True, **options
):
    """Yield converged fits, having checked the gap at every stage on the way."""
    X, y, weights = (a.astype(dtype) for a in sample(name, *shape))
    weights = weights if weighted else None
    rounding = 3e-9 if dtype == "f8" else 1e-6
    fit = jax.jit(
        lambda regularizer, steps: je.fit(
            X,
            y,
            CONVEX_LOSSES[name],
            regularizer,
            weights=weights,
            intercept=intercept,
            max_steps=steps,
            **options,
        )
    )
    for strength in strengths:
        regularizer = REGULARIZERS[kind](strength)
        reference = Reference(X, y, name, regularizer, weights, intercept)
        for steps in (0, 1, 3, 6, 20_000):
            result = fit(regularizer, steps)
            reference.check(result, rounding)
            assert result.steps <= steps
            assert result.theta.dtype == result.gap.dtype == dtype
        assert result.converged
        tol = (1e-10 if dtype == "f8" else 1e-6) * (1 if CONVEX_LOSSES[name].smooth else 100)
        # The charge for rounding is of first order in a slack ball, and for free features at kinks.
        units = 256 if kind.endswith("ball") else 64
        units = 1024 if kind == "none" and not CONVEX_LOSSES[name].smooth else units
        assert result.gap <= tol * result.objective + units * np.finfo(dtype).eps
        yield result, reference


@pytest.mark.parametrize(("name", "kind", "dtype", "extras"), cases())
def test_default_solver(name, kind, dtype, extras):
    options = {"weighted": "weights" in extras, "intercept": "intercept" in extras}
    for fit, reference in certified(name, kind, dtype, (0.1, 0.02, 1e-5), **options):
        assert options["intercept"] or fit.intercept == 0
        if kind.startswith(("l1", "elastic")) and kind != "l1.5_ball":
            np.testing.assert_array_equal(fit.theta == 0, np.abs(reference.theta) < 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "dtype", "shape"),
    [
        ("logistic", "l2", "f4", (12, 30)),
        ("hinge", "l2_ball", "f8", (12, 30)),
        ("square", "l1", "f8", (12, 520)),
        ("hinge", "elastic", "f4", (12, 520)),
    ],
)
def test_more_features_than_rows(name, kind, dtype, shape):
    assert len(list(certified(name, kind, dtype, (0.1, 1e-3), shape=shape))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "dtype", "solver"),
    [
        ("logistic", "l2_ball", "f8", je.solvers.ProjectedGradient()),
        ("square", "l1", "f4", je.solvers.ProjectedGradient()),
        ("exponential", "none", "f8", je.solvers.ProjectedGradient()),
        ("logistic", "l2", "f4", je.solvers.Optax(optax.lbfgs())),
        ("huber", "l2_ball", "f8", je.solvers.Optax(optax.sgd(0.3))),
        ("squared_hinge", "elastic", "f8", je.solvers.Spectral()),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_other_solvers(name, kind, dtype, solver):
    assert len(list(certified(name, kind, dtype, (0.1, 1e-4), solver=solver))) == 2


def test_minibatches_get_near_and_say_how_near():
    X, y, weights = sample()
    solver = je.solvers.Optax(optax.adam(optax.cosine_decay_schedule(0.1, 400)), batch_size=8)
    with pytest.warns(je.ConvergenceWarning, match="ran out of steps"):
        fit = je.fit(
            X, y, "hinge", je.L2Penalty(0.1), weights=weights, solver=solver, max_steps=400
        )
    assert 0 < Reference(X, y, "hinge", je.L2Penalty(0.1), weights).check(fit, 1e-9) < 0.01


@pytest.mark.parametrize(
    ("name", "dtype", "cheap_steps"), [("hinge", "f4", 32), ("epsilon_insensitive", "f8", 4)]
)
def test_tall_data_with_kinks(name, dtype, cheap_steps, monkeypatch):
    """By multipliers alone, and with an interior-point finish."""
    monkeypatch.setattr("jaxerm._fitting.xla.first_solver.COSTLY_HESSIAN", 0)
    monkeypatch.setattr(
        "jaxerm.solvers._semismooth_newton.SemismoothNewton.default_steps", cheap_steps
    )
    for fit, _ in certified(name, "l2", dtype, (0.1, 1e-4), shape=(600, 5)):
        assert 4 < fit.steps < 32


@pytest.mark.parametrize(("name", "dtype"), [("logistic", "f4"), ("hinge", "f8")])
def test_steps_without_factorisation(name, dtype, products_only):
    assert len(list(certified(name, "l2", dtype, (0.1, 1e-4), shape=products_only))) == 2


def test_an_l1_fit_and_its_derivative_without_factorisation(products_only):
    X, y, _ = sample("logistic", *products_only)

    def fit(lam):
        result = je.fit(X, y, "logistic", je.L1Penalty(lam))
        return result.theta, result

    traced = jax.jit(lambda lam: jax.jvp(fit, (lam,), (1.0,), has_aux=True)).trace(0.1)
    n, d = products_only  # Only the preconditioner's small sketch is decomposed.
    assert not re.search(rf"\bcholesky\b|f64\[({n},{n}|{d},{d})\]", str(traced.jaxpr))
    compiled = traced.lower().compile()
    for lam in (0.1, 0.01):
        _, slope, result = jax.device_get(compiled(lam))
        reference = Reference(X, y, "logistic", je.L1Penalty(lam))
        reference.check(result.check(), 3e-9)
        active = np.abs(reference.theta) > 1e-6
        np.testing.assert_array_equal(result.theta != 0, active)
        # On the support, gradient + lam sign(θ) = 0, so Hessian dθ/dlam = -sign(θ).
        curvature = 1 / (2 + 2 * np.cosh(X @ reference.theta))
        hessian = X[:, active].T * curvature @ X[:, active] / len(y)
        expected = np.zeros_like(slope)
        expected[active] = -np.linalg.solve(hessian, np.sign(reference.theta[active]))
        np.testing.assert_allclose(slope, expected, rtol=1e-4)


class Handover(je.solvers.Solver):
    default_steps = 200

    def solve(self, problem, progress, stop):
        return je.solvers.Spectral().solve(problem, progress, stop)


def test_a_solver_of_ones_own_may_hand_over_to_a_built_in_one():
    X, y, _ = sample()
    fit = je.fit(X, y, "logistic", je.L2Penalty(0.01), solver=Handover()).check()
    Reference(X, y, "logistic", je.L2Penalty(0.01)).check(fit, 1e-9)
