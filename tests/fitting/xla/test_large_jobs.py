"""The short cuts that only many members or many rows take change no answer."""

import dataclasses
import math
import re

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Reference
from sklearn.linear_model import Lasso

import jaxerm as je
from jaxerm._runtime.machine import CPU, GPU, assume, machine_of

pytestmark = [pytest.mark.slow, pytest.mark.xla]

RANDOM = np.random.default_rng(0)
DESIGNS = RANDOM.normal(size=(37, 30, 4))
TARGETS = DESIGNS.sum(2) + RANDOM.normal(size=(37, 30))
THREE_CORES = dataclasses.replace(CPU, threads=3, cache=2**15)


def ridges(lam):
    hessians = DESIGNS.mT @ DESIGNS / 30 + lam * np.eye(4)
    return np.linalg.solve(hessians, DESIGNS.mT @ TARGETS[..., None] / 30)[..., 0]


@pytest.mark.parametrize("x64", [True, False])
@assume(THREE_CORES)
def test_chunks_keep_the_order_and_the_precision_of_the_caller(x64, compiled):
    lams = np.linspace(0.1, 1, 37)
    with jax.enable_x64(x64):
        je.fit_batch(DESIGNS, TARGETS, "square", je.L2Penalty(2 * lams))
        assert compiled() == ["_one_stage"]
        fits = je.fit_batch(DESIGNS, TARGETS, "square", je.L2Penalty(lams)).check()
    assert compiled() == []
    assert isinstance(fits.theta, jax.Array)
    assert fits.theta.dtype == ("f8" if x64 else "f4")
    assert_allclose(fits.theta, ridges(lams[:, None, None]), atol=1e-12 if x64 else 1e-5)


@assume(THREE_CORES)
def test_an_optimiser_may_close_over_a_mapped_rate():
    def first_steps(rate):
        options = {"solver": je.solvers.Optax(optax.sgd(rate)), "max_steps": 1}
        path = je.sweep(DESIGNS[0], TARGETS[0], "square", je.L2Penalty(np.full(12, 0.1)), **options)
        return je.fit_batch(
            DESIGNS, TARGETS, "square", je.L2Penalty(0.1), **options
        ).theta, path.theta

    rates, downhill = np.array([0.1, 0.2]), np.einsum("bnd,bn->bd", DESIGNS, TARGETS) / 30
    batch, path = jax.vmap(first_steps)(rates)
    assert_allclose(batch, rates[:, None, None] * downhill)
    assert_allclose(path[:, -1], rates[:, None] * downhill[0])


@pytest.mark.skipif(not machine_of().lapack_deadlock, reason="This jaxlib cannot hang so.")
@pytest.mark.parametrize(
    ("shape", "planned_for"),
    [((500, 200, 20), CPU), ((500, 200, 80), CPU), ((500, 30, 90), CPU), ((500, 200, 20), GPU)],
)
def test_no_batch_of_matrices_is_large_enough_for_the_thread_pool(shape, planned_for):
    fits = jax.jit(lambda X, y, lam: je.fit_batch(X, y, "logistic", je.L2Penalty(lam)))
    with assume(planned_for):
        text = fits.lower(
            *(jax.ShapeDtypeStruct(s, "f4") for s in (shape, shape[:2], ()))
        ).as_text()
    assert {"potrf", "trsm", "syevd"} <= small_lapack_calls(text)


@pytest.mark.skipif(not machine_of().lapack_deadlock, reason="This jaxlib cannot hang so.")
def test_nor_is_a_batch_in_complexities_bounds_or_feature_maps():
    def everything(X):
        key, ball = jax.random.key(0), je.L2Ball(1.0)
        features = je.features.nystrom(key, X, len(X), bandwidth=1.0)
        return (
            je.rademacher(key, je.classes.Linear(ball), X, draws=16).upper(0.1)
            + jax.tree.leaves(je.local_fixed_point(key, X, 1.0))[0]
            + je.bounds.ball_quadratic_max(X, X[0], D=1)
            + features(X).sum()
        )

    batch = jax.ShapeDtypeStruct((200, 40, 40), "f4")
    text = jax.jit(jax.vmap(jax.value_and_grad(everything))).lower(batch).as_text()
    assert {"potrf", "syevd"} <= small_lapack_calls(text)


def small_lapack_calls(text):
    """Name the LAPACK routines in a program, having checked that none goes to the thread pool."""
    calls = re.findall(r"@lapack_[sd](\w+)_ffi.* : \(tensor<([\dx]+)xf(?:32|64)>", text)
    for routine, sizes in calls:
        *batch, rows, _ = map(int, sizes.split("x"))
        work = {"potrf": rows**3 // 3, "trsm": rows**2}.get(routine, math.inf)
        assert math.prod(batch) == 1 or math.prod(batch) * work < 200_000, routine
    return {routine for routine, _ in calls}


@pytest.mark.parametrize("intercept", [False, True])
def test_gaps_bound_the_error_of_a_float32_lasso_path(intercept):
    random = np.random.default_rng(1)
    X = (random.normal(size=(15_000, 20)) @ (np.eye(20) + 0.3) + 0.5).astype("f4")
    y = (X[:, :5].sum(1) + 2 * intercept + random.normal(size=15_000)).astype("f4")
    lams = np.logspace(0.5, -3, 8, dtype="f4")
    fits = je.sweep(X, y, "square", je.L1Penalty(lams), intercept=intercept).check()
    X, y = X.astype(float), y.astype(float)
    for k, lam in enumerate(lams.astype(float)):
        options = {"fit_intercept": intercept, "precompute": True, "max_iter": 10**6}
        exact = Lasso(lam, tol=1e-12, **options).fit(X, y)
        best, ours = (
            np.mean((X @ theta + b - y) ** 2) / 2 + lam * np.abs(theta).sum()
            for theta, b in [
                (exact.coef_, exact.intercept_),
                (np.float64(fits.theta[k]), float(fits.intercept[k])),
            ]
        )
        assert ours - best <= fits.gap[k] + 1e-8
        assert fits.objective[k] == pytest.approx(ours, rel=2e-6)
        assert_array_equal(fits.theta[k] == 0, exact.coef_ == 0)


@pytest.fixture(scope="module")
def repeated():
    """Give a small sample, and 2,000 copies of it in float32, sorted so that running sums drift."""
    random = np.random.default_rng(2)
    X = 1.0 * (random.random((200, 20)) < 0.5)
    y = np.where(X[:, 0] - X[:, 1] + random.normal(size=200) > 0.5, 1.0, -1.0)
    order = np.repeat(np.argsort(y), 2000)
    return X, y, X[order].astype("f4"), y[order].astype("f4")


@pytest.mark.parametrize("regularizer", [je.L2Penalty(1e-4), je.L1Penalty(1e-2)], ids=["l2", "l1"])
def test_sums_over_the_rows_of_a_large_design_do_not_drift(repeated, regularizer):
    X, y, many_X, many_y = repeated
    exact = Reference(X, y, "logistic", regularizer).theta
    fit = je.fit(many_X, many_y, "logistic", regularizer).check()
    assert_allclose(fit.theta, exact, atol=1e-4)  # Newton's last step alone leaves 3e-5.


def test_nor_do_they_in_a_program_that_was_planned_for_a_gpu(repeated):
    X, y, many_X, many_y = repeated
    exact = Reference(X, y, "logistic", penalty := je.L2Penalty(1e-4)).theta
    with assume(GPU):
        fit = jax.jit(lambda X, y: je.fit(X, y, "logistic", penalty, float64=False))(many_X, many_y)
    assert_allclose(fit.check().theta, exact, atol=1e-4)


def test_the_method_of_multipliers_proves_its_gap_wherever_it_is_stopped(repeated):
    X, y, many_X, many_y = repeated

    def objective(theta):
        return np.maximum(1 - y * (X @ theta), 0).mean() + theta @ theta / 200

    fit = jax.jit(lambda X, y, k: je.fit(X, y, "hinge", je.L2Penalty(0.01), max_steps=k))
    fits = [fit(many_X[::8], many_y[::8], k) for k in (0, 1, 5, 200)]
    best = objective(Reference(X, y, "hinge", je.L2Penalty(0.01)).theta)
    for one in fits:
        assert one.objective == pytest.approx(objective(np.float64(one.theta)), rel=1e-5)
        assert one.objective - best <= one.gap + 1e-6
    assert fits[2].objective < 0.9 * fits[0].objective
    assert fits[3].converged


def test_least_squares_on_sorted_rows_converges_without_a_ridge(repeated):
    X, y, many_X, many_y = repeated
    fit = je.fit(many_X + 100, many_y, "square", intercept=True).check()
    assert_allclose(fit.theta, np.linalg.lstsq(np.c_[X, np.ones(200)], y)[0][:-1], atol=1e-5)


def test_rows_are_folded_on_every_core_with_the_same_result():
    X = np.random.default_rng(3).normal(size=(50_001, 32))
    linear = je.classes.Linear(je.L2Ball(1.0))

    def estimate(X):
        return je.rademacher(jax.random.key(0), linear, X, draws=64).value

    found = []
    for cores in (1, 3):
        with assume(dataclasses.replace(CPU, threads=cores)):
            program = jax.jit(jax.value_and_grad(lambda X: estimate(X)))
            assert str(jax.make_jaxpr(lambda X: estimate(X))(X)).count("scatter-add[") == cores + 1
            found.append(program(X))
    for one, three in zip(*found, strict=True):
        assert_allclose(three, one, rtol=1e-10)
